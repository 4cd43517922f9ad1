// One rank's place in the failure plane of one communicator. It keeps the first cause of a failure
// and spreads it, tells any peer what this rank is doing, and says goodbye.
//
// Every exchange carries a report in each direction. Whoever reads one adopts the failure in it, or
// else compares its calls with their own.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>

#include "lib/control/connector.hpp"
#include "lib/control/reachability.hpp"
#include "lib/membership/membership.hpp"

namespace tutti {

class Member final : public Handler {
 public:
  using FailureCallback = std::function<void(const Failure&)>;

  // The service must outlive every use of the member but its destruction.
  // Only a replacement has a `sender` to begin with.
  Member(Service& service, Roster roster, Settings settings, const SenderInfo& sender = {});

  // The result stays valid, but a later call may give the cards of replacements.
  [[nodiscard]] const Roster& roster() const override { return *roster_; }
  [[nodiscard]] SenderInfo sender() const override;
  void on_open() override { reachability_.watch_for_stops(); }
  void on_silence_elsewhere() override { reachability_.on_silence_elsewhere(); }
  // Null unless the communicator survives.
  [[nodiscard]] Membership* membership() const { return membership_.get(); }
  [[nodiscard]] Cluster cluster_of(std::span<const int> ranks) const;
  [[nodiscard]] const Settings& settings() const { return settings_; }
  History& history() { return history_; }
  Connector& connector() { return connector_; }
  Reachability& reachability() { return reachability_; }
  // All ranks count a communicator's splits and shrinks alike, replacements too.
  [[nodiscard]] uint32_t splits() const { return splits_; }
  [[nodiscard]] uint32_t shrinks() const { return shrinks_; }
  uint32_t count_split() { return ++splits_; }
  void count_shrink() { ++shrinks_; }
  // Comes before the failure that a peer's silence causes, and spreads with it.
  void give_up_on(int peer);
  // Whether the others have done so with this rank, and may have ended or gone on for that reason.
  [[nodiscard]] bool was_given_up() const { return given_up_ == roster().rank; }
  void wake_lanes() const;
  // For reports: whom the current collective call is asleep for, or -1, and since when.
  void set_awaited(int peer, double since, bool blocks = false);
  // Likewise, the sends and receives that stand still; or else a destroy or a shrink.
  void set_waits(std::vector<Wait> waits);
  // In destroy: Report::envelopes for each peer. It is 0 for those that are not listed.
  void set_envelopes(std::map<int, int64_t> envelopes);
  [[nodiscard]] std::vector<Wait> waits() const;

  // Fails every rank. Only the first failure counts.
  void fail(const Failure& failure);
  // For a trouble of this rank's own. If the communicator survives, the others go on without it.
  void fail_here(const Failure& failure) override;
  // The others have gone on, or may have. Nothing that this rank says counts from now on.
  void fence(std::string_view cause);
  void refuse_if_fenced() const;
  // The cause is named before the peers find this rank silent. Descriptors in flight do not make it
  // silent, and wait for processes that may be slow to get a CPU.
  [[nodiscard]] double shortage_timeout(const SystemFailure& shortage) const override {
    return std::min(shortage.in_flight() ? 120 : settings_.silence, settings_.timeout) / 2;
  }
  [[nodiscard]] bool failed() const { return failed_.load(std::memory_order_acquire); }
  // The first cause. It first gives the news a moment to leave: a caller that gets an error is
  // likely to exit, and a peer that had not heard the cause would then blame this rank.
  Failure announced_failure();
  // Calls back when the communicator fails, or at once if it has.
  void on_failure(FailureCallback callback);

  // Exchanges reports with a peer. `then` runs on the service thread.
  void ask(int peer, Request request, double timeout, RpcClient::Callback then);
  // Gives up early, as if the peer were silent, if the communicator fails.
  RpcResult ask_and_wait(int peer, double timeout);
  // Returns when the service has read the requests that have reached this process.
  void catch_up();
  // Returns whether the communicator has failed, given the notices that come within `seconds`.
  bool await_failure(double seconds);
  // What the peer said if it left in good order. Its calls are compared once more, since this rank
  // may not have made them all by then.
  std::optional<Report> find_goodbye(int peer);
  // From now on this rank makes no call and receives nothing, and its reports say so.
  void begin_leaving();
  // Compares calls with the peers that this rank has exchanged data with, and tells them it leaves.
  void say_goodbye();
  // Afterwards the service does nothing more for this member.
  void close();

  // These are the service thread's.

  void serve(const Request& request, FrameStream frames, const Key& session_key) override;
  // A new epoch begins, in which the ranks `changed` have come or gone.
  void renew(const View& view, std::span<const int> changed);

 private:
  [[nodiscard]] Report report(int reader) const;
  [[nodiscard]] JoinReply welcome() const;
  bool check_sender(int peer, const SenderInfo& theirs);
  void absorb(int peer, const Report& theirs);
  void withdraw(const Failure& failure);
  void spread();
  void part_from(int peer);

  Service& service_;
  std::list<Roster> rosters_;
  std::atomic<const Roster*> roster_;
  const Settings settings_;
  std::atomic<bool> failed_ = false;
  History history_;
  RpcClient rpc_client_;
  Connector connector_;
  Reachability reachability_;
  std::unique_ptr<Membership> membership_;
  std::atomic<uint32_t> splits_ = 0;
  std::atomic<uint32_t> shrinks_ = 0;
  std::atomic<int> given_up_ = -1;
  std::atomic<bool> is_fenced_ = false;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Failure> failure_;
  std::optional<Failure> why_fenced_;
  std::vector<FailureCallback> callbacks_;
  int notices_ = 0;  // Peers that have yet to acknowledge the failure.
  double spread_until_ = 0;
  std::set<int> unparted_;  // Peers whose answer to the goodbye is awaited.
  bool leaving_ = false;
  int awaited_ = -1;
  double awaited_since_ = 0;
  bool awaited_blocks_ = false;
  std::vector<Wait> waits_;
  double waits_set_at_ = 0;
  std::optional<std::map<int, int64_t>> envelopes_;
  std::map<int, Report> goodbyes_;
};

}  // namespace tutti
