#include "tests/chaos/scenario.hpp"

#include <algorithm>

#include "tests/chaos/gpu.hpp"

namespace tutti::testing::chaos {
namespace {

double fraction(Dice& dice) { return static_cast<double>(dice.below(1000)) / 1000; }

// Calls take from microseconds to milliseconds, so each order of magnitude gets its share.
double draw_delay(Dice& dice, Phase phase) {
  const bool is_long = phase == Phase::init || phase == Phase::rejoin;
  const uint64_t bits = is_long ? 11 + dice.below(5) : 4 + dice.below(9);
  return 1e-6 * static_cast<double>(dice.below(uint64_t{1} << bits));
}

}  // namespace

uint64_t derive(uint64_t seed, uint64_t purpose) {
  uint64_t bits = seed * 0x9e3779b97f4a7c15 + purpose + 1;
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9;
  return bits ^ bits >> 29;
}

Scenario::Scenario(uint64_t its_seed, double slowdown)
    : seed(its_seed), silence((sanitized ? 3 : 1.5) * slowdown) {
  Dice dice(derive(seed, 0));
  size = dice.pick<int>({2, 2, 3, 3, 3, 4, 4, 5, max_ranks});
  survives = dice.one_in(2);
  steps = 4 + static_cast<int>(dice.below(4));
  if (dice.one_in(3)) split_step = static_cast<int>(dice.below(steps));
  ends_in_shrink = dice.one_in(4);
  draw_first_fault(dice);
  const bool recovers_long = replaces || (survives && has(FaultKind::reset));
  if (!breaks_init() && dice.one_in(recovers_long ? 2 : 3)) draw_second_fault(dice);

  // After an abort or a mismatch, a rank that recovers could pair up with one in a planned shrink.
  if (survives && !has(FaultKind::abort) && !has(FaultKind::mismatch) &&
      dice.one_in(replaces ? 2 : 6)) {
    shrink_step = static_cast<int>(dice.below(2));
  }
  // Only between hosts are lifelines and probes TCP connections, which can be reset.
  if (has(FaultKind::cut) || has(FaultKind::outage) ||
      dice.one_in(has(FaultKind::reset) ? 2 : 16)) {
    hosts = std::min(size, 2 + static_cast<int>(dice.below(2)));
  }
  const bool is_tcp = dice.one_in(2) || (has(FaultKind::reset) && hosts == 0);
  has_channels = derive(seed, 1000) % 6 == 0;
  rank_1_lacks_shm_ = dice.one_in(4);
  settings_ = {{"size", std::to_string(size)},
               {"survive", survives ? "1" : "0"},
               {"transports", is_tcp ? "tcp" : "shm,tcp"},
               {"algorithm", dice.pick<std::string>({"auto", "auto", "auto", "auto", "direct",
                                                     "one_shot", "two_shot", "ring", "tree",
                                                     "halving", "double_tree", "hierarchical"})},
               {"single_copy", dice.one_in(4) ? "1" : "auto"},
               {"threads", has_channels ? "2" : "1"},
               {"spin", dice.one_in(4) ? "auto" : "0"},
               {"silence", std::to_string(silence)},
               {"timeout", std::to_string(breaks_init() ? 3 * silence : timeout())},
               {"log", "warn"}};
  draw_gpus();
}

// These choices have dice of their own, so a seed has the same faults in every build.
void Scenario::draw_gpus() {
  Dice dice(derive(seed, 1001));
  if (dice.below(100) >= from_environment("CHAOS_CUDA", 20) || !Gpu::is_built()) return;
  gpus = dice.pick<int>({1, 2, 4, 4});
  has_channels = false;
  settings_["threads"] = "1";
  settings_["cuda_buffer"] = dice.pick<std::string>({"256", "1024", "4096"});
  if (!dice.one_in(3)) settings_["transports"] = "cuda_ipc," + settings_["transports"];
}

Fault Scenario::draw_fault(Dice& dice, FaultKind kind, Phase phase) const {
  Fault fault{.kind = kind,
              .victim = static_cast<int>(dice.below(size)),
              .phase = phase,
              .delay = draw_delay(dice, phase)};
  if (kind == FaultKind::stop || kind == FaultKind::cut) {
    fault.until = dice.pick<Until>({Until::duration, Until::others_go_on, Until::others_end});
    // Half of these faults end at about the time when the other ranks declare the victim silent.
    fault.duration = silence * (0.9 + fraction(dice) * (dice.one_in(2) ? 0.4 : 3));
  } else {
    fault.duration = silence * (kind == FaultKind::late ? 1.5 : fraction(dice) / 10);
  }
  return fault;
}

void Scenario::draw_first_fault(Dice& dice) {
  using enum FaultKind;
  using enum Phase;
  const auto kind = dice.pick<FaultKind>(
      {kill, kill, kill,  kill,  kill,  kill,  kill,     stop,      stop,  stop,   stop,
       cut,  cut,  reset, reset, reset, abort, mismatch, interrupt, pause, outage, late});
  auto phase = dice.pick<Phase>(
      {init, collective, collective, collective, message, message, split, shrink, destroy});
  if (kind == abort || kind == interrupt)
    phase = dice.pick<Phase>({collective, collective, message, split});
  if (kind == mismatch) phase = collective;
  if (kind == late) phase = dice.pick<Phase>({collective, message, message, shrink});

  Fault& fault = faults.emplace_back(draw_fault(dice, kind, phase));
  if (phase == collective) fault.occurrence = static_cast<int>(dice.below(steps));
  if (phase == message) fault.occurrence = static_cast<int>(dice.below(2));
  if (phase == split && split_step < 0) split_step = static_cast<int>(dice.below(steps));
  if (phase == shrink) ends_in_shrink = true;
  if (kind == late && phase != shrink) {
    fault.occurrence = Fault::last_step;
    ends_in_shrink = false;
  }

  const bool loses = kind == kill || kind == interrupt || kind == stop || kind == cut;
  replaces = loses && (survives || phase == init) && dice.one_in(2);
  if (replaces && phase != init) {
    steps += 2;
    if (phase != split) split_step = steps - 1;
    ends_in_shrink = true;
  }
}

void Scenario::draw_second_fault(Dice& dice) {
  using enum FaultKind;
  using enum Phase;
  const Fault first = faults.front();
  auto phase = dice.pick<Phase>({none, none, shrink, shrink, collective, destroy});
  if (replaces) phase = dice.pick<Phase>({none, admit, admit, rejoin, rejoin, shrink});
  if (first.kind == abort || first.kind == mismatch || (first.kind == interrupt && !survives))
    phase = shrink;
  if (first.kind == reset) phase = collective;
  Fault second = draw_fault(dice, dice.pick<FaultKind>({kill, kill, kill, stop, reset}), phase);
  if (second.victim == first.victim && first.kind != reset)
    second.victim = (first.victim + 1) % size;
  if (phase == admit) second.occurrence = static_cast<int>(dice.below(3));
  // The recovery from a stop or a cut begins only after `silence` seconds.
  if (phase == none && (first.kind == stop || first.kind == cut)) {
    second.delay += silence * (1 + fraction(dice) / 4);
  }
  faults.push_back(second);
}

bool Scenario::has(FaultKind kind) const {
  return std::ranges::count(faults, kind, &Fault::kind) > 0;
}

bool Scenario::breaks_init() const {
  return faults.front().phase == Phase::init && faults.front().kind < FaultKind::pause;
}

bool Scenario::breaks_messages() const {
  return std::ranges::any_of(faults, [](const Fault& fault) {
    const bool silences = fault.kind == FaultKind::stop || fault.kind == FaultKind::cut;
    return fault.kind == FaultKind::reset || (silences && fault.until != Until::others_end);
  });
}

int Scenario::late_rank() const {
  return faults.front().occurrence == Fault::last_step ? faults.front().victim : -1;
}

Settings Scenario::settings(int rank) const {
  Settings its = settings_;
  its["rank"] = std::to_string(rank);
  if (rank == 1 && rank_1_lacks_shm_) its["transports"] = "tcp";
  return its;
}

std::string Scenario::describe() const {
  std::string text;
  for (const auto& [key, value] : settings_) text += fmt::format("{}={} ", key, value);
  return text + fmt::format("hosts={} gpus={}{}{}", hosts, gpus,
                            rank_1_lacks_shm_ ? ", rank 1 on tcp" : "",
                            replaces ? ", with replacements" : "");
}

}  // namespace tutti::testing::chaos
