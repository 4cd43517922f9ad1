// The ranks of a communicator whose kernels read each other's memory. They are those of this host,
// if every host has the same number, at most eight, and all can map their peers. Otherwise each
// rank is a circle of its own.
#pragma once

#include "lib/communicator/communicator.hpp"
#include "lib/gpu/board.hpp"

namespace tutti::device {

class Circle {
 public:
  struct Fellow {
    int rank;  // In the communicator.
    bool same_process = true;
    bool same_gpu = true;
  };

  // Collective, and blocks.
  Circle(Communicator& comm, cuda::Gpu& gpu);
  Circle(const Circle&) = delete;
  // No kernel of this rank's may be left.
  ~Circle() { leave(); }

  [[nodiscard]] cuda::Gpu& gpu() const { return gpu_; }
  [[nodiscard]] int size() const { return static_cast<int>(fellows_.size()); }
  [[nodiscard]] int index() const { return blank_.rank; }
  [[nodiscard]] const Fellow& fellow(int index) const { return fellows_[index]; }
  // The least `cuda_buffer` of all the communicator's ranks.
  [[nodiscard]] size_t buffer_bytes() const { return buffer_bytes_; }
  // Kernels of different processes take turns on a GPU, so one that spun would waste its whole
  // turn.
  [[nodiscard]] bool takes_turns() const { return takes_turns_; }
  [[nodiscard]] uint32_t max_blocks() const;
  // A launch with the addresses filled in.
  [[nodiscard]] const cuda::Launch& blank() const { return blank_; }

  [[nodiscard]] const std::shared_ptr<Board>& board() const { return board_; }
  [[nodiscard]] cuda::Seat& seat() const { return board_->seats[index()]; }
  // Where the GPU finds a word of a seat.
  [[nodiscard]] Address address_of_word(const void* word) const {
    return blank_.seats + (address_of(word) - address_of(board_->seats.data()));
  }

  // Counts a meeting, and returns the value of the peer's bell that ends the wait for it.
  uint32_t expect_bell(int peer) { return ++bells_expected_[peer]; }
  // Ends every wait for a peer. A late signal can set a bell back, so this must be repeated.
  void release();

 private:
  struct Badge;

  std::vector<Badge> exchange(Communicator& comm, Badge mine);
  Badge prepare(const Settings& settings, bool leads);
  void connect(std::span<const Badge> badges);
  void stay_alone(int rank);
  void leave();

  cuda::Gpu& gpu_;
  std::vector<Fellow> fellows_;
  size_t buffer_bytes_;
  bool takes_turns_ = false;
  cuda::Launch blank_;
  std::shared_ptr<Board> board_;
  int board_number_ = -1;
  std::array<std::atomic<uint32_t>, cuda::max_circle> bells_expected_{};
};

}  // namespace tutti::device
