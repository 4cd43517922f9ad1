#include "lib/control/endpoint.hpp"

#include "lib/control/closed_endpoint.hpp"
#include "lib/os/callback.hpp"

namespace tutti {
namespace {

// A stopped peer cannot acknowledge a notice, but its kernel keeps the notice for it.
constexpr double acknowledgement_seconds = 0.3;
// How long the service thread may take to get a turn.
constexpr double turn_seconds = 5;
constexpr size_t max_failure_bytes = 4000;

}  // namespace

Member::Member(Service& service, Roster roster, Settings settings, const SenderInfo& sender)
    : service_(service),
      rosters_{std::move(roster)},
      roster_(&rosters_.back()),
      settings_(std::move(settings)),
      rpc_client_(service, *this),
      connector_(service, *this, rpc_client_, settings_),
      reachability_(service, *this) {
  if (!settings_.survive) return;
  const int size = rosters_.back().size();
  if (size > max_surviving_ranks) {
    throw Failure(TUTTI_UNSUPPORTED, fmt::format("survive and shrink take at most {} ranks, not {}",
                                                 max_surviving_ranks, size));
  }
  membership_ = std::make_unique<Membership>(
      service, *this, sender.incarnation != 0 ? sender : SenderInfo{View::first(size)});
}

SenderInfo Member::sender() const {
  SenderInfo mine = membership_ ? membership_->sender() : SenderInfo();
  mine.fenced = is_fenced_;
  return mine;
}

Cluster Member::cluster_of(std::span<const int> ranks) const {
  Cluster cluster = roster().only(ranks).cluster();
  cluster.costs = settings_.costs.value_or(cluster.costs);
  return cluster;
}

void Member::give_up_on(int peer) {
  if (given_up_ < 0 || peer == roster().rank) given_up_ = peer;
}

void Member::wake_lanes() const {
  connector_.doorbell(Traffic::collective).ring();
  connector_.doorbell(Traffic::point_to_point).ring();
}

void Member::renew(const View& view, std::span<const int> changed) {
  if (!view.replacements.empty()) {
    Roster next = roster();
    std::vector<Card> cards = *next.cards;
    for (const Replacement& replacement : view.replacements) {
      cards[next.card_of_rank[replacement.id.rank]] = decode<Card>(replacement.card);
    }
    next.cards = std::make_shared<const std::vector<Card>>(std::move(cards));
    roster_ = &rosters_.emplace_back(std::move(next));
  }
  const auto is_own = [&](const Replacement& replacement) {
    return replacement.id.rank == roster().rank;
  };
  if (std::ranges::any_of(view.replacements, is_own)) {
    splits_ = view.start.splits;
    shrinks_ = view.start.shrinks;
  }
  connector_.renew(view.epoch, changed);
  reachability_.on_new_epoch();
  const std::lock_guard lock(mutex_);
  for (const int peer : changed) goodbyes_.erase(peer);
}

void Member::set_awaited(int peer, double since, bool blocks) {
  const std::lock_guard lock(mutex_);
  awaited_ = peer;
  awaited_since_ = since;
  awaited_blocks_ = blocks;
}

void Member::set_waits(std::vector<Wait> waits) {
  const std::lock_guard lock(mutex_);
  waits_ = std::move(waits);
  waits_set_at_ = now();
}

void Member::set_envelopes(std::map<int, int64_t> envelopes) {
  const std::lock_guard lock(mutex_);
  envelopes_ = std::move(envelopes);
}

std::vector<Wait> Member::waits() const {
  std::unique_lock lock(mutex_);
  std::vector<Wait> waits = waits_;
  for (Wait& wait : waits) wait.seconds += now() - waits_set_at_;
  if (awaited_ < 0) return waits;
  Wait collective{.peer = awaited_, .blocks = awaited_blocks_, .seconds = now() - awaited_since_};
  lock.unlock();
  collective.call = history_.past().last_call();
  waits.insert(waits.begin(), std::move(collective));
  return waits;
}

void Member::fail(const Failure& failure) {
  std::unique_lock lock(mutex_);
  if (failure_) return;
  failure_ = failure;
  notices_ = 1;
  spread_until_ = now() + turn_seconds;
  failed_.store(true, std::memory_order_release);
  const std::vector<FailureCallback> callbacks = std::move(callbacks_);
  lock.unlock();

  // Before `spread` lets a caller have the failure, since that caller may then exit.
  log(settings_.verbosity, TUTTI_LOG_ERROR, failure.what());
  spread();
  changed_.notify_all();
  wake_lanes();
  for (const FailureCallback& callback : callbacks) callback(failure);
}

void Member::fail_here(const Failure& failure) {
  const Failure named(failure.status(),
                      fmt::format("{}: {}", roster().describe(roster().rank), failure.what()),
                      roster().rank);
  membership_ && !failed() ? withdraw(named) : fail(named);
}

void Member::fence(std::string_view cause) {
  withdraw({TUTTI_PEER_LOST,
            fmt::format("{} is fenced: {}", roster().describe(roster().rank), cause),
            roster().rank});
}

// The flag is set before the failure, so that no report carries the failure without it.
void Member::withdraw(const Failure& failure) {
  if (const std::lock_guard lock(mutex_); !why_fenced_) why_fenced_ = failure;
  is_fenced_ = true;
  if (membership_) membership_->withdraw();
  fail(failure);
}

void Member::refuse_if_fenced() const {
  const std::lock_guard lock(mutex_);
  if (why_fenced_) throw Failure(*why_fenced_);
}

// The ranks at distances 1, 2, 4, ... pass the news on to everyone, around any that are lost.
// Linked peers are told directly, since they will be the first to see this rank go.
void Member::spread() {
  std::set<int> peers = connector_.linked_peers();
  if (membership_) std::ranges::copy(membership_->neighbours(), std::inserter(peers, peers.end()));
  for (int distance = 1; distance < roster().size() && !membership_; distance *= 2) {
    peers.insert((roster().rank + distance) % roster().size());
    peers.insert((roster().rank + roster().size() - distance) % roster().size());
  }
  {
    const std::lock_guard lock(mutex_);
    notices_ += static_cast<int>(peers.size());
  }
  for (const int peer : peers) {
    ask(peer, {}, settings_.silence, [this](const RpcResult&) {
      const std::lock_guard lock(mutex_);
      --notices_;
      changed_.notify_all();
    });
  }
  // By the time that this runs, each notice has had its first attempt.
  service_.post(*this, [this] {
    const std::lock_guard lock(mutex_);
    --notices_;
    spread_until_ = now() + acknowledgement_seconds;
    changed_.notify_all();
  });
}

Failure Member::announced_failure() {
  std::unique_lock lock(mutex_);
  while (notices_ > 0 && now() < spread_until_ && !service_.is_current_thread() &&
         !CallbackScope::is_active()) {
    changed_.wait_for(lock, as_duration(spread_until_ - now()));
  }
  return *failure_;
}

void Member::on_failure(FailureCallback callback) {
  std::unique_lock lock(mutex_);
  if (!failure_) return callbacks_.push_back(std::move(callback));
  lock.unlock();
  callback(*failure_);
}

void Member::ask(int peer, Request request, double timeout, RpcClient::Callback then) {
  request.report = report(peer);
  rpc_client_.send(peer, std::move(request), timeout,
                   [this, peer, timeout, then = std::move(then)](RpcResult outcome) {
                     if (outcome.kind == RpcResult::Kind::silent && timeout >= settings_.silence) {
                       reachability_.on_silence(peer, now() - timeout);
                     }
                     if (outcome.kind != RpcResult::Kind::answered) return then(std::move(outcome));
                     if (check_sender(peer, outcome.reply.sender)) {
                       absorb(peer, outcome.reply.report);
                     } else {
                       outcome.kind = RpcResult::Kind::gone;
                       outcome.attempts = "its process, which takes no more part";
                     }
                     then(std::move(outcome));
                   });
}

// What a rank says counts only while it is a member, or one that is fenced would fail the others.
bool Member::check_sender(int peer, const SenderInfo& theirs) {
  return membership_ ? membership_->check_sender(peer, theirs) : !theirs.fenced;
}

RpcResult Member::ask_and_wait(int peer, double timeout) {
  const auto result = std::make_shared<std::optional<RpcResult>>();
  ask(peer, {}, timeout, [this, result](RpcResult outcome) {
    const std::lock_guard lock(mutex_);
    *result = std::move(outcome);
    changed_.notify_all();
  });
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, as_duration(timeout + turn_seconds),
                    [&] { return result->has_value() || failure_; });
  return std::move(*result).value_or(RpcResult());
}

