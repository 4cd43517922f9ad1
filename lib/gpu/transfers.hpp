// A communicator's sends and receives of CUDA memory. The point-to-point lane matches them like any
// others, so the other end may have either kind of memory. This gives each one's kernel a queue:
//
// - in the receiver's pool, if both streams reach their transfers in time and the sender has mapped
//   that pool. lib/engine/p2p/device_end.hpp has the protocol;
// - else in pinned memory. The host then sets a send aside in memory of its own size, so the stream
//   goes on without the peer, and gives a receive its data once that has all come.
//
// A queue is given only to a transfer that can then end with no further call, so none is held long.
//
// With TUTTI_WAIT_IN_KERNEL, a work's last launch also has a *hold*: a cell with no data, at which
// the kernel waits until each send has ended or streams.
#pragma once

#include "lib/communicator/communicator.hpp"
#include "lib/gpu/graph.hpp"
#include "lib/gpu/mapper.hpp"

namespace tutti::device {

class Transfers {
 public:
  // It stands for a hold among a batch's transfers.
  static constexpr Transfer hold{.waits_in_kernel = true};

  // The transfers of one launch.
  struct Batch {
    [[nodiscard]] cuda::TransferGate& gate() const {
      return *reinterpret_cast<cuda::TransferGate*>(block.get());
    }
    [[nodiscard]] cuda::TransferCell* cells() const {
      return reinterpret_cast<cuda::TransferCell*>(&gate() + 1);
    }

    // Lets the current run's kernel start.
    void open() {
      if (!is_open.exchange(true)) word(gate().go) = 1;
    }

    std::shared_ptr<Graph> graph;
    WorkHandle work;
    std::vector<const Transfer*> transfers;
    PinnedHeap::Block block;
    uint32_t blocks = 1;
    // Without a handle from which to learn of a failure, that is the communicator's.
    bool has_handle = false;
    // Its messages take their places among those of their tags when the stream reaches it, and not
    // at the call. So it is once there is a graph, whose replays the host learns of only then.
    bool is_placed_late = false;
    bool opens_at_once = false;              // Else only once its kernel has work.
    std::atomic<bool> is_open = false;       // The gate has been opened for the current run.
    std::atomic<bool> is_abandoned = false;  // Its kernel will never end.
  };

  struct Hooks {
    std::function<void()> wake;
    std::function<void()> add_part;
    // Ends such a part. The work is null for a replay and for a hold.
    std::function<void(Work*, const Failure*)> finish;
  };

  Transfers(Communicator& comm, RankMemory& memory, Mapper& mapper, Hooks hooks);
  ~Transfers();

  // Any thread may call these three. `add` comes before the launch, and fills the batch's block.
  void add(const std::shared_ptr<Batch>& batch);
  void abandon_all() { is_abandoned_ = true; }
  // Whether a plain call has made such a send, and the point-to-point lane does not have it yet.
  [[nodiscard]] bool has_unposted_send(int peer, uint64_t tag);

  // Only the lane's driver calls these. `cause` is the communicator's failure, if it has one.
  bool advance(const Failure* cause);
  [[nodiscard]] bool is_empty() const { return ends_.empty(); }
  // For a moment when no kernel runs: has the pools mapped to which sends could have streamed.
  void request_mappings();
  // No launch waits for the host from now on. Control::stop must be set.
  void open_gates();

 private:
  class End;

  struct Peer {
    int outgoing = 0;          // Sends that stream to it.
    bool has_queue = false;    // A receive from it holds its queue.
    bool is_unusable = false;  // Its pool cannot be mapped, or its stream was broken off.
  };

  std::list<End> ends_of(const std::shared_ptr<Batch>& batch);
  bool begin_runs();
  [[nodiscard]] bool has_undelivered_send(const Work& work);
  [[nodiscard]] bool may_stream(const Transfer& transfer);

  Communicator& comm_;
  RankMemory& memory_;
  Mapper& mapper_;
  const Hooks hooks_;
  std::atomic<bool> is_abandoned_ = false;
  std::atomic<bool> has_captured_ = false;

  // Only the driver touches these.
  std::list<End> ends_;
  std::list<std::shared_ptr<Batch>>
      batches_;                  // Those that a stream has yet to reach, or may again.
  const End* stager_ = nullptr;  // It holds the queue in pinned memory.

  // This also guards what an End shares with the point-to-point lane.
  std::mutex mutex_;
  std::list<End> added_ends_;
  std::list<std::shared_ptr<Batch>> added_batches_;
  std::multiset<std::pair<int, uint64_t>> unposted_sends_;  // Their peers and tags.
  std::map<int, Peer> peers_;
  std::map<int, GpuCard> unmapped_;
};

}  // namespace tutti::device
