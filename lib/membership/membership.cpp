#include "lib/membership/membership.hpp"

#include <fmt/format.h>

#include "lib/membership/launcher_reports.hpp"
#include "lib/os/invariant.hpp"

namespace tutti {
namespace {

// Neighbours are this near in the ring of members, or at a distance that is a power of two.
constexpr int neighbourhood = 8;
constexpr double connect_wait_seconds = 2;
// A lifeline that was refused, as by a firewall, is tried again this often.
constexpr double reconnect_seconds = 1;

// The ranks of the members of `one` that are not members of `other`.
std::vector<int> ranks_only_in(const View& one, const View& other) {
  std::vector<int> ranks;
  for (const MemberId& id : one.members) {
    if (!other.has(id)) ranks.push_back(id.rank);
  }
  return ranks;
}

View first_view(int size, const SenderInfo& sender) {
  if (size <= max_surviving_ranks) return sender.incarnation != 0 ? sender.view : View::first(size);
  throw Failure(TUTTI_UNSUPPORTED, fmt::format("survive and shrink take at most {} ranks, not {}",
                                               max_surviving_ranks, size));
}

}  // namespace

Membership::Membership(Endpoint& endpoint, const SenderInfo& sender)
    : endpoint_(endpoint),
      context_(endpoint.context),
      own_{context_.rank, sender.incarnation},
      epoch_(sender.view.epoch),
      view_(std::make_shared<View>(first_view(context_.size, sender))),
      lifelines_(context_.service, endpoint, std::bind_front(&Membership::on_death, this),
                 [this] { connect_lifelines(); }),
      agreement_(*this, own_, *view_) {
  validate(*view_);
  endpoint.membership = this;
  endpoint.failure.leave_view = [this] {
    publish_committed();
    post([this] {
      agreement_.leave();
      lifelines_.close_all();
    });
  };
}

void Membership::connect() {
  const auto has_dialled = std::make_shared<std::atomic<bool>>(false);
  context_.service.repeat(endpoint_, 0, [=, this, last = -forever](double time) mutable {
    agreement_.tick();
    if (time < last + reconnect_seconds) return;
    last = time;
    connect_lifelines(*has_dialled);
    if (!has_dialled->exchange(true)) context_.notifier.notify();
  });
  context_.notifier.wait_for(connect_wait_seconds, [&] {
    const std::lock_guard lock(mutex_);
    return *has_dialled && dialling_.empty();
  });
}

Membership::SharedView Membership::view() const {
  const std::lock_guard lock(mutex_);
  return view_;
}

Membership::SharedView Membership::admission() const {
  const std::lock_guard lock(mutex_);
  return admission_;
}

std::vector<int> Membership::neighbours() const {
  const std::vector<int> ranks = view()->ranks();
  const auto size = std::ssize(ranks);
  const auto place = std::ranges::lower_bound(ranks, own_.rank) - ranks.begin();
  std::set<int> near;
  for (int distance = 0; distance < size; distance += distance < neighbourhood ? 1 : distance) {
    near.insert({ranks[(place + distance) % size], ranks[(place + size - distance) % size]});
  }
  near.erase(own_.rank);
  return {near.begin(), near.end()};
}

std::optional<DeathRecord> Membership::death_of(int rank) const {
  const std::lock_guard lock(mutex_);
  for (const auto& [id, death] : dead_) {
    if (id.rank == rank) return death;
  }
  return std::nullopt;
}

bool Membership::has_candidates() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(
      candidates_, [&](const Replacement& one) { return view_->find(one.id.rank) == nullptr; });
}

void Membership::presume_dead(int rank) {
  post([this, rank] { lifelines_.mark_dead({rank}, {}); });
}

void Membership::concede(std::vector<int> silent) {
  post([this, silent = std::move(silent)] {
    agreement_.fence(Agreement::FenceCause::outnumbered, silent);
  });
}

void Membership::request_view_change(uint32_t epoch, std::optional<int> silent, Traffic lane) {
  calls_[index_of(lane)] |= frozen;
  post([=, this] {
    if (epoch == epoch_) agreement_.request_view_change(silent);
  });
}

void Membership::publish_committed() {
  post([this] {
    lifelines_.publish_committed(
        {.committed = calls_[0] / one_call, .gpu_committed = calls_[1] / one_call});
  });
}

