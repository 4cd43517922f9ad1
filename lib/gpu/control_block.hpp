// The host's side of a rank's cuda::Control: it reads what the kernels report, and gives orders to
// a served launch. Only the lane's driver uses it.
#pragma once

#include "lib/control/history.hpp"
#include "lib/gpu/pinned.hpp"
#include "lib/os/clock.hpp"

namespace tutti::device {

// One block's cuda::BlockStatus::wait.
struct BlockWait {
  [[nodiscard]] auto reason() const { return cuda::BlockStatus::Reason(bits & 0xff); }
  // -1 unless the block waits for a peer.
  [[nodiscard]] int peer() const {
    return reason() >= cuda::BlockStatus::peer ? int(bits >> 8 & 0xffffff) : -1;
  }
  bool operator==(const BlockWait&) const = default;

  uint64_t bits = 0;
};

class ControlBlock {
 public:
  // `room` is pinned memory for an order's program or mask.
  ControlBlock(cuda::Control& control, std::span<std::byte> room)
      : control_(control), room_(room) {}

  [[nodiscard]] uint64_t progress() const { return word(control_.progress); }
  [[nodiscard]] bool is_in_call() const { return progress() % 2 == 1; }
  [[nodiscard]] uint64_t last_succeeded() const { return word(control_.succeeded); }
  [[nodiscard]] uint64_t last_failed() const { return word(control_.failed); }
  [[nodiscard]] cuda::BlockStatus& status(size_t block) const { return control_.blocks[block]; }
  // That of the call whose block has last reported a wait.
  [[nodiscard]] double timeout() const;
  // Copies the kernels' log of calls to the history. Returns whether it has changed.
  bool update(History& history, const std::function<std::string(const Call&)>& label_of);

  // The Launch::request of a launch that has begun to wait for its first order, or 0.
  uint32_t take_request();
  // The previous order must be done. `attached` becomes the order's memory, unless it is empty.
  void give(cuda::Order order, std::span<const std::byte> attached = {});
  [[nodiscard]] bool is_order_done() const {
    return has_ended_ || word(control_.orders_done) == orders_;
  }
  void cancel_order();
  // Whether a kernel may have used the links since the last `clear` order.
  [[nodiscard]] bool has_used_links() const { return has_used_links_; }

  // Lets a kernel that has yielded look again, if there is `news` for it, or a new order. Returns
  // whether it did.
  bool resume(bool news);
  [[nodiscard]] bool has_yielded() const { return word(control_.yields) != yields_; }
  // From now on every kernel gives up at its first wait.
  void stop();

 private:
  [[nodiscard]] std::optional<CallRun> logged(uint16_t number) const;

  cuda::Control& control_;
  const std::span<std::byte> room_;
  uint64_t followed_ = 0;    // The progress that the history has.
  uint64_t latest_run_ = 0;  // The first call of its latest run.
  uint64_t request_ = 0;
  uint32_t orders_ = 0;
  bool has_ended_ = false;  // The last order ends its call, and so gets no answer.
  bool has_used_links_ = false;
  uint32_t yields_ = 0;
  bool has_new_order_ = false;
};

}  // namespace tutti::device
