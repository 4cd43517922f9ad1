#include "lib/host/autotuner.hpp"

#include "lib/engine/signature.hpp"

#include <set>

#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

constexpr size_t largest_element_bytes = 16;
// A rank may leave a rooted call before the others have come, which a trial would prevent. But the
// shared memory of a channel does not hold a block of this size, so such a call waits anyway.
constexpr size_t min_rooted_channel_bytes = 4 << 20;

bool has_shared_memory(const Cluster& cluster) {
  std::set<int> hosts;
  for (const Site& site : cluster.sites) hosts.insert(site.host);
  return cluster.shared_memory && hosts.size() < cluster.sites.size();
}

}  // namespace

// Over long links, each exchange of times would cost as much as the call.
Autotuner::Autotuner(PeerLinks& links, const Participants& participants, const Settings& settings,
                     Helpers& helpers, Options options)
    : channels_(links, participants, settings, helpers, options.share_bytes),
      options_(std::move(options)),
      ranks_(participants.ranks.size()),
      shares_memory_(has_shared_memory(participants.cluster)),
      min_rooted_bytes_(shares_memory_ ? min_rooted_channel_bytes * participants.cluster.channels
                                       : SIZE_MAX),
      min_count_(
          participants.cluster.depth > 1
              ? SIZE_MAX
              : std::max<size_t>(1, options_.min_tuned_bytes / largest_element_bytes / ranks_)) {}

[[gnu::flatten]] void Autotuner::start(const Operation& operation, uint64_t signature) {
  phase_ = Phase::untimed;
  if (operation.call.count >= min_count_) return start_large(operation, signature);
  channels_.start(operation, signature, {});
}

[[gnu::noinline]] void Autotuner::start_large(const Operation& operation, uint64_t signature) {
  Call kind = operation.call;
  const bool is_tuned =
      larger_buffer_bytes(kind, ranks_) >= options_.min_tuned_bytes &&
      (!is_rooted(kind.collective) || kind.count * types[kind.dtype].size >= min_rooted_bytes_);
  if (!is_tuned) return channels_.start(operation, signature, {});

  kind.root = 0;
  kind.detail = 0;
  Entry& entry = entries_[kind.hash() % entries_.size()];
  if (entry.kind != kind) entry = {kind, search_for(kind)};
  if (!entry.search.count_call()) return channels_.start(operation, signature, entry.search.best());

  operation_ = &operation;
  signature_ = signature;
  entry_ = &entry;
  entry.times.until_next = nanoseconds_since(entry.began);
  exchange_of_times_.in = reinterpret_cast<std::byte*>(&entry.times);
  exchange_of_times_.out = reinterpret_cast<std::byte*>(&slowest_);
  channels_.start(exchange_of_times_, salted(signature, 1), {});
  phase_ = Phase::exchanging;
}

// The changes come in the order of their promise. Streaming is tried only for an output that would
// hardly stay in the caches.
MethodSearch Autotuner::search_for(const Call& kind) {
  const PlanCache& plans = channels_.plan_cache();
  const size_t bytes = larger_buffer_bytes(kind, ranks_);
  const bool may_stream = 4 * bytes >= plans.min_streaming_bytes();
  const Rivals rivals = plans.rivals_for(kind);

  std::array<Method, MethodSearch::max_changes> changes{};
  size_t count = 0;
  const auto add_if = [&](bool applies, Method change) {
    if (applies) changes.at(count++) = change;
  };
  add_if(channels_.channels_for(bytes) > 1, {.single_channel = true});
  add_if(may_stream && !reduces(kind.collective), {.flips_streaming = true});
  add_if(rivals[1] != nullptr, {rivals[1]});
  add_if(may_stream && reduces(kind.collective), {.flips_streaming = true});
  add_if(shares_memory_ && bytes >= 4 * options_.min_tuned_bytes, {.single_copy = true});
  for (const Algorithm* rival : std::span(rivals).subspan(2)) add_if(rival != nullptr, {rival});
  add_if(rivals[1] != nullptr, {rivals[0]});
  return {{rivals[0]}, std::span(changes).first(count), bytes < cached_bytes};
}

[[gnu::flatten]] bool Autotuner::advance(Backoff* backoff) {
  const bool is_done =
      phase_ == Phase::untimed ? channels_.advance(backoff) : advance_trial(backoff);
  if (!is_done && phase_ == Phase::untimed) moved_ = channels_.moved();
  return is_done;
}

[[gnu::noinline]] bool Autotuner::advance_trial(Backoff* backoff) {
  moved_ = false;
  if (phase_ == Phase::exchanging && channels_.advance(backoff)) {
    const Method method = entry_->search.next(slowest_);
    entry_->began = options_.clock();
    channels_.start(*operation_, signature_, method);
    phase_ = Phase::timed;
    moved_ = true;
  }
  if (phase_ == Phase::timed && channels_.advance(backoff)) {
    entry_->times.call = nanoseconds_since(entry_->began);
    return true;
  }
  moved_ |= channels_.moved();
  return false;
}

}  // namespace tutti
