// One reliable connection (an RC queue pair) between a port of this rank and a port of a peer.
#pragma once

#include "transports/verbs/device.hpp"
#include "transports/verbs/route.hpp"

namespace tutti::verbs {

// The two ends of an RDMA read or write, both in registered memory.
struct Move {
  std::span<const std::byte> local;
  uint32_t local_key = 0;
  uint64_t remote = 0;
  uint32_t remote_key = 0;
};

// A request that the device refused, or could not carry out. The rail is of no further use.
struct Broken : std::runtime_error {
  using runtime_error::runtime_error;
};

class Rail {
 public:
  static constexpr uint64_t min_sends = 128;

  // `sends` is how many requests may be under way, and `receives` how many of the peer's writes may
  // await `poll`. The port is a chosen one, and the settings must outlive the rail.
  Rail(std::shared_ptr<Device> device, const Port& port, const VerbsSettings& settings,
       uint64_t sends, int receives);

  [[nodiscard]] const RailAddress& address() const { return address_; }
  // On RoCE this blocks until the next hop answers, or all the retries have failed.
  void connect(const RailAddress& peer);

  // Whether `size` bytes can be written or read now, with `spare` entries of the queue left over.
  // The default keeps the entry that Link::has_room may have promised to a record.
  [[nodiscard]] bool has_room(size_t size, uint64_t spare = 1) const {
    return posted_ - completed_ + 1 + size / piece_bytes_ + spare <= send_depth_;
  }
  // The peer's `poll` gives `note` once the bytes are in its memory.
  void write(const Move& move, uint32_t note);
  void read(const Move& move);
  [[nodiscard]] bool is_reading() const { return completed_ < last_read_; }
  // Whether the peer's NIC has acknowledged every request. Posts a signalled one if it must.
  bool settle();
  // Counts of requests. The device may read a write's bytes again until the write has completed.
  [[nodiscard]] uint64_t posted() const { return posted_; }
  [[nodiscard]] uint64_t completed() const { return completed_; }

  // Polls for completions, and calls `on_note` for each of the peer's writes, in order.
  void poll(const auto& on_note) {
    std::array<ibv_wc, 16> completions;
    for (int count = completions.size(); count == completions.size();) {
      count = ibv_poll_cq(queue_.get(), completions.size(), completions.data());
      if (count < 0) throw broken("its completion queue failed");
      for (const ibv_wc& completion : std::span(completions).first(count)) {
        if (take(completion)) on_note(completion.imm_data);
      }
    }
  }

  // Returns a pollfd that becomes ready at the first completion after this call.
  pollfd arm();
  void clear_events();

 private:
  // A completion also frees the queue entries of earlier requests, so few are signalled.
  static constexpr uint64_t signal_interval = 32;

  void create_queue_pair(int receives);
  void modify(ibv_qp_attr attributes, int mask);
  void post_pieces(Move move, ibv_wr_opcode opcode, ibv_send_wr last);
  void post(ibv_send_wr request, const Move& move);
  void post_receive();
  // Handles a completion, and returns whether it reports a write from the peer.
  bool take(const ibv_wc& completion);
  [[nodiscard]] Broken broken(std::string_view what) const;

  std::shared_ptr<Device> device_;
  const VerbsSettings* settings_;
  uint64_t send_depth_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> channel_;
  Owned<ibv_cq, ibv_destroy_cq> queue_;
  Owned<ibv_qp, ibv_destroy_qp> pair_;

  RailAddress address_{};
  ibv_ah_attr route_{};
  std::string path_;  // For errors.
  size_t inline_bytes_ = 0;
  size_t piece_bytes_ = 1;

  // Counts of work requests.
  uint64_t posted_ = 0;
  uint64_t signalled_ = 0;
  uint64_t completed_ = 0;
  uint64_t last_read_ = 0;
  bool armed_ = false;
};

}  // namespace tutti::verbs
