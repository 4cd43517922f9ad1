#include "lib/gpu/transfer_end.hpp"

#include <cstring>

#include "lib/reduce/types.hpp"

namespace tutti::device {
namespace {

// What a receiver sends as its route. The sender works out where the queue is.
struct OfferedRoute {
  GpuCard card;
  uint64_t nonce;
};

}  // namespace

Transfers::End::End(Transfers& owner, std::shared_ptr<Batch> its_batch, size_t index)
    : batch(std::move(its_batch)),
      transfer(*batch->transfers[index]),
      sends(transfer.kind == Transfer::Kind::send),
      owner_(owner),
      cell_(batch->cells()[index]),
      bytes_(transfer.block.count * types[transfer.dtype].size),
      may_stream_(owner.may_stream(transfer)) {}

std::byte* Transfers::End::staged() {
  if (!staged_) staged_ = std::make_unique_for_overwrite<std::byte[]>(bytes_);
  return staged_.get();
}

void Transfers::End::post() {
  Communicator& comm = owner_.comm_;
  try {
    Transfer on_host = transfer;
    on_host.block.data = staged();
    on_host.device_end = may_stream_ && !is_set_aside_ ? this : nullptr;
    WorkHandle message = comm.new_work();
    message->add(on_host);
    if (comm.control().failure.is_set()) throw comm.control().failure.cause();
    comm.post(*message);
    message_ = std::move(message);
    const auto wake = [](void* owner, tutti_status, const char*) {
      static_cast<Transfers*>(owner)->hooks_.wake();
    };
    comm.on_done(*message_, wake, &owner_);
  } catch (const std::exception&) {
    failure_ = current_failure();
  }
}

void Transfers::End::on_reached() {
  const std::lock_guard lock(owner_.mutex_);
  is_reached_ = true;
  if (sends) waiting_since_ = now();
}

// To wait is worth as long as the way through the host would take.
bool Transfers::End::is_patience_over() const {
  constexpr double least_seconds = 2e-3;
  constexpr double bytes_per_second = 2e9;
  return waiting_since_ &&
         now() - *waiting_since_ >= least_seconds + double(bytes_) / bytes_per_second;
}

void Transfers::End::tell_kernel(cuda::TransferCell::Stage stage) {
  word(cell_.stage) = stage;
  batch->open();
}

void Transfers::End::route_kernel(const cuda::Route& route) {
  cell_.route = route_ = route;
  tell_kernel(cuda::TransferCell::routed);
}

std::optional<Bytes> Transfers::End::answer_offer() {
  const RankMemory& memory = owner_.memory_;
  const std::lock_guard lock(owner_.mutex_);
  Peer& peer = owner_.peers_[transfer.peer];
  if (!waiting_since_) waiting_since_ = now();
  if (peer.is_unusable || path_ != Path::undecided || (!is_reached_ && is_patience_over())) {
    waiting_since_.reset();
    return Bytes();
  }
  if (!is_reached_ || peer.has_queue) return std::nullopt;
  waiting_since_.reset();
  peer.has_queue = true;
  path_ = Path::offered_route;
  const PoolLayout layout = memory.layout_of(memory.card, memory.rank);
  route_ = {memory.card.pool + layout.transfer_queue(memory.places[transfer.peer]), random_number(),
            layout.transfer_slot_bytes};
  const OfferedRoute offered{memory.card, route_.nonce};
  const std::span bytes = std::as_bytes(std::span(&offered, 1));
  return Bytes(bytes.begin(), bytes.end());
}

void Transfers::End::on_answer(bool streams) {
  const std::lock_guard lock(owner_.mutex_);
  path_ = streams ? Path::streams : Path::undecided;
  owner_.peers_[transfer.peer].has_queue = streams;
  if (streams) route_kernel(route_);
}

bool Transfers::End::take_route(std::span<const std::byte> route) {
  OfferedRoute offered{};
  if (!route.empty() && route.size() != sizeof offered) throw Malformed();
  std::ranges::copy(route, reinterpret_cast<std::byte*>(&offered));
  if (offered.card.buffer_bytes > max_cuda_buffer) throw Malformed();
  const std::optional<Address> pool = owner_.mapper_.find(offered.card);
  {
    const std::lock_guard lock(owner_.mutex_);
    Peer& peer = owner_.peers_[transfer.peer];
    if (!route.empty() && !pool) owner_.unmapped_[transfer.peer] = offered.card;
    peer.is_unusable |= pool.value_or(1) == 0;
    if (path_ != Path::undecided) return false;
    path_ = pool.value_or(0) != 0 ? Path::streams : Path::through_host;
    if (path_ == Path::streams) {
      const RankMemory& memory = owner_.memory_;
      const PoolLayout layout = memory.layout_of(offered.card, transfer.peer);
      ++peer.outgoing;
      route_kernel({pool.value_or(0) + layout.transfer_queue(memory.places[memory.rank]),
                    offered.nonce, layout.transfer_slot_bytes});
      return true;
    }
  }
  owner_.hooks_.wake();
  return false;
}

bool Transfers::End::look_at_kernel() {
  if (has_kernel_ended_) return false;
  bool has_given_up = batch->is_abandoned || owner_.is_abandoned_;
  for (size_t block = 0; block < batch->blocks && !(batch->is_abandoned || owner_.is_abandoned_);
       ++block) {
    const uint32_t outcome = word(cell_.outcomes[block]);
    if (outcome == cuda::TransferCell::running) return false;
    has_given_up |= outcome == cuda::TransferCell::given_up;
  }
  has_kernel_ended_ = true;
  has_kernel_given_up_ = has_given_up;
  has_streamed_ = !has_given_up;
  if (!sends && may_stream_) owner_.comm_.wake_transfers();
  return true;
}

// Whoever sees the stream go on can then also see the failure, so this comes before the kernel is
// told. A communicator that survives goes on after the loss of a peer, and destroy returns that.
bool Transfers::End::take_outcome(const Failure* cause) {
  if (has_outcome_) return false;
  if (is_hold)
    return has_outcome_ =
               cause != nullptr || (is_reached_ && !owner_.has_undelivered_send(*batch->work));
  if (!is_posted() && cause != nullptr) failure_ = *cause;
  if (message_ ? !message_->is_done() : !failure_) return false;
  if (message_) failure_ = message_->failure();
  ControlPlane& control = owner_.comm_.control();
  if (failure_ && !batch->has_handle &&
      !(control.membership && failure_->status() == TUTTI_PEER_LOST)) {
    control.failure.set(*failure_);
  }
  return has_outcome_ = true;
}

bool Transfers::End::choose_path() {
  std::unique_lock lock(owner_.mutex_);
  Peer& peer = owner_.peers_[transfer.peer];
  const Path before = path_;
  if (path_ == Path::streams && has_outcome_) {
    // The sender's kernel may still be writing to the queue of a stream that was broken off.
    peer.is_unusable |= failure_.has_value();
    sends ? void(--peer.outgoing) : void(peer.has_queue = false);
    path_ = Path::given_up;
    if (failure_ && !has_kernel_ended_) tell_kernel(cuda::TransferCell::refused);
  } else if (path_ == Path::undecided && is_reached_) {
    if (sends && peer.outgoing > 0) waiting_since_ = now();
    // A send that has its outcome here was not wanted, or is a hold that is over.
    if (has_outcome_ && (sends || failure_)) {
      path_ = Path::given_up;
      tell_kernel(cuda::TransferCell::refused);
    } else if (sends ? !is_hold && (!may_stream_ || is_patience_over()) : has_outcome_) {
      path_ = Path::through_host;
    }
  }
  const bool has_changed = path_ != before;
  const bool can_answer =
      !sends && waiting_since_ && (is_reached_ ? !peer.has_queue : is_patience_over());
  const bool wants_queue = path_ == Path::through_host && !has_staged_;
  if (wants_queue && owner_.stager_ == nullptr) {
    owner_.stager_ = this;
    cuda::Route route = owner_.memory_.staging;
    route.nonce = random_number();
    route_kernel(route);
  }
  lock.unlock();
  if (can_answer && !has_outcome_) owner_.comm_.wake_transfers();
  return has_changed;
}

// The host's end of the queue in pinned memory.
bool Transfers::End::stage() {
  auto& words = *pinned_at<cuda::TransferWords>(route_.queue);
  const size_t first = chunk_;
  for (; chunk_ * route_.slot_bytes < bytes_ && chunk_ < first + cuda::transfer_slots; ++chunk_) {
    const size_t index = chunk_ % cuda::transfer_slots, offset = chunk_ * route_.slot_bytes;
    const size_t size = std::min<size_t>(route_.slot_bytes, bytes_ - offset);
    std::byte* const slot = pinned_at(route_.queue + sizeof words + index * route_.slot_bytes);
    const uint64_t number = route_.nonce + chunk_;
    if (sends) {
      if (word(words.filled[index]) != number) break;
      std::memcpy(staged() + offset, slot, size);
      word(words.emptied[index]) = number;
    } else {
      if (chunk_ >= cuda::transfer_slots &&
          word(words.emptied[index]) != number - cuda::transfer_slots)
        break;
      std::memcpy(slot, staged() + offset, size);
      word(words.filled[index]) = number;
    }
  }
  const bool is_whole = chunk_ * route_.slot_bytes >= bytes_;
  if (is_whole && sends && !is_set_aside_.exchange(true) && message_) owner_.comm_.wake_transfers();
  if (!has_kernel_ended_ || (!is_whole && !has_kernel_given_up_)) return chunk_ != first;
  has_staged_ = true;
  owner_.stager_ = nullptr;
  return true;
}

bool Transfers::End::advance(const Failure* cause) {
  bool moved = look_at_kernel();
  moved |= take_outcome(cause);
  if (cause == nullptr) moved |= choose_path();
  if (owner_.stager_ == this) moved |= stage();
  if (has_ended() && has_kernel_given_up_ && !failure_ && !sends && cause != nullptr)
    failure_ = *cause;
  return moved;
}

}  // namespace tutti::device
