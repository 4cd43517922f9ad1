// The executor for host memory, which finds out how a repeated large call runs fastest on this
// machine. No model can know: a system call that saves a copy wins on one CPU, and takes four times
// as long on another.
//
// Each kind of call has a MethodSearch. A call in a trial is preceded by a small allreduce. That
// starts the ranks together, so that no wait for a late rank is timed, and it gives them all the
// slowest rank's times for the trial's previous call. All ranks therefore choose alike.
#pragma once

#include "lib/host/channel_executor.hpp"
#include "lib/host/method_search.hpp"

namespace tutti {

class Autotuner final : public Executor {
 public:
  // The simulation has its own clock, and smaller calls.
  struct Options {
    std::function<double()> clock = now;
    size_t min_tuned_bytes = 64 << 10;
    size_t share_bytes = ChannelExecutor::default_share_bytes;
  };

  Autotuner(PeerLinks& links, const Participants& participants, const Settings& settings,
            Helpers& helpers, Options options);

  void start(const Operation& operation, uint64_t signature) override;
  bool advance(Backoff* backoff) override;
  [[nodiscard]] LinkId awaited_link() const override { return channels_.awaited_link(); }
  [[nodiscard]] bool awaits_message(LinkId link) const override {
    return channels_.awaits_message(link);
  }
  std::optional<LinkId> find_lost_link() override { return channels_.find_lost_link(); }

  // For the simulation, which reports what it has covered.
  [[nodiscard]] const ChannelExecutor& channels() const { return channels_; }
  [[nodiscard]] bool is_in_trial() const { return phase_ != Phase::untimed; }

 private:
  enum class Phase : uint8_t { untimed, exchanging, timed };

  struct Entry {
    Call kind;
    MethodSearch search;
    // Of the last call in a trial.
    double began = 0;
    CallTimes times;
  };

  void start_large(const Operation& operation, uint64_t signature);
  MethodSearch search_for(const Call& kind);
  bool advance_trial(Backoff* backoff);
  [[nodiscard]] int64_t nanoseconds_since(double moment) const {
    return as_duration(options_.clock() - moment).count();
  }

  ChannelExecutor channels_;
  Phase phase_ = Phase::untimed;
  const Options options_;
  const size_t ranks_;
  const bool shares_memory_;
  const size_t min_rooted_bytes_;
  // No call with fewer elements is large enough to tune.
  const size_t min_count_;

  // These belong to a call in a trial.
  const Operation* operation_ = nullptr;
  uint64_t signature_ = 0;
  Entry* entry_ = nullptr;
  Operation exchange_of_times_{
      {.collective = Collective::allreduce, .dtype = TUTTI_INT64, .op = TUTTI_MAX, .count = 2}};
  CallTimes slowest_;

  // By the kind's hash. All ranks make the same calls, and so forget the same kinds.
  std::array<Entry, 128> entries_{};
};

}  // namespace tutti
