// Keeps the view of a communicator that survives. It runs the agreement on the service thread, so
// a rank takes part while its caller computes, and it is where that meets the collective lane: a
// call commits only if this rank has not voted.
#pragma once

#include <atomic>
#include <mutex>
#include <set>

#include "lib/membership/lifelines.hpp"

namespace tutti {

class Member;

// Every message carries a view, and an agreement's leader talks to all members at once.
inline constexpr int max_surviving_ranks = 1024;

class Membership final : Agreement::World {
 public:
  using SharedView = std::shared_ptr<const View>;

  // If the standing's token is not in its view, this rank applies to be admitted.
  Membership(Service& service, Member& member, const SenderInfo& sender);

  // These may be called on any thread.

  // Waits a moment for the lifelines, so that a death straight after init is known for one.
  void connect();
  [[nodiscard]] SenderInfo sender() const;
  [[nodiscard]] uint32_t epoch() const { return epoch_; }
  [[nodiscard]] SharedView view() const;
  // The latest view that a call for newcomers has ended in, or null.
  [[nodiscard]] SharedView admission() const;
  // Those that hold this rank's lifelines and hear of its failure.
  [[nodiscard]] std::vector<int> neighbours() const;
  [[nodiscard]] bool is_dead(int rank) const;
  // Empty unless the rank is known to be dead; else whether it may have gone on without this one.
  [[nodiscard]] std::optional<bool> died_contesting(int rank) const;
  [[nodiscard]] bool has_candidates() const;
  void presume_dead(int rank);
  // Has no effect once `epoch` is over.
  void request_view_change(uint32_t epoch, std::optional<int> silent = {});
  // Leaves the last committed call to the neighbours.
  void leave();
  // Ends this rank's part as its death would, so that the others go on without it.
  void withdraw();
  // This rank goes on elsewhere without a member that may be alive, which must not take this rank's
  // end for a death.
  void contest_epoch();

  // These are the collective lane's.

  // The lane's epoch is ending, or has ended.
  [[nodiscard]] bool interrupted() const { return (calls_.load() & frozen) != 0; }
  bool commit(uint64_t call) {
    uint64_t before = (call - 1) * one_call;
    return calls_.compare_exchange_strong(before, call * one_call);
  }
  // Commits a call through a change of view, which takes in the applicants.
  void commit_and_admit(uint32_t epoch, const Progress& admitting);
  // The view to go on in, once there is one from `epoch` on.
  SharedView resume(uint32_t epoch);

  // These are the service thread's.

  // Comes first for every message. Returns whether the sender is a member that still counts.
  bool check_sender(int peer, const SenderInfo& theirs);
  PaxosReply answer(const PaxosRequest& motion);
  void serve_lifeline(const Request& request, FrameStream frames, const Key& session_key);

 private:
  class Ticker;

  // `calls_` is this bit, plus `one_call` for each call that is committed.
  static constexpr uint64_t frozen = 1;
  static constexpr uint64_t one_call = 2;

  void send(int to, const PaxosRequest& motion) override;
  VoterState freeze() override;
  void contest(uint32_t epoch) override { lifelines_.publish_contested(epoch); }
  void install(const View& view) override;
  void fence(Agreement::FenceCause why, const std::vector<int>& absent) override;

  void connect_lifelines(const std::shared_ptr<void>& until_tied = {});
  void tick(double time);
  void note_end(MemberId peer, const DeathRecord& death);
  void announce(const View& before, const View& after) const;
  void check(const View& view) const;
  void check(std::span<const Replacement> replacements) const;

  Service& service_;
  Member& member_;
  const MemberId own_;
  std::atomic<uint64_t> calls_ = 0;
  std::atomic<uint32_t> epoch_;

  mutable std::mutex mutex_;
  SharedView view_;
  SharedView admission_;
  bool has_voted_ = false;  // In the epoch of `view_`.
  Progress admitting_;
  std::vector<Replacement> candidates_;
  std::vector<std::pair<MemberId, DeathRecord>> dead_;

  // The service thread's.
  std::set<std::pair<int, uint64_t>> dialling_;  // The seats to which a lifeline is being tied.
  double tied_at_ = 0;
  Lifelines lifelines_;
  Agreement agreement_;
};

}  // namespace tutti
