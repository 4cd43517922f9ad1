#include "tests/survival/simulator.hpp"

#include <deque>
#include <functional>
#include <stdexcept>

#include "lib/membership/agreement.hpp"
#include "tests/support/dice.hpp"

namespace tutti::testing {
namespace {

constexpr uint64_t last_call = 9;
constexpr int max_steps_after_faults = 200'000;

bool is_admit(uint64_t call) { return call % 3 == 0; }

void require(bool holds, const char* fault) {
  if (!holds) throw std::logic_error(fault);
}

class Simulation;

// A process: the agreement, and a model of the lane that makes calls beside it.
struct Process final : Agreement::World {
  enum class Phase : uint8_t { outside, moving, holding };

  Process(Simulation& of, MemberId as, const View& view)
      : simulation(of), id(as), agreement(*this, as, view), lane(view), applied_in(view) {}

  void send(int to, const PaxosRequest& request) override;
  VoterState freeze() override;
  void contest(uint32_t epoch) override;
  void install(const View& view) override;
  void fence(Agreement::FenceCause why, const std::vector<int>& absent) override;

  [[nodiscard]] bool is_member() const { return agreement.view().has(id); }
  [[nodiscard]] bool is_running() const { return alive && !fenced; }

  Simulation& simulation;
  MemberId id;
  Agreement agreement;
  bool alive = true, paused = false, fenced = false, left = false;
  int side = 0;

  View lane;  // The view that the lane is in.
  Phase phase = Phase::outside;
  uint64_t committed = 0;
  bool frozen = false, voted = false;
  Progress admitting;
  // For each call, the members whose inputs are in its result.
  std::map<uint64_t, std::vector<MemberId>> results;

  DeathRecord death_record;
  std::vector<std::pair<MemberId, DeathRecord>> known_deaths;
  View applied_in;
  std::vector<const Process*> candidates;
};

class Simulation {
 public:
  Simulation(uint64_t seed, Flaw with) : flaw(with), dice_(seed), only_deaths_(seed % 3 == 0) {
    const View first = View::first(2 + static_cast<int>(dice_.below(6)));
    for (const MemberId& id : first.members) processes_.emplace_back(*this, id, first);
    views_[0] = first;
  }

  void run() {
    const uint64_t odds = 5 + dice_.below(60);
    for (uint64_t steps = dice_.below(1500); steps > 0; --steps) {
      step();
      if (dice_.one_in(odds)) inject_fault();
    }
    injects_faults_ = false;
    for (Process& process : processes_) process.paused = false, process.side = 0;
    for (int steps = 0; !is_over(); ++steps) {
      require(steps < max_steps_after_faults, "the ranks hang");
      step();
    }
    compare_results();
  }

  void send(Process& from, int to, const PaxosRequest& request) {
    const MemberId* id = from.agreement.view().find(to);
    Process& peer = process_of(id != nullptr ? *id : latest_member(to, from.agreement.view()));
    const SenderInfo sender = from.agreement.sender();
    events_.emplace_back([=, this, &from, &peer] { return deliver(from, peer, sender, request); });
  }

  void note_view(const View& view) {
    require(views_.try_emplace(view.epoch, view).first->second == view, "an epoch has two views");
    result.epochs = std::max(result.epochs, view.epoch);
    result.admissions = std::max<int>(result.admissions, static_cast<int>(view.admissions));
  }

  // The dead process's lifelines close. If the only faults are deaths, every peer sees that before
  // any refused connection.
  void on_death(const Process& gone) {
    for (Process& witness : processes_) {
      const auto tell = [this, &witness, &gone, record = gone.death_record] {
        if (!witness.is_running()) return true;
        if (witness.paused || witness.side != gone.side) return false;
        witness.known_deaths.emplace_back(gone.id, record);
        if (!only_deaths_) witness.agreement.on_death();
        return true;
      };
      if (only_deaths_) {
        tell();
        events_.emplace_back([&witness] { return witness.agreement.on_death(), true; });
      } else if (!dice_.one_in(10)) {
        events_.emplace_back(tell);
      }
    }
  }

  void note_fenced() {
    require(!only_deaths_, "a rank was fenced, though others had only died");
    ++result.fenced_ranks;
  }

  const Flaw flaw;
  SimulationResult result;

 private:
  // An event returns false if it cannot happen yet.
  using Event = std::function<bool()>;
  using enum Agreement::Absence;
  using enum Process::Phase;

