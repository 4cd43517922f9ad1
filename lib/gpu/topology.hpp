// What the ranks of a communicator agree about their GPUs at set-up, and the links that follow from
// it. All of it is arithmetic: a link is carved from memory that is there already.
#pragma once

#include "algorithms/cluster.hpp"
#include "lib/gpu/pinned.hpp"

namespace tutti::device {

// What a rank tells the others about its GPU and its memory. It travels as it lies in memory.
struct GpuCard {
  uint64_t nonce = 0;  // Its low half is the stamp in the pool.
  uint64_t process = 0;
  std::array<char, 16> uuid{};
  cuda::IpcHandle handle{};
  Address pool = 0;
  uint64_t buffer_bytes = 0;  // The setting cuda_buffer.
  uint64_t proxy_bytes = 0;   // Of pinned memory, for the queues of its proxy.
  uint16_t may_map = 0;
  uint16_t has_handle = 0;
  uint32_t has_gpudirect = 0;
  uint64_t host_places = 0;  // For which its pool is laid out.
};

// Where things lie in a rank's pool. The ranks of its host have a *place*, counted from 0, and each
// other place has memory of its own here, whatever happens later. So a rank that is lost can write
// nowhere else.
class PoolLayout {
 public:
  PoolLayout(size_t buffer_bytes, int ranks, int places, int own_place);

  static constexpr size_t stamp = round_up(sizeof(cuda::State), 128);
  static constexpr size_t credit_bytes = cuda::max_channels * cuda::credit_stride;
  static size_t probed_word(int place) { return stamp + (1 + place) * sizeof(uint64_t); }
  // The queue for that place's sends.
  [[nodiscard]] size_t transfer_queue(int place) const {
    return transfer_queues_ + index_of(place) * transfer_queue_bytes(transfer_slot_bytes);
  }
  static size_t transfer_queue_bytes(size_t slot_bytes) {
    return sizeof(cuda::TransferWords) + cuda::transfer_slots * slot_bytes;
  }

  // From `counts(0)` to `scratch`, all must be zero when the links are new.
  [[nodiscard]] size_t counts(int rank) const {
    return counts_ + size_t(rank) * cuda::max_channels * sizeof(cuda::Counts);
  }
  // The credits from that place, and then the queues of its messages.
  [[nodiscard]] size_t inbox(int place) const {
    return inboxes_ + index_of(place) * (credit_bytes + queue_bytes);
  }

  uint32_t transfer_slot_bytes;
  size_t queue_bytes;  // For all channels of one link, and also for the scratch.
  size_t scratch;
  uint32_t max_ports;
  size_t ports;
  size_t bytes;

 private:
  [[nodiscard]] size_t index_of(int place) const { return place - (place > own_place_ ? 1 : 0); }

  int own_place_;
  size_t transfer_queues_;
  size_t counts_;
  size_t inboxes_;
};

// The pinned memory that a rank's proxy should have. It is little if no link is expected to need
// it.
size_t proxy_bytes_for(size_t buffer_bytes, int ranks, bool all_may_map);

// What set-up has found. Lists are by rank, and have entries for lost ranks too.
struct Findings {
  // Whether two processes share a GPU somewhere.
  [[nodiscard]] bool takes_turns() const;
  int own_rank = 0;
  std::vector<int> ranks;  // Those that take part.
  Cluster hosts;           // The cluster of `ranks` for calls on host memory.
  std::vector<GpuCard> cards;
  std::vector<int> places;       // Each rank's place on its host,
  std::vector<int> host_places;  // and how many that host has.
  // Whether one rank reaches another's device memory: by a mapping if they share a host and both
  // may map, and else by a NIC.
  std::function<bool(int from, int to)> reaches;
  std::vector<Address> pools;  // As this rank's kernels see them, or 0.
  Address proxy_queues = 0;
  Address direct_queues = 0;
};

struct Topology {
  explicit Topology(const Findings& findings);

  int own_rank;
  std::vector<int> ranks;
  // Ranks that all map each other are one of its hosts.
  Cluster cluster;
  cuda::Geometry geometry;
  bool spans_hosts = false;
  bool takes_turns;
  // The rest is this rank's own.
  int ranks_on_gpu = 0;
  bool has_proxied_links = false;
  bool has_lending_links = false;
  std::vector<cuda::LinkEnd> links;  // By rank.
  Address scratch = 0;
  Address ports = 0;
  uint32_t max_ports = 0;
};

}  // namespace tutti::device
