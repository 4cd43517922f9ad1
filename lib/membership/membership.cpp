#include "lib/membership/membership.hpp"

#include <fmt/format.h>

#include <future>

#include "lib/control/endpoint.hpp"
#include "lib/membership/launcher_reports.hpp"
#include "lib/os/invariant.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

// Neighbours are this near in the ring of members, or at a distance that is a power of two.
constexpr int neighbourhood = 8;
constexpr double tying_seconds = 2;
// A lifeline that was refused, as by a firewall, is tried again this often.
constexpr double retying_seconds = 1;

// The ranks whose seats in `one` are not in `other`.
std::vector<int> ranks_only_in(const View& one, const View& other) {
  std::vector<int> ranks;
  for (const MemberId& id : one.members) {
    if (!other.has(id)) ranks.push_back(id.rank);
  }
  return ranks;
}

}  // namespace

class Membership::Ticker final : public Task {
 public:
  explicit Ticker(Membership& membership) : membership_(membership) {}
  [[nodiscard]] pollfd entry() const override { return {-1, 0, 0}; }
  bool advance(double time) override {
    membership_.tick(time);
    return false;
  }

 private:
  Membership& membership_;
};

Membership::Membership(Service& service, Member& member, const SenderInfo& sender)
    : service_(service),
      member_(member),
      own_{member.roster().rank, sender.incarnation},
      epoch_(sender.view.epoch),
      view_(std::make_shared<View>(sender.view)),
      lifelines_(
          service, member,
          [this](MemberId peer, const DeathRecord& death) { note_end(peer, death); },
          [this] { connect_lifelines(); }),
      agreement_(*this, own_, sender.view) {
  check(sender.view);
}

void Membership::connect() {
  // Its future is ready when the last dial has let go of it.
  auto until_tied = std::make_shared<std::promise<void>>();
  const std::future<void> tied = until_tied->get_future();
  service_.post(member_,
                [this, until_tied = std::move(until_tied)] { connect_lifelines(until_tied); });
  service_.post(member_, std::make_unique<Ticker>(*this));
  tied.wait_for(as_duration(tying_seconds));
}

SenderInfo Membership::sender() const {
  const std::lock_guard lock(mutex_);
  return {*view_, own_.incarnation};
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

bool Membership::is_dead(int rank) const { return died_contesting(rank).has_value(); }

std::optional<bool> Membership::died_contesting(int rank) const {
  const std::lock_guard lock(mutex_);
  for (const auto& [id, death] : dead_) {
    if (id.rank == rank) return death.contested > view_->epoch;
  }
  return std::nullopt;
}

bool Membership::has_candidates() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(
      candidates_, [&](const Replacement& one) { return view_->find(one.id.rank) == nullptr; });
}

void Membership::presume_dead(int rank) {
  service_.post(member_, [this, rank] { lifelines_.mark_dead({rank}, {}); });
}

void Membership::request_view_change(uint32_t epoch, std::optional<int> silent) {
  calls_ |= frozen;
  service_.post(member_, [=, this] {
    if (epoch == epoch_) agreement_.request_view_change(silent);
  });
}

void Membership::leave() {
  service_.post(member_, [this] { lifelines_.publish_committed(calls_ / one_call); });
}

void Membership::withdraw() {
  leave();
  service_.post(member_, [this] {
    agreement_.withdraw();
    lifelines_.close_all();
  });
}

void Membership::contest_epoch() {
  service_.post(member_, [this] { contest(epoch_); });
}

void Membership::commit_and_admit(uint32_t epoch, const Progress& admitting) {
  if (const std::lock_guard lock(mutex_); !interrupted()) {
    calls_ = admitting.committed * one_call + frozen;
    admitting_ = admitting;
  }
  request_view_change(epoch);
}

Membership::SharedView Membership::resume(uint32_t epoch) {
  const std::lock_guard lock(mutex_);
  if (view_->epoch < epoch) return nullptr;
  calls_ = view_->start.committed * one_call + (has_voted_ ? frozen : 0);
  return view_;
}

bool Membership::check_sender(int peer, const SenderInfo& theirs) {
  check(theirs.view);
  return agreement_.check_sender(peer, theirs);
}

PaxosReply Membership::answer(const PaxosRequest& motion) {
  check(motion.proposal);
  return agreement_.answer(motion);
}

void Membership::send(int to, const PaxosRequest& motion) {
  member_.ask(to, {.motion = motion}, member_.settings().silence,
              [this, to, motion](const RpcResult& outcome) {
                const PaxosReply& vote = outcome.reply.vote;
                check(vote.proposal);
                check(vote.voter.candidates);
                if (outcome.kind == RpcResult::Kind::answered) {
                  return agreement_.on_reply(to, motion, vote);
                }
                const bool silent = outcome.kind == RpcResult::Kind::silent;
                agreement_.on_no_reply(
                    to, motion, silent ? Agreement::Absence::silent : Agreement::Absence::refused);
              });
}

