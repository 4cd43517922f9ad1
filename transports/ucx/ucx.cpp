// The UCX transport. A message is an active message, which UCX sends eagerly or by rendezvous as
// its own settings say. Each link has a worker to itself: so no thread takes another's events, and
// destroying the link ends every access to the caller's memory, whatever state the peer is in.
//
// A rendezvous costs a round trip. So on a long path every message is sent eagerly, UCX keeps it in
// its own memory at the reader, and the credits grow by what the path holds.
#include <linux/sockios.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>

#include "lib/os/invariant.hpp"
#include "transports/credits.hpp"
#include "transports/ucx/buffers.hpp"
#include "transports/ucx/runtime.hpp"

namespace tutti::ucx {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

struct Header {
  uint64_t signature;
  uint16_t number;  // UCX may deliver messages out of order.
  Credit credit;
  uint32_t is_message;  // Or else it only brings the credit.
};

constexpr unsigned handler_id = 0;
constexpr size_t uncredited_bytes = 2 * link_depth * max_message_bytes;

constexpr int spin_looks = 16;
constexpr int max_arming_attempts = 16;

// A Unix socket hands its bytes over at once, and another host cannot read this one's memory.
bool is_tcp_within_host(int socket) {
  sockaddr_storage near{};
  sockaddr_storage far{};
  socklen_t length = sizeof near;
  getsockname(socket, reinterpret_cast<sockaddr*>(&near), &length);
  getpeername(socket, reinterpret_cast<sockaddr*>(&far), &length);
  // The port lies in the same place in both families.
  reinterpret_cast<sockaddr_in&>(near).sin_port = reinterpret_cast<sockaddr_in&>(far).sin_port;
  return near.ss_family != AF_UNIX && std::memcmp(&near, &far, length) == 0;
}

class UcxLink final : public TransportLink {
 public:
  UcxLink(const LinkRequest& request, Runtime& runtime)
      : TransportLink(request),
        runtime_(runtime),
        mask_(credit_messages_for(request.flight_bytes) - 1),
        credits_(uncredited_bytes + request.flight_bytes, mask_ + 1),
        outbox_(mask_ + 1),
        inbox_(mask_ + 1) {
    if (request.flight_bytes != 0) {
      sending_.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
      sending_.flags = UCP_AM_SEND_FLAG_EAGER;
    }
    const ucp_worker_params_t parameters{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                         .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    check(ucp_worker_create(runtime.context(), &parameters, &worker_.handle), "make a worker");
    owned_worker_.reset(worker_.handle);
    const ucp_am_handler_param_t handler{
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = handler_id,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = on_arrival,
        .arg = this};
    check(ucp_worker_set_am_recv_handler(worker_.handle, &handler), "take messages");
    check(ucp_worker_get_efd(worker_.handle, &events_), "give a descriptor to sleep on");
  }

  ~UcxLink() override {
    runtime_.remove_worker(worker_);
    if (endpoint_ == nullptr) return;
    if (completed_ != credits_.sent()) announce_withdrawal();
    leaving_ = true;
    for (Incoming& incoming : inbox_) drop(incoming);
    const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                    .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void* closing = started(ucp_ep_close_nbx(endpoint_, &force));
    // Closing cancels the other requests.
    for (const auto deadline = Clock::now() + 1s; Clock::now() < deadline;) {
      worker_.progress();
      int running = int{!is_over(closing)} + !is_over(fetching_) + !is_over(flushing_);
      for (Outgoing& outgoing : outbox_) running += !is_over(outgoing.request);
      if (running == 0) break;
    }
  }

  [[nodiscard]] std::string address() const override {
    ucp_address_t* bytes = nullptr;
    size_t size = 0;
    check(ucp_worker_get_address(worker_.handle, &bytes, &size), "give a worker's address");
    std::string copy(reinterpret_cast<const char*>(bytes), size);
    ucp_worker_release_address(worker_.handle, bytes);
    return copy;
  }

  bool join(std::string_view peer_address) override {
    const ucp_ep_params_t parameters{
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<const ucp_address_t*>(peer_address.data()),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {[](void* link, ucp_ep_h /*endpoint*/, ucs_status_t status) {
                          static_cast<UcxLink*>(link)->note(status);
                        },
                        this}};
    check(ucp_ep_create(worker_.handle, &parameters, &endpoint_), "reach the peer");
    runtime_.add_worker(worker_);
    return true;
  }

  bool has_room(size_t size) override {
    const std::lock_guard lock(worker_.mutex);
    if (!fits(size)) advance();
    return fits(size);
  }

  std::byte* reserve(size_t size) override {
    invariant(size <= max_message_bytes, "a message is within the largest size");
    if (!reserved_.holds(size)) reserved_ = outgoing_buffers_.take(size);
    return reserved_.data;
  }

  const std::byte* send(uint64_t signature, std::span<const std::byte> bytes,
                        Lending lending) override {
    const bool copies =
        lending == Lending::copy && (reserved_.data == nullptr || bytes.data() != reserved_.data);
    if (copies) std::ranges::copy(bytes, reserve(bytes.size()));
    post(signature, {copies ? reserved_.data : bytes.data(), bytes.size()});
    return bytes.data();
  }

  void flush() override {
    const std::lock_guard lock(worker_.mutex);
    advance();
  }

  bool delivered() override {
    const std::lock_guard lock(worker_.mutex);
    look_for_peer();
    if (!closed() && is_over(flushing_) && flushed_ != credits_.sent()) {
      const ucp_request_param_t plain{};
      flushing_ = started(ucp_ep_flush_nbx(endpoint_, &plain));
      flushed_ = credits_.sent();
      advance();
    }
    return closed() || (!busy() && is_over(flushing_) && flushed_ == credits_.sent());
  }

  const Message* peek() override {
    const std::lock_guard lock(worker_.mutex);
    if (oldest().state == State::absent) advance();
    return oldest().state == State::absent ? nullptr : &oldest().message;
  }

  const Message* spin_peek() override {
    const std::lock_guard lock(worker_.mutex);
    if (worker_.armed) advance();
    for (int look = 0; look < spin_looks && oldest().state == State::absent && !worker_.armed;
         ++look) {
      ucp_worker_progress(worker_.handle);
    }
    settle();
    return oldest().state == State::absent ? nullptr : &oldest().message;
  }

  const std::byte* fetch(std::byte* target) override {
    const std::lock_guard lock(worker_.mutex);
    Incoming& incoming = oldest();
    if (incoming.state == State::offered && !closed()) start_fetching(incoming, target);
    if (incoming.state != State::fetching) return incoming.message.data;
    advance();
    // Only the fetch's own outcome counts, since its sender may leave as soon as it is complete.
    if (fetching_ != nullptr) fetch_status_ = ucp_request_check_status(fetching_);
    if (!is_over(fetching_) || fetch_status_ != UCS_OK) return nullptr;
    if (is_withdrawn()) {
      set_closed();
      return nullptr;
    }
    incoming.state = State::here;
    return incoming.message.data = landing_;
  }

  bool release() override {
    const std::lock_guard lock(worker_.mutex);
    Incoming& incoming = oldest();
    returns_.add(incoming.message.size, false);
    drop(incoming);
    if (returns_.due() && !closed()) {
      // If an earlier credit is still queued, it will bring this newer count, which does no harm.
      lone_credit_.credit = returns_.tell();
      if (void* request = send_active(lone_credit_, {})) ucp_request_free(request);
    }
    return true;
  }

  void arm(bool /*receiving*/, std::vector<pollfd>& entries) override {
    const std::lock_guard lock(worker_.mutex);
    ucs_status_t status = UCS_ERR_BUSY;
    for (int attempt = 0; attempt < max_arming_attempts && status == UCS_ERR_BUSY; ++attempt) {
      advance();
      status = ucp_worker_arm(worker_.handle);
    }
    worker_.armed = true;
    if (status != UCS_OK) stay_awake();
    entries.push_back({events_, POLLIN, 0});
    entries.push_back(hang_up_entry());
  }

  void disarm(bool fired) override {
    const std::lock_guard lock(worker_.mutex);
    worker_.armed = false;
    if (fired) look_for_peer();
  }

 private:
  struct Outgoing {
    Header header;  // UCX reads it until the request is over.
    Buffer storage;
    void* request = nullptr;
    bool failed = false;
  };

  enum class State : uint8_t { absent, offered, fetching, here };

  struct Incoming {
    State state = State::absent;
    Message message{};
    void* descriptor = nullptr;  // UCX's, which holds the bytes or the offer of them.
    Buffer storage;
  };

  static ucs_status_t on_arrival(void* link, const void* header, size_t header_size, void* data,
                                 size_t size, const ucp_am_recv_param_t* facts) noexcept {
    auto& self = *static_cast<UcxLink*>(link);
    Header its{};
    if (header_size != sizeof its || size > max_message_bytes) {
      self.note(UCS_ERR_INVALID_PARAM);
    } else if (!self.leaving_) {
      std::memcpy(&its, header, sizeof its);
      self.credits_.take(its.credit);
    }
    return its.is_message != 0 && self.keep(its, data, size, facts->recv_attr) ? UCS_INPROGRESS
                                                                               : UCS_OK;
  }

  // Returns whether it holds on to UCX's descriptor.
  bool keep(const Header& header, void* data, size_t size, uint64_t attributes) {
    Incoming& incoming = inbox_[header.number & mask_];
    const auto* bytes = static_cast<const std::byte*>(data);
    if (incoming.state != State::absent) {
      note(UCS_ERR_INVALID_PARAM);
      return false;
    }
    if ((attributes & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0) {
      incoming = {State::offered, {header.signature, size, nullptr}, data};
    } else if ((attributes & UCP_AM_RECV_ATTR_FLAG_DATA) != 0 && size > 0) {
      incoming = {State::here, {header.signature, size, bytes}, data};
    } else if (Buffer storage = incoming_buffers_.try_take(size); storage.data != nullptr) {
      std::copy_n(bytes, size, storage.data);
      incoming = {State::here, {header.signature, size, storage.data}, nullptr, std::move(storage)};
    } else {
      note(UCS_ERR_NO_MEMORY);
    }
    return incoming.descriptor != nullptr;
  }

  Incoming& oldest() { return inbox_[returns_.count() & mask_]; }

  void drop(Incoming& incoming) {
    if (incoming.descriptor != nullptr)
      ucp_am_data_release(worker_.handle, std::exchange(incoming.descriptor, nullptr));
    // While a fetch runs, UCX still writes to the storage.
    if (incoming.state == State::here) incoming_buffers_.give_back(incoming.storage);
    incoming.state = State::absent;
  }

  void start_fetching(Incoming& incoming, std::byte* target) {
    if (target == nullptr) incoming.storage = incoming_buffers_.take(incoming.message.size);
    landing_ = target != nullptr ? target : incoming.storage.data;
    incoming.state = State::fetching;
    ucs_status_ptr_t result =
        ucp_am_recv_data_nbx(worker_.handle, std::exchange(incoming.descriptor, nullptr), landing_,
                             incoming.message.size, &in_host_memory);
    fetch_status_ = UCS_PTR_IS_ERR(result) ? UCS_PTR_STATUS(result) : UCS_OK;
    fetching_ = started(result);
  }

  [[nodiscard]] bool fits(size_t size) const {
    return credits_.fits(size) && credits_.sent() - completed_ <= mask_;
  }

  void post(uint64_t signature, std::span<const std::byte> bytes) {
    const std::lock_guard lock(worker_.mutex);
    Outgoing& outgoing = outbox_[credits_.sent() & mask_];
    outgoing.header = {signature, static_cast<uint16_t>(credits_.sent()), returns_.tell(), 1};
    outgoing.storage = std::exchange(reserved_, {});
    credits_.add(bytes.size());
    if (!closed()) outgoing.request = send_active(outgoing.header, bytes);
    outgoing.failed = closed() || error_ != UCS_OK;
    settle();
  }

  void* send_active(const Header& header, std::span<const std::byte> bytes) {
    return started(ucp_am_send_nbx(endpoint_, handler_id, &header, sizeof header, bytes.data(),
                                   bytes.size(), &sending_));
  }

  void advance() {
    if (worker_.progress()) stay_awake();
    settle();
  }

  // A send that has failed leaves the link busy for good.
  void settle() {
    for (; completed_ != credits_.sent(); ++completed_) {
      Outgoing& outgoing = outbox_[completed_ & mask_];
      if (outgoing.request != nullptr) {
        outgoing.failed = ucp_request_check_status(outgoing.request) != UCS_OK;
      }
      if (!is_over(outgoing.request) || outgoing.failed) break;
      outgoing_buffers_.give_back(outgoing.storage);
    }
    set_busy(completed_ != credits_.sent());
    if (error_ == UCS_OK || closed()) return;
    set_closed(peer_is_gone() ? "" : std::string("UCX reports: ") + ucs_status_string(error_));
    hang_up();
  }

  // The request, or null if the operation is over already.
  void* started(ucs_status_ptr_t result) {
    if (UCS_PTR_IS_ERR(result)) note(UCS_PTR_STATUS(result));
    if (!UCS_PTR_IS_PTR(result)) return nullptr;
    stay_awake();
    return result;
  }

  bool is_over(void*& request) {
    if (request == nullptr) return true;
    const ucs_status_t status = ucp_request_check_status(request);
    if (status == UCS_INPROGRESS) return false;
    note(status);
    ucp_request_free(std::exchange(request, nullptr));
    return true;
  }

  void note(ucs_status_t status) {
    if (error_ == UCS_OK) error_ = status;
  }

  // After anything has moved, an armed worker's descriptor no longer tells whether work is left.
  void stay_awake() const {
    if (worker_.armed) ucp_worker_signal(worker_.handle);
  }

  void look_for_peer() {
    const bool gone = peer_is_gone();
    advance();
    if (gone) set_closed();
  }

  // On one host a peer reads this process's memory directly, which no closing can stop. So a sender
  // that withdraws puts a byte into the peer's socket first, and a reader looks for one afterwards.
  void announce_withdrawal() const {
    if (::send(own_socket(), "w", 1, MSG_NOSIGNAL) != 1 || !is_tcp_within_host(own_socket()))
      return;
    int unacknowledged = 0;
    for (const auto deadline = Clock::now() + 100ms; Clock::now() < deadline && !peer_is_gone();) {
      if (ioctl(own_socket(), SIOCOUTQ, &unacknowledged) != 0 || unacknowledged == 0) return;
      std::this_thread::sleep_for(100us);
    }
  }

  [[nodiscard]] bool is_withdrawn() const {
    char byte = 0;
    return recv(own_socket(), &byte, 1, MSG_PEEK) == 1;
  }

  static constexpr ucp_request_param_t in_host_memory{.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                                      .memory_type = UCS_MEMORY_TYPE_HOST};

  Runtime& runtime_;
  Worker worker_;
  ucp_ep_h endpoint_ = nullptr;
  int events_ = -1;
  ucs_status_t error_ = UCS_OK;
  bool leaving_ = false;

  uint64_t mask_;  // Gives a message's place in `outbox_` or `inbox_` from its number.

  ucp_request_param_t sending_ = in_host_memory;
  SenderCredits credits_;
  std::vector<Outgoing> outbox_;
  uint64_t completed_ = 0;
  Buffer reserved_;

  BufferPool outgoing_buffers_;
  void* flushing_ = nullptr;
  uint64_t flushed_ = 0;

  ReaderCredits returns_{uncredited_bytes};
  Header lone_credit_{};
  std::vector<Incoming> inbox_;
  BufferPool incoming_buffers_;
  void* fetching_ = nullptr;
  ucs_status_t fetch_status_ = UCS_OK;
  std::byte* landing_ = nullptr;

  // Last, so that UCX stops before any memory goes.
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> owned_worker_{nullptr, ucp_worker_destroy};
};

class UcxTransport final : public Transport {
 public:
  std::unique_ptr<TransportLink> connect(const LinkRequest& request) override {
    runtime_.check_room_for_worker();
    return std::make_unique<UcxLink>(request, runtime_);
  }

 private:
  Runtime& runtime_ = Runtime::get();
};

std::unique_ptr<Transport> make(const ModuleContext& /*context*/) {
  return std::make_unique<UcxTransport>();
}

std::vector<std::string> survey(const ModuleContext& /*context*/) {
  return {std::string("UCX ") + ucp_get_version_string() + " has" + Runtime::get().resources()};
}

}  // namespace
}  // namespace tutti::ucx

const tutti::ModuleEntry tutti_module{.make = tutti::ucx::make, .survey = tutti::ucx::survey};
