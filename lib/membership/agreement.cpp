#include "lib/membership/agreement.hpp"

namespace tutti {
namespace {

using enum PaxosRequest::Kind;

// A member that only a voter has found silent gets this long, in case the fault was the voter's.
constexpr int ticks_of_grace = 3;
// A refusal may be a moment ahead of the news of a death, so the votes are gathered again.
constexpr int max_doubts = 4;
// A view, with their cards, has to fit in a message.
constexpr size_t max_replacements = 8;

}  // namespace

struct Agreement::Count {
  std::vector<int> voters;
  std::vector<int> against;
  Progress progress;
  bool contested = false;  // Somebody who counts against the voters may be alive.
  bool doubtful = false;   // Somebody is absent who may answer if asked again.
  bool awaits_silent = false;
  bool awaits_others = false;

  [[nodiscard]] bool carries() const {
    return voters.size() > against.size() ||
           (voters.size() == against.size() && voters.front() < against.front());
  }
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

void Agreement::withdraw() {
  fenced_ = true;
  state_ = {};
}

void Agreement::fence(FenceCause why, const std::vector<int>& absent) {
  withdraw();
  world_.fence(why, absent);
}

bool Agreement::is_current(const PaxosRequest& motion) const {
  return motion.epoch == view_.epoch && view_.has(own_) && !fenced_;
}

void Agreement::request_view_change(std::optional<int> silent) {
  if (!view_.has(own_) || fenced_) return;
  if (silent) state_.silent.insert(*silent);
  if (state_.role == Role::idle) lead();
}

// The voter's side.

PaxosReply Agreement::answer(const PaxosRequest& motion) {
  if (!is_current(motion) || motion.kind == ping || motion.ballot < state_.promised) {
    return {.promised = state_.promised};
  }
  follow(motion.ballot);
  if (motion.kind == no_quorum) {
    fence(FenceCause::outnumbered);
  } else if (motion.kind == accept) {
    if (motion.contested) world_.contest(view_.epoch);
    state_.accepted = motion.ballot;
    state_.proposal = motion.proposal;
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
  } else if (state_.role == Role::gathering) {
    const Count now = count();
    if (now.awaits_others) return;
    ++state_.ticks;
    if (!now.doubtful || state_.doubts == max_doubts) return tally();
    ++state_.doubts;
    lead();
  }
}

// The leader's side.

void Agreement::lead() {
  state_.promised = {state_.promised.round + 1, own_.rank};
  state_.role = Role::gathering;
  state_.votes.clear();
  state_.absent.clear();
  state_.ticks = 0;
  const PaxosRequest motion{prepare, view_.epoch, state_.promised};
  for (const int rank : view_.ranks()) {
    if (rank != own_.rank) world_.send(rank, motion);
  }
  on_reply(own_.rank, motion, answer(motion));
}

void Agreement::on_reply(int from, const PaxosRequest& motion, const PaxosReply& vote) {
  if (!is_current(motion) || state_.role == Role::idle) return;
  follow(vote.promised);
  if (motion.ballot != state_.promised) return;
  if (motion.kind == ping) {
    state_.watching = false;
  } else if (motion.kind == prepare && state_.role == Role::gathering) {
    state_.votes[from] = vote;
    tally();
  } else if (motion.kind == accept) {
    state_.unconfirmed.erase(from);
    if (state_.unconfirmed.empty()) decide();
  }
}

void Agreement::on_no_reply(int from, const PaxosRequest& motion, Absence absence) {
  if (!is_current(motion) || state_.role == Role::idle) return;
  if (absence == Absence::silent) state_.silent.insert(from);
  if (motion.ballot != state_.promised) return;
  if (motion.kind != prepare) return lead();
  state_.absent[from] = absence;
  if (state_.role == Role::gathering) tally();
}

void Agreement::on_death() {
  if (state_.role != Role::gathering) return;
  state_.votes[own_.rank].voter = world_.freeze();
  tally();
}

Agreement::Count Agreement::count() const {
  Count count{.progress = {view_.start.committed}};
  std::map<int, DeathRecord> dead;
  std::set<int> silent = state_.silent;
  for (const auto& [rank, vote] : state_.votes) {
    count.progress = std::max(count.progress, vote.voter.progress);
    for (const DeathRecord& death : vote.voter.dead) dead[death.rank] = death;
    silent.insert(vote.silent.begin(), vote.silent.end());
  }
  dead.erase(own_.rank);
  for (const int rank : view_.ranks()) {
    if (const auto death = dead.find(rank); death != dead.end()) {
      count.progress = std::max(count.progress, Progress{death->second.committed});
      if (death->second.contested > view_.epoch) count.against.push_back(rank);
    } else if (state_.votes.contains(rank)) {
      count.voters.push_back(rank);
    } else {
      count.against.push_back(rank);
      count.contested = true;
      if (state_.absent.contains(rank)) {
        count.doubtful |= state_.absent.at(rank) == Absence::refused;
      } else {
        (silent.contains(rank) ? count.awaits_silent : count.awaits_others) = true;
      }
    }
  }
  // A leader that was itself cut off for a while may have missed some, and then reached others.
  count.doubtful |= !state_.absent.empty() && count.contested && state_.doubts == 0 &&
                    !count.voters.empty() && count.carries();
  return count;
}

void Agreement::tally() {
  const Count now = count();
  if (now.awaits_others || (now.doubtful && state_.doubts < max_doubts)) return;
  if (now.awaits_silent && (state_.ticks < ticks_of_grace || !now.carries())) return;
  if (now.carries()) return propose(now);
  for (const int rank : now.voters) {
    if (rank != own_.rank) world_.send(rank, {no_quorum, view_.epoch, state_.promised});
  }
  fence(FenceCause::outnumbered, now.against);
}

// A proposal that a voter has accepted may have been decided, so the latest of those stands.
void Agreement::propose(const Count& count) {
  const auto accepted = [](const auto& entry) { return entry.second.accepted; };
  const PaxosReply& latest = std::ranges::max_element(state_.votes, {}, accepted)->second;
  const PaxosRequest motion{accept, view_.epoch, state_.promised,
                            latest.accepted.round > 0 ? latest.proposal : next_view(count),
                            count.contested};
  state_.role = Role::proposing;
  state_.unconfirmed = {count.voters.begin(), count.voters.end()};
  for (const int rank : count.voters) {
    if (rank != own_.rank) world_.send(rank, motion);
  }
  on_reply(own_.rank, motion, answer(motion));
}

View Agreement::next_view(const Count& count) const {
  View next{.epoch = view_.epoch + 1, .start = count.progress, .admissions = view_.admissions};
  for (const int rank : count.voters) next.members.push_back(*view_.find(rank));
  if (!next.start.admits) return next;
  for (const auto& [rank, vote] : state_.votes) {
    for (const Replacement& candidate : vote.voter.candidates) {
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

// Those who are left out are told too, so that a stopped one finds it out when it wakes.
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
