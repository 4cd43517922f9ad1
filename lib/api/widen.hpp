// Structs of the C ABI that begin with their own size, so that later versions can add fields.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <span>

#include "lib/os/log.hpp"

namespace tutti {

// No later version of a struct will be this large, so the field is garbage.
inline constexpr size_t max_struct_size = 4096;

// A program built for another version passes a shorter struct, whose missing fields are zero, or a
// longer one. `name` is the parameter's, and the type's after "tutti_".
template <class Struct>
Struct widen(const Struct& given, const char* name) {
  const size_t size = given.struct_size;
  if (size < sizeof size || size > max_struct_size) {
    refuse("the struct_size of {} is {}, but must be sizeof(tutti_{})", name, size, name);
  }
  Struct widened{};
  const std::span bytes(reinterpret_cast<const char*>(&given), size);
  const size_t known = std::min(size, sizeof widened);
  std::memcpy(&widened, bytes.data(), known);
  if (std::ranges::any_of(bytes.subspan(known), std::identity())) {
    throw Failure(TUTTI_UNSUPPORTED,
                  std::string(name) + " sets a field that this version of tutti lacks");
  }
  return widened;
}

}  // namespace tutti
