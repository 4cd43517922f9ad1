// The caller's thread makes each tile in a slot of mapped memory. In the direct mode it then sums
// the tile itself. In the host-driven mode it posts the sum, which the communicator's progress
// thread advances, and goes on to the next slot.
#include "fused/cpu/cpu.hpp"

#include <cfenv>

#include "fused/cpu/lines.hpp"
#include "fused/cpu/product.hpp"
#include "fused/cpu/threads.hpp"
#include "fused/elements.hpp"

namespace tutti::fused {
namespace {

// Two slots would do if products and transfers kept an even pace.
constexpr size_t max_slots = 4;
constexpr size_t efficient_rows = 256;

struct CpuWeights : tutti_weights {
  explicit CpuWeights(const Matrix& b) : tutti_weights(b, TUTTI_MEMORY_HOST) {}
  Scratch storage;
  Operand packed;
};

// Rounds to nearest even, keeps denormals and traps on nothing, whatever the caller has set.
class StandardFloatMode {
 public:
  StandardFloatMode() {
    fegetmode(&callers_);
    fesetmode(FE_DFL_MODE);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;
  ~StandardFloatMode() { fesetmode(&callers_); }

 private:
  femode_t callers_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(TileComm& tile_comm)
      : tile_comm_(tile_comm),
        rank_(tile_comm.comm().rank()),
        threads_(cpus_per_rank(tile_comm.comm())) {}

  void run(const Problem& problem) override {
    const Tiling tiling(problem, tile_comm_.comm().size(), tile_comm_.shares_memory(),
                        efficient_rows);
    tile_comm_.begin(problem, tiling);
    const StandardFloatMode mode;
    const ThreadLimit limit(threads_);
    const Operand b = operand_b(problem, tiling);
    read_columns(problem);

    const size_t tiles = tiling.tiles();
    const size_t slots = tiling.direct() ? 1 : std::min(tiles, max_slots);
    // An int8 product has one extra row; see product.hpp.
    const size_t slot_size = (tiling.rows(0) + 1) * problem.n;
    float* const memory = slots_.reserve<float>(slots * slot_size);
    std::array<std::optional<Work>, max_slots> sums;
    for (size_t tile = 0; tile < tiles + slots; ++tile) {
      float* const slot = memory + tile % slots * slot_size;
      std::optional<Work>& sum = sums[tile % slots];
      if (sum) std::exchange(sum, std::nullopt)->wait();
      if (tile >= slots) deliver(problem, tiling.strip(tile - slots, rank_), slot);
      if (tile >= tiles) continue;

      const Strip own = tiling.strip(tile, rank_);
      float* const target =
          problem.place_of_sum(own.row_in_out, slot + own.row_in_tile * problem.n);
      // With a single rank, the product goes straight to where the sum belongs.
      float* const products = tiling.ranks() == 1 && b.matrix.dtype != TUTTI_INT8 ? target : slot;
      multiply(problem, tiling, tile, b, products);
      const bool overlaps = !tiling.direct() && tile + 1 < tiles;
      tutti_work* work = nullptr;
      tile_comm_.sum(tiling, tile, products, target, overlaps ? &work : nullptr);
      if (overlaps) sum.emplace(work);
    }
  }

 private:
  Operand operand_b(const Problem& problem, const Tiling& tiling) {
    if (problem.weights != nullptr) return static_cast<const CpuWeights*>(problem.weights)->packed;
    const Operand b = convert_b(problem.b, converted_b_);
    // oneDNN would pack an unpacked B again for each tile, which is cheap only for int8.
    const bool packs = tiling.tiles() > 2 && b.matrix.dtype != TUTTI_INT8;
    return packs ? pack_b(b, packed_b_) : b;
  }

  // Gives each column a bias and a scale, so that one loop serves with and without them.
  void read_columns(const Problem& problem) {
    const void* bias = problem.bias_before != nullptr ? problem.bias_before : problem.bias_after;
    const bool is_int8 = problem.a.dtype == TUTTI_INT8;
    if (bias == nullptr && !is_int8) return;
    for (std::vector<double>* each : {&bias_before_, &bias_after_})
      each->assign(problem.n, no_bias);
    std::vector<double>& given = problem.bias_before != nullptr ? bias_before_ : bias_after_;
    for (size_t column = 0; column < problem.n && bias != nullptr; ++column) {
      given[column] = bias_at(bias, problem.bias_dtype, column);
    }
    if (is_int8 && problem.column_scale == nullptr) ones_.resize(problem.n, 1);
  }

  // One product per strip reads B once per strip. One per tile must first copy the strips together.
  void multiply_strips(const Matrix& a, const Operand& b, const Tiling& tiling, size_t tile,
                       float* products) {
    const size_t n = b.matrix.columns(), height = tiling.strip(tile, 0).rows;
    const bool stacking_costs_more = height >= efficient_rows / 4 && n <= 8 * height;
    if (tiling.tiles() == 1 || !b.blocked || !serves_as_a(a, b) || !stacking_costs_more) {
      return multiplier_.multiply(convert_a(a, b, tiling, tile, converted_a_), b, products);
    }
    for (int rank = 0; rank < tiling.ranks(); ++rank) {
      const Strip strip = tiling.strip(tile, rank);
      multiplier_.multiply({a.line(strip.row), strip.rows, a.length, a.stride, a.dtype}, b,
                           products + strip.row_in_tile * n);
    }
  }

  void multiply(const Problem& problem, const Tiling& tiling, size_t tile, const Operand& b,
                float* products) {
    const size_t n = problem.n;
    if (n == 0) return;
    multiply_strips(problem.a, b, tiling, tile, products);
    const size_t rows = tiling.rows(tile);
    if (problem.a.dtype == TUTTI_INT8) {
      const float* columns = problem.column_scale != nullptr ? problem.column_scale : ones_.data();
      for (int rank = 0; rank < tiling.ranks(); ++rank) {
        const Strip strip = tiling.strip(tile, rank);
        for_lines(strip.rows, n, [&](size_t row) {
          scale_line(products + (strip.row_in_tile + row) * n, products + rows * n,
                     bias_before_.data(), columns,
                     problem.row_scale != nullptr ? problem.row_scale[strip.row + row] : 1, n);
        });
      }
    } else if (problem.bias_before != nullptr) {
      for_lines(rows, n,
                [&](size_t row) { add_bias_to_line(products + row * n, bias_before_.data(), n); });
    }
  }

  void deliver(const Problem& problem, const Strip& own, float* slot) const {
    const size_t n = problem.n;
    if (problem.sums_into_out() || n == 0) return;
    for_lines(own.rows, n, [&](size_t row) {
      float* const sum = slot + (own.row_in_tile + row) * n;
      if (problem.bias_after != nullptr) add_bias_to_line(sum, bias_after_.data(), n);
      narrow_line(sum, problem.out.line(own.row_in_out + row), problem.out.dtype, n);
    });
  }

  TileComm& tile_comm_;
  const int rank_;
  const int threads_;
  Multiplier multiplier_;
  Scratch converted_a_, converted_b_, packed_b_;
  MappedScratch slots_;
  std::vector<double> bias_before_, bias_after_;
  std::vector<float> ones_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu(TileComm& tile_comm) {
  return std::make_unique<CpuBackend>(tile_comm);
}

std::unique_ptr<tutti_weights> make_cpu_weights(const Matrix& b) {
  const StandardFloatMode mode;
  auto weights = std::make_unique<CpuWeights>(b);
  Scratch converted;
  weights->packed = pack_b(convert_b(b, converted), weights->storage);
  return weights;
}

}  // namespace tutti::fused
