// Runs this rank's plan for a collective on host memory, tile by tile, in the order that
// algorithms/plan.hpp defines. A step is done whole or not at all.
#pragma once

#include "lib/host/method.hpp"
#include "lib/host/plan_cache.hpp"

namespace tutti {

// What the executor is waiting for.
struct WaitReason {
  enum class Kind : uint8_t { link, message, room, reading };

  Kind kind = Kind::link;
  int peer = -1;

  bool operator==(const WaitReason&) const = default;
};

// Its methods mean what those of Executor do.
class HostExecutor {
 public:
  HostExecutor(PeerLinks& links, Participants participants, const Settings& settings, int channel)
      : links_(links), channel_(channel), plan_cache_(std::move(participants), settings) {}

  void start(const Operation& operation, uint64_t signature, const Method& method);
  bool advance(Backoff* backoff);
  [[nodiscard]] bool moved() const { return moved_; }
  [[nodiscard]] LinkId awaited_link() const;
  [[nodiscard]] bool awaits_message(LinkId link) const {
    return link.channel == channel_ &&
           wait_reason_ == WaitReason{WaitReason::Kind::message, link.peer};
  }
  std::optional<LinkId> find_lost_link();

  // These three follow `start`, in a call that is not a single tile.

  [[nodiscard]] size_t tiles() const { return tiling_.tiles; }
  // Leaves all but this channel's share of the tiles to the others.
  void take_share(int channels);
  // Returns whether the plan has its links. From then on, `advance` uses nothing but those links
  // and the call's buffers.
  bool try_bind() { return prepared_->bound_plan->is_bound || bind(); }

  [[nodiscard]] const PreparedCall& prepared() const { return *prepared_; }
  [[nodiscard]] const PlanCache& plan_cache() const { return plan_cache_; }
  // For the simulation, which reports where a job hangs.
  [[nodiscard]] WaitReason wait_reason() const { return wait_reason_; }

 private:
  void prepare_tiles(const Method& method);
  bool bind();
  bool run_single_tile();
  bool run_tiles();
  void move_cursor(const BoundStep& step);
  bool stall(WaitReason reason);
  const StepPeer* flush();

  // A single tile has one segment in each step and no factor, and `Extent` 1 is compiled for that.
  template <size_t Extent>
  bool run_step(BoundStep& step, std::span<const Segment, Extent> segments, size_t count);
  template <size_t Extent>
  void produce(std::byte* out, const Segment& segment, BoundStep& step);
  void check(const Message& arrived, size_t size, int peer) const;
  bool fetch(BoundStep& step, std::byte* target);
  void send(std::span<const StepPeer> sends, std::span<const std::byte> bytes, Place from);

  [[nodiscard]] std::byte* address(const Segment& segment, Place place) const {
    return reinterpret_cast<std::byte*>(bases_[size_t(place)] + segment.offsets[size_t(place)]);
  }

  PeerLinks& links_;
  const int channel_;

  // These belong to the call.
  const Operation* operation_ = nullptr;
  const PreparedCall* prepared_ = nullptr;
  std::array<uintptr_t, 3> bases_{};  // By Place.
  uint64_t call_signature_ = 0;
  bool is_single_tile_ = false;
  bool streams_ = false;
  bool single_copy_ = false;
  // Unless the call is a single tile: its tiles, this channel's range of them, and those in a
  // group.
  Tiling tiling_;
  size_t first_tile_ = 0;
  size_t end_tile_ = 0;
  size_t depth_ = 1;

  // The cursor.
  size_t iteration_ = 0;
  size_t step_ = 0;
  size_t tile_in_group_ = 0;
  Backoff* backoff_ = nullptr;
  WaitReason wait_reason_;
  bool moved_ = false;

  // These belong to the current step.
  uint64_t signature_ = 0;
  bool has_segments_ = false;
  std::vector<Segment> segments_;
  size_t count_ = 0;

  std::vector<std::byte> scratch_;
  std::vector<std::byte> scaled_;  // A segment of the input times the factor.
  PlanCache plan_cache_;
};

}  // namespace tutti