bool Member::await_failure(double seconds) {
  std::unique_lock lock(mutex_);
  if (changed_.wait_for(lock, as_duration(seconds), [&] { return failed(); })) return true;
  lock.unlock();
  // On a crowded host, a notice may lie unread for longer than any fixed time.
  catch_up();
  return failed();
}

void Member::catch_up() {
  const auto read = std::make_shared<bool>(false);
  service_.post_after_callers(*this, [this, read] {
    const std::lock_guard lock(mutex_);
    *read = true;
    changed_.notify_all();
  });
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, as_duration(turn_seconds), [&] { return *read; });
}

std::optional<Report> Member::find_goodbye(int peer) {
  std::unique_lock lock(mutex_);
  if (!goodbyes_.contains(peer)) return std::nullopt;
  Report goodbye = goodbyes_.at(peer);
  lock.unlock();
  absorb(peer, goodbye);
  return goodbye;
}

void Member::begin_leaving() {
  if (membership_) membership_->leave();
  const std::lock_guard lock(mutex_);
  leaving_ = true;
}

void Member::say_goodbye() {
  const std::set<int> peers = connector_.linked_peers();
  {
    const std::lock_guard lock(mutex_);
    unparted_ = peers;
  }
  for (const int peer : peers) {
    if (find_goodbye(peer)) continue;
    ask(peer, {}, std::min(settings_.silence, settings_.timeout),
        [this, peer](const RpcResult&) { part_from(peer); });
  }
  for (bool over = false; !over; over = over || settings_.interrupt.requested()) {
    std::unique_lock lock(mutex_);
    over = changed_.wait_for(lock, as_duration(max_sleep_seconds),
                             [&] { return unparted_.empty() || failed(); });
  }
}

