// Element types and operators, and test data whose reduction is exact in any order of operations.
#pragma once

#include <tutti/tutti.h>

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

namespace tutti::perf {

enum class Family { boolean, signed_integer, unsigned_integer, real, complex };

struct Type {
  std::string_view name;
  std::string_view nccl_name;  // empty if nccl-tests has no other name for the type
  tutti_dtype dtype;
  size_t bytes;
  Family family;
  int fraction_bits = 0;  // of a real number, or of each part of a complex one
};

struct Operator {
  std::string_view name;
  tutti_op op;
};

std::span<const Type> all_types();
std::span<const Operator> all_operators();
bool has_meaning(const Type& type, const Operator& op);

// An endless sequence of elements. It repeats, so that filling and checking run at memory's speed,
// and its period is a prime, so that a misplaced tile does not match.
class Pattern {
 public:
  static Pattern arbitrary(const Type& type);
  static Pattern input(const Type& type, tutti_op op, int rank, int ranks);
  static Pattern result(const Type& type, tutti_op op, int ranks);

  // In these three functions, `buffer` starts at element `first` of the sequence.
  void fill(std::span<std::byte> buffer, size_t first) const;
  void fill_with_wrong(std::span<std::byte> buffer, size_t first) const;
  size_t count_wrong(std::span<const std::byte> buffer, size_t first) const;

 private:
  explicit Pattern(const Type& type);
  std::byte* element(size_t index) { return &period_[index * element_bytes_]; }
  template <typename Byte, typename Visit>
  void for_each_run(std::span<Byte> buffer, size_t first, Visit visit) const;

  size_t element_bytes_;
  std::vector<std::byte> period_;
};

}  // namespace tutti::perf
