// Fused calls in CUDA memory. A stream of the library's makes the tiles, in two slots by turns, and
// the caller's stream sums one while the next is made. In the direct mode the slots are registered,
// so that peers read them where they lie.
#include "fused/cuda/module.hpp"
#include "fused/cuda/product.hpp"

namespace tutti::fused::cuda {
namespace {

constexpr TilingHints hints{.efficient_rows = 1024, .overlaps_when_direct = true};

CUstream stream_of(const tutti_options& options) { return static_cast<CUstream>(options.stream); }

// An empty matrix may have any address.
const void* start_of(const auto& lines) {
  return lines.count * lines.length == 0 ? nullptr : lines.data;
}

// An object that was created in a CUDA context, and so must be destroyed in it.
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

// Consecutive strips of a tile that have the same height, so that one launch can process them.
struct StripGroup {
  size_t row, row_in_tile;
  uint32_t rows;
  Stack stack;
};

// The first ranks may have one row more than the others.
std::array<StripGroup, 2> groups_of(const Problem& problem, const Tiling& tiling, size_t tile) {
  const size_t ranks = tiling.ranks(), longer = problem.m % ranks;
  const auto group = [&](size_t first, size_t count, size_t distance) {
    const Strip strip = tiling.strip(tile, first);
    return StripGroup{strip.row,
                      strip.row_in_tile,
                      uint32_t(count * strip.rows),
                      {uint32_t(strip.rows), uint32_t(distance)}};
  };
  return {group(0, longer, problem.m / ranks + 1),
          group(longer, ranks - longer, problem.m / ranks)};
}

class Pipeline {
 public:
  void run(TileComm& tile_comm, const Problem& problem, const Tiling& tiling) {
    CUstream callers = stream_of(problem.options);
    // The previous call may be on another stream, and may still be using the scratch memory.
    for (const Event& event : freed_) event.block(callers);
    const Matrix b = operand_b(problem, callers);
    for (Event& event : freed_) event.record(callers);

    const size_t slot_size = tiling.rows(0) * problem.n;
    float* const memory = (tiling.direct() ? registered_slots_ : slots_)
                              .reserve<float>(std::min(tiling.tiles(), freed_.size()) * slot_size);
    for (size_t tile = 0; tile < tiling.tiles(); ++tile) {
      float* const slot = memory + tile % freed_.size() * slot_size;
      Event& freed = freed_[tile % freed_.size()];
      freed.block(own_.get());
      multiply(problem, tiling, tile, b, slot);
      join(callers);

      const Strip own = tiling.strip(tile, tile_comm.comm().rank());
      float* const sum = problem.place_of_sum(own.row_in_out, slot + own.row_in_tile * problem.n);
      tile_comm.sum(tiling, tile, slot, sum, nullptr);
      if (!problem.sums_into_out()) deliver(problem, own, sum, callers);
      freed.record(callers);
    }
  }

  // Makes the stream wait for the products so far.
  void join(CUstream stream) {
    multiplied_.record(own_.get());
    multiplied_.block(stream);
  }

 private:
  Matrix operand_b(const Problem& problem, CUstream stream) {
    if (const Packed* packed = packed_of(problem)) {
      packed->ready.block(stream);
      return packed->matrix;
    }
    return serves_as_b(problem.b) ? problem.b : copy_b(problem.b, b_, kernels_, stream);
  }

  Matrix operand_a(const Problem& problem, const Tiling& tiling, size_t tile) {
    const Matrix& a = problem.a;
    if (tiling.tiles() == 1 && serves_as_a(a)) return a;
    const size_t k = padded_k(a.length, a.dtype), each = size_of(a.dtype);
    std::byte* const data = a_.reserve(tiling.rows(0) * k * each);
    for (const StripGroup& group : groups_of(problem, tiling, tile)) {
      kernels_.launch(own_.get(), Copy{.rows = group.rows,
                                       .columns = uint32_t(k),
                                       .to = data + group.row_in_tile * k * each,
                                       .from = a.length > 0 ? a.line(group.row) : nullptr,
                                       .from_rows = group.rows,
                                       .from_columns = uint32_t(a.length),
                                       .row_step = a.stride,
                                       .column_step = 1,
                                       .element_size = uint32_t(each),
                                       .stack = group.stack});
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
    for (const StripGroup& group : groups_of(problem, tiling, tile)) {
      const float* row_scale =
          problem.row_scale != nullptr ? problem.row_scale + group.row : nullptr;
      kernels_.launch(own_.get(), Finish{.rows = group.rows,
                                         .columns = uint32_t(n),
                                         .to = slot + group.row_in_tile * n,
                                         .to_stride = n,
                                         .to_dtype = TUTTI_FLOAT32,
                                         .from = products + group.row_in_tile * width,
                                         .from_stride = width,
                                         .from_int32 = is_int8,
                                         .bias = problem.bias_before,
                                         .bias_dtype = problem.bias_dtype,
                                         .column_scale = problem.column_scale,
                                         .row_scale = row_scale,
                                         .stack = group.stack});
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
  Event multiplied_;
  std::array<Event, 2> freed_;  // One for each slot.
  Memory a_, b_, padded_, slots_, registered_slots_{true};
};

class GpuBackend final : public Backend {
 public:
  explicit GpuBackend(TileComm& tile_comm) : tile_comm_(tile_comm) {}

  void validate(const Problem& problem) override {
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
    const Tiling tiling(problem, tile_comm_.comm().size(), tile_comm_.shares_memory(), hints);
    tile_comm_.begin(problem, tiling);
    const ContextScope scope(pipeline_.context);
    Pipeline& pipeline = pipeline_.value ? *pipeline_.value : pipeline_.value.emplace();
    try {
      pipeline.run(tile_comm_, problem, tiling);
    } catch (const std::exception&) {
      // The caller may free the inputs in stream order, so its stream must wait for the products.
      pipeline.join(stream_of(problem.options));
      throw;
    }
  }

 private:
  TileComm& tile_comm_;
  InContext<Pipeline> pipeline_;
};

std::unique_ptr<Backend> make_gpu(TileComm& tile_comm) {
  return std::make_unique<GpuBackend>(tile_comm);
}

std::unique_ptr<tutti_weights> make_gpu_weights(const Matrix& b, const tutti_options& options) {
  return std::make_unique<GpuWeights>(b, stream_of(options));
}

}  // namespace
}  // namespace tutti::fused::cuda

const tutti::fused::cuda::Module tutti_fused_cuda{
    .make_backend = tutti::fused::cuda::make_gpu,
    .make_weights = tutti::fused::cuda::make_gpu_weights};
