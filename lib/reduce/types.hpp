// The sizes and names of the element types and the operators.
#pragma once

#include <tutti/tutti.h>

#include <array>
#include <cstddef>
#include <string_view>

namespace tutti {

struct TypeInfo {
  std::string_view name;
  size_t size;
  bool floating;
};

// Both tables are indexed by the enumerators of the C ABI.
inline constexpr std::array<TypeInfo, 17> types{{
    {"bool", 1, false},
    {"int8", 1, false},
    {"int16", 2, false},
    {"int32", 4, false},
    {"int64", 8, false},
    {"uint8", 1, false},
    {"uint16", 2, false},
    {"uint32", 4, false},
    {"uint64", 8, false},
    {"float16", 2, true},
    {"float32", 4, true},
    {"float64", 8, true},
    {"bfloat16", 2, true},
    {"float8_e4m3", 1, true},
    {"float8_e5m2", 1, true},
    {"complex64", 8, true},
    {"complex128", 16, true},
}};

inline constexpr std::array<std::string_view, 8> op_names{"sum", "prod", "min", "max",
                                                          "avg", "band", "bor", "bxor"};

}  // namespace tutti
