// A key-value table in shared memory. A test and the ranks that it forks use it to signal each
// other and to pass values without tutti.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace tutti::testing {

// Create the board before the fork. It takes no lock, so a killed or stopped process blocks nobody.
class Board {
 public:
  Board();
  Board(const Board&) = delete;
  Board& operator=(const Board&) = delete;
  ~Board();

  // A key may be posted several times.
  void post(std::string_view key, std::string_view value = {});
  int count(std::string_view key) const;
  // The first value that was posted under `key`.
  std::optional<std::string> find(std::string_view key) const;

  // Each rank has one note, which says what the rank is doing. A new note replaces the old one.
  void set_note(int rank, std::string_view text);
  std::string note(int rank) const;

 private:
  struct Shared;
  Shared* shared_;
};

}  // namespace tutti::testing
