// Fused calls in CUDA memory. A stream of the library's makes the tiles, in two slots by turns, and
// the caller's stream sums one while the next is made. In the direct mode the slots are registered,
// so that peers read them where they lie.
#include "fused/cuda/module.hpp"
#include "fused/cuda/product.hpp"

namespace tutti::fused::cuda {
namespace {

constexpr Appetite appetite{.efficient_rows = 1024, .overlaps_when_direct = true};

CUstream stream_of(const tutti_options& options) { return static_cast<CUstream>(options.stream); }

// An empty matrix may have any address.
const void* start_of(const auto& lines) {
  return lines.count * lines.length == 0 ? nullptr : lines.data;
}

// What is made in a context, and so must be destroyed there.
template <class T>
struct InContext {
  ~InContext() {
    if (!value) return;
    const ContextScope scope(context);
    value.reset();
  }

  CUcontext context = nullptr;
  std::optional<T> value;
};

struct Packed {
  Packed(const Matrix& b, CUstream stream) : matrix(copy_b(b, memory, Kernels(), stream)) {
    ready.record(stream);
  }

  Memory memory;
  Event ready;
  Matrix matrix;
};

struct GpuWeights : tutti_weights {
  GpuWeights(const Matrix& b, CUstream stream) : tutti_weights(b, TUTTI_MEMORY_CUDA) {
    packed.context = context_for({{"b", start_of(b)}}, stream, nullptr);
    const ContextScope scope(packed.context);
    packed.value.emplace(b, stream);
  }

  InContext<Packed> packed;
};

const Packed* packed_of(const Problem& problem) {
  const auto* weights = static_cast<const GpuWeights*>(problem.weights);
  return weights != nullptr ? &*weights->packed.value : nullptr;
}

// Some of a tile's strips, which one launch can take.
struct Run {
  size_t row, row_in_tile;
  uint32_t rows;
  Stack stack;
};

// The first ranks may have one row more than the others.
std::array<Run, 2> runs_of(const Problem& problem, const Tiling& tiling, size_t tile) {
  const size_t ranks = tiling.ranks(), longer = problem.m % ranks;
  const auto run = [&](size_t first, size_t count, size_t distance) {
    const Strip strip = tiling.strip(tile, first);
    return Run{strip.row,
               strip.row_in_tile,
               uint32_t(count * strip.rows),
               {uint32_t(strip.rows), uint32_t(distance)}};
  };
  return {run(0, longer, problem.m / ranks + 1), run(longer, ranks - longer, problem.m / ranks)};
}

class Pipeline {
 public:
  void run(Channel& channel, const Problem& problem, const Tiling& tiling) {
    CUstream callers = stream_of(problem.options);
    // The call before may be on another stream, and still use the memory.
    for (const Event& event : freed_) event.hold(callers);
    const Matrix b = operand_b(problem, callers);
    for (Event& event : freed_) event.record(callers);

    const size_t slot_size = tiling.rows(0) * problem.n;
    float* const memory = (tiling.direct() ? lent_slots_ : slots_)
                              .reserve<float>(std::min(tiling.tiles(), freed_.size()) * slot_size);
    for (size_t tile = 0; tile < tiling.tiles(); ++tile) {
      float* const slot = memory + tile % freed_.size() * slot_size;
      Event& freed = freed_[tile % freed_.size()];
      freed.hold(own_.get());
      multiply(problem, tiling, tile, b, slot);
      join(callers);

      const Strip own = tiling.strip(tile, channel.comm().rank());
      float* const sum = problem.place_of_sum(own.row_in_out, slot + own.row_in_tile * problem.n);
      channel.sum(tiling, tile, slot, sum, nullptr);
      if (!problem.sums_into_out()) deliver(problem, own, sum, callers);
      freed.record(callers);
    }
  }

  // Makes the stream wait for the products so far.
  void join(CUstream stream) {
    made_.record(own_.get());
    made_.hold(stream);
  }

 private:
  Matrix operand_b(const Problem& problem, CUstream stream) {
    if (const Packed* packed = packed_of(problem)) {
      packed->ready.hold(stream);
      return packed->matrix;
    }
    return serves_as_b(problem.b) ? problem.b : copy_b(problem.b, b_, kernels_, stream);
  }

