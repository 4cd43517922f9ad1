#include "lib/gpu/control_block.hpp"

#include <bit>
#include <cstring>

#include "lib/os/invariant.hpp"

namespace tutti::device {

double ControlBlock::timeout() const {
  return std::bit_cast<double>(word(control_.timeout).load());
}

// Nothing if the entry has yet to arrive, or is being overwritten.
std::optional<CallRun> ControlBlock::logged(uint16_t number) const {
  cuda::LoggedRun& entry = control_.log[number % cuda::logged_runs];
  const std::array<uint64_t, 3> call{word(entry.call[0]), word(entry.call[1]), word(entry.call[2])};
  const uint64_t first = word(entry.first), chain = word(entry.chain);
  if (word(entry.check) != first + chain + call[0] + call[1] + call[2] + number + 1)
    return std::nullopt;
  return CallRun{first, chain, std::bit_cast<Call>(call)};
}

bool ControlBlock::update(History& history,
                          const std::function<std::string(const Call&)>& label_of) {
  static_assert(History::max_runs <= cuda::logged_runs);
  const uint64_t current = progress();
  if (current == followed_) return false;
  std::vector<CallRun> runs;
  bool has_gap = true;
  for (auto number = uint16_t(current >> cuda::runs_shift);
       has_gap && runs.size() < History::max_runs; --number) {
    std::optional<CallRun> run = logged(number);
    if (!run && runs.empty()) return true;
    if (!run) break;
    has_gap = run->first != latest_run_;
    if (!has_gap) break;
    run->label = label_of(run->call);
    runs.push_back(*std::move(run));
  }
  if (!runs.empty()) latest_run_ = runs.front().first;
  std::ranges::reverse(runs);
  history.follow(runs, has_gap, current % (uint64_t{1} << cuda::runs_shift));
  followed_ = current;
  return true;
}

uint32_t ControlBlock::take_request() {
  const uint64_t request = word(control_.request);
  return std::exchange(request_, request) == request ? 0 : uint32_t(request >> 32);
}

void ControlBlock::give(cuda::Order order, std::span<const std::byte> attached) {
  using enum cuda::Order::Kind;
  invariant(is_order_done() && attached.size() <= room_.size(),
            "an order has the control block to itself");
  if (!attached.empty()) {
    std::ranges::copy(attached, room_.begin());
    order.memory = address_of(room_.data());
    order.bytes = attached.size();
  }
  control_.order = order;
  has_ended_ = order.kind >= succeed;
  if (!has_ended_) has_used_links_ = order.kind == run;
  word(control_.orders) = ++orders_;
  has_new_order_ = true;
}

void ControlBlock::cancel_order() {
  if (!is_order_done()) has_new_order_ |= word(control_.cancelled).exchange(orders_) != orders_;
}

bool ControlBlock::resume(bool news) {
  if (!has_yielded() || (!news && !has_new_order_)) return false;
  ++yields_;
  has_new_order_ = false;
  word(control_.go) = 1;
  return true;
}

void ControlBlock::stop() {
  word(control_.stop) = 1;
  word(control_.go) = 1;
}

}  // namespace tutti::device