VoterState Membership::freeze() {
  const std::lock_guard lock(mutex_);
  has_voted_ = true;
  const Progress own{calls_.fetch_or(frozen) / one_call};
  member_.connector().doorbell(Traffic::collective).ring();
  // The lane may still be in an earlier epoch, and then its count is behind the view's.
  const bool admits = admitting_.committed > view_->start.committed;
  return {admits ? admitting_ : own, lifelines_.deaths(*view_), candidates_};
}

void Membership::install(const View& view) {
  const SharedView before = this->view();
  invariant(view.epoch > before->epoch && view.start.committed >= before->start.committed,
            "each view has a later epoch than the one before, and starts no earlier");
  announce(*before, view);
  std::vector<int> changed = ranks_only_in(*before, view);
  std::ranges::copy(ranks_only_in(view, *before), std::back_inserter(changed));
  member_.renew(view, changed);
  {
    const std::lock_guard lock(mutex_);
    view_ = std::make_shared<View>(view);
    if (view.start.admits) admission_ = view_;
    // An applicant knows the cards as they were, so after an admission it has to apply afresh.
    if (view.admissions != before->admissions) candidates_.clear();
    std::erase_if(dead_, [&](const auto& dead) { return !view.has(dead.first); });
    has_voted_ = false;
    calls_ |= frozen;
    epoch_ = view.epoch;
  }
  member_.wake_lanes();
  connect_lifelines();
}

// One rank warns for all.
void Membership::announce(const View& before, const View& after) const {
  const Roster& roster = member_.roster();
  const int verbosity = member_.settings().verbosity;
  const tutti_log_level level = after.members.front() == own_ ? TUTTI_LOG_WARN : TUTTI_LOG_INFO;
  for (const int rank : ranks_only_in(before, after)) {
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
  std::string cause = "the other ranks have declared it lost, and have gone on without it";
  if (why == Agreement::FenceCause::outnumbered) {
    cause = "it cannot reach a majority of the ranks, so it must not go on";
  }
  if (!absent.empty()) {
    cause += fmt::format("; out of reach: rank {}", fmt::join(absent, ", rank "));
  }
  member_.fence(cause);
}

void Membership::tick(double time) {
  agreement_.tick();
  if (time < tied_at_ + retying_seconds) return;
  tied_at_ = time;
  connect_lifelines();
}

// An applicant's lifelines carry its card, and its application lasts as long as they do.
void Membership::connect_lifelines(const std::shared_ptr<void>& until_tied) {
  if (member_.failed()) return;
  const SharedView now = view();
  Request request{.purpose = Purpose::lifeline};
  if (!now->has(own_)) request.card = encode(member_.roster().card(own_.rank));
  for (const int rank : neighbours()) {
    const MemberId peer = *now->find(rank);
    if (!lifelines_.lacks(peer) || !dialling_.emplace(rank, peer.incarnation).second) continue;
    member_.ask(rank, request, forever, [this, peer, until_tied](RpcResult outcome) {
      dialling_.erase({peer.rank, peer.incarnation});
      if (!outcome.reply.accepted) return;
      lifelines_.hold({peer.rank, outcome.reply.sender.incarnation}, std::move(outcome.socket));
    });
  }
}

// Both ends hold a lifeline that was accepted, since to drop it would be to feign death.
void Membership::serve_lifeline(const Request& request, FrameStream frames,
                                const Key& session_key) {
  // A caller that hung up while this process was stopped has left no last words here, and may have
  // gone on without this rank.
  if (pollfd hung_up{frames.socket().get(), POLLRDHUP, 0}; poll(&hung_up, 1, 0) == 1) return;
  const MemberId peer{request.from, request.sender.incarnation};
  if (const std::lock_guard lock(mutex_);
      !request.card.empty() && request.sender.view.admissions == view_->admissions) {
    std::erase_if(candidates_, [&](const Replacement& one) { return one.id.rank == peer.rank; });
    candidates_.push_back({peer, request.card});
  }
  const Frame frame(session_key, encode(Reply{.accepted = true, .sender = member_.sender()}));
  service_.answer(member_, std::move(frames), frame,
                  [this, peer](ByteStream socket) { lifelines_.hold(peer, std::move(socket)); });
}

void Membership::note_end(MemberId peer, const DeathRecord& death) {
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(candidates_, [&](const Replacement& one) { return one.id == peer; });
    if (view_->has(peer)) dead_.emplace_back(peer, death);
  }
  member_.wake_lanes();
  agreement_.on_death();
}

void Membership::check(const View& view) const {
  int next = 0;
  for (const MemberId& id : view.members) {
    if (id.rank < next || id.rank >= member_.roster().size()) throw Malformed();
    next = id.rank + 1;
  }
  if (view.epoch > 0 && view.members.empty()) throw Malformed();
  check(view.replacements);
}

void Membership::check(std::span<const Replacement> replacements) const {
  for (const Replacement& replacement : replacements) {
    if (replacement.id.rank < 0 || replacement.id.rank >= member_.roster().size())
      throw Malformed();
  }
}

}  // namespace tutti