  Process& process_of(MemberId id) { return *std::ranges::find(processes_, id, &Process::id); }
  MemberId latest_member(int rank, const View& up_to) {
    uint32_t epoch = up_to.epoch;
    while (views_.at(epoch).find(rank) == nullptr) --epoch;
    return *views_.at(epoch).find(rank);
  }
  static bool can_reach(const Process& one, const Process& other) {
    return one.side == other.side && !one.paused && !other.paused;
  }
  // Even a healthy rank may look absent: it may be too slow, or a firewall may refuse its
  // connections.
  bool misjudges() { return injects_faults_ && !only_deaths_ && dice_.one_in(200); }

  void on_no_reply(Process& from, const Process& peer, const PaxosRequest& request,
                   Agreement::Absence absence) {
    events_.emplace_back([=, &from, rank = peer.id.rank] {
      if (from.alive && !from.paused) from.agreement.on_no_reply(rank, request, absence);
      return !from.paused || !from.alive;
    });
  }

  // A request may still arrive after its sender has died or has given up.
  bool deliver(Process& from, Process& peer, const SenderInfo& sender, const PaxosRequest& request,
               bool awaited = true) {
    if (!peer.alive && peer.side == from.side) {
      if (awaited) on_no_reply(from, peer, request, refused);
      return true;
    }
    if (peer.paused || peer.side != from.side || misjudges()) {
      if (!awaited || !dice_.one_in(4)) return false;
      on_no_reply(from, peer, request, dice_.one_in(8) ? refused : silent);
      if (dice_.one_in(2)) return true;
      events_.emplace_back(
          [=, this, &from, &peer] { return deliver(from, peer, sender, request, false); });
      return true;
    }
    const PaxosReply vote = peer.agreement.check_sender(from.id.rank, sender)
                                ? peer.agreement.answer(request)
                                : PaxosReply();
    if (!awaited) return true;
    events_.emplace_back([=, this, &from, &peer, theirs = peer.agreement.sender()] {
      if (!from.alive) return true;
      if (from.paused) return false;
      if (from.side != peer.side) {
        from.agreement.on_no_reply(peer.id.rank, request, silent);
      } else if (from.agreement.check_sender(peer.id.rank, theirs)) {
        from.agreement.on_reply(peer.id.rank, request, vote);
      } else {
        from.agreement.on_no_reply(peer.id.rank, request, refused);
      }
      return true;
    });
    return true;
  }

  Process& anyone() { return processes_[dice_.below(processes_.size())]; }

  void step() {
    if (!events_.empty() && !dice_.one_in(4)) {
      std::swap(events_[dice_.below(events_.size())], events_.back());
      Event event = std::move(events_.back());
      events_.pop_back();
      if (!event()) events_.push_back(std::move(event));
      return;
    }
    Process& process = anyone();
    if (!process.is_running() || process.paused) return;
    dice_.one_in(4) ? process.agreement.tick() : drive(process);
  }

  void inject_fault() {
    Process& victim = anyone();
    const uint64_t kind = dice_.below(only_deaths_ ? 2 : 7);
    if (kind == 0 && victim.alive) end(victim, victim.phase == outside && dice_.one_in(2));
    if (kind == 1) replace(victim);
    if (kind == 2) victim.paused = victim.alive && !victim.paused;
    if (kind == 3 || kind == 4) victim.side = 1 - victim.side;
    if (kind == 5) {
      for (Process& process : processes_) process.side = static_cast<int>(dice_.below(2));
    }
    if (kind == 6) {
      for (Process& process : processes_) process.paused = false, process.side = 0;
    }
  }

  void end(Process& process, bool is_orderly) {
    process.alive = process.paused = false;
    if (process.fenced) return;
    process.left = is_orderly;
    if (is_orderly && flaw != Flaw::omits_death_record) {
      process.death_record.committed = process.committed;
    }
    on_death(process);
  }

  void replace(const Process& lost) {
    Process& contact = anyone();
    if (lost.is_running() || !contact.is_running() || !contact.is_member()) return;
    const MemberId id{lost.id.rank, processes_.size()};
    Process& candidate = processes_.emplace_back(*this, id, contact.agreement.view());
    candidate.side = contact.side;
    // The replacement has no lifelines to processes that ended before it started, so it learns of
    // them from its contact.
    if (only_deaths_) candidate.known_deaths = contact.known_deaths;
    contact.candidates.push_back(&candidate);
  }

  // Advances the process's lane by one step.
  void drive(Process& process) {
    if (!process.is_member()) return;
    if (process.frozen) return resume(process);
    if (process.committed == last_call) return end(process, true);
    const uint64_t call = process.committed + 1;
    std::set<int>& entered = entered_[{process.lane.epoch, call}];
    std::set<int>& holders = holders_[{process.lane.epoch, call}];
    if (process.phase == outside) {
      entered.insert(process.id.rank);
      process.phase = moving;
    } else if (process.phase == moving && has_all(process, entered)) {
      process.phase = holding;
      if (!is_admit(call)) return void(holders.insert(process.id.rank));
      process.admitting = {call, true};
      process.frozen = true;
      process.agreement.request_view_change();
    } else if (process.phase == holding && has_all(process, holders)) {
      finish(process);
    }
  }

