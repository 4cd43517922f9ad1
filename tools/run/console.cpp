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
  const LineOwner owner{stream, rank}, nobody;
  LineOwner& open_line = open_lines_[one_file_ ? STDOUT_FILENO : stream];
  std::string bytes = open_line == nobody || open_line == owner ? "" : "\n";
  while (!text.empty()) {
    const size_t length = std::min(text.find('\n'), text.size() - 1) + 1;
    if (tag_ && rank != the_launcher && open_line != owner) bytes += fmt::format("[{}] ", rank);
    bytes += text.substr(0, length);
    text.remove_prefix(length);
    open_line = bytes.ends_with('\n') ? nobody : owner;
  }
  queued_ += bytes.size();
  // The streams are shared with other processes, so they stay blocking. A pipe that polls as
  // writable takes PIPE_BUF bytes at once, and does not mix them with another writer's.
  for (std::string_view rest = bytes; !rest.empty();) {
    std::string_view piece = rest.substr(0, PIPE_BUF);
    if (piece.find('\n') != std::string::npos) piece = piece.substr(0, piece.rfind('\n') + 1);
    queue_.push_back({stream, std::string(piece)});
    rest.remove_prefix(piece.size());
  }
}

void Console::notice(std::string_view text) {
  print(STDERR_FILENO, the_launcher, fmt::format("tutti-run: {}\n", text));
}

void Console::watch(Poller& poller) {
  if (!queue_.empty()) poller.watch(queue_.front().stream, POLLOUT, [this] { write_next(); });
}

void Console::write_next() {
  auto& [stream, bytes] = queue_.front();
  queued_ -= bytes.size();
  if (!write_some(stream, bytes)) {
    errors_[stream] = errno;
    bytes.clear();
  }
  queued_ += bytes.size();
  if (bytes.empty()) queue_.pop_front();
}

}  // namespace tutti::run
