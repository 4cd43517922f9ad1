// One run of one send or receive on a GPU: its kernel's cell, and its message in the point-to-point
// lane. Only transfers.cpp uses it.
#pragma once

#include "lib/engine/p2p/device_end.hpp"
#include "lib/gpu/transfers.hpp"

namespace tutti::device {

class Transfers::End final : public DeviceEnd {
 public:
  End(Transfers& owner, std::shared_ptr<Batch> its_batch, size_t index);

  // Gives the transfer to the point-to-point lane.
  void post();
  // Whether it may be posted, once all sends before it with its peer and tag have been.
  [[nodiscard]] bool is_ready_to_post() const {
    return is_set_aside_ || ((may_stream_ || !sends) && is_reached_);
  }
  [[nodiscard]] bool has_place() const { return is_reached_ || !batch->is_placed_late; }
  [[nodiscard]] bool is_posted() const { return message_ || failure_ || is_hold; }
  // Whether its work's hold still waits for it. The caller has the owner's mutex.
  [[nodiscard]] bool holds_stream() const {
    return sends && transfer.waits_in_kernel && !is_hold && !has_outcome_ && path_ != Path::streams;
  }
  void on_reached();
  // Reads what the kernel has reported. After that a replay may use the cell again.
  bool look_at_kernel();
  // Returns whether anything has changed.
  bool advance(const Failure* cause);
  [[nodiscard]] bool has_ended() const {
    return has_kernel_ended_ && has_outcome_ && owner_.stager_ != this;
  }
  [[nodiscard]] const std::optional<Failure>& failure() const { return failure_; }

  const std::shared_ptr<Batch> batch;
  const Transfer& transfer;
  const bool sends;
  const bool is_hold = &transfer == &hold;

 private:
  enum class Path : uint8_t { undecided, offered_route, streams, through_host, given_up };

  std::optional<Bytes> answer_offer() override;
  void on_answer(bool streams) override;
  [[nodiscard]] bool has_streamed() const override { return has_streamed_; }
  bool take_route(std::span<const std::byte> route) override;
  [[nodiscard]] bool is_set_aside() const override { return is_set_aside_; }

  [[nodiscard]] bool is_patience_over() const;
  std::byte* staged();
  void route_kernel(const cuda::Route& route);
  void tell_kernel(cuda::TransferCell::Stage stage);
  bool take_outcome(const Failure* cause);
  bool choose_path();
  bool stage();

  Transfers& owner_;
  cuda::TransferCell& cell_;
  const size_t bytes_;
  const bool may_stream_;
  std::atomic<bool> is_set_aside_ = false;
  std::atomic<bool> has_streamed_ = false;
  std::atomic<bool> is_reached_ = false;

  // These are under the owner's mutex.
  Path path_ = Path::undecided;
  cuda::Route route_;
  std::optional<double> waiting_since_;  // For the peer's stream.

  // Only the driver of the GPU's lane touches these, once the transfer has been added.
  std::unique_ptr<std::byte[]> staged_;  // Its pages are touched only on the way through the host.
  WorkHandle message_;
  std::optional<Failure> failure_;
  bool has_outcome_ = false;
  bool has_kernel_ended_ = false;
  bool has_kernel_given_up_ = false;
  bool has_staged_ = false;
  size_t chunk_ = 0;
};

}  // namespace tutti::device