  // Whether all members are in `arrived`. Like a waiting lane, this also checks one member, and may
  // end the epoch if that member is absent.
  bool has_all(Process& process, const std::set<int>& arrived) {
    const MemberId awaited = process.lane.members[dice_.below(process.lane.members.size())];
    Process& peer = process_of(awaited);
    if (!peer.alive || !can_reach(process, peer)) {
      if (dice_.one_in(2))
        give_up(process, peer.alive ? std::optional(awaited.rank) : std::nullopt);
    } else if (!process.agreement.check_sender(awaited.rank, peer.agreement.sender())) {
      give_up(process, {});
    } else {
      peer.agreement.check_sender(process.id.rank, process.agreement.sender());
    }
    return !process.frozen && !process.fenced && arrived.size() == process.lane.members.size();
  }

  static void give_up(Process& process, std::optional<int> unheard) {
    process.frozen = true;
    if (process.agreement.view().epoch == process.lane.epoch) {
      process.agreement.request_view_change(unheard);
    }
  }

  static void finish(Process& process) {
    process.results[++process.committed] = process.lane.members;
    process.phase = outside;
  }

  void resume(Process& process) {
    const View& view = process.agreement.view();
    if (view.epoch == process.lane.epoch) return;
    if (!process.lane.has(process.id)) {
      process.committed = view.start.committed;
    } else if (view.start.committed > process.committed) {
      require(view.start.committed == process.committed + 1, "a view skips a call");
      require(process.phase == (is_admit(view.start.committed) ? process.phase : holding) &&
                  process.phase != outside,
              "a view commits a call whose result a member lacks");
      ++result.calls_settled_by_a_view;
      finish(process);
    }
    require(view.start.committed == process.committed, "a view undoes a committed call");
    process.lane = view;
    process.phase = outside;
    process.frozen = process.voted;
  }

  [[nodiscard]] bool is_over() const {
    return std::ranges::none_of(processes_, [](const Process& process) {
      return process.is_running() && process.is_member();
    });
  }

  // A rank that is fenced, or that dies, may have a last result that the others lack.
  void compare_results() {
    const View& last = views_.rbegin()->second;
    std::map<uint64_t, std::vector<MemberId>> agreed;
    for (const Process& process : processes_) {
      const bool is_whole = process.left && (only_deaths_ || last.has(process.id));
      for (const auto& [call, inputs] : process.results) {
        if (!is_whole && call == process.committed) continue;
        require(agreed.try_emplace(call, inputs).first->second == inputs, "two results differ");
      }
    }
  }

  Dice dice_;
  const bool only_deaths_;
  bool injects_faults_ = true;
  std::deque<Process> processes_;
  std::vector<Event> events_;
  std::map<uint32_t, View> views_;
  // By epoch and call: who has given its input, and who holds the result.
  std::map<std::pair<uint32_t, uint64_t>, std::set<int>> entered_, holders_;
};

void Process::send(int to, const PaxosRequest& request) { simulation.send(*this, to, request); }

VoterState Process::freeze() {
  voted = true;
  frozen |= simulation.flaw != Flaw::commits_after_voting;
  const View& view = agreement.view();
  VoterState voter{admitting.committed > view.start.committed ? admitting : Progress{committed}};
  for (auto [dead, record] : known_deaths) {
    record.rank = dead.rank;
    if (view.has(dead)) voter.dead.push_back(record);
  }
  for (const Process* candidate : candidates) {
    if (candidate->alive && candidate->applied_in.admissions == view.admissions) {
      voter.candidates.push_back({candidate->id});
    }
  }
  return voter;
}

void Process::contest(uint32_t epoch) {
  if (simulation.flaw != Flaw::hides_contests) death_record.contested = epoch + 1;
}

void Process::install(const View& view) {
  simulation.note_view(view);
  voted = false;
  frozen = true;
}

void Process::fence(Agreement::FenceCause /*why*/, const std::vector<int>& /*absent*/) {
  fenced = true;
  simulation.note_fenced();
  simulation.on_death(*this);
}

}  // namespace

SimulationResult simulate(uint64_t seed, Flaw flaw) {
  Simulation simulation(seed, flaw);
  try {
    simulation.run();
  } catch (const std::logic_error& error) {
    simulation.result.fault = error.what();
  }
  return simulation.result;
}

}  // namespace tutti::testing
