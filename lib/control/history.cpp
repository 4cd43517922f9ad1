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

std::string HistorySnapshot::name_of(uint64_t number) const {
  return fmt::format("{}call {}", is_on_gpu ? "CUDA " : "", number);
}

std::string HistorySnapshot::last_call() const {
  const CallRun* run = at(calls);
  if (run == nullptr) return is_on_gpu ? "the set-up for CUDA memory" : "init";
  return fmt::format("{}, {}", name_of(calls), describe(run->call, run->label));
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
      return fmt::format("rank {} and rank {} differed in a call before {}", rank, other_rank,
                         history.name_of(number));
    }
    const std::string first = describe(one->call, one->label);
    const std::string second = describe(two->call, two->label);
    return fmt::format("{} differs: rank {} is in {}, rank {} in {}{}", history.name_of(number),
                       rank, first, other_rank, second,
                       first == second ? " with other counts or labels" : "");
  }
  return std::nullopt;
}

void History::resume(uint64_t calls, uint64_t chain, const Call& call, std::string_view label) {
  calls_ = calls - 1;
  start_run(call, label, chain);
  calls_ = calls;
  end();
}

void History::restart(uint64_t calls, uint64_t chain) {
  latest_ = no_call;
  calls_ = calls;
  chain_ = chain;
  end();
}

void History::follow(std::span<const CallRun> runs, bool has_gap, uint64_t progress) {
  const std::lock_guard lock(mutex_);
  if (has_gap) runs_ = 0;
  for (const CallRun& run : runs) add_entry(run.first, run.chain, run.call, run.label);
  calls_ = (progress + 1) / 2;
  progress_ = progress;
}

void History::start_run(const Call& call, std::string_view label, uint64_t chain) {
  latest_ = call;
  chain_ = chain;
  const std::lock_guard lock(mutex_);
  add_entry(calls_ + 1, chain, call, label);
}

void History::add_entry(uint64_t first, uint64_t chain, const Call& call, std::string_view label) {
  Entry& entry = entries_[runs_++ % entries_.size()];
  entry.first = first;
  entry.chain = chain;
  entry.call = call;
  entry.label_size = label.copy(entry.label.data(), entry.label.size());
}

HistorySnapshot History::snapshot() const {
  const std::lock_guard lock(mutex_);
  const uint64_t progress = progress_.load(std::memory_order_relaxed);
  HistorySnapshot history{(progress + 1) / 2, progress % 2 == 1, {}, is_on_gpu_};
  for (uint64_t index = runs_ - std::min(runs_, entries_.size()); index < runs_; ++index) {
    const Entry& entry = entries_[index % entries_.size()];
    history.runs.push_back(
        {entry.first, entry.chain, entry.call, {entry.label.data(), entry.label_size}});
  }
  return history;
}

}  // namespace tutti
