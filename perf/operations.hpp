// What sets the operations apart: their buffers, their right results, their calls and their
// traffic.
#pragma once

#include <tutti/tutti.h>

#include <cstddef>
#include <string_view>
#include <vector>

namespace tutti::perf {

// One rank's view of one operation.
struct Scene {
  int rank, ranks, root;
  size_t count;  // as the operation takes it
};

// A run of this rank's output, and where in which rank's input it comes from. A reduction's comes
// from that place in every rank's input. All are in elements.
struct Block {
  size_t offset, count;
  int source;
  size_t source_offset;
};

struct Layout {
  size_t in_count = 0;
  std::vector<Block> output;
  size_t in_offset = 0, out_offset = 0;  // within the one buffer of a call in place
};

// The arguments of one call.
struct Call {
  tutti_comm* comm;
  Scene scene;
  tutti_dtype dtype;
  tutti_op op;
  std::byte* in;
  std::byte* out;
  // For each of the output's blocks: its count, its place, and the same place in the input.
  std::vector<size_t> counts;
  std::vector<void*> outs;
  std::vector<const void*> ins;
};

struct Operation {
  std::string_view name;
  bool has_data = true;
  bool has_in_place = true;
  bool reduces = false;
  bool rooted = false;
  bool blocked = false;      // the size holds `count` elements for each rank
  bool needs_batch = false;  // its calls have to run at the same time
  double (*bus_factor)(int ranks);
  Layout (*layout)(const Scene&);
  tutti_status (*call)(const Call&, const tutti_options*, tutti_work**);
};

const Operation& find_operation(std::string_view name);

}  // namespace tutti::perf
