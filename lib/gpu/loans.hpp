// Lets a circle's kernels read registered buffers where they lie, with no call that waits.
//
// A rank offers a buffer on the board when a call first uses it. Each peer's keeper thread maps it,
// and writes down where. Once all have, the owner's calls lend the buffer in place of staging it.
// The peers learn which from the note at each meeting, so they need not know in advance.
#pragma once

#include "lib/gpu/circle.hpp"
#include "lib/gpu/layout.hpp"

namespace tutti::device {

// For each rank of the circle, what to add to an address in the buffer to get that rank's.
using Loan = std::array<Address, cuda::max_circle>;

class Loans {
 public:
  explicit Loans(const Circle& circle) : circle_(circle) {}
  Loans(const Loans&) = delete;
  // No kernel of this rank's may be left.
  ~Loans();

  // For whoever puts calls on streams.
  std::optional<Loan> lend(Extent bytes, uint64_t ticket);
  // For the keeper: maps the peers' new offers, and unmaps those that they have withdrawn. Returns
  // false if that has to wait for a kernel.
  bool tend();

 private:
  class Posting;

  std::shared_ptr<Posting> post(std::span<std::byte> buffer);
  void map(int owner, Offer& offer);
  void unmap(int owner, Offer& offer);

  const Circle& circle_;
  // What Regions knows this by. Each posting holds it, so its address is not used again too soon.
  const std::shared_ptr<char> token_ = std::make_shared<char>();
};

}  // namespace tutti::device
