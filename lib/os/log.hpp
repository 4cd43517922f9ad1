// The library's log, which goes to stderr or to the user's callback, and helpers for errors.
#pragma once

#include <fmt/core.h>
#include <tutti/failure.hpp>

#include <string>
#include <string_view>

namespace tutti {

void set_log_callback(tutti_log_callback callback, void* context);
// Logs `text` if `level` is within `verbosity`, the value of the `log` setting.
void log(int verbosity, tutti_log_level level, std::string_view text);
// A warning that is given once in the life of the process.
void warn_once(int verbosity, const std::string& text);

// Escapes control characters, so that a user's text cannot forge a line or steer a terminal.
std::string printable(std::string_view text);

// The exception in flight, as a Failure.
Failure current_failure();

// Throws TUTTI_INVALID_ARGUMENT.
template <class... Arguments>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(fmt::format_string<Arguments...> format,
                                                   Arguments... arguments) {
  throw Failure(TUTTI_INVALID_ARGUMENT,
                printable(fmt::vformat(format, fmt::make_format_args(arguments...))));
}

}  // namespace tutti
