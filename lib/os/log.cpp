#include "lib/os/log.hpp"

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <set>

#include "lib/os/callback.hpp"
#include "lib/os/descriptor.hpp"

namespace tutti {
namespace {

struct Sink {
  tutti_log_callback callback = nullptr;
  void* context = nullptr;
};

struct Logger {
  std::mutex mutex;
  std::set<std::string> warned;
};

// A forked child keeps the sink, so it lies outside the Logger, whose mutex guards it. A new sink
// goes into the spare slot, so that a fork never finds the current one half written.
std::array<Sink, 2> sinks;
std::atomic<size_t> current_sink = 0;

}  // namespace

void set_log_callback(tutti_log_callback callback, void* context) {
  auto& logger = per_process<Logger>();
  const std::lock_guard lock(logger.mutex);
  sinks[1 - current_sink] = {callback, context};
  current_sink = 1 - current_sink;
}

void log(int verbosity, tutti_log_level level, std::string_view text) {
  if (level > verbosity) return;
  auto& logger = per_process<Logger>();
  std::unique_lock lock(logger.mutex);
  const Sink sink = sinks[current_sink];
  lock.unlock();
  const std::string line = printable(text);
  if (sink.callback != nullptr) {
    const CallbackScope scope;
    sink.callback(sink.context, level, line.c_str());
  } else {
    std::fputs(fmt::format("tutti: {}\n", line).c_str(), stderr);
  }
}

void warn_once(int verbosity, const std::string& text) {
  auto& logger = per_process<Logger>();
  std::unique_lock lock(logger.mutex);
  if (!logger.warned.insert(text).second) return;
  lock.unlock();
  log(verbosity, TUTTI_LOG_WARN, text);
}

std::string printable(std::string_view text) {
  std::string result;
  for (const unsigned char character : text) {
    if (character < ' ' || character == 0x7f) {
      result += fmt::format("\\x{:02x}", character);
    } else {
      result += static_cast<char>(character);
    }
  }
  return result;
}

Failure current_failure() {
  try {
    throw;
  } catch (const Failure& failure) {
    return failure;
  } catch (const std::bad_alloc&) {
    return {TUTTI_SYSTEM_ERROR, "out of memory"};
  } catch (const std::exception& error) {
    return {TUTTI_SYSTEM_ERROR, error.what()};
  }
}

}  // namespace tutti
