#include "lib/host/channel_executor.hpp"

namespace tutti {
namespace {

// How long a thread waits on a channel before it gives the channel back. The peer's thread may
// still be waking.
constexpr double patience_seconds = 150e-6;

}  // namespace

ChannelExecutor::ChannelExecutor(PeerLinks& links, Participants participants,
                                 const Settings& settings, Helpers& helpers, size_t share_bytes)
    : links_(links),
      participants_(std::move(participants)),
      settings_(settings),
      helpers_(helpers),
      // A share that is shorter than a deep pipeline would never fill it.
      share_bytes_(share_bytes * ((participants_.cluster.depth + 1) / 2)),
      first_(channels_.emplace_back(std::make_unique<Channel>(links, participants_, settings, 0))
                 ->executor) {}

void ChannelExecutor::start(const Operation& operation, uint64_t signature, const Method& method) {
  first_.start(operation, signature, method);
  in_use_ = 1;
  // The ranks of a pairwise call do not know each other's sizes, and could not agree on a number.
  if (first_.prepared().is_single_tile || operation.call.pairwise()) return;
  if (!method.single_channel) spread(operation, signature, method);
}

[[gnu::noinline]] void ChannelExecutor::spread(const Operation& operation, uint64_t signature,
                                               const Method& method) {
  const auto count = static_cast<int>(
      std::min(channels_for(first_.prepared().bytes_of(operation)), first_.tiles()));
  if (count < 2) return;
  for (int number = 0; number < count; ++number) {
    if (number == std::ssize(channels_)) {
      channels_.push_back(std::make_unique<Channel>(links_, participants_, settings_, number));
    }
    Channel& channel = *channels_[number];
    if (number > 0) channel.executor.start(operation, signature, method);
    channel.executor.take_share(count);
    channel.has_begun = false;
    channel.state.store(State::free, std::memory_order_relaxed);
  }
  in_use_ = count;
}

bool ChannelExecutor::advance(Backoff* backoff) {
  return in_use_ == 1 ? first_.advance(backoff) : advance_all(backoff);
}

[[gnu::noinline]] bool ChannelExecutor::advance_all(Backoff* backoff) {
  moved_ = false;
  if (backoff != nullptr && helpers_.are_available() && are_all_bound()) advance_with_helpers();
  return advance_alone();
}

// One thread runs the channels one after another, since together they would overflow its cache. A
// later channel that a helper has begun gets a turn while the earlier ones stand still.
bool ChannelExecutor::advance_alone() {
  bool is_done = true;
  for (int number = 0; number < in_use_; ++number) {
    Channel& channel = *channels_[number];
    if (channel.state == State::done || (!is_done && !channel.has_begun)) continue;
    channel.has_begun = true;
    if (channel.executor.advance(nullptr)) {
      channel.state = State::done;
      moved_ = true;
    } else if (channel.executor.moved()) {
      moved_ = true;
      return false;
    } else {
      is_done = false;
    }
  }
  return is_done;
}

// Only the lane's driver may ask for links.
bool ChannelExecutor::are_all_bound() const {
  bool are_bound = true;
  for (int number = 0; number < in_use_; ++number) {
    are_bound &= channels_[number]->executor.try_bind();
  }
  return are_bound;
}

void ChannelExecutor::advance_with_helpers() {
  leave_at_ = now() + longest_advance_seconds;
  helpers_.run(in_use_ - 1, [this](int thread) { work(thread); });
  moved_ = has_any_moved_.exchange(false);
  if (has_error_.exchange(false)) std::rethrow_exception(std::exchange(error_, nullptr));
}

// When the caller has to wait, it calls the helpers off, so that the lane can sleep.
void ChannelExecutor::work(int thread) {
  while (Channel* channel = claim(thread)) {
    channel->has_begun = true;
    bool is_done = false;
    try {
      is_done = drive(channel->executor);
    } catch (const std::exception&) {
      if (!has_error_.exchange(true)) error_ = std::current_exception();
      leave_at_ = 0;
    }
    channel->state = is_done ? State::done : State::free;
    if (is_done) continue;
    if (thread == 0) leave_at_ = 0;
    return;
  }
}

// A thread keeps to one channel if it can, whose buffers are then in its cache. After that all
// ranks take channels in ascending order, so they work on the same ones.
ChannelExecutor::Channel* ChannelExecutor::claim(int preferred) {
  const auto try_claim = [&](int number) {
    State free = State::free;
    return channels_[number]->state.compare_exchange_strong(free, State::held);
  };
  if (try_claim(preferred)) return channels_[preferred].get();
  for (int number = 0; number < in_use_; ++number) {
    if (try_claim(number)) return channels_[number].get();
  }
  return nullptr;
}

// Returns whether the channel is done.
bool ChannelExecutor::drive(HostExecutor& executor) {
  Backoff backoff(std::min(settings_.spin.value_or(forever), patience_seconds), false);
  while (now() < leave_at_) {
    const bool is_done = executor.advance(nullptr);
    if (is_done || executor.moved()) {
      if (!has_any_moved_) has_any_moved_ = true;
      if (is_done) return true;
      backoff.reset();
    } else if (!backoff.pause()) {
      break;
    }
  }
  return false;
}

HostExecutor& ChannelExecutor::foremost() const {
  int number = 0;
  while (number + 1 < in_use_ && channels_[number]->state == State::done) ++number;
  return channels_[number]->executor;
}

bool ChannelExecutor::awaits_message(LinkId link) const {
  if (link.channel >= in_use_) return false;
  const Channel& channel = *channels_[link.channel];
  return (in_use_ == 1 || channel.state != State::done) && channel.executor.awaits_message(link);
}

}  // namespace tutti
