// Describes each operation: its buffers, its expected result, its C call and its bus factor.
#pragma once

#include <tutti/tutti.h>

#include <cstddef>
#include <string_view>
#include <vector>

namespace tutti::perf {

// One rank's view of one operation.
struct CallShape {
  int rank, ranks, root;
  size_t count;  // the `count` argument of the C call
};

// A contiguous part of this rank's output, which comes from `source_offset` in the input of rank
// `source`. A reduction reads that offset in every rank's input. Offsets and counts are in
// elements.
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
  CallShape shape;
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
  bool needs_batch = false;  // the operation is a send and a receive that must run concurrently
  bool has_rounds = false;   // `call` posts a batch for each round but the last
  bool algbw_is_busbw = false;
  double (*bus_factor)(int ranks);
  Layout (*layout)(const CallShape&);
  tutti_status (*call)(const Call&, const tutti_options*, tutti_work**);
};

const Operation& find_operation(std::string_view name);

}  // namespace tutti::perf
