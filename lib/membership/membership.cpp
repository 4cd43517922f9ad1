#include "lib/membership/membership.hpp"

#include <fmt/format.h>

#include <future>

#include "lib/os/log.hpp"
#include "lib/membership/launcher_reports.hpp"
#include "lib/control/endpoint.hpp"
#include "lib/os/invariant.hpp"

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
  for (const Seat& seat : one.members) {
    if (!other.has(seat)) ranks.push_back(seat.rank);
  }
  return ranks;
}

}  // namespace

class Membership::Ticker final : public Errand {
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

Membership::Membership(Service& service, Member& member, const Standing& standing)
    : service_(service),
      member_(member),
      own_{member.roster().rank, standing.token},
      epoch_(standing.view.epoch),
      view_(std::make_shared<View>(standing.view)),
      lifelines_(
          service, member,
          [this](Seat peer, const Obituary& obituary) { note_end(peer, obituary); },
          [this] { tie_lifelines(); }),
      agreement_(*this, own_, standing.view) {
  check(standing.view);
}

void Membership::connect() {
  // Its future is ready when the last dial has let go of it.
  auto until_tied = std::make_shared<std::promise<void>>();
  const std::future<void> tied = until_tied->get_future();
  service_.post(member_, [this, until_tied = std::move(until_tied)] { tie_lifelines(until_tied); });
  service_.post(member_, std::make_unique<Ticker>(*this));
  tied.wait_for(as_duration(tying_seconds));
}

Standing Membership::standing() const {
  const std::lock_guard lock(mutex_);
  return {*view_, own_.token};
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
  for (const auto& [seat, obituary] : dead_) {
    if (seat.rank == rank) return obituary.contested > view_->epoch;
  }
  return std::nullopt;
}

bool Membership::has_applicants() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(
      applicants_, [&](const Newcomer& one) { return view_->find(one.seat.rank) == nullptr; });
}

void Membership::presume_dead(int rank) {
  service_.post(member_, [this, rank] { lifelines_.bury({rank}, {}); });
}

void Membership::call_for_change(uint32_t epoch, std::optional<int> silent) {
  calls_ |= frozen;
  service_.post(member_, [=, this] {
    if (epoch == epoch_) agreement_.call_for_change(silent);
  });
}

void Membership::leave() {
  service_.post(member_, [this] { lifelines_.say_committed(calls_ / one_call); });
}

void Membership::withdraw() {
  leave();
  service_.post(member_, [this] {
    agreement_.withdraw();
    lifelines_.let_go();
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
  call_for_change(epoch);
}

Membership::SharedView Membership::resume(uint32_t epoch) {
  const std::lock_guard lock(mutex_);
  if (view_->epoch < epoch) return nullptr;
  calls_ = view_->start.committed * one_call + (has_voted_ ? frozen : 0);
  return view_;
}

bool Membership::heed(int peer, const Standing& theirs) {
  check(theirs.view);
  return agreement_.heed(peer, theirs);
}

Vote Membership::answer(const Motion& motion) {
  check(motion.proposal);
  return agreement_.answer(motion);
}

void Membership::send(int to, const Motion& motion) {
  member_.ask(to, {.motion = motion}, member_.settings().silence,
              [this, to, motion](const Outcome& outcome) {
                const Vote& vote = outcome.reply.vote;
                check(vote.proposal);
                check(vote.testimony.applicants);
                if (outcome.kind == Outcome::Kind::answered) {
                  return agreement_.hear(to, motion, vote);
                }
                const bool silent = outcome.kind == Outcome::Kind::silent;
                agreement_.miss(to, motion,
                                silent ? Agreement::Absence::silent : Agreement::Absence::refused);
              });
}

Testimony Membership::testify() {
  const std::lock_guard lock(mutex_);
  has_voted_ = true;
  const Progress own{calls_.fetch_or(frozen) / one_call};
  member_.switchboard().doorbell(Traffic::collective).ring();
  // The lane may still be in an earlier epoch, and then its count is behind the view's.
  const bool admits = admitting_.committed > view_->start.committed;
  return {admits ? admitting_ : own, lifelines_.obituaries(*view_), applicants_};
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
    if (view.admissions != before->admissions) applicants_.clear();
    std::erase_if(dead_, [&](const auto& dead) { return !view.has(dead.first); });
    has_voted_ = false;
    calls_ |= frozen;
    epoch_ = view.epoch;
  }
  member_.wake_lanes();
  tie_lifelines();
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
  for (const Newcomer& newcomer : after.newcomers) {
    log(verbosity, TUTTI_LOG_INFO,
        fmt::format("rank {} is back after call {}", newcomer.seat.rank, after.start.committed));
  }
}

void Membership::retire(Agreement::Retirement why, const std::vector<int>& absent) {
  lifelines_.let_go();
  std::string cause = "the other ranks have declared it lost, and have gone on without it";
  if (why == Agreement::Retirement::outnumbered) {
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
  tie_lifelines();
}

// An applicant's lifelines carry its card, and its application lasts as long as they do.
void Membership::tie_lifelines(const std::shared_ptr<void>& until_tied) {
  if (member_.failed()) return;
  const SharedView now = view();
  Request request{.purpose = Purpose::lifeline};
  if (!now->has(own_)) request.card = encode(member_.roster().card(own_.rank));
  for (const int rank : neighbours()) {
    const Seat peer = *now->find(rank);
    if (!lifelines_.lacks(peer) || !dialling_.emplace(rank, peer.token).second) continue;
    member_.ask(rank, request, forever, [this, peer, until_tied](Outcome outcome) {
      dialling_.erase({peer.rank, peer.token});
      if (!outcome.reply.accepted) return;
      lifelines_.hold({peer.rank, outcome.reply.standing.token}, std::move(outcome.socket));
    });
  }
}

// Both ends hold a lifeline that was accepted, since to drop it would be to feign death.
void Membership::serve_lifeline(const Request& request, Channel channel, const Key& session_key) {
  // A caller that hung up while this process was stopped has left no last words here, and may have
  // gone on without this rank.
  if (pollfd hung_up{channel.socket().get(), POLLRDHUP, 0}; poll(&hung_up, 1, 0) == 1) return;
  const Seat peer{request.from, request.standing.token};
  if (const std::lock_guard lock(mutex_);
      !request.card.empty() && request.standing.view.admissions == view_->admissions) {
    std::erase_if(applicants_, [&](const Newcomer& one) { return one.seat.rank == peer.rank; });
    applicants_.push_back({peer, request.card});
  }
  const Frame frame(session_key, encode(Reply{.accepted = true, .standing = member_.standing()}));
  service_.answer(member_, std::move(channel), frame,
                  [this, peer](Stream socket) { lifelines_.hold(peer, std::move(socket)); });
}

void Membership::note_end(Seat peer, const Obituary& obituary) {
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(applicants_, [&](const Newcomer& one) { return one.seat == peer; });
    if (view_->has(peer)) dead_.emplace_back(peer, obituary);
  }
  member_.wake_lanes();
  agreement_.mourn();
}

void Membership::check(const View& view) const {
  int next = 0;
  for (const Seat& seat : view.members) {
    if (seat.rank < next || seat.rank >= member_.roster().size()) throw Malformed();
    next = seat.rank + 1;
  }
  if (view.epoch > 0 && view.members.empty()) throw Malformed();
  check(view.newcomers);
}

void Membership::check(std::span<const Newcomer> newcomers) const {
  for (const Newcomer& newcomer : newcomers) {
    if (newcomer.seat.rank < 0 || newcomer.seat.rank >= member_.roster().size()) throw Malformed();
  }
}

}  // namespace tutti
