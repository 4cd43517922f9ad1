// The launcher's output.
#include "tools/run/console.hpp"

#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>

namespace tutti::run {
namespace {
constexpr int the_launcher = -1;
constexpr std::chrono::seconds max_hold(1);
}  // namespace

Console::Console(bool tag) : tag_(tag) {
  struct stat out = {}, err = {};
  one_file_ = fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
              out.st_dev == err.st_dev && out.st_ino == err.st_ino;
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    files_[index_of(stream)].is_terminal = isatty(stream) != 0;
  }
}

void Console::print(int stream, int rank, std::string_view text) {
  if (errors_[stream] != 0) return;
  File& file = files_[index_of(stream)];
  const Writer writer{stream, rank};
  auto held = std::ranges::find(file.held, writer, &Text::writer);
  if (held == file.held.end()) held = file.held.insert(held, {writer});
  held->bytes += text;
  const bool is_full = held->bytes.size() > max_bytes;
  release(file, false);
  while (is_full && std::ranges::count(file.held, writer, &Text::writer) > 0) release(file, true);
}

void Console::notice(std::string_view text) {
  File& file = files_[index_of(STDERR_FILENO)];
  while (!file.held.empty()) release(file, true);
  enqueue(file, {{STDERR_FILENO, the_launcher}, fmt::format("tutti-run: {}\n", text)});
}

void Console::release_all() {
  for (File& file : files_) {
    while (!file.held.empty()) release(file, true);
  }
}

// Passes on the held text that need not wait. With `interrupt`, the oldest does not wait either.
void Console::release(File& file, bool interrupt) {
  const auto may_go = [&](const Text& text) {
    return std::exchange(interrupt, false) || file.line_writer == Writer() ||
           file.line_writer == text.writer || file.is_bar;
  };
  for (auto text = file.held.begin();
       (text = std::ranges::find_if(file.held, may_go)) != file.held.end(); file.held.erase(text)) {
    enqueue(file, *text);
  }
  const bool has_line = std::ranges::any_of(file.held, [](const Text& text) {
    return text.bytes.find_first_of("\r\n") != std::string::npos;
  });
  file.release_at = has_line ? std::min(file.release_at, Clock::now() + max_hold) : never;
}

void Console::enqueue(File& file, const Text& text) const {
  std::string bytes;
  std::string_view rest = text.bytes;
  if (file.line_writer != Writer() && file.line_writer != text.writer) {
    // On a terminal, the ranks' bars are drawn over each other, as they are with no launcher.
    const bool redraws = file.is_terminal && file.is_bar && rest.find('\r') < rest.find('\n') - 1;
    file.last = redraws ? '\r' : '\n';
    file.is_bar = redraws;
    bytes += file.last;
  }
  const bool is_tagged = tag_ && text.writer.rank != the_launcher;
  while (!rest.empty()) {
    const size_t end = is_tagged ? rest.find_first_of("\r\n") : rest.rfind('\n');
    const std::string_view part = rest.substr(0, std::min(end, rest.size() - 1) + 1);
    const bool starts_line = file.last == '\n' || (file.last == '\r' && part != "\n");
    if (is_tagged && starts_line && part != "\r") bytes += fmt::format("[{}] ", text.writer.rank);
    bytes += part;
    rest.remove_prefix(part.size());
    file.last = part.back();
    file.is_bar = file.last != '\n' && (file.is_bar || part.find('\r') != std::string::npos);
  }
  file.line_writer = file.last == '\n' ? Writer() : text.writer;
  file.queued += bytes.size();
  // The streams are shared with other processes, so they stay blocking. A pipe that polls as
  // writable takes PIPE_BUF bytes at once, and does not mix them with another writer's.
  for (rest = bytes; !rest.empty();) {
    std::string_view piece = rest.substr(0, PIPE_BUF);
    if (piece.find('\n') != std::string::npos) piece = piece.substr(0, piece.rfind('\n') + 1);
    file.queue.push_back({text.writer, std::string(piece)});
    rest.remove_prefix(piece.size());
  }
}

Deadline Console::watch(Poller& poller) {
  for (File& file : files_) {
    while (Clock::now() >= file.release_at) release(file, true);
    if (file.queue.empty()) continue;
    poller.watch(file.queue.front().writer.stream, POLLOUT, [&] { write_next(file); });
  }
  return std::min(files_[0].release_at, files_[1].release_at);
}

void Console::write_next(File& file) {
  auto& [writer, bytes] = file.queue.front();
  file.queued -= bytes.size();
  if (!write_some(writer.stream, bytes)) {
    errors_[writer.stream] = errno;
    bytes.clear();
  }
  file.queued += bytes.size();
  if (bytes.empty()) file.queue.pop_front();
}

}  // namespace tutti::run
