// Merges the ranks' output into the launcher's stdout and stderr without ever blocking on them.
#pragma once

#include <array>
#include <deque>
#include <list>
#include <string>
#include <string_view>

#include "tools/run/system.hpp"

namespace tutti::run {

// An unfinished line shows at once, and the other ranks' text is held back until that line ends. A
// whole line is held for a second at most, and not at all for a progress bar, which redraws itself.
class Console {
 public:
  explicit Console(bool tag);

  // `stream` is 1 or 2. If `text` ends within a line, the same rank may carry on with that line.
  void print(int stream, int rank, std::string_view text);
  // A line of the launcher's own, on stderr.
  void notice(std::string_view text);
  // Holds back no text any longer.
  void release_all();
  // Returns the time at which to call it again.
  Deadline watch(Poller& poller);

  bool is_congested(int stream) const { return files_[index_of(stream)].queued > max_bytes; }
  bool is_flushed() const { return files_[0].queue.empty() && files_[1].queue.empty(); }
  // The errno with which writing to stdout failed, or 0.
  int stdout_error() const { return errors_[STDOUT_FILENO]; }

 private:
  static constexpr size_t max_bytes = 1 << 18;

  struct Writer {
    int stream = 0;  // 0 for nobody
    int rank = 0;
    bool operator==(const Writer&) const = default;
  };
  struct Text {
    Writer writer;
    std::string bytes;
  };
  // Where a stream leads. If stdout and stderr lead to one file, their lines can collide.
  struct File {
    bool is_terminal = false;
    Writer line_writer;   // of the unfinished line
    bool is_bar = false;  // that line has a carriage return
    char last = '\n';
    std::list<Text> held;  // one for each writer
    Deadline release_at = never;
    std::deque<Text> queue;
    size_t queued = 0;
  };

  size_t index_of(int stream) const { return one_file_ || stream == STDOUT_FILENO ? 0 : 1; }
  void release(File& file, bool interrupt);
  void enqueue(File& file, const Text& text) const;
  void write_next(File& file);

  const bool tag_;
  bool one_file_ = false;
  std::array<File, 2> files_;
  std::array<int, 3> errors_{};
};

}  // namespace tutti::run
