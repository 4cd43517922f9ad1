#include "lib/membership/agreement.hpp"

namespace tutti {
namespace {

using enum PaxosRequest::Kind;

// A member that only a voter has found silent gets this long, in case the fault was the voter's.
constexpr int grace_ticks = 3;
// A refusal may be a moment ahead of the news of a death, so the leader prepares again.
constexpr int max_retries = 4;
// A view, with the replacements' cards, has to fit in a message.
constexpr size_t max_replacements = 8;

}  // namespace

bool is_quorum(std::span<const int> voters, std::span<const int> against) {
  return voters.size() > against.size() ||
         (voters.size() == against.size() && std::ranges::min(voters) < std::ranges::min(against));
}

struct Agreement::Count {
  std::vector<int> voters;
  std::vector<int> against;
  Progress progress;
  bool leaves_out_live = false;  // A member that counts against the voters may be alive.
  bool should_retry = false;     // An absent member may answer if it is asked again.
  bool awaits_silent = false;
  bool awaits_others = false;

  [[nodiscard]] bool is_quorum() const { return tutti::is_quorum(voters, against); }
};

bool Agreement::check_sender(int from, const SenderInfo& theirs) {
  if (theirs.view.epoch > view_.epoch && !fenced_) adopt(theirs.view);
  return view_.has({from, theirs.incarnation}) && !theirs.fenced;
}

void Agreement::adopt(const View& view) {
  if (view_.has(own_) && !view.has(own_)) return fence(FenceCause::left_out);
  view_ = view;
  were_silent_ = std::move(state_.silent);
  state_ = {};
  world_.install(view_);
}

void Agreement::leave() {
  fenced_ = true;
  state_ = {};
}

void Agreement::fence(FenceCause why, const std::vector<int>& absent) {
  leave();
  world_.fence(why, absent);
}

bool Agreement::is_current(const PaxosRequest& request) const {
  return request.epoch == view_.epoch && view_.has(own_) && !fenced_;
}

void Agreement::request_view_change(std::optional<int> silent) {
  if (!view_.has(own_) || fenced_) return;
  if (silent) state_.silent.insert(*silent);
  if (state_.role == Role::idle) lead();
}

// The voter's side.

PaxosReply Agreement::answer(const PaxosRequest& request) {
  if (!is_current(request) || request.kind == ping || request.ballot < state_.promised) {
    return {.promised = state_.promised};
  }
  follow(request.ballot);
  if (request.kind == no_quorum) {
    fence(FenceCause::outnumbered);
  } else if (request.kind == contest) {
    world_.contest(view_.epoch);
  } else if (request.kind == accept) {
    state_.accepted = request.ballot;
    state_.proposal = request.proposal;
  } else {
    return {state_.promised,
            state_.accepted,
            state_.proposal,
            world_.freeze(),
            {state_.silent.begin(), state_.silent.end()}};
  }
  return {.promised = state_.promised};
}

void Agreement::follow(Ballot ballot) {
  if (ballot <= state_.promised) return;
  state_.promised = ballot;
  state_.role = Role::following;
  state_.watching = false;
}

void Agreement::tick() {
  if (state_.role == Role::following && !std::exchange(state_.watching, true)) {
    world_.send(state_.promised.leader, {ping, view_.epoch, state_.promised});
  } else if (state_.role == Role::preparing) {
    const Count now = count();
    if (now.awaits_others) return;
    ++state_.ticks;
    if (!now.should_retry || state_.retries == max_retries) return try_to_propose();
    ++state_.retries;
    lead();
  }
}

// The leader's side.

void Agreement::lead() {
  state_.promised = {state_.promised.round + 1, own_.rank};
  state_.role = Role::preparing;
  state_.promises.clear();
  state_.absent.clear();
  state_.ticks = 0;
  const PaxosRequest request{prepare, view_.epoch, state_.promised};
  for (const int rank : view_.ranks()) {
    if (rank != own_.rank) world_.send(rank, request);
  }
  on_reply(own_.rank, request, answer(request));
}

void Agreement::on_reply(int from, const PaxosRequest& request, const PaxosReply& reply) {
  if (!is_current(request) || state_.role == Role::idle) return;
  follow(reply.promised);
  if (request.ballot != state_.promised) return;
  if (request.kind == ping) {
    state_.watching = false;
  } else if (request.kind == prepare && state_.role == Role::preparing) {
    state_.promises[from] = reply;
    try_to_propose();
  } else if (request.kind == contest || request.kind == accept) {
    state_.unconfirmed.erase(from);
    if (state_.unconfirmed.empty()) request.kind == contest ? send_to_voters(accept) : decide();
  }
}

void Agreement::on_no_reply(int from, const PaxosRequest& request, Absence absence) {
  if (!is_current(request) || state_.role == Role::idle) return;
  if (absence == Absence::silent) state_.silent.insert(from);
  if (request.ballot != state_.promised) return;
  if (request.kind != prepare) return lead();
  state_.absent[from] = absence;
  if (state_.role == Role::preparing) try_to_propose();
}

void Agreement::on_death() {
  if (state_.role != Role::preparing) return;
  state_.promises[own_.rank].voter = world_.freeze();
  try_to_propose();
}

Agreement::Count Agreement::count() const {
  Count count{
      .progress = {.committed = view_.start.committed, .gpu_committed = view_.start.gpu_committed}};
  std::map<int, DeathRecord> dead;
  std::set<int> silent = state_.silent;
  for (const auto& [rank, reply] : state_.promises) {
    count.progress.catch_up_with(reply.voter.progress);
    for (const DeathRecord& death : reply.voter.dead) dead[death.rank] = death;
    silent.insert(reply.silent.begin(), reply.silent.end());
  }
  dead.erase(own_.rank);
  for (const int rank : view_.ranks()) {
    if (const auto death = dead.find(rank); death != dead.end()) {
      count.progress.catch_up_with(
          {.committed = death->second.committed, .gpu_committed = death->second.gpu_committed});
      if (death->second.contested > view_.epoch) count.against.push_back(rank);
    } else if (state_.promises.contains(rank)) {
      count.voters.push_back(rank);
    } else {
      count.against.push_back(rank);
      count.leaves_out_live = true;
      if (state_.absent.contains(rank)) {
        count.should_retry |= state_.absent.at(rank) == Absence::refused;
      } else {
        (silent.contains(rank) ? count.awaits_silent : count.awaits_others) = true;
      }
    }
  }
  // A leader that was itself cut off for a while may have missed some members and then reached
  // others.
  count.should_retry |=
      !state_.absent.empty() && count.leaves_out_live && state_.retries == 0 && count.is_quorum();
  return count;
}

void Agreement::try_to_propose() {
  const Count now = count();
  if (now.awaits_others || (now.should_retry && state_.retries < max_retries)) return;
  if (now.awaits_silent && (state_.ticks < grace_ticks || !now.is_quorum())) return;
  if (now.is_quorum()) return propose(now);
  for (const int rank : now.voters) {
    if (rank != own_.rank) world_.send(rank, {no_quorum, view_.epoch, state_.promised});
  }
  fence(FenceCause::outnumbered, now.against);
}

// A proposal that a voter has accepted may have been decided, so the latest of those stands.
void Agreement::propose(const Count& count) {
  const auto accepted = [](const auto& entry) { return entry.second.accepted; };
  const PaxosReply& latest = std::ranges::max_element(state_.promises, {}, accepted)->second;
  state_.role = Role::accepting;
  state_.voters = count.voters;
  state_.to_propose = latest.accepted.round > 0 ? latest.proposal : next_view(count);
  send_to_voters(count.against.empty() ? accept : contest);
}

void Agreement::send_to_voters(PaxosRequest::Kind kind) {
  const PaxosRequest request{kind, view_.epoch, state_.promised, state_.to_propose};
  state_.unconfirmed = {state_.voters.begin(), state_.voters.end()};
  for (const int rank : state_.voters) {
    if (rank != own_.rank) world_.send(rank, request);
  }
  on_reply(own_.rank, request, answer(request));
}

View Agreement::next_view(const Count& count) const {
  View next{.epoch = view_.epoch + 1, .start = count.progress, .admissions = view_.admissions};
  for (const int rank : count.voters) next.members.push_back(*view_.find(rank));
  if (!next.start.admits) return next;
  for (const auto& [rank, reply] : state_.promises) {
    for (const Replacement& candidate : reply.voter.candidates) {
      const int wanted = candidate.id.rank;
      if (view_.find(wanted) != nullptr || next.find(wanted) != nullptr) continue;
      if (next.replacements.size() == max_replacements) break;
      next.replacements.push_back(candidate);
      next.members.insert(std::ranges::upper_bound(next.members, wanted, {}, &MemberId::rank),
                          candidate.id);
    }
  }
  if (!next.replacements.empty()) ++next.admissions;
  return next;
}

// The ranks that are left out are told too, so that a stopped one learns of it when it resumes.
void Agreement::decide() {
  const View decided = state_.proposal;
  std::set<int> told;
  for (const MemberId& id : view_.members) told.insert(id.rank);
  for (const MemberId& id : decided.members) told.insert(id.rank);
  told.erase(own_.rank);
  adopt(decided);
  for (const int rank : told) world_.send(rank, {ping, decided.epoch - 1});
}

}  // namespace tutti
