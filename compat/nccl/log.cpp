#include "compat/nccl/log.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <mutex>
#include <set>

#include "compat/nccl/abi.hpp"
#include "compat/nccl/nccl.hpp"
#include "compat/nccl/variables.hpp"

namespace tutti::nccl {
namespace {

constexpr std::array level_names{"off", "error", "warn", "info", "debug"};

// Replaces %h by the host's name without its domain, and %p by the process's id.
std::string expanded(std::string path) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  std::ranges::replace(host, '.', '\0');
  for (const auto& [code, value] :
       {std::pair<const char*, std::string>("%h", host.data()), {"%p", std::to_string(getpid())}}) {
    for (size_t at = 0; (at = path.find(code, at)) != path.npos; at += value.size())
      path.replace(at, 2, value);
  }
  return path;
}

// The file is opened for each line, so a forked child writes to its own, and ranks may share one.
void write_line(std::string_view text) {
  std::string line = "tutti: ";
  for (const unsigned char character : text)
    line += character < ' ' ? fmt::format("\\x{:02x}", character) : std::string(1, char(character));
  line += '\n';
  const std::string path = variable("NCCL_DEBUG_FILE");
  FILE* const file = path.empty() ? nullptr : std::fopen(expanded(path).c_str(), "ae");
  std::fputs(line.c_str(), file != nullptr ? file : stderr);
  if (file != nullptr) std::fclose(file);
}

}  // namespace

Level log_level() {
  const auto own = std::ranges::find(level_names, keyword("TUTTI_LOG"));
  if (own != level_names.end()) return Level(own - level_names.begin());
  const std::string wanted = keyword("NCCL_DEBUG");
  if (wanted == "none") return Level::off;
  if (wanted == "trace") return Level::debug;
  return wanted == "info" || wanted == "abort" ? Level::info : Level::warn;
}

const char* name_of(Level level) { return level_names[size_t(level)]; }

void log(Level level, std::string_view text) {
  if (level <= log_level()) write_line(text);
}

void log_once(Level level, const std::string& text) {
  static std::mutex mutex;
  static auto& logged = *new std::set<std::string>;
  if (const std::lock_guard lock(mutex); !logged.insert(text).second) return;
  log(level, text);
}

void begin_log() {
  if (!variable("NCCL_DEBUG_FILE").empty()) {
    abi().set_log_callback([](void*, tutti_log_level, const char* text) { write_line(text); },
                           nullptr);
  }
  if (variable("NCCL_DEBUG").empty()) return;
  log_once(Level::error,
           fmt::format("tutti {} stands in for NCCL version {}.{}.{}", abi().version(),
                       version_code / 10000, version_code / 100 % 100, version_code % 100));
}

}  // namespace tutti::nccl