  Matrix operand_a(const Problem& problem, const Tiling& tiling, size_t tile) {
    const Matrix& a = problem.a;
    if (tiling.tiles() == 1 && serves_as_a(a)) return a;
    const size_t k = padded_k(a.length, a.dtype), each = size_of(a.dtype);
    std::byte* const data = a_.reserve(tiling.rows(0) * k * each);
    for (const Run& run : runs_of(problem, tiling, tile)) {
      kernels_.launch(own_.get(), Copy{.rows = run.rows,
                                       .columns = uint32_t(k),
                                       .to = data + run.row_in_tile * k * each,
                                       .from = a.length > 0 ? a.line(run.row) : nullptr,
                                       .from_rows = run.rows,
                                       .from_columns = uint32_t(a.length),
                                       .row_step = a.stride,
                                       .column_step = 1,
                                       .element_size = uint32_t(each),
                                       .stack = run.stack});
    }
    return {data, tiling.rows(tile), k, k, a.dtype};
  }

  void multiply(const Problem& problem, const Tiling& tiling, size_t tile, const Matrix& b,
                float* slot) {
    const size_t n = problem.n, width = b.columns();
    if (tiling.rows(tile) * n == 0) return;
    float* const products = width == n ? slot : padded_.reserve<float>(tiling.rows(0) * width);
    multiplier_.multiply(operand_a(problem, tiling, tile), b, products, own_.get());

    const bool is_int8 = b.dtype == TUTTI_INT8;
    if (products == slot && !is_int8 && problem.bias_before == nullptr) return;
    for (const Run& run : runs_of(problem, tiling, tile)) {
      const float* row_scale = problem.row_scale != nullptr ? problem.row_scale + run.row : nullptr;
      kernels_.launch(own_.get(), Finish{.rows = run.rows,
                                         .columns = uint32_t(n),
                                         .to = slot + run.row_in_tile * n,
                                         .to_stride = n,
                                         .to_dtype = TUTTI_FLOAT32,
                                         .from = products + run.row_in_tile * width,
                                         .from_stride = width,
                                         .from_int32 = is_int8,
                                         .bias = problem.bias_before,
                                         .bias_dtype = problem.bias_dtype,
                                         .column_scale = problem.column_scale,
                                         .row_scale = row_scale,
                                         .stack = run.stack});
    }
  }

  void deliver(const Problem& problem, const Strip& own, const float* sum, CUstream stream) const {
    if (own.rows * problem.n == 0) return;
    kernels_.launch(stream, Finish{.rows = uint32_t(own.rows),
                                   .columns = uint32_t(problem.n),
                                   .to = problem.out.line(own.row_in_out),
                                   .to_stride = problem.out.stride,
                                   .to_dtype = problem.out.dtype,
                                   .from = sum,
                                   .from_stride = problem.n,
                                   .bias = problem.bias_after,
                                   .bias_dtype = problem.bias_dtype});
  }

  const Kernels kernels_;
  Multiplier multiplier_;
  Stream own_ = make_stream();
  Event made_;
  std::array<Event, 2> freed_;  // One for each slot.
  Memory a_, b_, padded_, slots_, lent_slots_{true};
};

class Gpu final : public Processor {
 public:
  explicit Gpu(Channel& channel) : channel_(channel) {}

  void admit(const Problem& problem) override {
    const Packed* packed = packed_of(problem);
    const bool has_columns = problem.n > 0;
    const void* bias = problem.bias_before != nullptr ? problem.bias_before : problem.bias_after;
    pipeline_.context =
        context_for({{"a", start_of(problem.a)},
                     {"b", start_of(packed != nullptr ? packed->matrix : problem.b)},
                     {"out", start_of(problem.out)},
                     {"bias", has_columns ? bias : nullptr},
                     {"row_scale", problem.m > 0 ? problem.row_scale : nullptr},
                     {"column_scale", has_columns ? problem.column_scale : nullptr}},
                    stream_of(problem.options), pipeline_.context);
  }

  void run(const Problem& problem) override {
    const Tiling tiling(problem, channel_.comm().size(), channel_.shares_memory(), appetite);
    channel_.begin(problem, tiling);
    const ContextScope scope(pipeline_.context);
    Pipeline& pipeline = pipeline_.value ? *pipeline_.value : pipeline_.value.emplace();
    try {
      pipeline.run(channel_, problem, tiling);
    } catch (const std::exception&) {
      // The caller may free the inputs in the order of its stream.
      pipeline.join(stream_of(problem.options));
      throw;
    }
  }

 private:
  Channel& channel_;
  InContext<Pipeline> pipeline_;
};

std::unique_ptr<Processor> make_gpu(Channel& channel) { return std::make_unique<Gpu>(channel); }

std::unique_ptr<tutti_weights> make_gpu_weights(const Matrix& b, const tutti_options& options) {
  return std::make_unique<GpuWeights>(b, stream_of(options));
}

}  // namespace
}  // namespace tutti::fused::cuda

const tutti::fused::cuda::Module tutti_fused_cuda{
    .make_processor = tutti::fused::cuda::make_gpu,
    .make_weights = tutti::fused::cuda::make_gpu_weights};
