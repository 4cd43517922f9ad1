// The thread that calls CUDA in the background: it maps peers' pools, tries each mapping with real
// bytes, and looks for the device's sticky errors. The proxy cannot do that. Such a call may wait
// for a kernel, or for a caller in cudaFree that waits for one, and the kernel waits for the proxy.
#pragma once

#include <deque>

#include "lib/gpu/memory.hpp"

namespace tutti::device {

class Mapper {
 public:
  // All three run on the mapper's thread.
  struct Hooks {
    std::function<void()> on_mapped;
    std::function<bool()> has_kernels;
    std::function<void(const Failure&)> on_error;  // Nothing on the device will ever end.
  };

  Mapper(RankMemory& memory, const Settings& settings, Hooks hooks);
  Mapper(const Mapper&) = delete;
  ~Mapper() { stop(); }
  // No hook runs after this.
  void stop();

  // Any thread may call these. It does no harm to ask again.
  void request(const GpuCard& card, int peer);
  // The pool's address, 0 if it cannot be mapped, or nothing while that is not known.
  [[nodiscard]] std::optional<Address> find(const GpuCard& card) const;
  // Warns that data goes through the host, once for the communicator.
  void warn(int peer, std::string_view why);

 private:
  void run();
  Address map(const GpuCard& card, int peer);

  RankMemory& memory_;
  const int verbosity_;
  const Hooks hooks_;
  const PinnedHeap::Block answers_;
  std::atomic<bool> has_warned_ = false;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<GpuCard, int>> requests_;
  std::map<uint64_t, std::optional<Address>> pools_;  // By the card's nonce.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tutti::device
