// The host memory that the ranks of a circle share: their seats, and the registered buffers that
// they offer each other.
//
// It is a System V segment, which any process can attach by its number and CUDA can pin. It is
// removed as soon as it is made, so it goes with its last user, even after a kill.
#pragma once

#include "lib/gpu/pinned.hpp"

namespace tutti::device {

struct Offer {
  enum class State : uint32_t { withdrawn, open };
  // Values of `mapped` that are no addresses.
  static constexpr Address not_mapped = 0;
  static constexpr Address not_usable = 1;

  // The owner fills these in before it opens the offer, and only while no peer has it mapped.
  cuda::Export exported;
  Address address;
  std::atomic<State> state;
  std::atomic<uint64_t> last_ticket;  // Of a call that has lent it.
  std::array<std::atomic<Address>, cuda::max_circle> mapped;
};

struct Board {
  static constexpr size_t max_offers = 64;

  // What a rank has last put on a stream.
  struct Issue {
    std::atomic<uint64_t> ticket;
    std::atomic<uint64_t> stream;
  };

  // These wake and put to sleep those who wait for an offer to change.
  void announce();
  void await_news(uint32_t seen, double seconds);

  std::array<cuda::Seat, cuda::max_circle> seats;
  std::array<Issue, cuda::max_circle> issues;
  uint64_t nonce;
  std::atomic<uint32_t> news;
  std::array<std::array<Offer, max_offers>, cuda::max_circle> offers;
};

// These give null if the system refuses, or if that number is another segment's here.
std::shared_ptr<Board> create_board(uint64_t nonce, int& number);
std::shared_ptr<Board> attach_board(int number, uint64_t nonce);
bool board_exists(int number);

}  // namespace tutti::device
