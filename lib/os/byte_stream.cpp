#include "lib/os/byte_stream.hpp"

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <utility>

#include "lib/os/invariant.hpp"
#include "lib/os/socket.hpp"

namespace tutti {

// One direction.
struct ByteStream::Queue {
  std::mutex mutex;
  std::vector<std::byte> bytes;
  size_t taken = 0;
  std::shared_ptr<void> object;
  bool closed = false;  // By either end.
};

struct ByteStream::End {
  std::shared_ptr<Queue> incoming;
  std::shared_ptr<Queue> outgoing;
};

void ByteStream::Close::operator()(End* end) const {
  for (Queue* queue : {end->incoming.get(), end->outgoing.get()}) {
    const std::lock_guard lock(queue->mutex);
    queue->closed = true;
  }
  delete end;
}

std::array<ByteStream, 2> ByteStream::pair_in_process() {
  const auto forth = std::make_shared<Queue>();
  const auto back = std::make_shared<Queue>();
  std::array<ByteStream, 2> ends;
  ends[0].end_.reset(new End{back, forth});
  ends[1].end_.reset(new End{forth, back});
  return ends;
}

void ByteStream::start_tls(TlsSession::Role role, std::vector<Psk> keys) {
  tls_ = std::make_unique<TlsSession>(socket_.get(), role, std::move(keys));
}

std::optional<size_t> ByteStream::write(std::span<const std::byte> first,
                                        std::span<const std::byte> second) {
  if (tls_) return tls_->write(first, second);
  const std::optional<size_t> count =
      end_ ? write_in_process(first, second) : write_some(socket_.get(), first, second);
  has_written_ = has_written_ || count > 0U;
  return count;
}

std::optional<size_t> ByteStream::write_in_process(std::span<const std::byte> first,
                                                   std::span<const std::byte> second) {
  Queue& queue = *end_->outgoing;
  const std::lock_guard lock(queue.mutex);
  if (queue.closed) {
    errno = EPIPE;
    return std::nullopt;
  }
  for (const auto piece : {first, second})
    queue.bytes.insert(queue.bytes.end(), piece.begin(), piece.end());
  return first.size() + second.size();
}

std::optional<size_t> ByteStream::read(std::span<std::byte> bytes) {
  if (tls_) return tls_->read(bytes);
  if (!end_) return read_some(socket_.get(), bytes);
  Queue& queue = *end_->incoming;
  const std::lock_guard lock(queue.mutex);
  if (queue.bytes.empty() && queue.closed) {
    errno = 0;
    return std::nullopt;
  }
  const size_t size = std::min(bytes.size(), queue.bytes.size() - queue.taken);
  std::copy_n(queue.bytes.data() + queue.taken, size, bytes.data());
  queue.taken += size;
  if (queue.taken == queue.bytes.size()) {
    queue.bytes = std::vector<std::byte>();
    queue.taken = 0;
  }
  return size;
}

pollfd ByteStream::entry(short events) const {
  if (!end_) return {socket_.get(), tls_ ? tls_->poll_events(events) : events, 0};
  Queue& queue = *end_->incoming;
  const std::lock_guard lock(queue.mutex);
  const bool readable = !queue.bytes.empty() || queue.object || queue.closed;
  return {-1, events, static_cast<short>(events & (POLLOUT | (readable ? POLLIN : 0)))};
}

void ByteStream::send_object(std::shared_ptr<void> object) {
  invariant(is_in_process(), "an object is sent only within a process");
  const std::lock_guard lock(end_->outgoing->mutex);
  end_->outgoing->object = std::move(object);
}

std::shared_ptr<void> ByteStream::receive_object() {
  invariant(is_in_process(), "an object is received only within a process");
  Queue& queue = *end_->incoming;
  const std::lock_guard lock(queue.mutex);
  if (!queue.object && queue.closed) {
    throw Failure(TUTTI_PEER_LOST, "the peer left while a link was being made");
  }
  return std::exchange(queue.object, nullptr);
}

}  // namespace tutti
