#include "lib/host/bound_plan.hpp"

#include <algorithm>
#include <set>

namespace tutti {
namespace {

// A window has room for one copy of a step's message. A link in between could return a block of its
// own, which the window's next link would stage a second time.
void group_by_window(std::span<StepPeer> sends) {
  for (auto target = sends.begin(); target != sends.end();) {
    const void* const window = (target++)->link->window();
    if (window == nullptr) continue;
    target = std::stable_partition(
        target, sends.end(), [&](const StepPeer& port) { return port.link->window() == window; });
  }
}

}  // namespace

BoundPlan::BoundPlan(Plan built) : plan(std::move(built)) {
  std::set<int> sent_to;
  for (const Step& step : plan.steps) {
    BoundStep& action =
        actions.emplace_back(BoundStep{.stage = step.stage, .blocks = plan.blocks(step)});
    for (const Operand& source : plan.sources(step)) {
      const int term = static_cast<int>(action.terms.size());
      action.terms.push_back({nullptr, source.partial});
      if (source.place == Place::peer) {
        action.receives.push_back({nullptr, source.peer, term});
      } else {
        action.from = source.place;
        action.own_term = term;
      }
    }
    action.to = plan.destinations(step).front().place;
    action.partial = plan.destinations(step).front().partial;
    for (const Operand& destination : plan.destinations(step)) {
      if (destination.place != Place::peer) continue;
      action.sends.push_back({nullptr, destination.peer});
      if (sent_to.insert(destination.peer).second) receivers.push_back(action.sends.back());
    }
  }

  std::vector<bool> is_reread(plan.shape.blocks);
  for (const BoundStep& action : actions) {
    const bool passes_on = action.to == Place::output && !action.sends.empty();
    if (action.from != Place::output && !passes_on) continue;
    for (const int block : action.blocks) is_reread[block] = true;
  }
  for (BoundStep& action : actions) {
    const auto reread = [&](int block) -> bool { return is_reread[block]; };
    action.is_last_use = action.to == Place::output && std::ranges::none_of(action.blocks, reread);
  }
}

std::optional<int> BoundPlan::bind(PeerLinks& links, bool request) {
  links.collect();
  std::set<int> missing;
  const auto plug = [&](std::span<StepPeer> ports) {
    for (StepPeer& port : ports) {
      port.link = links[port.peer];
      if (port.link == nullptr && missing.insert(port.peer).second && request) {
        links.request(port.peer);
      }
    }
  };
  for (BoundStep& action : actions) {
    plug(action.receives);
    plug(action.sends);
  }
  plug(receivers);
  if (!missing.empty()) return *missing.begin();
  for (BoundStep& action : actions) group_by_window(action.sends);
  bound = true;
  return std::nullopt;
}

}  // namespace tutti
