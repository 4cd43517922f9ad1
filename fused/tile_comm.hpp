// The communicator on which tiles are summed. It is split from the caller's, so that tiles never
// interleave with the caller's collectives, and it fails when the caller's does, so that one abort
// releases a rank wherever it waits.
#pragma once

#include <tutti/tutti.hpp>

#include "fused/tiling.hpp"

namespace tutti::fused {

class TileComm {
 public:
  TileComm(tutti_comm* parent, const tutti_config* config);
  TileComm(const TileComm&) = delete;
  TileComm& operator=(const TileComm&) = delete;
  ~TileComm();

  [[nodiscard]] const Comm& comm() const { return comm_; }
  [[nodiscard]] bool shares_memory() const { return shares_memory_; }

  // Starts a call. All that the ranks must agree on goes into the label of each tile's collective.
  void begin(const Problem& problem, const Tiling& tiling);
  // Reduce-scatters one tile of float32 `products`. This rank's strip goes to `sum`, which may be
  // the strip itself. The call blocks if `work` is null, as in the C ABI.
  void sum(const Tiling& tiling, size_t tile, const float* products, float* sum, tutti_work** work);
  // Aborts this communicator unless it has failed already, since other ranks may be waiting for a
  // tile that will not come. Returns the error to report: the parent's, if that was the cause.
  Error fail(const Error& failure);

  // Throws a failure that no call has reported.
  void close();

 private:
  static void on_parent_failure(void* key, tutti_status status, const char* text) noexcept;
  void unregister();

  Comm comm_;
  bool shares_memory_;
  uintptr_t key_;
  std::optional<Error> parent_failure_;

  size_t columns_ = 0;
  tutti_options options_{};
  std::string label_;
  std::vector<const void*> strips_;
  std::vector<size_t> counts_;
};

}  // namespace tutti::fused
