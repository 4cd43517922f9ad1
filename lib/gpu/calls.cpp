#include "lib/gpu/calls.hpp"

#include "lib/os/log.hpp"

namespace tutti::device {
namespace {

constexpr double answer_seconds = 2;

}  // namespace

Calls::Calls(Communicator& comm, cuda::Gpu& gpu, const std::function<void()>& wake)
    : comm_(comm),
      control_(comm.control()),
      circle_(comm, gpu),
      loans_(circle_),
      watchdog_(control_.endpoint) {
  if (circle_.size() < comm.size()) relay_.emplace(comm, circle_, wake);
}

// Each rank writes its stream before it reads its peers', so of two that clash one at least sees
// it.
void Calls::admit(const cuda::StreamInfo& stream, size_t operations) {
  auto& issues = circle_.board()->issues;
  Board::Issue& mine = issues[circle_.index()];
  mine.stream = stream.id;
  mine.ticket = tickets_ + operations;
  for (int peer = 0; peer < circle_.size(); ++peer) {
    const Circle::Fellow& fellow = circle_.fellow(peer);
    if (peer == circle_.index() || !fellow.same_process || !fellow.same_gpu) continue;
    if (stream.is_legacy || (issues[peer].ticket > tickets_ && issues[peer].stream == stream.id)) {
      mine.ticket = tickets_;
      refuse(
          "rank {} and rank {} share a GPU in one process, so each needs a stream of its own, and "
          "not the default one: there the first would wait for the second, which is behind it",
          comm_.rank(), fellow.rank);
    }
  }
}

void Calls::enqueue(Work& work, size_t index, cuda::Stream stream, const cuda::StreamInfo& facts) {
  const uint64_t ticket = ++tickets_;
  {
    const std::lock_guard lock(mutex_);
    pending_.push_back({ticket, &work, index});
    ++unfinished_;
  }
  try {
    // Calls share the staging, so they run one after another whatever their streams.
    uint64_t& finished = circle_.seat().finished;
    if (std::exchange(last_stream_, facts.id) != facts.id && word(finished) + 1 < ticket) {
      circle_.gpu().wait(stream, circle_.address_of_word(&finished), ticket - 1);
    }
    put_on_stream(work.operations()[index], ticket, stream);
  } catch (const std::exception&) {
    control_.failure.set_local(current_failure());
    circle_.gpu().synchronize(stream);
    word(circle_.seat().finished) = ticket;
    abandoned_through_ = std::max<uint64_t>(abandoned_through_, ticket);
    throw;
  }
}

void Calls::put_on_stream(const Operation& operation, uint64_t ticket, cuda::Stream stream) {
  signature_ = mix(signature_, operation.call.hash());
  cuda::Launch blank = circle_.blank();
  blank.ticket = ticket;
  blank.signature = signature_;
  blank.dtype = tutti_dtype(operation.call.dtype);
  blank.op = tutti_op(operation.call.op);
  blank.divisor = comm_.size();
  blank.factor = operation.factor.value_or(1);
  blank.doubts = relay_.has_value();
  Script script(circle_, loans_, stream, blank);
  schedule(script, Layout(operation, comm_.rank(), comm_.size()), control_.settings,
           relay_ ? &*relay_ : nullptr, signature_);
  script.report(circle_.seat().finished, ticket);
}

bool Calls::is_empty() const { return unfinished_ == 0; }

bool Calls::retire() {
  for (bool any = false;; any = true) {
    std::unique_lock lock(mutex_);
    if (pending_.empty()) return any;
    const Pending oldest = pending_.front();
    const bool abandoned = oldest.ticket <= abandoned_through_;
    if (!abandoned && oldest.ticket > word(circle_.seat().finished)) return any;
    const uint64_t first_failed = word(circle_.seat().failed);
    const bool failed = abandoned || (first_failed != 0 && oldest.ticket >= first_failed);
    // The steward has yet to find the words for it.
    if (failed && !control_.failure.is_set()) return any;
    pending_.pop_front();
    lock.unlock();

    std::optional<Failure> failure;
    if (failed) failure = control_.failure.cause();
    if (failed && first_failed != 0 && oldest.ticket > first_failed) {
      failure = failed_earlier(*failure);
    }
    oldest.work->finish_device_part(failure ? &*failure : nullptr);
    --unfinished_;
  }
}

bool Calls::advance() {
  if (is_empty()) {
    stall_.reset();
    return false;
  }
  bool moved = false;
  if (!control_.failure.is_set() && word(circle_.seat().failed) != 0) explain_verdict();
  if (!control_.failure.is_set() && relay_) moved = relay_->advance();
  if (!control_.failure.is_set()) examine();
  if (control_.failure.is_set()) {
    circle_.release();
    if (relay_) relay_->release();
  }
  return retire() || moved;
}

// The call with this ticket, or for 0 the oldest.
std::optional<Calls::Oldest> Calls::find(uint64_t ticket) const {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::lower_bound(pending_, ticket, {}, &Pending::ticket);
  if (found == pending_.end()) return std::nullopt;
  const Operation& operation = found->work->operations()[found->index];
  const uint64_t first = found->work->first_call();
  Oldest call{found->ticket, first == 0 ? 0 : first + found->index,
              describe(operation.call, operation.label), operation.timeout};
  if (call.number != 0) call.text = fmt::format("call {}, {}", call.number, call.text);
  if (ticket == 0) return call;
  const Layout layout(operation, comm_.rank(), comm_.size());
  const int culprit = circle_.fellow(circle_.seat().culprit % circle_.size()).rank;
  call.expected_count = layout.received(culprit).size / layout.element_size;
  return call;
}

void Calls::explain_verdict() {
  cuda::Seat& seat = circle_.seat();
  const Oldest call = *find(word(seat.failed));
  const int peer = circle_.fellow(seat.culprit % circle_.size()).rank;
  if (seat.verdict == cuda::Verdict::other_count) {
    control_.failure.set(
        {TUTTI_MISMATCH,
         fmt::format("{} differs: rank {} sends {} elements to rank {}, which expects {}",
                     call.text, peer, seat.found_count, comm_.rank(), call.expected_count)});
  } else if (seat.verdict == cuda::Verdict::other_call) {
    control_.failure.set(
        watchdog_.differs(peer, fmt::format("rank {} is in {}, but rank {} is in another call",
                                            comm_.rank(), call.text, peer)));
  } else {
    // The peer's kernel has given up. Its steward is about to say why, unless it has died.
    const double since = now();
    std::optional<Watchdog::Loss> loss;
    while (!loss && !control_.endpoint.await_failure(max_sleep_seconds / 10)) {
      loss = watchdog_.check(peer, since, false);
    }
    if (loss) control_.failure.set(watchdog_.lost(peer, call.text, std::move(loss->how)));
  }
}

void Calls::examine() {
  auto& seats = circle_.board()->seats;
  cuda::Seat& seat = circle_.seat();
  const uint64_t finished = word(seat.finished);
  const uint64_t progress = finished + word(seat.staged) + word(seat.delivered);
  if (!stall_ || stall_->progress != progress) stall_ = Stall{progress};
  const double waited = stall_->stopwatch.read();
  if (waited < max_sleep_seconds / 10) return;
  const std::optional<Oldest> call = find(0);
  if (!call || call->ticket <= finished) return;

  // A peer that has finished this call owes nothing more to it, and may leave.
  for (int index = 0; index < circle_.size(); ++index) {
    const auto owes = [&] { return word(seats[index].finished) < call->ticket; };
    if (index == circle_.index() || !owes()) continue;
    const int peer = circle_.fellow(index).rank;
    if (auto loss = watchdog_.check(peer, stall_->since, false); loss && owes()) {
      return control_.failure.set(watchdog_.lost(peer, call->text, std::move(loss->how)));
    }
  }
  // Ranks in different calls may wait on different parts. Some two neighbours then differ.
  if (relay_ && now() - stall_->compared_at >= 2 * max_sleep_seconds) {
    stall_->compared_at = now();
    control_.endpoint.call((comm_.rank() + 1) % comm_.size(), {}, answer_seconds,
                           [](const RpcResult&) {});
  }

  const auto report = [&](std::string_view verb, double seconds) {
    return fmt::format("{} {} {} s in {}: {}", control_.roster().describe(comm_.rank()), verb,
                       seconds, call->text, find_straggler(*call));
  };
  if (waited >= call->timeout) {
    control_.failure.set({TUTTI_TIMEOUT, report("timed out after", call->timeout)});
  } else if (waited >= long_wait_seconds && !std::exchange(stall_->has_warned, true)) {
    log(control_.settings.verbosity, TUTTI_LOG_WARN, report("has waited", long_wait_seconds));
  }
}

std::string Calls::find_straggler(const Oldest& call) {
  const Roster& roster = control_.roster();
  for (int peer = 0; peer < roster.size() && !control_.failure.is_set(); ++peer) {
    if (peer == roster.rank) continue;
    const RpcResult outcome = control_.endpoint.ping_and_wait(peer, answer_seconds);
    const HistorySnapshot& past = outcome.reply.report.history;
    if (outcome.kind != RpcResult::Kind::answered) {
      return fmt::format("{} does not answer; tried {}", roster.describe(peer), outcome.attempts);
    }
    if (past.calls < call.number) {
      return fmt::format("{} has not arrived; its last call was {}", roster.describe(peer),
                         past.last_call());
    }
  }
  constexpr std::string_view cure = "look for what holds that CUDA stream up";
  for (int index = 0; index < circle_.size() && !relay_; ++index) {
    if (word(circle_.board()->seats[index].reached) >= call.ticket) continue;
    return fmt::format("{} has made the call, but its stream has not reached it; {}",
                       roster.describe(circle_.fellow(index).rank), cure);
  }
  return fmt::format("all ranks have made the call, but a stream has not reached it; {}", cure);
}

void Calls::keep() {
  Board& board = *circle_.board();
  const uint32_t seen = board.news;
  board.await_news(seen, loans_.tend() ? max_sleep_seconds : max_sleep_seconds / 100);
}

}  // namespace tutti::device
