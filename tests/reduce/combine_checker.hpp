// Makes random calls of the reduction kernels, at every vector level that this CPU has, and
// compares their results with the scalar reference.
#pragma once

#include <unistd.h>

#include <array>
#include <random>
#include <vector>

#include "lib/reduce/levels.hpp"
#include "tests/support/reference.hpp"

namespace tutti::testing {

using Values = std::vector<double>;

// How many numbers make one element.
inline size_t parts(tutti_dtype dtype) { return is_complex(dtype) ? 2 : 1; }

inline Bytes convert(tutti_dtype from, tutti_dtype to, const Bytes& bytes) {
  return from == to ? bytes : encode(to, decode(from, bytes));
}

// Memory between two guard pages, so that an access beyond either end faults.
class GuardedMemory {
 public:
  static constexpr size_t capacity = 64 << 10;

  GuardedMemory();
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory();

  // Copies `bytes` in. `choice` puts them next to the first guard page, next to the second, or at
  // an arbitrary alignment in between.
  std::byte* place(const Bytes& bytes, unsigned choice) const;

 private:
  size_t page_ = sysconf(_SC_PAGESIZE);
  std::byte* begin_;
};

class CombineChecker {
 public:
  // A random input for a reduction of `terms` inputs. Most have moderate numbers, whose sum depends
  // on the order, and the rest have arbitrary bits. Both kinds are mixed with special values, such
  // as NaN and negative zero.
  Bytes elements(tutti_dtype dtype, size_t count, size_t terms);
  // Reduces `terms` random inputs of `count` elements. A wrong result or a changed input fails the
  // test.
  void check(tutti_dtype dtype, tutti_op op, size_t terms, size_t count);

  size_t below(size_t limit) { return random_() % limit; }

 private:
  void check_integer_mean(tutti_dtype dtype, size_t terms, size_t count);

  std::mt19937 random_{2718};
  std::vector<VectorLevel> levels_ = vector_levels();
  std::array<GuardedMemory, 20> buffers_;
  GuardedMemory out_;
};

}  // namespace tutti::testing
