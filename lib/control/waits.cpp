#include "lib/control/waits.hpp"

#include <fmt/format.h>

#include "lib/os/clock.hpp"
#include "lib/os/descriptor.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

struct Inits {
  std::mutex mutex;
  std::list<std::string> texts;
};

// Ranks in one collective, or the two ends of one message, wait only for the network.
bool only_lacks_data(std::span<const Wait> cycle) {
  using enum Wait::Kind;
  for (const Wait::Kind kind : {collective, gpu_collective}) {
    if (std::ranges::count(cycle, kind, &Wait::kind) == std::ssize(cycle)) return true;
  }
  return cycle.size() == 2 && cycle[0].tag == cycle[1].tag &&
         std::ranges::count(cycle, receive, &Wait::kind) == 1 &&
         std::ranges::count(cycle, send, &Wait::kind) == 1;
}

}  // namespace

void WaitList::set_collective(Traffic traffic, int peer, double since, bool blocks) {
  const std::lock_guard lock(mutex_);
  collectives_[traffic == Traffic::gpu ? 1 : 0] = {
      .kind = collective_kind(traffic), .peer = peer, .blocks = blocks, .seconds = -since};
}

void WaitList::set_others(std::vector<Wait> waits) {
  for (Wait& wait : waits) wait.seconds -= now();
  const std::lock_guard lock(mutex_);
  others_ = std::move(waits);
}

std::vector<Wait> WaitList::list() const {
  const std::lock_guard lock(mutex_);
  std::vector<Wait> waits = others_;
  for (const size_t lane : {1, 0}) {
    if (collectives_[lane].peer < 0) continue;
    waits.insert(waits.begin(), collectives_[lane])->call =
        histories_[lane]->snapshot().last_call();
  }
  for (Wait& wait : waits) wait.seconds += now();
  return waits;
}

void WaitList::set_envelopes(std::map<int, int64_t> envelopes) {
  const std::lock_guard lock(mutex_);
  envelopes_ = std::move(envelopes);
}

int64_t WaitList::envelopes_to(int peer) const {
  const std::lock_guard lock(mutex_);
  return !envelopes_ ? -1 : envelopes_->contains(peer) ? envelopes_->at(peer) : 0;
}

std::optional<Wait> blocking_wait(std::span<const Wait> waits) {
  const auto found = std::ranges::find_if(waits, &Wait::blocks);
  return found == waits.end() ? std::nullopt : std::optional(*found);
}

std::optional<std::string> find_deadlock(int rank,
                                         const std::function<std::optional<Wait>(int)>& wait_of) {
  std::vector<Wait> path;
  std::map<int, size_t> places;
  while (places.try_emplace(rank, path.size()).second) {
    std::optional<Wait> wait = wait_of(rank);
    if (!wait) return std::nullopt;
    rank = wait->peer;
    path.push_back(*std::move(wait));
  }
  const std::span cycle = std::span(path).subspan(places.at(rank));
  if (only_lacks_data(cycle)) return std::nullopt;
  // The description starts at the lowest rank, so that all ranks describe one cycle alike.
  std::ranges::rotate(cycle, std::next(std::ranges::min_element(cycle, {}, &Wait::peer)));
  constexpr size_t max_listed = 8;
  std::vector<std::string> steps;
  rank = cycle.back().peer;
  for (const Wait& wait : cycle.first(std::min(cycle.size(), max_listed))) {
    steps.push_back(fmt::format("rank {} waits for rank {} in {}", std::exchange(rank, wait.peer),
                                wait.peer, printable(wait.call)));
  }
  if (cycle.size() > max_listed) steps.push_back(fmt::format("{} more", cycle.size() - max_listed));
  return fmt::format("deadlock: {}", fmt::join(steps, ", and "));
}

ListedInit::ListedInit() {
  auto& inits = per_process<Inits>();
  const std::lock_guard lock(inits.mutex);
  entry_ = inits.texts.emplace(inits.texts.end(), "init has just begun");
}

ListedInit::~ListedInit() {
  auto& inits = per_process<Inits>();
  const std::lock_guard lock(inits.mutex);
  inits.texts.erase(entry_);
}

void ListedInit::describe(std::string text) {
  const std::lock_guard lock(per_process<Inits>().mutex);
  *entry_ = std::move(text);
}

std::vector<std::string> ListedInit::all() {
  auto& inits = per_process<Inits>();
  const std::lock_guard lock(inits.mutex);
  return {inits.texts.begin(), inits.texts.end()};
}

}  // namespace tutti
