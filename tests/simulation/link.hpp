// A link that takes every liberty which tutti/transport.hpp allows, and that throws a Violation
// when its caller breaks that contract.
#pragma once

#include <tutti/transport.hpp>

#include <deque>
#include <functional>

#include "tests/simulation/world.hpp"

namespace tutti::simulation {

// The liberties that one simulated transport takes.
struct Kind {
  enum class Lends : uint8_t { nothing, sometimes, always };

  static Kind random(World& world);

  bool shares_window = false;
  bool hides_window = false;  // This breaks the contract, and shows what `window` is for.
  size_t depth = link_depth;
  size_t window_size = window_bytes;
  size_t inline_limit = 0;     // Shorter messages take no room in a window, and are not fetched.
  bool returns_block = false;  // From `send`, in place of the caller's bytes.
  Lends lends = Lends::nothing;
  bool needs_flush = false;  // Messages leave only in `flush`.
  bool stays_busy = false;   // Until the peer has released even a copied message, if not empty.
  bool fetches = false;
  Time latency = 1;
};

// Memory of a link's. It holds poison before it is written and after it is let go.
class Slab {
 public:
  explicit Slab(size_t size);
  explicit Slab(std::span<const std::byte> bytes);
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;
  ~Slab() { poison(); }

  [[nodiscard]] std::span<std::byte> bytes() const { return {memory_.get(), size_}; }
  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  void poison() const;

 private:
  std::unique_ptr<std::byte[]> memory_;
  size_t size_;
};

class SimulatedLink;

// The room that one rank's links of one kind share. It comes back in the order of sending.
struct SharedWindow : Window {
  // The room of one message, for all its readers.
  struct Claim {
    size_t size;
    int readers = 0;
    Time free_at = 0;
  };

  std::deque<std::shared_ptr<Claim>> claims;
  size_t used = 0;
  std::vector<SimulatedLink*> users;
  // Since the last `has_room`: the one copy that there was room for, and where it was said to lie.
  std::shared_ptr<Claim> latest_claim;
  std::shared_ptr<Slab> latest_slab;
  const std::byte* latest_data = nullptr;
};

struct InFlight {
  uint64_t signature;
  size_t size;
  std::shared_ptr<Slab> slab;       // For lent bytes, a copy that shows whether they change.
  const std::byte* lent = nullptr;  // The peer reads from here, as late as it can.
  std::shared_ptr<SharedWindow::Claim> claim;
  bool keeps_busy = false;  // Until it is freed.
  bool withdrawn = false;
  bool lost = false;
  Time arrives_at = never;
  Time freed_at = never;  // When the sender learns of its release.
};

// One direction of a link.
struct Pipe {
  std::deque<InFlight> messages;  // Those that the sender does not know to be released.
  size_t departed = 0;            // These two count from the front.
  size_t released = 0;
  Time last_arrival = 0;
  Time last_freed = 0;
};

// What the two ends of a link share.
struct Wire {
  std::array<int, 2> ranks;
  std::array<Pipe, 2> pipes;  // By sender.
  Time closed_at = never;
};

class SimulatedLink final : public Link {
 public:
  // Called at the start of each method that could fail. It may throw, or cut the link.
  using FaultHook = std::function<void(SimulatedLink&)>;

  SimulatedLink(World& world, const Kind& kind, SharedWindow& window, std::shared_ptr<Wire> wire,
                int side, const FaultHook& fault_hook);
  ~SimulatedLink() override;

  bool has_room(size_t size) override;

  const std::byte* send(uint64_t signature, std::span<const std::byte> bytes,
                        Lending lending) override;
  std::byte* reserve(size_t size) override;

  void flush() override;

  const Message* peek() override;
  const std::byte* fetch(std::byte* target) override;
  bool release() override;
  void arm(bool /*receiving*/, std::vector<pollfd>& /*entries*/) override {}
  void disarm(bool /*fired*/) override { notice_closing(); }

  // Closes both ends, as a reset does. Some of the last messages in each direction are lost.
  void cut();
  [[nodiscard]] bool is_broken() const { return wire_->closed_at != never; }
  [[nodiscard]] bool has_just_lent() const {
    return !out_.messages.empty() && out_.messages.back().lent != nullptr;
  }
  [[nodiscard]] bool is_fetching() const { return is_fetching_; }

 private:
  [[nodiscard]] const Link& find_blocker() const;
  void enter();
  void refresh();
  void notice_closing();
  void close_wire();
  void give_up_claims();
  void use_room(size_t size);
  [[nodiscard]] bool is_inline(size_t size) const { return size < kind_.inline_limit; }
  [[nodiscard]] bool is_in_window(size_t size) const {
    return kind_.shares_window && !is_inline(size);
  }
  bool window_has_room(size_t size);
  void claim_window(const std::shared_ptr<Slab>& slab, const std::byte* data);
  void post(InFlight sent);
  void depart();
  [[nodiscard]] Time later() const { return world_.now + world_.dice.below(kind_.latency); }
  [[nodiscard]] InFlight& incoming() const;

  World& world_;
  const Kind& kind_;
  SharedWindow& window_;
  const FaultHook& fault_hook_;
  std::shared_ptr<Wire> wire_;
  const int rank_;
  const int peer_;
  Pipe& out_;
  Pipe& in_;

  std::optional<size_t> room_;  // What `has_room` has promised.
  bool is_reserved_ = false;
  std::shared_ptr<Slab> slot_;      // From `reserve` to the next `has_room`.
  std::unique_ptr<Slab> returned_;  // From `send` to the next call.

  Message message_{};
  bool has_message_ = false;
  bool is_fetching_ = false;
  std::byte* target_ = nullptr;
  size_t missing_ = 0;
  std::unique_ptr<Slab> landing_;
  const std::byte* fetched_ = nullptr;
};

}  // namespace tutti::simulation