void Membership::contest_epoch() {
  post([this] { contest(epoch_); });
}

void Membership::commit_and_admit(uint32_t epoch, const Progress& admitting) {
  if (const std::lock_guard lock(mutex_); !is_frozen(Traffic::collective)) {
    calls_[0] = admitting.committed * one_call + frozen;
    admitting_ = admitting;
  }
  request_view_change(epoch);
}

Membership::SharedView Membership::resume(Traffic lane, uint32_t epoch) {
  const std::lock_guard lock(mutex_);
  if (view_->epoch < epoch) return nullptr;
  calls_[index_of(lane)] =
      view_->start.committed_in(lane) * one_call + (has_promised_ ? frozen : 0);
  return view_;
}

bool Membership::check_sender(int peer, const SenderInfo& theirs) {
  validate(theirs.view);
  return agreement_.check_sender(peer, theirs);
}

Bytes Membership::answer(const Bytes& payload) {
  const auto request = decode<PaxosRequest>(payload);
  validate(request.proposal);
  return encode(agreement_.answer(request));
}

void Membership::send(int to, const PaxosRequest& request) {
  using enum Agreement::Absence;
  const auto then = [this, to, request](const RpcResult& result) {
    // A peer that does not count this rank as a member sends no payload.
    if (!result.is_answered() || result.reply.payload.empty()) {
      return agreement_.on_no_reply(to, request, result.is_silent() ? silent : refused);
    }
    const auto reply = decode<PaxosReply>(result.reply.payload);
    validate(reply.proposal);
    validate(reply.voter.candidates);
    agreement_.on_reply(to, request, reply);
  };
  endpoint_.call(to, {.payload = encode(request)}, context_.settings.silence, then);
}

Progress Membership::freeze_lanes() {
  return {.committed = calls_[0].fetch_or(frozen) / one_call,
          .gpu_committed = calls_[1].fetch_or(frozen) / one_call};
}

VoterState Membership::freeze() {
  const std::lock_guard lock(mutex_);
  has_promised_ = true;
  Progress own = freeze_lanes();
  context_.wake_lanes();
  // The lane may still be in an earlier epoch, and then its count is behind the view's.
  if (admitting_.committed > view_->start.committed) own.catch_up_with(admitting_);
  return {own, lifelines_.deaths(*view_), candidates_};
}

void Membership::install(const View& view) {
  const SharedView before = this->view();
  invariant(view.epoch > before->epoch && view.start.committed >= before->start.committed,
            "each view has a later epoch than the one before, and starts no earlier");
  log_change(*before, view);
  if (!view.replacements.empty()) take_in(view);
  std::vector<int> changed = ranks_only_in(*before, view);
  std::ranges::copy(ranks_only_in(view, *before), std::back_inserter(changed));
  endpoint_.on_new_epoch(view.epoch, changed);
  {
    const std::lock_guard lock(mutex_);
    view_ = std::make_shared<View>(view);
    if (view.start.admits) admission_ = view_;
    // A candidate knows the cards as they were, so after an admission it has to apply again.
    if (view.admissions != before->admissions) candidates_.clear();
    std::erase_if(dead_, [&](const auto& dead) { return !view.has(dead.first); });
    has_promised_ = false;
    freeze_lanes();
    epoch_ = view.epoch;
  }
  context_.wake_lanes();
  connect_lifelines();
}

// Puts the replacements' cards in the roster. A replacement itself takes over the job's counts.
void Membership::take_in(const View& view) {
  Roster next = context_.roster();
  std::vector<Card> cards = *next.cards;
  for (const Replacement& replacement : view.replacements) {
    cards[next.card_of_rank[replacement.id.rank]] = decode<Card>(replacement.card);
    if (replacement.id.rank != own_.rank) continue;
    context_.splits = view.start.splits;
    context_.shrinks = view.start.shrinks;
  }
  next.cards = std::make_shared<const std::vector<Card>>(std::move(cards));
  context_.replace_roster(std::move(next));
}

