// The kernels that a module may hold. A part of the stand-in that has more of them adds them here
// as the library is loaded.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace tutti::stand_in {

struct Grid {
  uint32_t columns, rows;
};

struct KernelSource {
  std::string_view name;
  unsigned threads;  // In a block.
  // Copies the argument into work for a stream.
  std::function<void()> (*prepare)(const void* argument, Grid grid);
  // Whether the name must occur in the module's image. If not, a test's image may be just the
  // magic.
  bool checks_image = false;
};

std::vector<KernelSource>& kernel_sources();

}  // namespace tutti::stand_in
