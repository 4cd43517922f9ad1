#include "tools/tune/measure.hpp"

#include <algorithm>
#include <cstring>

#include "lib/communicator/split.hpp"
#include "lib/reduce/reduce.hpp"

namespace tutti::tune {
namespace {

using enum Collective;

constexpr size_t large_bytes = 4 << 20;
constexpr size_t cached_bytes = 128 << 10;
constexpr double round_seconds = 0.02;
// Noise can make a difference of two times negative.
constexpr double least_seconds = 1e-9;

template <class T>
std::byte* bytes_of(T& value) {
  return reinterpret_cast<std::byte*>(&value);
}

void run(Communicator& comm, Call call, std::byte* in, std::byte* out) {
  comm.run({.call = call, .in = in, .out = out, .in_place = in == out, .timeout = comm.timeout()});
}

// The median of five rounds, by the slowest rank's clock, so that all make as many calls.
double seconds_for(Communicator& comm, const std::function<void()>& call) {
  const auto time_round = [&](int calls) {
    run(comm, {barrier}, nullptr, nullptr);
    double seconds = now();
    for (int made = 0; made < calls; ++made) call();
    seconds = now() - seconds;
    run(comm, {allreduce, false, TUTTI_FLOAT64, TUTTI_MAX, 0, 1}, bytes_of(seconds),
        bytes_of(seconds));
    return seconds;
  };
  int calls = 1;
  call();
  while (time_round(calls) < round_seconds) calls *= 2;
  std::array<double, 5> rounds{};
  for (double& round : rounds) round = time_round(calls) / calls;
  std::ranges::sort(rounds);
  return rounds[rounds.size() / 2];
}

// An exchange costs a send, the latency and a receive. In a stream of broadcasts the latency is
// hidden, and the sender sets the pace; a receive is taken to cost half as much.
LinkCosts measure_link(Communicator& pair) {
  std::vector<std::byte> in(large_bytes);
  std::vector<std::byte> out(large_bytes);
  const auto time = [&](Collective collective, size_t bytes) {
    const Call call{.collective = collective, .count = bytes};
    return seconds_for(pair, [&] { run(pair, call, in.data(), out.data()); });
  };
  const double exchange = time(allreduce, 8);
  const double send = std::min(time(broadcast, 8), exchange / 2);
  const double transfer = std::max(time(allreduce, large_bytes) - exchange, least_seconds);
  return {exchange - 1.5 * send, send, send / 2, large_bytes / transfer};
}

LinkCosts Costs::*kind_of_link(const Cluster& cluster, int one, int other) {
  const Site& a = cluster.sites[one];
  const Site& b = cluster.sites[other];
  if (a.host != b.host) return &Costs::network;
  if (!cluster.shared_memory) return &Costs::loopback;
  if (a.numa != b.numa) return &Costs::host;
  return a.cache != b.cache ? &Costs::numa : &Costs::cache;
}

// Runs `measure` on a part made of these two ranks, and gives everyone the first one's result.
template <class Result>
Result on_ranks(Communicator& job, int first, int second,
                const std::function<Result(Communicator&)>& measure) {
  Config direct;
  direct.set("algorithm", "one_shot");
  Result result{};
  if (Communicator* part =
          split(job, job.rank() == first || job.rank() == second ? 0 : -1, 0, &direct)) {
    result = measure(*part);
    part->destroy();
  }
  run(job, {.collective = broadcast, .root = first, .count = sizeof result}, bytes_of(result),
      bytes_of(result));
  return result;
}

struct Speeds {
  double copy;
  double reduce;
};

Speeds measure_speeds(Communicator& alone) {
  std::vector<std::byte> in(large_bytes);
  std::vector<std::byte> out(large_bytes);
  const Call copying{.collective = broadcast, .count = large_bytes};
  const double copy = seconds_for(alone, [&] { run(alone, copying, in.data(), out.data()); });
  const std::array<Term, 2> terms{{{in.data(), false}, {out.data(), false}}};
  const Reduction sum = find_reduction(TUTTI_FLOAT32, TUTTI_SUM, false);
  const double reduce =
      seconds_for(alone, [&] { sum.combine(out.data(), terms, cached_bytes / sizeof(float), 2); });
  return {large_bytes / copy, cached_bytes / reduce};
}

}  // namespace

Costs measure_costs(Communicator& job) {
  const Cluster cluster = job.control().roster().cluster();
  Costs costs;
  for (const auto kind :
       {&Costs::cache, &Costs::numa, &Costs::host, &Costs::loopback, &Costs::network}) {
    // A more distant kind of shared memory is no better than the nearer.
    if (kind == &Costs::numa) costs.numa = costs.cache;
    if (kind == &Costs::host) costs.host = costs.numa;
    int peer = 1;
    while (peer < job.size() && kind_of_link(cluster, 0, peer) != kind) ++peer;
    if (peer < job.size()) costs.*kind = on_ranks<LinkCosts>(job, 0, peer, measure_link);
  }
  const auto speeds = on_ranks<Speeds>(job, 0, 0, measure_speeds);
  costs.copy = speeds.copy;
  costs.reduce = speeds.reduce;
  return costs;
}

}  // namespace tutti::tune
