#include "lib/host/bound_plan.hpp"

#include <algorithm>
#include <set>

namespace tutti {
namespace {

// A window has room for one copy of a step's message. A link in between could return a block of its
// own, which the window's next link would stage a second time.
void group_by_window(std::span<StepPeer> sends) {
  for (auto target = sends.begin(); target != sends.end();) {
    const Window* const window = (target++)->link->window();
    if (window == nullptr) continue;
    target = std::stable_partition(
        target, sends.end(), [&](const StepPeer& its) { return its.link->window() == window; });
  }
}

void find_runs(std::span<BoundStep> steps) {
  std::set<int> sources;  // Of the run so far. It is empty if no step may join the run.
  for (size_t index = 0; index < steps.size(); ++index) {
    BoundStep& step = steps[index];
    const auto is_read = [&](const StepPeer& source) { return sources.contains(source.peer); };
    const bool only_receives = step.sends.empty() && !step.receives.empty();
    if (only_receives && !sources.empty() && std::ranges::none_of(step.receives, is_read)) {
      step.run_begin = steps[index - 1].run_begin;
      steps[index - 1].ends_run = false;
    } else {
      step.run_begin = index;
      sources.clear();
    }
    if (!only_receives) continue;
    for (const StepPeer& source : step.receives) sources.insert(source.peer);
  }
}

}  // namespace

BoundPlan::BoundPlan(Plan built) : plan(std::move(built)) {
  std::set<int> sent_to;
  for (const Step& planned : plan.steps) {
    BoundStep& step =
        steps.emplace_back(BoundStep{.stage = planned.stage, .blocks = plan.blocks(planned)});
    for (const Operand& source : plan.sources(planned)) {
      const int term = static_cast<int>(step.terms.size());
      step.terms.push_back({nullptr, source.partial});
      if (source.place == Place::peer) {
        step.receives.push_back({nullptr, source.peer, term});
      } else {
        step.from = source.place;
        step.own_term = term;
      }
    }
    step.to = plan.destinations(planned).front().place;
    step.partial = plan.destinations(planned).front().partial;
    for (const Operand& destination : plan.destinations(planned)) {
      if (destination.place != Place::peer) continue;
      step.sends.push_back({nullptr, destination.peer});
      if (sent_to.insert(destination.peer).second) receivers.push_back(step.sends.back());
    }
  }

  find_runs(steps);

  std::vector<bool> is_reread(plan.shape.blocks);
  for (const BoundStep& step : steps) {
    const bool passes_on = step.to == Place::output && !step.sends.empty();
    if (step.from != Place::output && !passes_on) continue;
    for (const int block : step.blocks) is_reread[block] = true;
  }
  for (BoundStep& step : steps) {
    const auto reread = [&](int block) -> bool { return is_reread[block]; };
    step.is_last_use = step.to == Place::output && std::ranges::none_of(step.blocks, reread);
  }
}

std::optional<int> BoundPlan::bind(PeerLinks& links, int channel, bool request) {
  std::set<int> missing;
  const auto look_up = [&](std::span<StepPeer> peers) {
    for (StepPeer& its : peers) {
      its.link = links[{its.peer, channel}];
      if (its.link == nullptr && missing.insert(its.peer).second && request) {
        links.request({its.peer, channel});
      }
    }
  };
  for (BoundStep& step : steps) {
    look_up(step.receives);
    look_up(step.sends);
  }
  look_up(receivers);
  if (!missing.empty()) return *missing.begin();
  for (BoundStep& step : steps) group_by_window(step.sends);
  is_bound = true;
  return std::nullopt;
}

}  // namespace tutti
