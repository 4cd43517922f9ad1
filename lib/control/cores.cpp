#include "lib/control/cores.hpp"

#include <algorithm>
#include <bit>
#include <map>

namespace tutti {
namespace {

void for_cpus_of(const Card& card, const auto& visit) {
  for (size_t word = 0; word < card.cpus.size(); ++word) {
    for (uint64_t bits = card.cpus[word]; bits != 0; bits &= bits - 1) {
      visit(64 * word + std::countr_zero(bits));
    }
  }
}

struct MachineLoad {
  int ranks = 0;
  std::vector<int> ranks_of_cpu;
};

std::map<uint64_t, MachineLoad> loads_of(std::span<const Card> cards) {
  std::map<uint64_t, MachineLoad> machines;
  for (const Card& card : cards) {
    MachineLoad& load = machines[card.machine];
    ++load.ranks;
    load.ranks_of_cpu.resize(std::max(load.ranks_of_cpu.size(), 64 * card.cpus.size()));
    for_cpus_of(card, [&](size_t cpu) { ++load.ranks_of_cpu[cpu]; });
  }
  return machines;
}

}  // namespace

std::vector<int> cpus_of(const Card& card) {
  std::vector<int> cpus;
  for_cpus_of(card, [&](size_t cpu) { cpus.push_back(static_cast<int>(cpu)); });
  return cpus;
}

double oversubscription_of(std::span<const Card> cards) {
  double most = 1;
  for (const auto& [machine, load] : loads_of(cards)) {
    const auto cpus = std::ranges::count_if(load.ranks_of_cpu, std::identity());
    if (cpus > 0) most = std::max(most, load.ranks / static_cast<double>(cpus));
  }
  return most;
}

std::vector<int> threads_of(std::span<const Card> cards) {
  const std::map<uint64_t, MachineLoad> machines = loads_of(cards);
  std::map<uint64_t, int> ranks_of_host;
  for (const Card& card : cards) ++ranks_of_host[card.host];
  std::vector<int> threads;
  threads.reserve(cards.size());
  for (const Card& card : cards) {
    const MachineLoad& load = machines.at(card.machine);
    double own = 1e-6;  // Three thirds must not round down to none.
    for_cpus_of(card, [&](size_t cpu) { own += 1.0 / load.ranks_of_cpu[cpu]; });
    if (card.quota_millicpus > 0)
      own = std::min(own, card.quota_millicpus / 1e3 / ranks_of_host[card.host]);
    threads.push_back(
        std::clamp(card.threads > 0 ? card.threads : static_cast<int>(own), 1, max_channels));
  }
  return threads;
}

}  // namespace tutti
