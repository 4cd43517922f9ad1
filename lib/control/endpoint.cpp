#include "lib/control/endpoint.hpp"

namespace tutti {
namespace {

constexpr size_t max_failure_bytes = 4000;

}  // namespace

Endpoint::Endpoint(Context& its_context, FailureState& its_failure)
    : context(its_context), failure(its_failure) {
  failure.announce = [this] { announce_failure(); };
}

SenderInfo Endpoint::sender() const {
  SenderInfo mine = membership ? membership->sender() : SenderInfo();
  mine.fenced = failure.is_fenced();
  return mine;
}

// Only a member's report counts, or a fenced rank would fail the ranks that have gone on.
bool Endpoint::check_sender(int peer, const SenderInfo& theirs) {
  return membership ? membership->check_sender(peer, theirs) : !theirs.fenced;
}

void Endpoint::call(int peer, Request request, double timeout, RpcClient::Callback then) {
  request.report = report(peer);
  auto on_result = [this, peer, timeout, then = std::move(then)](RpcResult result) {
    if (result.is_silent() && timeout >= context.settings.silence) {
      reachability.on_silence(peer, now() - timeout);
    } else if (result.is_answered() && check_sender(peer, result.reply.sender)) {
      read_report(peer, result.reply.report);
    } else if (result.is_answered()) {
      result.kind = RpcResult::Kind::gone;
      result.attempts = "its process, which takes no more part";
    }
    then(std::move(result));
  };
  rpc_client.send(peer, std::move(request), timeout, std::move(on_result));
}

std::shared_ptr<const Ping> Endpoint::ping(int peer, double timeout, Purpose purpose) {
  const auto sent = std::make_shared<Ping>();
  // The guard's deleter runs when the service lets go of the callback, whether it has run or not.
  const std::shared_ptr<Ping> guard(sent.get(),
                                    [sent](Ping*) { sent->is_dropped = !sent->is_done; });
  call(peer, {.purpose = purpose}, timeout, [this, sent = guard](RpcResult result) {
    sent->result = {result.kind, std::move(result.attempts), std::move(result.reply)};
    sent->is_done = true;
    context.notifier.notify();
  });
  return sent;
}

RpcResult Endpoint::ping_and_wait(int peer, double timeout) {
  const std::shared_ptr<const Ping> sent = ping(peer, timeout);
  context.notifier.wait_for(timeout + service_delay_seconds,
                            [&] { return sent->is_done || failure.is_set(); });
  if (!sent->is_done) return {};
  return {sent->result.kind, sent->result.attempts, sent->result.reply};
}

// A task that the service thread posts runs in its next turn, and it serves requests in between.
void Endpoint::catch_up() {
  const auto is_done = std::make_shared<std::atomic<bool>>(false);
  context.service.post(*this, [this, is_done] {
    context.service.post(*this, [this, is_done] {
      *is_done = true;
      context.notifier.notify();
    });
  });
  context.notifier.wait_for(service_delay_seconds, [&] { return is_done->load(); });
}

bool Endpoint::await_failure(double seconds) {
  // On an oversubscribed host, a request may lie unread for longer than any fixed time.
  if (!context.notifier.wait_for(seconds, [&] { return failure.is_set(); })) catch_up();
  return failure.is_set();
}

// On this host, the kernel keeps a request for a peer that is slow or stopped. To another host it
// goes only after the peer has answered the TLS hello, and the whole takes three round trips.
double Endpoint::notice_seconds(const std::vector<int>& peers) const {
  double seconds = 0.3;
  for (const int peer : peers) {
    if (roster().is_remote(peer)) seconds = std::max(seconds, 1 + 6 * roster().delay_to(peer));
  }
  return seconds;
}

// The ranks at distances 1, 2, 4, ... pass the failure on to everyone, around any that are lost.
// Linked peers are told directly, since they will be the first to see this rank go.
void Endpoint::announce_failure() {
  std::set<int> peers = connector.linked_peers();
  if (membership) std::ranges::copy(membership->neighbours(), std::inserter(peers, peers.end()));
  for (int distance = 1; distance < context.size && !membership; distance *= 2) {
    peers.insert((context.rank + distance) % context.size);
    peers.insert((context.rank + context.size - distance) % context.size);
  }
  const auto unanswered = std::make_shared<size_t>(peers.size());
  for (const int peer : peers) {
    call(peer, {}, context.settings.silence, [this, unanswered](const RpcResult&) {
      if (--*unanswered == 0) failure.announced_within(0);
    });
  }
  // By the time that this task runs, each request has had its first attempt.
  context.service.post(*this,
                       [this, unanswered, seconds = notice_seconds({peers.begin(), peers.end()})] {
                         failure.announced_within(*unanswered == 0 ? 0 : seconds);
                       });
}

void Endpoint::say_goodbye() {
  const double timeout = std::min(context.settings.silence, context.settings.timeout);
  std::map<int, std::shared_ptr<const Ping>> pings;
  for (const int peer : connector.linked_peers()) {
    if (!find_goodbye(peer)) pings[peer] = ping(peer, timeout);
  }
  // A peer that is leaving too may close before it answers, so its own goodbye is enough.
  const auto is_over = [&] {
    const std::lock_guard lock(mutex_);
    std::erase_if(pings,
                  [&](auto& its) { return its.second->is_done || goodbyes_.contains(its.first); });
    return pings.empty() || failure.is_set();
  };
  Deadline deadline = context.deadline();
  while (!context.notifier.wait_for(max_sleep_seconds, is_over) && !deadline.interrupted())
    continue;
}

std::optional<Report> Endpoint::find_goodbye(int peer) {
  std::unique_lock lock(mutex_);
  if (!goodbyes_.contains(peer)) return std::nullopt;
  Report goodbye = goodbyes_.at(peer);
  lock.unlock();
  read_report(peer, goodbye);
  return goodbye;
}

void Endpoint::on_new_epoch(uint32_t epoch, std::span<const int> changed) {
  connector.on_new_epoch(epoch, changed);
  reachability.on_new_epoch();
  const std::lock_guard lock(mutex_);
  for (const int peer : changed) goodbyes_.erase(peer);
}

void Endpoint::serve(const Request& request, Incoming incoming) {
  const int peer = request.from;
  const bool from_peer = peer >= 0 && peer < context.size && peer != context.rank;
  const bool from_member = from_peer && check_sender(peer, request.sender);
  if (request.purpose == Purpose::link) {
    if (from_member) connector.serve(request, std::move(incoming));
  } else if (request.purpose == Purpose::lifeline) {
    if (from_peer && membership) membership->serve_lifeline(request, std::move(incoming));
  } else if (request.purpose == Purpose::join) {
    const Report mine = report(-1);
    JoinReply reply{wire_version,
                    mine.status,
                    mine.failure,
                    context.settings.shared(),
                    FlatRoster::from(roster()),
                    sender().view};
    reply.roster.key.clear();
    context.service.reply(*this, std::move(incoming), encode(reply));
  } else {
    if (request.purpose == Purpose::fence && from_peer &&
        request.report.shrinks > context.shrinks) {
      // Another rank that was left out may have only this one to learn of the shrink from.
      context.shrinks = request.report.shrinks;
      failure.fence("the other ranks have shrunk the communicator without it");
    }
    if (from_member) read_report(peer, request.report);
    const bool has_payload = from_member && membership && !request.payload.empty();
    Bytes payload = has_payload ? membership->answer(request.payload) : Bytes();
    const Reply reply{true, report(peer), sender(), std::move(payload)};
    context.service.reply(*this, std::move(incoming), encode(reply));
  }
}

// The failure and `is_leaving_` are read first, so that the rest of the report is no older than
// they.
Report Endpoint::report(int reader) const {
  const std::optional<Failure> cause = failure.peek();
  const bool is_leaving = is_leaving_;
  Report mine{.history = context.history.snapshot(),
              .gpu_history = context.gpu_history.snapshot(),
              .gpu_calls = context.gpu_calls(),
              .waits = context.waits.list(),
              .envelopes = context.waits.envelopes_to(reader),
              .leaving = is_leaving,
              .given_up = reachability.given_up(),
              .shrinks = context.shrinks};
  std::ranges::copy(reachability.doubted_ranks(), std::back_inserter(mine.doubted));
  if (cause) {
    mine.status = cause->status();
    mine.blamed = cause->rank();
    mine.failure = std::string_view(cause->what()).substr(0, max_failure_bytes);
  }
  return mine;
}

void Endpoint::read_report(int peer, const Report& theirs) {
  reachability.on_report(peer, theirs);
  if (theirs.status != TUTTI_OK) {
    const int blamed = theirs.blamed >= 0 && theirs.blamed < context.size ? theirs.blamed : -1;
    return failure.set({theirs.status, printable(theirs.failure), blamed});
  }
  for (const Traffic traffic : {Traffic::collective, Traffic::gpu}) {
    const auto difference = find_difference(context.rank, context.history_of(traffic).snapshot(),
                                            peer, theirs.history_of(traffic));
    if (!difference) continue;
    const std::string of = roster().name.empty() ? "" : fmt::format("in \"{}\", ", roster().name);
    failure.set({TUTTI_MISMATCH, of + *difference});
  }
  // The goodbye is stored after the comparison, so `say_goodbye` cannot end before a mismatch
  // shows.
  if (!theirs.leaving) return;
  std::unique_lock lock(mutex_);
  goodbyes_[peer] = theirs;
  lock.unlock();
  context.notifier.notify();
}

}  // namespace tutti
