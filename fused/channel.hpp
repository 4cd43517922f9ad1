// The communicator on which tiles are summed. It is split from the caller's, so that tiles never
// interleave with the caller's collectives, and it fails when the caller's does, so that one abort
// releases a rank wherever it waits.
#pragma once

#include <tutti/tutti.hpp>

#include "fused/tiling.hpp"

namespace tutti::fused {

class Channel {
 public:
  Channel(tutti_comm* parent, const tutti_config* config);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  [[nodiscard]] const Comm& comm() const { return comm_; }
  [[nodiscard]] bool shares_memory() const { return shares_memory_; }

  // Puts all that the ranks must agree on in the label of the call's tiles.
  void begin(const Problem& problem, const Tiling& tiling);
  // Sums each strip of a tile of float32 `products` on its owner. This rank's goes to `sum`, which
  // may be where the strip lies. It blocks if `work` is null, as the C ABI does.
  void sum(const Tiling& tiling, size_t tile, const float* products, float* sum, tutti_work** work);
  // The other ranks may be waiting for a tile that will not come, so this fails the channel, unless
  // the failure came from there. It gives the one to report.
  Error give_up(const Error& failure);

  // Throws a failure that no call has reported.
  void close();

 private:
  static void on_parent_failure(void* key, tutti_status status, const char* text) noexcept;
  void stop_following();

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
