#include "lib/control/history.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "lib/os/log.hpp"
#include "lib/reduce/types.hpp"

namespace tutti {

std::string describe(const Call& call, std::string_view label) {
  using enum Collective;
  const auto kind = static_cast<size_t>(call.collective);
  if (kind >= collective_names.size() || call.dtype >= types.size() || call.op >= op_names.size()) {
    return "an unknown call";
  }
  std::vector<std::string> arguments;
  if (call.collective != barrier) {
    const std::string_view type = types[call.dtype].name;
    arguments.push_back(call.pairwise() ? std::string(type)
                                        : fmt::format("{} x {}", call.count, type));
    if (reduces(call.collective)) arguments.emplace_back(op_names[call.op]);
  }
  if (is_rooted(call.collective)) {
    arguments.push_back(fmt::format("root {}", call.root));
  }
  if (!label.empty()) arguments.push_back(fmt::format("label \"{}\"", printable(label)));
  return fmt::format("{}{}({})", collective_names[kind], call.uneven ? "v" : "",
                     fmt::join(arguments, ", "));
}

const CallRun* HistorySnapshot::at(uint64_t number) const {
  const auto found = std::find_if(runs.rbegin(), runs.rend(),
                                  [&](const CallRun& run) { return run.first <= number; });
  return found == runs.rend() || number > calls ? nullptr : &*found;
}

std::string HistorySnapshot::last_call() const {
  const CallRun* run = at(calls);
  if (run == nullptr) return "init";
  return fmt::format("call {}, {}", calls, describe(run->call, run->label));
}

std::optional<std::string> find_difference(int rank, const HistorySnapshot& history, int other_rank,
                                           const HistorySnapshot& other) {
  if (other_rank < rank) return find_difference(other_rank, other, rank, history);
  std::set<uint64_t> turning_points;
  for (const CallRun& run : history.runs) turning_points.insert(run.first);
  for (const CallRun& run : other.runs) turning_points.insert(run.first);
  for (const uint64_t number : turning_points) {
    const CallRun* one = history.at(number);
    const CallRun* two = other.at(number);
    if (one == nullptr || two == nullptr || one->chain == two->chain) continue;
    if (one->call == two->call) {
      return fmt::format("rank {} and rank {} differed in a call before call {}", rank, other_rank,
                         number);
    }
    const std::string first = describe(one->call, one->label);
    const std::string second = describe(two->call, two->label);
    return fmt::format("call {} differs: rank {} is in {}, rank {} in {}{}", number, rank, first,
                       other_rank, second, first == second ? " with other counts or labels" : "");
  }
  return std::nullopt;
}

void History::resume(uint64_t calls, uint64_t chain, const Call& call, std::string_view label) {
  calls_ = calls - 1;
  start_run(call, label, chain);
  calls_ = calls;
  end();
}

void History::start_run(const Call& call, std::string_view label, uint64_t chain) {
  latest_ = call;
  chain_ = chain;
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[runs_++ % entries_.size()];
  entry.first = calls_ + 1;
  entry.chain = chain_;
  entry.call = call;
  entry.label_size = label.copy(entry.label.data(), entry.label.size());
}

HistorySnapshot History::snapshot() const {
  const std::lock_guard lock(mutex_);
  const uint64_t progress = progress_.load(std::memory_order_relaxed);
  HistorySnapshot history{(progress + 1) / 2, progress % 2 == 1};
  for (uint64_t index = runs_ - std::min(runs_, entries_.size()); index < runs_; ++index) {
    const Entry& entry = entries_[index % entries_.size()];
    history.runs.push_back(
        {entry.first, entry.chain, entry.call, {entry.label.data(), entry.label_size}});
  }
  return history;
}

}  // namespace tutti
