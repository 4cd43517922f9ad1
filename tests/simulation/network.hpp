// The links between the ranks of a simulated job. They are made on request and arrive late, each
// pair has a kind of its own, and one of them may fail.
#pragma once

#include <utility>

#include "lib/engine/peer_links.hpp"
#include "tests/simulation/link.hpp"
#include "transports/descriptor.hpp"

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
    Node(Network& network, int rank) : network_(network), rank_(rank), ends_(network.size_) {}

    Link* operator[](int peer) const override {
      return ends_[peer].is_collected ? ends_[peer].link.get() : nullptr;
    }
    [[nodiscard]] int peer_of(const Link& link) const override;
    void request(int peer) override { network_.connect(rank_, peer); }
    bool collect() override;

    // Lets the links see that their peers are gone, as they would after a sleep.
    void disarm();
    // Lets the peers over real links look again, since those links wake nobody.
    void wake_real_peers();
    // Whether a link still has a use for the caller's memory.
    [[nodiscard]] bool is_in_use() const;
    // Closes all links, and any that are made later.
    void close();

   private:
    friend class Network;

    struct End {
      Descriptor socket;  // Of a real link.
      std::unique_ptr<Link> link;
      SimulatedLink* simulated = nullptr;
      bool is_made = false;
      bool is_collected = false;
      Time arrives_at = 0;
    };

    Network& network_;
    const int rank_;
    std::vector<Window> windows_;  // By kind.
    std::unique_ptr<Transport> shm_;
    std::vector<End> ends_;
    bool is_closed_ = false;
  };

  Network(World& world, int size, bool hides_windows);

  Node& operator[](int rank) { return nodes_[rank]; }
  // Closes all links. New ones can be made, as in the epoch after a loss.
  void reopen();
  // One kind of link becomes the real shared memory. No link may be closed while ranks run, since
  // a thread that withdraws a loan waits for its reader.
  void use_shared_memory() { uses_shared_memory_ = true; }
  // At the given call on any link from now, that link throws or is cut, or some rank dies.
  void plan_fault(uint64_t calls) { fuse_ = calls; }

  [[nodiscard]] bool has_had_fault() const { return has_had_fault_; }
  // A rank that is to die now.
  std::optional<int> take_victim() { return std::exchange(victim_, std::nullopt); }

 private:
  void connect(int one, int other);
  void connect_shared_memory(Node& one, Node& other);
  void strike(SimulatedLink& link);

  World& world_;
  const int size_;
  std::vector<Kind> kinds_;
  bool uses_shared_memory_ = false;
  uint64_t fuse_ = 0;
  bool has_had_fault_ = false;
  bool has_closings_ = false;
  std::optional<int> victim_;
  SimulatedLink::Hazard hazard_;
  std::deque<Node> nodes_;
};

}  // namespace tutti::simulation