void Member::close() {
  const bool has_gone_on = shrinks_ > 0 || (membership_ && membership_->epoch() > 0);
  service_.close(
      *this, has_gone_on ? std::make_shared<ClosedEndpoint>(service_, roster(), shrinks_, sender())
                         : nullptr);
}

void Member::part_from(int peer) {
  const std::lock_guard lock(mutex_);
  unparted_.erase(peer);
  changed_.notify_all();
}

void Member::serve(const Request& request, FrameStream frames, const Key& session_key) {
  if (request.purpose == Purpose::join) {
    if (!membership_) return;
    return service_.answer(*this, std::move(frames), Frame(session_key, encode(welcome())));
  }
  const bool from_peer =
      request.from >= 0 && request.from < roster().size() && request.from != roster().rank;
  const bool from_member = from_peer && check_sender(request.from, request.sender);
  if (request.purpose == Purpose::link) {
    if (from_member) connector_.serve(request, std::move(frames), session_key);
    return;
  }
  if (request.purpose == Purpose::lifeline) {
    if (from_peer && membership_) {
      membership_->serve_lifeline(request, std::move(frames), session_key);
    }
    return;
  }
  if (request.purpose == Purpose::fence && from_peer && request.report.shrinks > shrinks_) {
    // Another rank that was left out may have only this one to learn it from.
    shrinks_ = request.report.shrinks;
    fence("the other ranks have shrunk the communicator without it");
  }
  PaxosReply vote;
  if (from_member) absorb(request.from, request.report);
  if (from_member && membership_) vote = membership_->answer(request.motion);
  const Reply reply{true, report(request.from), sender(), std::move(vote)};
  service_.answer(*this, std::move(frames), Frame(session_key, encode(reply)));
}

JoinReply Member::welcome() const {
  const Report mine = report(-1);
  FlatRoster flat = FlatRoster::from(roster());
  flat.key.clear();
  return {wire_version,       mine.status,     mine.failure,
          settings_.shared(), std::move(flat), *membership_->view()};
}

Report Member::report(int reader) const {
  Report mine{
      .past = history_.past(), .waits = waits(), .given_up = given_up_, .shrinks = shrinks_};
  std::ranges::copy(reachability_.doubted_ranks(), std::back_inserter(mine.doubted));
  const std::lock_guard lock(mutex_);
  if (envelopes_) mine.envelopes = envelopes_->contains(reader) ? envelopes_->at(reader) : 0;
  mine.leaving = leaving_;
  if (failure_) {
    mine.status = failure_->status();
    mine.blamed = failure_->rank();
    mine.failure = std::string_view(failure_->what()).substr(0, max_failure_bytes);
  }
  return mine;
}

void Member::absorb(int peer, const Report& theirs) {
  if (theirs.given_up >= 0 && theirs.given_up < roster().size()) {
    if (given_up_ < 0) reachability_.on_silence(theirs.given_up, now() - settings_.silence);
    give_up_on(theirs.given_up);
  }
  if (theirs.shrinks <= shrinks_) reachability_.on_report(peer);
  if (theirs.status != TUTTI_OK)
    return fail({theirs.status, printable(theirs.failure), theirs.blamed});
  if (theirs.leaving) {
    const std::lock_guard lock(mutex_);
    goodbyes_[peer] = theirs;
  }
  if (const auto difference = find_difference(roster().rank, history_.past(), peer, theirs.past)) {
    const std::string of = roster().name.empty() ? "" : fmt::format("in \"{}\", ", roster().name);
    fail({TUTTI_MISMATCH, of + *difference});
  }
  // A peer that leaves may close before it answers this rank's own goodbye.
  if (theirs.leaving) part_from(peer);
}

}  // namespace tutti
