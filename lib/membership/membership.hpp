// Keeps the view of a communicator that survives. It runs the agreement on the service thread, so a
// rank takes part while its caller computes. The agreement and a lane of collectives meet in one
// atomic word: the lane commits a call only if the agreement has not frozen this rank.
#pragma once

#include "lib/control/endpoint.hpp"
#include "lib/membership/lifelines.hpp"

namespace tutti {

class Membership final : public MembershipProtocol, Agreement::World {
 public:
  using SharedView = std::shared_ptr<const View>;

  // A replacement gives its `sender`, and is a candidate until a view has its incarnation.
  Membership(Endpoint& endpoint, const SenderInfo& sender);

  // Any thread may call these.

  // Waits a moment for the lifelines, so that a death straight after init is recognised as one.
  void connect();
  [[nodiscard]] SenderInfo sender() const override { return {*view(), own_.incarnation}; }
  [[nodiscard]] std::vector<int> neighbours() const override;
  [[nodiscard]] uint32_t epoch() const { return epoch_; }
  [[nodiscard]] SharedView view() const;
  // The latest view that a call of tutti_comm_admit has ended in, or null.
  [[nodiscard]] SharedView admission() const;
  // Empty unless the rank is known to be dead.
  [[nodiscard]] std::optional<DeathRecord> death_of(int rank) const;
  [[nodiscard]] bool has_candidates() const;
  void presume_dead(int rank);
  // Fences this rank with no ballot, since the `silent` ranks outnumber those that it can reach.
  void concede(std::vector<int> silent);
  // Freezes the lane. It has no other effect once `epoch` is over.
  void request_view_change(uint32_t epoch, std::optional<int> silent = {},
                           Traffic lane = Traffic::collective);
  // Tells the neighbours this rank's last committed call, before it ends.
  void publish_committed();
  // For a shrink that leaves out a member which may be alive. That member must not take this rank's
  // end for a plain death.
  void contest_epoch();

  // Only the two lanes of collectives call these.

  // Whether the lane's epoch is ending, or has ended.
  [[nodiscard]] bool is_frozen(Traffic lane) const {
    return (calls_[index_of(lane)] & frozen) != 0;
  }
  bool commit(Traffic lane, uint64_t call) {
    uint64_t before = (call - 1) * one_call;
    return calls_[index_of(lane)].compare_exchange_strong(before, call * one_call);
  }
  // Commits a call through a change of view, which takes in the candidates.
  void commit_and_admit(uint32_t epoch, const Progress& admitting);
  // The view to go on in, or null until there is one from `epoch` on.
  SharedView resume(Traffic lane, uint32_t epoch);

 private:
  // Each of `calls_` is this bit, plus `one_call` for each call that is committed.
  static constexpr uint64_t frozen = 1;
  static constexpr uint64_t one_call = 2;

  bool check_sender(int peer, const SenderInfo& theirs) override;
  Bytes answer(const Bytes& payload) override;
  void serve_lifeline(const Request& request, Incoming incoming) override;

  void send(int to, const PaxosRequest& request) override;
  VoterState freeze() override;
  void contest(uint32_t epoch) override { lifelines_.publish_contested(epoch); }
  void install(const View& view) override;
  void fence(Agreement::FenceCause why, const std::vector<int>& absent) override;

  static size_t index_of(Traffic lane) { return lane == Traffic::gpu ? 1 : 0; }
  // Returns what the lanes have committed.
  Progress freeze_lanes();
  void post(std::function<void()> body) { context_.service.post(endpoint_, std::move(body)); }
  void take_in(const View& view);
  void log_change(const View& before, const View& after) const;
  void connect_lifelines(bool is_late = true);
  void on_death(MemberId peer, const DeathRecord& death);
  void validate(const View& view) const;
  void validate(std::span<const Replacement> replacements) const;

  Endpoint& endpoint_;
  Context& context_;
  const MemberId own_;
  std::array<std::atomic<uint64_t>, 2> calls_{};
  std::atomic<uint32_t> epoch_;

  mutable std::mutex mutex_;
  SharedView view_;
  SharedView admission_;
  bool has_promised_ = false;  // In the epoch of `view_`.
  Progress admitting_;
  std::vector<Replacement> candidates_;
  std::vector<std::pair<MemberId, DeathRecord>> dead_;
  std::set<MemberId> dialling_;  // The neighbours whose lifelines are being connected.

  // Only the service thread touches these.
  Lifelines lifelines_;
  Agreement agreement_;
};

}  // namespace tutti
