// The links between the ranks of a simulated job. They are made on request and arrive late, each
// pair has a kind of its own, and one of them may fail.
#pragma once

#include <list>
#include <utility>

#include "lib/engine/executor.hpp"
#include "lib/os/byte_stream.hpp"
#include "tests/simulation/link.hpp"
#include "transports/shm/shm.hpp"

namespace tutti::simulation {

// What a link throws when it is made to fail.
struct InjectedFailure : Failure {
  InjectedFailure() : Failure(TUTTI_SYSTEM_ERROR, "a simulated link failed") {}
};

class Network {
 public:
  // One rank's links.
  class Node final : public PeerLinks {
   public:
    Node(Network& network, int rank)
        : network_(network), rank_(rank), ends_(network.size_ * network.channels_) {}

    Link* operator[](LinkId id) const override { return ends_[index_of(id)].link.get(); }
    [[nodiscard]] int peer_of(const Link& link) const override;
    void request(LinkId id) override;
    bool collect() override;

    // Lets the links see that their peers are gone, as they would after a sleep.
    void disarm();
    // Lets the peers over real links look again, since those links wake nobody.
    void wake_real_peers();
    // Whether a link still has a use for the caller's memory.
    [[nodiscard]] bool is_in_use() const;
    // Closes the link and has a new one made, unless the peer has asked for that already.
    void replace(int peer);
    // Closes all links, and any that are made later.
    void close();

    // Called before a link is collected. The link that it replaces must then be closed.
    std::function<void(int peer, bool is_replacement)> on_ready;

   private:
    friend class Network;

    struct End {
      LinkId id;
      int generation = 0;  // Counts the pair's links, from 1.
      Time arrives_at = 0;
      std::unique_ptr<ByteStream> stream;  // Of a real link.
      std::unique_ptr<Link> link;
      SimulatedLink* simulated = nullptr;
    };

    [[nodiscard]] int index_of(LinkId id) const { return id.channel * network_.size_ + id.peer; }

    Network& network_;
    const int rank_;
    std::deque<SharedWindow> windows_;  // By channel and kind.
    std::unique_ptr<Transport> shm_;
    std::vector<End> ends_;  // By channel and peer.
    std::list<End> arrivals_;
    bool is_closed_ = false;
  };

  // The links of collectives may share a window, and each link for sends and receives has its own.
  enum class Windows : uint8_t { shared, hidden, none };

  // With a `depth` above 1, each link has a backlog, and so no window.
  Network(World& world, int size, Windows windows, int channels = 1, int depth = 1);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  Node& operator[](int rank) { return nodes_[rank]; }
  // Closes all links. New ones can be made, as in the epoch after a loss.
  void reopen();
  // One kind of link becomes the real shared memory. No link may be closed while ranks run, since
  // a thread that withdraws a loan waits for its reader.
  void use_shared_memory() { uses_shared_memory_ = true; }
  // By the given call on any link from now, that link throws or is cut, or some rank dies. With
  // `repeats` most faults are cuts, and further ones follow.
  void plan_fault(uint64_t calls, bool repeats = false) {
    calls_to_fault_ = calls;
    faults_repeat_ = repeats;
  }

  [[nodiscard]] bool has_had_fault() const { return has_had_fault_; }
  // A rank that is to die now.
  std::optional<int> take_victim() { return std::exchange(victim_, std::nullopt); }

 private:
  void connect(int one, int other, int channel);
  void connect_shared_memory(std::array<Node::End, 2>& ends);
  int& generation(int one, int other, int channel = 0) {
    return generations_[(channel * size_ + std::min(one, other)) * size_ + std::max(one, other)];
  }
  void inject_fault(SimulatedLink& link);

  World& world_;
  const int size_;
  const Windows windows_;
  const int channels_;
  const int depth_;
  std::vector<Kind> kinds_;
  bool uses_shared_memory_ = false;
  std::shared_ptr<const Doorbell> doorbell_;  // Nobody sleeps, so it is never rung.
  std::vector<int> generations_;
  uint64_t calls_to_fault_ = 0;
  bool faults_repeat_ = false;
  bool has_had_fault_ = false;
  bool has_closings_ = false;
  std::optional<int> victim_;
  SimulatedLink::FaultHook fault_hook_;
  std::deque<Node> nodes_;
};

}  // namespace tutti::simulation
