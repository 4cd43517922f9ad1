// One fused call with every rank's inputs, and its result worked out in double precision.
// A test makes its samples before it starts the ranks, which only call and compare.
#pragma once

#include <tutti/fused.h>

#include "tests/support/buffer.hpp"
#include "tests/support/dice.hpp"
#include "tests/support/job.hpp"

namespace tutti::testing {

struct CallSpec {
  size_t m, k, n;
  tutti_dtype dtype = TUTTI_FLOAT32;
  tutti_dtype out_dtype = TUTTI_FLOAT32;
  int int8_limit = 128;  // Floats lie in [-1, 1), and int8 from minus this to below it.
  size_t k_step = 0;     // Each rank's k is this much more than that of the one before.
  bool row_scale = false;
  bool column_scale = false;
  std::optional<tutti_dtype> bias;
  tutti_bias_place bias_place = TUTTI_BIAS_AFTER_SUM;
};

// Choices that must not change the result of a call.
struct CallVariant {
  tutti_fused_mode mode = TUTTI_FUSED_AUTO;
  size_t tiles = 0;
  size_t padding = 0;  // Elements between rows.
  bool transposed = false;
  bool prepared = false;
};

struct Inputs {
  size_t k;
  std::vector<double> a, b, bias, row_scale, column_scale;
};

struct Sample {
  // Draws the inputs.
  Sample(const CallSpec& of, int ranks, uint64_t seed);
  // Rounds the inputs to their types, and works out the rest. Call it again after changing them.
  void solve();

  CallSpec spec;
  std::vector<Inputs> inputs;
  std::vector<double> expected;
  // What float32 sums and one rounding to the output's type can account for.
  std::vector<double> tolerance;
};

CallSpec random_spec(Dice& dice);
CallVariant random_variant(Dice& dice);
// For 8 ranks, with the tolerance that users of Ascend's call ask for, wherever that is tighter.
Sample within_a_twentieth(const CallSpec& spec);
// Products of -128 and 127 that a float32 cannot hold, less an int32 bias that leaves a small
// number, which must then be exact.
Sample extreme_sample(size_t m, size_t k, size_t n, int ranks, int a_near, int b_near);

// Where a call's buffers lie. The base class gives host memory that ends at an unreadable page.
class BufferSpace {
 public:
  virtual ~BufferSpace() = default;
  virtual tutti_options options() { return {.struct_size = sizeof(tutti_options)}; }
  // The copy lasts until `clear`.
  virtual void* put(const Bytes& bytes);
  virtual Bytes get(const void* data, size_t size);
  virtual void clear() { buffers_.clear(); }

 private:
  std::vector<Buffer> buffers_;
};

using FusedPointer = std::unique_ptr<tutti_fused, decltype(&tutti_fused_destroy)>;
FusedPointer make_fused(const Rank& me);

// Makes the call on this rank, checks every byte of the output, and returns the output.
Bytes check_sample(const Rank& me, tutti_fused* fused, const Sample& sample,
                   const CallVariant& variant, BufferSpace&& space = {});

}  // namespace tutti::testing
