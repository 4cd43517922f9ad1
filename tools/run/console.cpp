// The launcher's output.
#include "tools/run/console.hpp"

#include <fmt/core.h>
#include <sys/stat.h>

#include <climits>

namespace tutti::run {
namespace {
constexpr int the_launcher = -1;
}

Console::Console(bool tag) : tag_(tag) {
  struct stat out = {}, err = {};
  one_file_ = fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
              out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

void Console::print(int stream, int rank, std::string_view text) {
  if (errors_[stream] != 0) return;
  const Author author{stream, rank}, nobody;
  Author& open_line = open_lines_[one_file_ ? STDOUT_FILENO : stream];
  std::string bytes = open_line == nobody || open_line == author ? "" : "\n";
  while (!text.empty()) {
    const size_t length = std::min(text.find('\n'), text.size() - 1) + 1;
    if (tag_ && rank != the_launcher && open_line != author) bytes += fmt::format("[{}] ", rank);
    bytes += text.substr(0, length);
    text.remove_prefix(length);
    open_line = bytes.ends_with('\n') ? nobody : author;
  }
  queued_ += bytes.size();
  queue_.push_back({stream, std::move(bytes)});
}

void Console::notice(std::string_view text) {
  print(STDERR_FILENO, the_launcher, fmt::format("tutti-run: {}\n", text));
}

void Console::watch(Poller& poller) {
  if (!queue_.empty()) poller.watch(queue_.front().stream, POLLOUT, [this] { write_next(); });
}

void Console::write_next() {
  // The streams are shared with other processes, so they stay blocking. A pipe that polls as
  // writable takes PIPE_BUF bytes at once, and does not mix them with another writer's.
  auto& [stream, bytes] = queue_.front();
  const size_t whole_lines = std::string_view(bytes).substr(0, PIPE_BUF).rfind('\n') + 1;
  queued_ -= bytes.size();
  if (!write_some(stream, bytes, whole_lines > 0 ? whole_lines : PIPE_BUF)) {
    errors_[stream] = errno;
    bytes.clear();
  }
  queued_ += bytes.size();
  if (bytes.empty()) queue_.pop_front();
}

}  // namespace tutti::run
