// The scalar reference: the manual's rules of arithmetic, written plainly and one element at a
// time, for tests to compare with. It shares no code with the library, and expects the default
// floating-point mode.
#pragma once

#include <tutti/tutti.h>

#include <cstddef>
#include <span>
#include <vector>

namespace tutti::testing {

using Bytes = std::vector<std::byte>;

size_t element_size(tutti_dtype dtype);
bool is_floating(tutti_dtype dtype);  // True of the complex types too.
bool is_complex(tutti_dtype dtype);
bool has_meaning(tutti_dtype dtype, tutti_op op);

// One value for each element, two for a complex one. Rounds to nearest even; integers then wrap,
// float8 saturates, and a bool is whether the value differs from zero.
Bytes encode(tutti_dtype dtype, std::span<const double> values);
std::vector<double> decode(tutti_dtype dtype, std::span<const std::byte> bytes);

// The result that reproducible=1 promises, given each rank's input. One input is the identity.
Bytes reduce(tutti_dtype dtype, tutti_op op, std::span<const Bytes> inputs);

// Equal bits, except that any NaN equals any NaN.
bool same_values(tutti_dtype dtype, std::span<const std::byte> a, std::span<const std::byte> b);

}  // namespace tutti::testing
