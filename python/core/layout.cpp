#include "python/core/layout.hpp"

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <stdexcept>

namespace tutti::python {
namespace {

struct Axis {
  int64_t length, from_stride, to_stride;
};

template <size_t width>
void copy_elements(const std::byte* from, std::byte* to, Axis axis) {
  for (int64_t index = 0; index < axis.length; ++index) {
    std::memcpy(to + index * axis.to_stride, from + index * axis.from_stride, width);
  }
}

void copy_row(const std::byte* from, std::byte* to, Axis axis, size_t width) {
  if (axis.from_stride == axis.to_stride && axis.to_stride == int64_t(width)) {
    std::memcpy(to, from, axis.length * width);
    return;
  }
  switch (width) {
    case 1:
      return copy_elements<1>(from, to, axis);
    case 2:
      return copy_elements<2>(from, to, axis);
    case 4:
      return copy_elements<4>(from, to, axis);
    case 8:
      return copy_elements<8>(from, to, axis);
    default:
      return copy_elements<16>(from, to, axis);
  }
}

void copy_axes(const std::byte* from, std::byte* to, const Axis* first, const Axis* last,
               size_t width) {
  if (first == last) return copy_row(from, to, *last, width);
  if (first + 1 == last) {
    // In a transposition, the cache lines that one stretch of a row reads serve the next rows too.
    const bool transposes = std::abs(first->from_stride) < std::abs(last->from_stride);
    const int64_t stretch = transposes ? 32 : last->length;
    for (int64_t start = 0; start < last->length; start += stretch) {
      const Axis part{std::min(stretch, last->length - start), last->from_stride, last->to_stride};
      for (int64_t row = 0; row < first->length; ++row) {
        copy_row(from + row * first->from_stride + start * part.from_stride,
                 to + row * first->to_stride + start * part.to_stride, part, width);
      }
    }
    return;
  }
  for (int64_t index = 0; index < first->length; ++index) {
    copy_axes(from + index * first->from_stride, to + index * first->to_stride, first + 1, last,
              width);
  }
}

Layout common_layout(uintptr_t proposals) {
  const auto* layouts = reinterpret_cast<const Layout*>(proposals);
  const auto is_complement = [](int64_t one, int64_t other) { return one == ~other; };
  return std::ranges::equal(layouts[0], layouts[1], is_complement) ? layouts[0] : Layout{};
}

// Validates a layout, which may have come from another rank.
bool describes(const Layout& layout, size_t count) {
  const auto axes = size_t(layout[0]);
  if (axes > max_axes) return false;
  const std::span permutation = std::span(layout).subspan(1 + max_axes, axes);
  for (size_t axis = 0; axis < axes; ++axis) {
    const int64_t length = layout[1 + axis];
    if (length <= 0 || count % length != 0) return false;
    if (std::ranges::count(permutation, int64_t(axis)) != 1) return false;
    count /= length;
  }
  return count == 1;
}

void permute(const Relayout& array, const Layout& layout, bool to_c_order) {
  if (layout[0] == 0) return;
  if (!describes(layout, array.count)) throw std::runtime_error("a rank gave no valid layout");
  const auto axes = size_t(layout[0]);
  const std::span lengths = std::span(layout).subspan(1, axes);
  const std::span permutation = std::span(layout).subspan(1 + max_axes, axes);
  // The array's axes in the order of the source, and of the target, from the outermost.
  std::vector<int64_t> from(axes), to(permutation.begin(), permutation.end());
  for (size_t axis = 0; axis < axes; ++axis) from[axis] = int64_t(axis);
  if (to_c_order) std::swap(from, to);
  std::vector<int64_t> strides(axes);
  auto bytes = int64_t(array.width);
  for (size_t place = axes; place-- > 0; bytes *= lengths[to[place]]) strides[to[place]] = bytes;

  const auto copy = std::make_unique_for_overwrite<std::byte[]>(bytes);
  std::memcpy(copy.get(), reinterpret_cast<void*>(array.memory), bytes);
  StridedCopy fill{reinterpret_cast<uintptr_t>(copy.get()), array.memory, array.width};
  for (const int64_t axis : from) {
    fill.shape.push_back(lengths[axis]);
    fill.strides.push_back(strides[axis]);
  }
  fill();
}

}  // namespace

void Relayout::operator()() const {
  const Layout common = common_layout(proposals);
  if (common == local) return;
  permute(*this, to_common ? local : common, true);
  permute(*this, to_common ? common : local, false);
}

void StridedCopy::operator()() const {
  auto* const dense = reinterpret_cast<std::byte*>(staging);
  auto* const strided = reinterpret_cast<std::byte*>(array);
  std::vector<Axis> axes;
  auto bytes = int64_t(width);
  for (size_t axis = shape.size(); axis-- > 0; bytes *= shape[axis]) {
    if (shape[axis] == 1) continue;
    axes.push_back({shape[axis], bytes, strides.at(axis)});
    if (!to_array) std::swap(axes.back().from_stride, axes.back().to_stride);
  }
  if (bytes == 0) return;
  if (axes.empty()) axes.push_back({1, 0, 0});
  // The target is written in the order of its memory, since scattered writes cost more than reads.
  std::ranges::sort(axes, std::greater(),
                    [](const Axis& axis) { return std::abs(axis.to_stride); });
  if (!to_array) copy_axes(strided, dense, &axes.front(), &axes.back(), width);
  for (const size_t sign : sign_bytes) {
    for (size_t at = sign; at < size_t(bytes); at += width) dense[at] ^= std::byte{0x80};
  }
  if (to_array) copy_axes(dense, strided, &axes.front(), &axes.back(), width);
}

}  // namespace tutti::python