// Only the lowest rank warns, so that a loss gives one warning in the job.
void Membership::log_change(const View& before, const View& after) const {
  const Roster& roster = context_.roster();
  const int verbosity = context_.settings.verbosity;
  const tutti_log_level level = after.members.front() == own_ ? TUTTI_LOG_WARN : TUTTI_LOG_INFO;
  for (const int rank : ranks_only_in(before, after)) {
    if (rank == own_.rank) continue;  // The roster has this replacement's card, not the lost one's.
    if (agreement_.was_silent(rank)) report_left_out(roster.card(rank));
    log(verbosity, level,
        fmt::format("{} is lost after call {}, and {} of {} ranks go on", roster.describe(rank),
                    after.start.committed, after.members.size(), roster.size()));
  }
  for (const Replacement& replacement : after.replacements) {
    log(verbosity, TUTTI_LOG_INFO,
        fmt::format("rank {} is back after call {}", replacement.id.rank, after.start.committed));
  }
}

void Membership::fence(Agreement::FenceCause why, const std::vector<int>& absent) {
  lifelines_.close_all();
  std::string cause = why == Agreement::FenceCause::outnumbered
                          ? "it cannot reach a majority of the ranks, so it must not go on"
                          : "the other ranks have declared it lost, and have gone on without it";
  if (!absent.empty())
    cause += fmt::format("; out of reach: rank {}", fmt::join(absent, ", rank "));
  endpoint_.failure.fence(cause);
}

// A candidate's lifelines carry its card, and it is a candidate for as long as they last.
void Membership::connect_lifelines(bool is_late) {
  if (endpoint_.failure.is_set()) return;
  const SharedView current = view();
  Request request{.purpose = Purpose::lifeline, .is_late = is_late};
  if (!current->has(own_)) request.payload = encode(context_.roster().card(own_.rank));
  for (const int rank : neighbours()) {
    const MemberId peer = *current->find(rank);
    if (!lifelines_.lacks(peer)) continue;
    if (const std::lock_guard lock(mutex_); !dialling_.insert(peer).second) continue;
    endpoint_.call(rank, request, forever, [=, this](RpcResult result) {
      if (result.reply.accepted) {
        lifelines_.hold({peer.rank, result.reply.sender.incarnation}, std::move(result.socket),
                        is_late);
      }
      std::unique_lock lock(mutex_);
      dialling_.erase(peer);
      lock.unlock();
      context_.notifier.notify();
    });
  }
}

// Both ends hold a lifeline that was accepted, since dropping it would look like a death.
void Membership::serve_lifeline(const Request& request, Incoming incoming) {
  // A peer that hung up while this process was stopped has written no record here, and may have
  // gone on without this rank.
  if (pollfd entry{incoming.frames.socket().get(), POLLRDHUP, 0}; poll(&entry, 1, 0) == 1) return;
  const MemberId peer{request.from, request.sender.incarnation};
  if (const std::lock_guard lock(mutex_);
      !request.payload.empty() && request.sender.view.admissions == view_->admissions) {
    std::erase_if(candidates_, [&](const Replacement& one) { return one.id.rank == peer.rank; });
    candidates_.push_back({peer, request.payload});
  }
  context_.service.reply(endpoint_, std::move(incoming),
                         encode(Reply{.accepted = true, .sender = endpoint_.sender()}),
                         [this, peer, is_late = request.is_late](ByteStream socket) {
                           lifelines_.hold(peer, std::move(socket), is_late);
                         });
}

void Membership::on_death(MemberId peer, const DeathRecord& death) {
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(candidates_, [&](const Replacement& one) { return one.id == peer; });
    if (view_->has(peer)) dead_.emplace_back(peer, death);
  }
  context_.wake_lanes();
  agreement_.on_death();
}

// Ranks from a socket are used as indices, so these two check them.
void Membership::validate(const View& view) const {
  int next = 0;
  for (const MemberId& id : view.members) {
    if (id.rank < next || id.rank >= context_.size) throw Malformed();
    next = id.rank + 1;
  }
  if (view.epoch > 0 && view.members.empty()) throw Malformed();
  validate(view.replacements);
}

void Membership::validate(std::span<const Replacement> replacements) const {
  for (const Replacement& one : replacements) {
    if (one.id.rank < 0 || one.id.rank >= context_.size) throw Malformed();
  }
}

}  // namespace tutti
