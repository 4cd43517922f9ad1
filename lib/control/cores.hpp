// How the ranks of a job share the CPUs of their machines, each of which may hold several hosts.
// Every rank has the same cards, and so gets the same answers.
#pragma once

#include "lib/control/roster.hpp"

namespace tutti {

std::vector<int> cpus_of(const Card& card);

// Ranks for each CPU, on the fullest machine. At least 1.
double oversubscription_of(std::span<const Card> cards);

// For each card, how many threads its rank may run a call on. Unless the card names a number, that
// is the rank's own CPUs: a CPU that k ranks may use counts as 1/k, and the ranks of a host divide
// a cgroup's quota.
std::vector<int> threads_of(std::span<const Card> cards);

}  // namespace tutti
