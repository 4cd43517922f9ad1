// Merges the ranks' output into the launcher's stdout and stderr without ever blocking on them.
#pragma once

#include <array>
#include <deque>
#include <string>
#include <string_view>

#include "tools/run/system.hpp"

namespace tutti::run {

class Console {
 public:
  explicit Console(bool tag);

  // `stream` is 1 or 2. If `text` ends within a line, the same rank may carry on with that line.
  void print(int stream, int rank, std::string_view text);
  // A line of the launcher's own, on stderr.
  void notice(std::string_view text);
  void watch(Poller& poller);

  bool is_congested() const { return queued_ > (1 << 18); }
  bool is_flushed() const { return queue_.empty(); }
  // The errno with which writing to stdout failed, or 0.
  int stdout_error() const { return errors_[STDOUT_FILENO]; }

 private:
  struct Piece {
    int stream;
    std::string bytes;
  };
  struct LineOwner {
    int stream = 0;  // 0 if no line is open
    int rank = 0;
    bool operator==(const LineOwner&) const = default;
  };
  void write_next();

  const bool tag_;
  bool one_file_ = false;  // stdout and stderr are the same file, so their lines can collide
  std::array<LineOwner, 3> open_lines_{};
  std::array<int, 3> errors_{};
  std::deque<Piece> queue_;  // one queue for both streams keeps lines whole in one file
  size_t queued_ = 0;
};

}  // namespace tutti::run
