// A notice board in shared memory, on which a test and the ranks that it forks signal each other
// and pass values without the help of tutti.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace tutti::testing {

// Made before the fork. It takes no lock, so a killed or stopped process holds up nobody.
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

  // One line for each rank, which says what it is doing and replaces the line before.
  void set_note(int rank, std::string_view text);
  std::string note(int rank) const;

 private:
  struct Shared;
  Shared* shared_;
};

}  // namespace tutti::testing
