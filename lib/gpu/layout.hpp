// Where the blocks of an operation lie in device memory, the same way for its even and uneven
// forms.
#pragma once

#include "lib/engine/operation.hpp"
#include "lib/gpu/pinned.hpp"

namespace tutti::device {

struct Extent {
  // Piece `index` when it is cut into pieces of `each` bytes. Those beyond either end are empty.
  [[nodiscard]] Extent piece(int64_t index, uint64_t each) const {
    if (index < 0 || index * each >= size) return {};
    return {start + index * each, std::min(each, size - index * each)};
  }
  // Even nothing is one piece.
  [[nodiscard]] int64_t pieces(uint64_t each) const {
    return std::max<int64_t>(1, (size + each - 1) / each);
  }

  Address start = 0;
  uint64_t size = 0;
};

class Layout {
 public:
  Layout(const Operation& of, int rank, int size);

  // Blocks are numbered as in algorithms/plan.hpp, with one for a buffer that the ranks share.
  [[nodiscard]] int blocks() const { return blocks_; }
  // Empty if this rank does not have the block.
  [[nodiscard]] Extent input(int block) const;
  [[nodiscard]] Extent output(int block) const;
  // The size of a block in bytes, and of the longest. In a pairwise call only the ends know them.
  [[nodiscard]] uint64_t size_of(int block) const;
  [[nodiscard]] uint64_t longest() const;

  // What this rank gives to a rank, and where that rank's gift ends up. Either may be this rank.
  [[nodiscard]] Extent sent(int to) const;
  [[nodiscard]] Extent received(int from) const;
  [[nodiscard]] bool sends_all_the_same() const;

  // Whether the even form's buffer has a block for each rank.
  [[nodiscard]] bool many_in() const;
  [[nodiscard]] bool many_out() const;

  const Operation& operation;
  const Call& call;
  const size_t element_size;

 private:
  [[nodiscard]] bool is(Collective kind) const { return call.collective == kind; }
  [[nodiscard]] Extent side(std::span<const Block> uneven, std::byte* even, bool many,
                            int block) const;

  const int rank_;
  const int blocks_;
};

}  // namespace tutti::device
