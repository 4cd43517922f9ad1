#include "tools/info/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <sstream>

#include "algorithms/planner.hpp"
#include "lib/control/history.hpp"
#include "lib/gpu/programs.hpp"
#include "lib/os/log.hpp"
#include "lib/reduce/reduce.hpp"
#include "lib/reduce/types.hpp"
#include "tools/info/table.hpp"

namespace tutti::info {
namespace {

// 0 if the text is anything but a number.
template <class Number>
Number number_in(std::string_view text) {
  Number value = 0;
  return std::from_chars(text.begin(), text.end(), value).ptr == text.end() ? value : 0;
}

void set_cost(Costs& costs, std::string_view assignment) {
  const size_t equals = std::min(assignment.find('='), assignment.size());
  const auto fields = fields_of(costs);
  const auto* field = std::ranges::find(fields, assignment.substr(0, equals), &CostField::name);
  if (field == fields.end()) {
    std::vector<std::string_view> names(fields.size());
    std::ranges::transform(fields, names.begin(), &CostField::name);
    refuse("--cost {}: the names are {}", assignment, fmt::join(names, ", "));
  }
  *field->value = number_in<double>(assignment.substr(std::min(equals + 1, assignment.size())));
  if (!std::isfinite(*field->value) || *field->value <= 0) {
    refuse("--cost {}: the value must be a positive number", assignment);
  }
}

Cluster imagine(const PlanQuestion& question, const Settings& settings) {
  std::vector<std::pair<int, Site>> places;  // With the place in its host.
  for (int host = 0; host < std::ssize(question.hosts); ++host) {
    for (int local = 0; local < question.hosts[host]; ++local) {
      const int node = static_cast<int>(int64_t{local} * question.nodes / question.hosts[host]);
      places.emplace_back(local, Site{host, node, node});
    }
  }
  if (question.interleaved) std::ranges::stable_sort(places, {}, &std::pair<int, Site>::first);

  Cluster cluster{.costs = settings.costs.value_or(Costs())};
  for (const auto& [local, site] : places) cluster.sites.push_back(site);
  cluster.shared_memory =
      std::ranges::find(settings.transports, "shm") < std::ranges::find(settings.transports, "tcp");
  if (question.cores > 0) {
    cluster.oversubscription =
        std::max(1.0, double(std::ranges::max(question.hosts)) / question.cores);
  }
  if (question.hosts.size() > 1) cluster.delay = question.delay_milliseconds * 1e-3;
  cluster.depth = depth_for(cluster.delay);
  for (const std::string& assignment : question.costs) set_cost(cluster.costs, assignment);
  return cluster;
}

// What set-up would find if each rank had a process and a GPU, and mapped its host's other GPUs.
device::Topology imagine_gpus(const PlanQuestion& question, const Cluster& hosts,
                              const Settings& settings) {
  constexpr int most_gpus = 8192;  // A topology looks at every pair of ranks.
  const int size = static_cast<int>(hosts.sites.size());
  if (size > most_gpus) refuse("--cuda has a limit of {} ranks", most_gpus);
  const bool all_may_map = question.hosts.size() == 1 && !settings.survive;
  device::Findings findings{.own_rank = question.rank,
                            .hosts = hosts,
                            .reaches = [](int, int) { return true; },
                            .pools = std::vector<device::Address>(size)};
  std::vector<int> counts(question.hosts.size());
  for (int rank = 0; rank < size; ++rank) {
    device::GpuCard card{
        .process = uint64_t(rank),
        .buffer_bytes = settings.cuda_buffer,
        .proxy_bytes = device::proxy_bytes_for(settings.cuda_buffer, size, all_may_map),
        .may_map = 1};
    std::memcpy(card.uuid.data(), &rank, sizeof rank);
    findings.ranks.push_back(rank);
    findings.cards.push_back(card);
    findings.places.push_back(counts[hosts.sites[rank].host]++);
    findings.host_places.push_back(question.hosts[hosts.sites[rank].host]);
  }
  return device::Topology(findings);
}

// What the executor of the question's memory would give its planner.
std::pair<Cluster, Query> pose(const PlanQuestion& question, const Cluster& hosts,
                               const Settings& settings) {
  const Call call{.collective = question.collective,
                  .dtype = uint8_t(question.dtype),
                  .op = uint8_t(question.op)};
  if (!question.cuda)
    return {hosts, query_for(call, hosts.sites.size(), settings, settings.wide_partials())};
  const device::Topology topology = imagine_gpus(question, hosts, settings);
  return {topology.cluster, device::query_on_gpus(call, topology, settings)};
}

}  // namespace

std::vector<int> parse_hosts(const std::string& list) {
  std::string packed = list;
  std::erase(packed, ' ');
  std::istringstream items(packed + ",");
  std::vector<int> hosts;
  int64_t size = 0;
  for (std::string item; std::getline(items, item, ',');) {
    const size_t times = item.find_first_of("xX");
    const int count = times == std::string::npos ? 1 : number_in<int>(item.substr(0, times));
    const int ranks = number_in<int>(item.substr(times + 1));
    if (count < 1 || ranks < 1) refuse("--ranks is \"{}\", but must be like 8, 4,2 or 16x8", list);
    size += int64_t{count} * ranks;
    if (size > max_ranks) refuse("--ranks asks for more than the limit of {}", max_ranks);
    hosts.insert(hosts.end(), count, ranks);
  }
  return hosts;
}

void print_plan(const PlanQuestion& question, const Settings& settings) {
  const Cluster hosts = imagine(question, settings);
  const int size = static_cast<int>(hosts.sites.size());
  if (question.rank >= size || question.root >= size) {
    refuse("--rank and --root must be less than {}, the number of ranks", size);
  }
  const Collective collective = question.collective;
  const size_t bytes = collective == Collective::barrier ? 0 : question.bytes;
  if (!can_reduce(question.dtype, question.op)) {
    refuse("--op {} has no meaning for {}", op_names[question.op], types[question.dtype].name);
  }
  auto [cluster, query] = pose(question, hosts, settings);
  query.bytes = bytes;
  const Planner planner(std::move(cluster));
  const Algorithm& chosen = planner.choose(query);

  fmt::print("{} of {} bytes{}, {} ranks on {} host{}\n\n", collective_names[size_t(collective)],
             bytes, question.cuda ? " in CUDA memory" : "", size, question.hosts.size(),
             question.hosts.size() == 1 ? "" : "s");
  const auto seconds = [&](const Algorithm* one) { return planner.predicted_seconds(*one, query); };
  std::vector<const Algorithm*> candidates = planner.candidates(query);
  std::ranges::stable_sort(candidates, {}, seconds);
  std::vector<Row> rows{{"algorithm", "predicted (us)"}};
  for (const Algorithm* one : candidates) {
    rows.push_back({std::string(name_of(*one)), fmt::format("{:14.2f}", seconds(one) * 1e6),
                    one == &chosen ? "chosen" : ""});
  }
  print_table(rows);
  const int root = is_rooted(collective) ? question.root : 0;
  const Plan plan = planner.plan(chosen, question.rank, root);
  fmt::print("\n{} on rank {}\n{}", name_of(chosen), question.rank, describe(plan));
  if (plan.shape.has_partials && query.partial_ratio > 1) {
    fmt::print("a partial result (') has {} times the bytes of {}\n", query.partial_ratio,
               types[question.dtype].name);
  }
}

}  // namespace tutti::info
