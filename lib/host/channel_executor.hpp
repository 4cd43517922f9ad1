// Spreads a large call over channels. A channel is one run of the plan over links of its own, on
// its own share of the tiles. The tiles are those of a single channel, so the number of channels
// changes no bit of a result. All ranks derive that number from the call, but each chooses alone
// how many threads drive them, and one thread can drive them all.
//
// Helpers touch a channel only within `advance`. The lane therefore sleeps, fails and closes its
// links as it does without them.
#pragma once

#include "lib/host/helpers.hpp"
#include "lib/host/host_executor.hpp"

namespace tutti {

// Its methods mean what those of Executor do.
class ChannelExecutor {
 public:
  // A channel's share must be worth the waking of a thread.
  static constexpr size_t default_share_bytes = 2 << 20;

  ChannelExecutor(PeerLinks& links, Participants participants, const Settings& settings,
                  Helpers& helpers, size_t share_bytes);

  void start(const Operation& operation, uint64_t signature, const Method& method);
  bool advance(Backoff* backoff);
  [[nodiscard]] bool moved() const { return in_use_ == 1 ? first_.moved() : moved_; }
  [[nodiscard]] LinkId awaited_link() const { return foremost().awaited_link(); }
  [[nodiscard]] bool awaits_message(LinkId link) const;
  std::optional<LinkId> find_lost_link() { return foremost().find_lost_link(); }

  // The first channel that is not done. Every peer drives it before any later one, so it is the one
  // that a call waits for.
  [[nodiscard]] HostExecutor& foremost() const;
  [[nodiscard]] const PlanCache& plan_cache() const { return first_.plan_cache(); }
  // The most channels that a call of this size uses.
  [[nodiscard]] size_t channels_for(size_t bytes) const {
    return std::min<size_t>(bytes / share_bytes_, participants_.cluster.channels);
  }
  [[nodiscard]] int channels_in_use() const { return in_use_; }

 private:
  enum class State : uint8_t { free, held, done };

  struct alignas(128) Channel {
    Channel(PeerLinks& links, const Participants& participants, const Settings& settings,
            int number)
        : executor(links, participants, settings, number) {}

    HostExecutor executor;
    std::atomic<State> state = State::free;
    bool has_begun = false;
  };

  void spread(const Operation& operation, uint64_t signature, const Method& method);
  bool advance_all(Backoff* backoff);
  bool advance_alone();
  [[nodiscard]] bool are_all_bound() const;
  void advance_with_helpers();
  void work(int thread);
  Channel* claim(int preferred);
  bool drive(HostExecutor& executor);

  PeerLinks& links_;
  const Participants participants_;
  const Settings& settings_;
  Helpers& helpers_;
  const size_t share_bytes_;
  std::vector<std::unique_ptr<Channel>> channels_;  // Each is made when a call first needs it.
  HostExecutor& first_;
  int in_use_ = 1;
  bool moved_ = false;

  // The threads share these.
  std::atomic<double> leave_at_ = 0;
  std::atomic<bool> has_any_moved_ = false;
  std::atomic<bool> has_error_ = false;
  std::exception_ptr error_;  // Written by the thread that set `has_error_`.
};

}  // namespace tutti
