// Runs this rank's plan for a collective on host memory, tile by tile, in the order that
// algorithms/plan.hpp defines. A step is done whole or not at all.
#pragma once

#include "lib/host/plan_cache.hpp"

namespace tutti {

// What the executor is waiting for.
struct WaitReason {
  enum class Kind : uint8_t { link, message, room, reading };

  Kind kind = Kind::link;
  int peer = -1;

  bool operator==(const WaitReason&) const = default;
};

class HostExecutor final : public Executor {
 public:
  HostExecutor(PeerLinks& links, Participants participants, const Settings& settings)
      : links_(links), plan_cache_(std::move(participants), settings) {}

  void start(const Operation& operation, uint64_t signature) override;
  bool advance(Backoff* backoff) override;
  [[nodiscard]] int awaited_peer() const override;
  [[nodiscard]] bool awaits_message(int peer) const override {
    return wait_reason_ == WaitReason{WaitReason::Kind::message, peer};
  }
  std::optional<int> find_lost_peer() override;

  // For the simulation, which reports what it has covered and where a job hangs.
  [[nodiscard]] const PreparedCall& prepared() const { return *prepared_; }
  [[nodiscard]] WaitReason wait_reason() const { return wait_reason_; }

 private:
  void prepare_tiles();
  bool bind();
  bool run_single_tile();
  bool run_tiles();
  bool stall(WaitReason reason);
  const StepPeer* flush();

  // A single tile has one segment in each step and no factor, and `Extent` 1 is compiled for that.
  template <size_t Extent>
  bool run_step(BoundStep& step, std::span<const Segment, Extent> segments, size_t count);
  template <size_t Extent>
  void produce(std::byte* out, const Segment& segment, BoundStep& step);
  [[noreturn]] void reject(const Message& arrived, int peer) const;
  bool fetch(BoundStep& step, std::byte* target);
  void send(std::span<const StepPeer> sends, std::span<const std::byte> bytes, Place from);

  [[nodiscard]] std::byte* address(const Segment& segment, Place place) const {
    return reinterpret_cast<std::byte*>(bases_[size_t(place)] + segment.offsets[size_t(place)]);
  }

  PeerLinks& links_;

  // These belong to the call.
  const Operation* operation_ = nullptr;
  const PreparedCall* prepared_ = nullptr;
  std::array<uintptr_t, 3> bases_{};  // By Place.
  uint64_t call_signature_ = 0;
  bool is_single_tile_ = false;
  bool streams_ = false;
  Tiling tiling_;  // Unless the call is a single tile.

  // The cursor.
  size_t iteration_ = 0;
  size_t step_ = 0;
  Backoff* backoff_ = nullptr;
  WaitReason wait_reason_;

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
