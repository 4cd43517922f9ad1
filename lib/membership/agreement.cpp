#include "lib/membership/agreement.hpp"

namespace tutti {
namespace {

using enum Motion::Kind;

// A member that only a voter has found silent gets this long, in case the fault was the voter's.
constexpr int ticks_of_grace = 3;
// A refusal may be a moment ahead of the news of a death, so the votes are gathered again.
constexpr int max_doubts = 4;
// A view, with their cards, has to fit in a message.
constexpr size_t max_newcomers = 8;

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

bool Agreement::heed(int from, const Standing& theirs) {
  if (theirs.view.epoch > view_.epoch && !retired_) adopt(theirs.view);
  return view_.has({from, theirs.token}) && !theirs.retired;
}

void Agreement::adopt(const View& view) {
  if (view_.has(own_) && !view.has(own_)) return retire(Retirement::left_out);
  view_ = view;
  were_silent_ = std::move(state_.silent);
  state_ = {};
  world_.install(view_);
}

void Agreement::withdraw() {
  retired_ = true;
  state_ = {};
}

void Agreement::retire(Retirement why, const std::vector<int>& absent) {
  withdraw();
  world_.retire(why, absent);
}

bool Agreement::is_current(const Motion& motion) const {
  return motion.epoch == view_.epoch && view_.has(own_) && !retired_;
}

void Agreement::call_for_change(std::optional<int> silent) {
  if (!view_.has(own_) || retired_) return;
  if (silent) state_.silent.insert(*silent);
  if (state_.role == Role::idle) lead();
}

// The voter's side.

Vote Agreement::answer(const Motion& motion) {
  if (!is_current(motion) || motion.kind == greet || motion.ballot < state_.promised) {
    return {.promised = state_.promised};
  }
  follow(motion.ballot);
  if (motion.kind == dissolve) {
    retire(Retirement::outnumbered);
  } else if (motion.kind == accept) {
    if (motion.contested) world_.contest(view_.epoch);
    state_.accepted = motion.ballot;
    state_.proposal = motion.proposal;
  } else {
    return {state_.promised,
            state_.accepted,
            state_.proposal,
            world_.testify(),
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
    world_.send(state_.promised.leader, {greet, view_.epoch, state_.promised});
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
  const Motion motion{prepare, view_.epoch, state_.promised};
  for (const int rank : view_.ranks()) {
    if (rank != own_.rank) world_.send(rank, motion);
  }
  hear(own_.rank, motion, answer(motion));
}

void Agreement::hear(int from, const Motion& motion, const Vote& vote) {
  if (!is_current(motion) || state_.role == Role::idle) return;
  follow(vote.promised);
  if (motion.ballot != state_.promised) return;
  if (motion.kind == greet) {
    state_.watching = false;
  } else if (motion.kind == prepare && state_.role == Role::gathering) {
    state_.votes[from] = vote;
    tally();
  } else if (motion.kind == accept) {
    state_.unconfirmed.erase(from);
    if (state_.unconfirmed.empty()) decide();
  }
}

void Agreement::miss(int from, const Motion& motion, Absence absence) {
  if (!is_current(motion) || state_.role == Role::idle) return;
  if (absence == Absence::silent) state_.silent.insert(from);
  if (motion.ballot != state_.promised) return;
  if (motion.kind != prepare) return lead();
  state_.absent[from] = absence;
  if (state_.role == Role::gathering) tally();
}

void Agreement::mourn() {
  if (state_.role != Role::gathering) return;
  state_.votes[own_.rank].testimony = world_.testify();
  tally();
}

Agreement::Count Agreement::count() const {
  Count count{.progress = {view_.start.committed}};
  std::map<int, Obituary> dead;
  std::set<int> silent = state_.silent;
  for (const auto& [rank, vote] : state_.votes) {
    count.progress = std::max(count.progress, vote.testimony.progress);
    for (const Obituary& obituary : vote.testimony.dead) dead[obituary.rank] = obituary;
    silent.insert(vote.silent.begin(), vote.silent.end());
  }
  dead.erase(own_.rank);
  for (const int rank : view_.ranks()) {
    if (const auto obituary = dead.find(rank); obituary != dead.end()) {
      count.progress = std::max(count.progress, Progress{obituary->second.committed});
      if (obituary->second.contested > view_.epoch) count.against.push_back(rank);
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
    if (rank != own_.rank) world_.send(rank, {dissolve, view_.epoch, state_.promised});
  }
  retire(Retirement::outnumbered, now.against);
}

// A proposal that a voter has accepted may have been decided, so the latest of those stands.
void Agreement::propose(const Count& count) {
  const auto accepted = [](const auto& entry) { return entry.second.accepted; };
  const Vote& latest = std::ranges::max_element(state_.votes, {}, accepted)->second;
  const Motion motion{accept, view_.epoch, state_.promised,
                      latest.accepted.round > 0 ? latest.proposal : next_view(count),
                      count.contested};
  state_.role = Role::proposing;
  state_.unconfirmed = {count.voters.begin(), count.voters.end()};
  for (const int rank : count.voters) {
    if (rank != own_.rank) world_.send(rank, motion);
  }
  hear(own_.rank, motion, answer(motion));
}

View Agreement::next_view(const Count& count) const {
  View next{.epoch = view_.epoch + 1, .start = count.progress, .admissions = view_.admissions};
  for (const int rank : count.voters) next.members.push_back(*view_.find(rank));
  if (!next.start.admits) return next;
  for (const auto& [rank, vote] : state_.votes) {
    for (const Newcomer& applicant : vote.testimony.applicants) {
      const int wanted = applicant.seat.rank;
      if (view_.find(wanted) != nullptr || next.find(wanted) != nullptr) continue;
      if (next.newcomers.size() == max_newcomers) break;
      next.newcomers.push_back(applicant);
      next.members.insert(std::ranges::upper_bound(next.members, wanted, {}, &Seat::rank),
                          applicant.seat);
    }
  }
  if (!next.newcomers.empty()) ++next.admissions;
  return next;
}

// Those who are left out are told too, so that a stopped one finds it out when it wakes.
void Agreement::decide() {
  const View decided = state_.proposal;
  std::set<int> told;
  for (const Seat& seat : view_.members) told.insert(seat.rank);
  for (const Seat& seat : decided.members) told.insert(seat.rank);
  told.erase(own_.rank);
  adopt(decided);
  for (const int rank : told) world_.send(rank, {greet, decided.epoch - 1});
}

}  // namespace tutti
