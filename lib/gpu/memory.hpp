// All the CUDA memory of one rank of one communicator. It is allocated in the rank's first call,
// before any kernel that could wait for that rank.
//
// The ranks of a communicator that are threads of one process are *siblings*. A sibling's kernel
// may be waiting already when the next makes its first call, and some calls of the driver would
// wait for it. So the first sibling pins memory for all, and the last one frees all.
#pragma once

#include "lib/control/context.hpp"
#include "lib/gpu/topology.hpp"

namespace tutti::device {

class Siblings;

class RankMemory {
 public:
  // The memory stays for as long as the result or that of a sibling is held. Any thread may drop
  // it, since that calls nothing of CUDA's.
  static std::shared_ptr<RankMemory> make(const Context& context, cuda::Gpu& gpu,
                                          bool is_replacement);
  // Frees the memory that nobody holds and that no other process maps. It may wait for the device.
  static void free_unused();

  RankMemory(Siblings& siblings, const Context& context, cuda::Gpu& its_gpu, bool is_replacement);
  RankMemory(const RankMemory&) = delete;
  ~RankMemory();

  [[nodiscard]] bool has_siblings() const;
  // Whether the peer is worth trying to map.
  [[nodiscard]] bool is_near(int peer) const {
    return card.may_map != 0 && hosts_[peer] == hosts_[rank];
  }
  [[nodiscard]] PoolLayout layout_of(const GpuCard& its, int peer) const {
    return {its.buffer_bytes, int(places.size()), host_places[peer], places[peer]};
  }
  // Returns where this rank's kernels find the peer's pool, or throws. It may wait for the device.
  Address map(const GpuCard& its);
  // Device memory that lasts as long as this object. It does not wait.
  Address allocate(size_t bytes);

  // How many blocks a launch may have, so that all kernels that wait for each other are resident.
  [[nodiscard]] uint32_t transfer_blocks() const;
  // `ranks_on_gpu` is 0 while that is not known.
  [[nodiscard]] uint32_t collective_blocks(int ranks_on_gpu) const;
  // Refuses a stream on which a sibling's collective is waiting for the next `calls` of this rank.
  void claim_stream(const cuda::StreamInfo& stream, size_t calls);

  cuda::Gpu& gpu;
  const int rank;
  // As of the first roster. A replacement maps nobody, so its place is never used again.
  std::vector<int> places;
  std::vector<int> host_places;
  GpuCard card;
  // For each graph, the event that follows its sends and receives. The launcher's mutex guards it.
  std::vector<std::pair<std::weak_ptr<void>, std::unique_ptr<cuda::Event>>> after_transfers;
  std::unique_ptr<cuda::Event> last_collective;
  std::optional<DeviceMemory> direct_queues;

  // These lie in pinned memory.
  cuda::Control* control = nullptr;
  std::span<std::byte> order_room;
  Address proxy_queues = 0;
  cuda::Route staging;  // The queue for sends and receives that go through the host.
  std::optional<PinnedHeap> heap;

 private:
  friend class Siblings;

  void find_places(const Roster& roster);
  void take_pinned(const Context& context);
  void make_pool();
  void make_direct_queues(const Context& context);

  Siblings& siblings_;
  std::vector<uint64_t> hosts_;
  int reserved_blocks_ = 0;  // For this rank and its siblings on the same GPU.
  Descriptor importers_;     // A process connects here before it maps the pool.
  Descriptor dma_buf_;

  // These are under the siblings' mutex.
  std::vector<Address> allocations_;
  std::vector<std::pair<Address, Descriptor>> imports_;
  cuda::StreamInfo stream_;
  uint64_t calls_ = 0;           // That are not captured.
  uint64_t captured_calls_ = 0;  // In the capture of `stream_`.
};

}  // namespace tutti::device
