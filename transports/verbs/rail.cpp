#include "transports/verbs/rail.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <random>
#include <system_error>
#include <thread>

namespace tutti::verbs {
namespace {

constexpr std::chrono::milliseconds connect_pause{100};
constexpr uint8_t endless = 7;
constexpr int max_reads = 16;
// With smaller pieces, those of a message would not fit in the send queue.
constexpr size_t min_piece_bytes = 4 << 10;

}  // namespace

Rail::Rail(std::shared_ptr<Device> device, const Port& port, const VerbsSettings& settings,
           uint64_t sends, int receives)
    : device_(std::move(device)),
      settings_(&settings),
      send_depth_(sends),
      channel_(ibv_create_comp_channel(device_->context())),
      path_(port.name()) {
  if (!channel_) throw device_->failure(errno, "make a completion channel");
  fcntl(channel_->fd, F_SETFL, O_NONBLOCK);
  queue_.reset(ibv_create_cq(device_->context(), static_cast<int>(sends) + receives, nullptr,
                             channel_.get(), 0));
  if (!queue_) throw device_->failure(errno, "make a completion queue");
  create_queue_pair(receives);
  const PartitionKey pkey = choose_pkey(port, settings).value_or(PartitionKey{});
  modify({.qp_state = IBV_QPS_INIT,
          .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
          .pkey_index = pkey.index,
          .port_num = port.number},
         IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  for (int count = 0; count < receives; ++count) post_receive();

  const std::vector<Gid> gids = usable_gids(port, settings);
  // A queue pair's number is reused, and stray packets for its last owner must not be accepted.
  address_ = {.queue_pair = pair_->qp_num,
              .first_packet = std::random_device()() & 0xff'ffff,
              .max_message = port.max_message,
              .lid = port.lid,
              .pkey = pkey.value,
              .mtu = static_cast<uint16_t>(std::min(port.mtu, settings.mtu.value_or(port.mtu))),
              .reads = static_cast<uint8_t>(std::min(device_->limits().max_qp_rd_atom, max_reads)),
              .needs_global_route = port.ethernet || port.needs_global_route,
              .gid_count = static_cast<uint8_t>(gids.size())};
  std::ranges::copy(gids, address_.gids.begin());
  route_ = {.grh = {.hop_limit = UINT8_MAX,
                    .traffic_class = static_cast<uint8_t>(settings.traffic_class)},
            .sl = static_cast<uint8_t>(settings.service_level),
            .port_num = port.number};
}

// No query gives a device's limit for inline data, so this tries several.
void Rail::create_queue_pair(int receives) {
  for (const uint32_t wanted : {220, 64, 0}) {
    ibv_qp_init_attr attributes{.send_cq = queue_.get(),
                                .recv_cq = queue_.get(),
                                .cap = {static_cast<uint32_t>(send_depth_),
                                        static_cast<uint32_t>(std::max(receives, 1)), 1, 1, wanted},
                                .qp_type = IBV_QPT_RC};
    pair_.reset(ibv_create_qp(device_->domain(), &attributes));
    inline_bytes_ = std::min(wanted, attributes.cap.max_inline_data);
    if (pair_) return;
  }
  throw device_->failure(errno, "make a queue pair");
}

void Rail::connect(const RailAddress& peer) {
  const RailRoute route = choose_route(path_, address_, peer);
  path_ =
      fmt::format("from {} {} to {}", path_, describe(route.source), describe(route.destination));
  piece_bytes_ = std::min(address_.max_message, peer.max_message);
  if (piece_bytes_ < min_piece_bytes) throw broken("a port takes only tiny messages");
  route_.dlid = route.lid;
  route_.is_global = route.is_global;
  route_.grh.sgid_index = route.source.index;
  std::ranges::copy(route.destination.bytes, route_.grh.dgid.raw);

  const int mtu_code = std::bit_width(route.mtu / 256);
  modify({.qp_state = IBV_QPS_RTR,
          .path_mtu = static_cast<ibv_mtu>(mtu_code),
          .rq_psn = peer.first_packet,
          .dest_qp_num = peer.queue_pair,
          .ah_attr = route_,
          .max_dest_rd_atomic = address_.reads,
          .min_rnr_timer = 12},
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER);
  modify({.qp_state = IBV_QPS_RTS,
          .sq_psn = address_.first_packet,
          .max_rd_atomic = static_cast<uint8_t>(
              std::min<int>(peer.reads, device_->limits().max_qp_init_rd_atom)),
          .timeout = static_cast<uint8_t>(settings_->timeout),
          .retry_cnt = retry_count(device_->limits().vendor_id, *settings_),
          .rnr_retry = endless},
         IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
             IBV_QP_RNR_RETRY);
}

void Rail::modify(ibv_qp_attr attributes, int mask) {
  for (int retries = 0;; ++retries) {
    const int error = ibv_modify_qp(pair_.get(), &attributes, mask | IBV_QP_STATE);
    if (error == 0) return;
    if (!should_retry_connect(error, retries, *settings_)) {
      throw broken("cannot connect a queue pair: " + std::generic_category().message(error));
    }
    std::this_thread::sleep_for(connect_pause);
  }
}

void Rail::write(const Move& move, uint32_t note) {
  ibv_send_wr last{.opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .imm_data = note};
  if (goes_inline(move.local.size(), inline_bytes_)) last.send_flags = IBV_SEND_INLINE;
  post_pieces(move, IBV_WR_RDMA_WRITE, last);
}

void Rail::read(const Move& move) {
  post_pieces(move, IBV_WR_RDMA_READ,
              {.opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED});
  last_read_ = posted_;
}

bool Rail::settle() {
  if (signalled_ < posted_ && has_room(0)) {
    post({.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED}, {});
  }
  return completed_ == posted_;
}

void Rail::post_pieces(Move move, ibv_wr_opcode opcode, ibv_send_wr last) {
  for (; move.local.size() > piece_bytes_; move.remote += piece_bytes_) {
    post({.opcode = opcode},
         {move.local.first(piece_bytes_), move.local_key, move.remote, move.remote_key});
    move.local = move.local.subspan(piece_bytes_);
  }
  post(last, move);
}

void Rail::post(ibv_send_wr request, const Move& move) {
  ibv_sge bytes{reinterpret_cast<uintptr_t>(move.local.data()),
                static_cast<uint32_t>(move.local.size()), move.local_key};
  request.wr_id = ++posted_;
  request.sg_list = &bytes;
  request.num_sge = move.local.empty() ? 0 : 1;  // To some devices a length of 0 means 2 GiB.
  request.wr.rdma = {move.remote, move.remote_key};
  if (posted_ - signalled_ >= signal_interval) request.send_flags |= IBV_SEND_SIGNALED;
  if ((request.send_flags & IBV_SEND_SIGNALED) != 0) signalled_ = posted_;
  ibv_send_wr* refused = nullptr;
  if (const int error = ibv_post_send(pair_.get(), &request, &refused)) {
    throw broken("cannot post a request: " + std::generic_category().message(error));
  }
}

// A write brings its own address, so its receive needs no buffer.
void Rail::post_receive() {
  ibv_recv_wr request{};
  ibv_recv_wr* refused = nullptr;
  // This fails only on a broken queue pair, whose completions will say why.
  ibv_post_recv(pair_.get(), &request, &refused);
}

bool Rail::take(const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS) throw broken(ibv_wc_status_str(completion.status));
  const bool received = completion.wr_id == 0;
  if (received) post_receive();
  if (!received) completed_ = completion.wr_id;
  return received;
}

// The queue stays armed until an event comes, so a link that stays idle arms it only once.
pollfd Rail::arm() {
  if (!armed_ && ibv_req_notify_cq(queue_.get(), 0) != 0) throw broken("cannot ask for events");
  armed_ = true;
  return {channel_->fd, POLLIN, 0};
}

void Rail::clear_events() {
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  if (!armed_ || ibv_get_cq_event(channel_.get(), &queue, &context) != 0) return;
  ibv_ack_cq_events(queue, 1);
  armed_ = false;
}

Broken Rail::broken(std::string_view what) const {
  return Broken(fmt::format("RDMA {} failed: {}", path_, what));
}

}  // namespace tutti::verbs
