// One rank's end of the control protocol for one communicator: it serves the peers' requests and
// sends its own. Both directions of every exchange carry a Report. The reader adopts the failure in
// the report, or else compares the two call histories. That is how failures spread, and how
// mismatches are found.
#pragma once

#include "lib/control/connector.hpp"
#include "lib/control/failure_state.hpp"
#include "lib/control/reachability.hpp"

namespace tutti {

// What the endpoint needs from lib/membership, in a communicator that survives.
class MembershipProtocol {
 public:
  virtual ~MembershipProtocol() = default;
  [[nodiscard]] virtual SenderInfo sender() const = 0;
  // The ranks that hold this rank's lifelines and hear of its failure.
  [[nodiscard]] virtual std::vector<int> neighbours() const = 0;
  // The rest run on the service thread. The first sees every message, and returns whether its
  // sender is still a member.
  virtual bool check_sender(int peer, const SenderInfo& theirs) = 0;
  virtual Bytes answer(const Bytes& payload) = 0;
  virtual void serve_lifeline(const Request& request, Incoming incoming) = 0;
};

// An exchange of reports with one peer, for a thread other than the service thread.
struct Ping {
  double sent_at = now();
  std::atomic<bool> is_done = false;  // Set after `result`, and followed by Context::notifier.
  RpcResult result;
  // Set if it will never be done, since the service has met an error in it, or has been closed.
  std::atomic<bool> is_dropped = false;
};

class Endpoint final : public Handler {
 public:
  Endpoint(Context& its_context, FailureState& its_failure);

  // Sends a request with this rank's report. `then` runs on the service thread.
  void call(int peer, Request request, double timeout, RpcClient::Callback then);
  std::shared_ptr<const Ping> ping(int peer, double timeout, Purpose purpose = Purpose::exchange);
  // Returns early, as if the peer were silent, if the communicator fails.
  RpcResult ping_and_wait(int peer, double timeout);
  // Returns when the service thread has served the requests that have reached this process.
  void catch_up();
  // How long to wait for the peers to acknowledge a request before this rank may exit.
  [[nodiscard]] double notice_seconds(const std::vector<int>& peers) const;
  // Returns whether the communicator has failed, given the reports that come within `seconds`.
  bool await_failure(double seconds);

  // From now on this rank makes no call and receives nothing, and its reports say so.
  void begin_leaving() { is_leaving_ = true; }
  // Exchanges a last report with each peer that this rank has a link to.
  void say_goodbye();
  // The last report of a peer that has destroyed the communicator. The histories are compared
  // again, since this rank may have made more calls since the report came.
  std::optional<Report> find_goodbye(int peer);

  // Only on the service thread. In the new epoch, the ranks in `changed` have come or gone.
  void on_new_epoch(uint32_t epoch, std::span<const int> changed);

  [[nodiscard]] const Roster& roster() const override { return context.roster(); }
  [[nodiscard]] SenderInfo sender() const override;
  void serve(const Request& request, Incoming incoming) override;
  void on_error(const Failure& error) override { failure.set_local(error); }
  void on_silence_elsewhere() override { reachability.on_silence_elsewhere(); }
  // A shortage must be reported before the peers find this rank silent. Descriptors in flight do
  // not make a rank silent, and wait for other processes that may be slow to get a CPU.
  [[nodiscard]] double shortage_timeout(const SystemFailure& shortage) const override {
    const Settings& settings = context.settings;
    return std::min(shortage.in_flight() ? 120 : settings.silence, settings.timeout) / 2;
  }

  Context& context;
  FailureState& failure;
  RpcClient rpc_client{context.service, *this};
  Connector connector{context, *this, rpc_client};
  Reachability reachability{context, *this};
  MembershipProtocol* membership = nullptr;

 private:
  [[nodiscard]] Report report(int reader) const;
  bool check_sender(int peer, const SenderInfo& theirs);
  void read_report(int peer, const Report& theirs);
  void announce_failure();

  std::atomic<bool> is_leaving_ = false;
  std::mutex mutex_;
  std::map<int, Report> goodbyes_;
};

}  // namespace tutti
