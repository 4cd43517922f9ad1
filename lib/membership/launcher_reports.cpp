#include "lib/membership/launcher_reports.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <tuple>

#include "lib/os/hash.hpp"

namespace tutti {
namespace {

void report_to_launcher(std::string_view kind, const Card& card) {
  const char* path = std::getenv("TUTTIRUN_REPORTS");
  if (path == nullptr) return;
  const std::string line =
      fmt::format("{} {:016x}\n", kind, mix(mix(card.host, card.process), card.local_name));
  // A writer that is also a reader gets no SIGPIPE, even if the agent has just gone.
  const Descriptor pipe([&] { return open(path, O_RDWR | O_APPEND | O_NONBLOCK | O_CLOEXEC); });
  if (pipe) std::ignore = write(pipe.get(), line.data(), line.size());
}

}  // namespace

void report_own_card(const Card& card) { report_to_launcher("self", card); }

void report_left_out(const Card& card) { report_to_launcher("left-out", card); }

}  // namespace tutti
