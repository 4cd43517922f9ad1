// Whether an unregistered buffer is pinned for one message, or copied through a staging block.
#pragma once

#include <cstddef>
#include <optional>

namespace tutti::verbs {

// `setting` is verbs_pin, or nothing for auto. The prices are UCX's defaults. A message is
// registered once for each rail, and copied only once.
constexpr bool should_pin(size_t bytes, size_t rails, std::optional<bool> setting) {
  constexpr size_t min_pinned_bytes = 64 << 10;
  constexpr double register_seconds = 16e-6;
  constexpr double register_seconds_per_byte = 0.06e-9;
  constexpr double copied_bytes_per_second = 7000.0 * (1 << 20);

  const auto size = static_cast<double>(bytes);
  const double pin =
      static_cast<double>(rails) * (register_seconds + register_seconds_per_byte * size);
  return bytes >= min_pinned_bytes && setting.value_or(pin < size / copied_bytes_per_second);
}

}  // namespace tutti::verbs
