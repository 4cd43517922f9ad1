#include "fused/tile_comm.hpp"

#include <fmt/compile.h>

#include <map>
#include <mutex>

namespace tutti::fused {
namespace {

// An abort callback cannot be removed and may outlive its TileComm, so it gets a key in this table.
struct Registry {
  std::mutex mutex;
  std::map<uintptr_t, TileComm*> tile_comms;
  uintptr_t next_key = 0;
};

// Never destroyed, since the library's threads outlive static objects.
Registry& registry() {
  static auto* const all = new Registry;
  return *all;
}

Comm split_whole(tutti_comm* parent, const tutti_config* config) {
  tutti_comm* part = nullptr;
  throw_if_failed(tutti_comm_split(parent, 0, 0, config, &part));
  Comm whole(part);
  if (whole.size() == tutti_comm_size(parent)) return whole;
  throw Error(TUTTI_PEER_LOST,
              "a fused product needs all the ranks, and some are lost; admit others, or shrink");
}

// Survival is off, since after a loss the tiles of one call would be sums over different ranks.
Comm split_for_tiles(tutti_comm* parent, const tutti_config* config) {
  Config no_survival;
  no_survival.set("survive", "0");
  if (config == nullptr) return split_whole(parent, no_survival.get());
  return split_whole(split_whole(parent, config).get(), no_survival.get());
}

}  // namespace

TileComm::TileComm(tutti_comm* parent, const tutti_config* config)
    : comm_(split_for_tiles(parent, config)), strips_(comm_.size()), counts_(comm_.size()) {
  int shares = 0;
  throw_if_failed(tutti_comm_shares_memory(comm_.get(), &shares));
  shares_memory_ = shares != 0;
  {
    const std::lock_guard lock(registry().mutex);
    key_ = registry().next_key++;
    registry().tile_comms[key_] = this;
  }
  const tutti_status status =
      tutti_comm_on_abort(parent, on_parent_failure, reinterpret_cast<void*>(key_));
  if (status != TUTTI_OK) unregister();
  throw_if_failed(status);
}

TileComm::~TileComm() { unregister(); }

void TileComm::close() {
  unregister();
  comm_.destroy();
}

void TileComm::unregister() {
  const std::lock_guard lock(registry().mutex);
  registry().tile_comms.erase(key_);
}

void TileComm::on_parent_failure(void* key, tutti_status status, const char* text) noexcept {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().tile_comms.find(reinterpret_cast<uintptr_t>(key));
  if (found == registry().tile_comms.end()) return;
  found->second->parent_failure_.emplace(status, text, tutti_last_error_rank());
  tutti_comm_abort(found->second->comm_.get(), text);
}

void TileComm::begin(const Problem& problem, const Tiling& tiling) {
  // A failed communicator refuses the barrier at once, with the usual error, before any product.
  if (tutti_comm_status(comm_.get()) != TUTTI_OK) comm_.barrier();

  const std::string_view given = problem.options.label != nullptr ? problem.options.label : "";
  label_.resize(2 * TUTTI_LABEL_MAX);
  const char* end = fmt::format_to(
      label_.data(), FMT_COMPILE("matmul_reduce_scatter({} x {}, {} to {}, {}{}, tiles {}){}{}"),
      problem.m, problem.n, name_of(problem.a.dtype), name_of(problem.out.dtype),
      problem.bias_after != nullptr ? "bias, " : "", tiling.direct() ? "direct" : "host",
      tiling.tiles(), given.empty() ? "" : " ", given);
  label_.resize(end - label_.data());
  if (label_.size() > TUTTI_LABEL_MAX) {
    // The hash makes the ranks agree on the part of the label that is cut off.
    label_ = fmt::format("{}... {:016x}", label_.substr(0, TUTTI_LABEL_MAX - 20),
                         std::hash<std::string>()(label_));
  }
  columns_ = problem.n;
  options_ = problem.options;
  options_.label = label_.c_str();
}

void TileComm::sum(const Tiling& tiling, size_t tile, const float* products, float* sum,
                   tutti_work** work) {
  for (size_t rank = 0; rank < strips_.size(); ++rank) {
    const Strip strip = tiling.strip(tile, rank);
    strips_[rank] = products + strip.row_in_tile * columns_;
    counts_[rank] = strip.rows * columns_;
  }
  throw_if_failed(tutti_reduce_scatterv(comm_.get(), strips_.data(), counts_.data(), sum,
                                        counts_[comm_.rank()], TUTTI_FLOAT32, TUTTI_SUM, &options_,
                                        work));
}

Error TileComm::fail(const Error& failure) {
  if (tutti_comm_status(comm_.get()) == TUTTI_OK) tutti_comm_abort(comm_.get(), failure.what());
  if (failure.status() != TUTTI_ABORTED) return failure;
  const std::lock_guard lock(registry().mutex);
  if (!parent_failure_) return failure;

  const std::string prefix = failure.is_earlier() ? "failed earlier: " : "";
  return {parent_failure_->status(), prefix + parent_failure_->what(), parent_failure_->rank(),
          failure.is_earlier()};
}

}  // namespace tutti::fused
