// Fused calls in CUDA memory. A stream of the library's makes the tiles, in two slots by turns, and
// the caller's stream sums one while the next is made.
#include "fused/cuda/in_context.hpp"
#include "fused/cuda/module.hpp"
#include "fused/cuda/ordering.hpp"
#include "fused/cuda/product.hpp"

namespace tutti::fused::cuda {
namespace {

constexpr size_t efficient_rows = 1024;

CUstream stream_of(const tutti_options& options) { return static_cast<CUstream>(options.stream); }

// An empty matrix may have any address.
const void* start_of(const auto& lines) {
  return lines.count * lines.length == 0 ? nullptr : lines.data;
}

struct Packed {
  Packed(CUcontext context, const Matrix& b, CUstream stream)
      : ready(context), matrix(copy_b(b, memory, Kernels::of(context), stream)) {
    ready.record(stream);
  }

  Memory memory;
  CudaEvent ready;
  Matrix matrix;
};

// A captured copy would be made in each replay, and not at all for the plain calls before it.
CUcontext context_for_weights(const Matrix& b, CUstream stream) {
  CUcontext context = context_for({{"b", start_of(b)}}, stream, nullptr);
  const ContextScope scope(context);
  if (tutti::cuda::capture_of(stream).id == 0) return context;
  throw Error(TUTTI_INVALID_ARGUMENT,
              "weights cannot be prepared on a stream that is being captured; prepare them before");
}

struct GpuWeights : tutti_weights {
  GpuWeights(const Matrix& b, CUstream stream)
      : tutti_weights(b, TUTTI_MEMORY_CUDA), packed(context_for_weights(b, stream), b, stream) {}

  InContext<Packed> packed;
};

const InContext<Packed>* packed_of(const Problem& problem) {
  const auto* weights = static_cast<const GpuWeights*>(problem.weights);
  return weights != nullptr ? &weights->packed : nullptr;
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
  explicit Pipeline(CUcontext context)
      : context_(context), kernels_(Kernels::of(context)), order_(context) {}

  // A graph that captures the call keeps `self`.
  void run(TileComm& tile_comm, const Problem& problem, const Tiling& tiling,
           std::shared_ptr<void> self) {
    CUstream callers = stream_of(problem.options);
    Branch& branch = order_.begin(callers, std::move(self));
    const Matrix b = operand_b(problem, callers);
    branch.fork(callers);
    try {
      run_tiles(tile_comm, problem, tiling, b, branch);
    } catch (const std::exception&) {
      // The caller may free the inputs in stream order, so its stream must wait for the products.
      // Nor could a capture end with a branch that is not joined.
      branch.join(callers);
      throw;
    }
    order_.end(callers);
  }

 private:
  void run_tiles(TileComm& tile_comm, const Problem& problem, const Tiling& tiling, const Matrix& b,
                 Branch& branch) {
    CUstream callers = stream_of(problem.options);
    const size_t slot_size = tiling.rows(0) * problem.n;
    auto* const memory = slots_.reserve<float>(std::min(tiling.tiles(), Branch::slots) * slot_size);
    for (size_t tile = 0; tile < tiling.tiles(); ++tile) {
      const size_t index = tile % Branch::slots;
      float* const slot = memory + index * slot_size;
      if (tile >= Branch::slots) branch.await_slot(index);
      multiply(problem, tiling, tile, b, slot, branch.stream().get());
      branch.join(callers);

      const Strip own = tiling.strip(tile, tile_comm.comm().rank());
      float* const sum = problem.place_of_sum(own.row_in_out, slot + own.row_in_tile * problem.n);
      tile_comm.sum(tiling, tile, slot, sum, nullptr);
      if (!problem.sums_into_out()) deliver(problem, own, sum, callers);
      branch.free_slot(index, callers);
    }
  }

  Matrix operand_b(const Problem& problem, CUstream stream) {
    if (const InContext<Packed>* packed = packed_of(problem)) return await(*packed, stream);
    return serves_as_b(problem.b) ? problem.b : copy_b(problem.b, b_, kernels_, stream);
  }

  // A capture cannot wait for an event from outside it, but a node of its graph can.
  Matrix await(const InContext<Packed>& packed, CUstream stream) const {
    if (tutti::cuda::capture_of(stream).id == 0) {
      packed->ready.block(stream);
    } else {
      CudaCapture(context_, stream, packed.share()).begin_collective(stream, packed->ready);
    }
    return packed->matrix;
  }

  Matrix operand_a(const Problem& problem, const Tiling& tiling, size_t tile, CUstream stream) {
    const Matrix& a = problem.a;
    if (tiling.tiles() == 1 && serves_as_a(a)) return a;
    const size_t k = padded_k(a.length, a.dtype), each = size_of(a.dtype);
    std::byte* const data = a_.reserve(tiling.rows(0) * k * each);
    for (const StripGroup& group : groups_of(problem, tiling, tile)) {
      kernels_.launch(stream, Copy{.rows = group.rows,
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
                float* slot, CUstream stream) {
    const size_t n = problem.n, width = b.columns();
    if (tiling.rows(tile) * n == 0) return;
    float* const products = width == n ? slot : padded_.reserve<float>(tiling.rows(0) * width);
    multiplier_.multiply(operand_a(problem, tiling, tile, stream), b, products, stream);

    const bool is_int8 = b.dtype == TUTTI_INT8;
    if (products == slot && !is_int8 && problem.bias_before == nullptr) return;
    for (const StripGroup& group : groups_of(problem, tiling, tile)) {
      const float* row_scale =
          problem.row_scale != nullptr ? problem.row_scale + group.row : nullptr;
      kernels_.launch(stream, Finish{.rows = group.rows,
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

  CUcontext context_;
  const Kernels& kernels_;
  Multiplier multiplier_;
  CallOrder order_;
  Memory a_, b_, padded_, slots_;
};

class GpuBackend final : public Backend {
 public:
  explicit GpuBackend(TileComm& tile_comm) : tile_comm_(tile_comm) {}

  void validate(const Problem& problem) override {
    const InContext<Packed>* packed = packed_of(problem);
    const bool has_columns = problem.n > 0;
    const void* bias = problem.bias_before != nullptr ? problem.bias_before : problem.bias_after;
    context_ = context_for({{"a", start_of(problem.a)},
                            {"b", start_of(packed != nullptr ? (*packed)->matrix : problem.b)},
                            {"out", start_of(problem.out)},
                            {"bias", has_columns ? bias : nullptr},
                            {"row_scale", problem.m > 0 ? problem.row_scale : nullptr},
                            {"column_scale", has_columns ? problem.column_scale : nullptr}},
                           stream_of(problem.options), context_);
  }

  // The mode has no effect, since the library itself decides how a GPU's tile travels.
  void run(const Problem& problem) override {
    const Tiling tiling(problem, tile_comm_.comm().size(), /*shares_memory=*/false, efficient_rows);
    tile_comm_.begin(problem, tiling);
    const ContextScope scope(context_);
    const InContext<Pipeline>& pipeline = pipeline_ ? *pipeline_ : pipeline_.emplace(context_);
    pipeline->run(tile_comm_, problem, tiling, pipeline.share());
  }

 private:
  TileComm& tile_comm_;
  CUcontext context_ = nullptr;
  std::optional<InContext<Pipeline>> pipeline_;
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
