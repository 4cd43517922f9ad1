// This library's own messages, as NCCL_DEBUG and NCCL_DEBUG_FILE ask for them.
#pragma once

#include <cstdint>
#include <string>

namespace tutti::nccl {

// In the order of tutti's setting `log`.
enum class Level : uint8_t { off, error, warn, info, debug };

// From TUTTI_LOG, or else from NCCL_DEBUG.
Level log_level();
const char* name_of(Level level);

void log(Level level, std::string_view text);
void log_once(Level level, const std::string& text);
// Sends tutti's own messages to NCCL_DEBUG_FILE too, and with NCCL_DEBUG says which library this
// is.
void begin_log();

}  // namespace tutti::nccl
