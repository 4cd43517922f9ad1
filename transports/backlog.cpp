#include "transports/backlog.hpp"

#include <algorithm>

#include "lib/os/invariant.hpp"

namespace tutti {
namespace {

class BacklogLink final : public Link {
 public:
  BacklogLink(std::unique_ptr<Link> inner, size_t messages)
      : inner_(std::move(inner)), queue_(messages) {
    spare_.reserve(messages);
  }

  bool has_room(size_t size) override {
    pass_on();
    is_direct_ = is_empty() && inner_->has_room(size);
    take_state();
    return is_direct_ || end_ - begin_ < queue_.size();
  }

  std::byte* reserve(size_t size) override {
    if (is_direct_) return inner_->reserve(size);
    std::vector<std::byte>& storage = at(end_).storage;
    if (storage.empty() && !spare_.empty()) {
      storage = std::move(spare_.back());
      spare_.pop_back();
    }
    if (storage.size() < size) storage.resize(size);
    return storage.data();
  }

  const std::byte* send(uint64_t signature, std::span<const std::byte> bytes,
                        Lending lending) override {
    const std::byte* staged = bytes.data();
    if (is_direct_) {
      staged = inner_->send(signature, bytes, lending);
    } else {
      enqueue(signature, bytes, lending);
    }
    take_state();
    return staged;
  }

  void flush() override {
    inner_->flush();
    pass_on();
    take_state();
  }

  const Message* peek() override { return with_state(inner_->peek()); }
  const Message* spin_peek() override { return with_state(inner_->spin_peek()); }
  const std::byte* fetch(std::byte* target) override { return with_state(inner_->fetch(target)); }

  // A caller that has many messages to read would otherwise let the path run empty.
  bool release() override {
    const bool is_intact = inner_->release();
    pass_on();
    return with_state(is_intact);
  }

  // The inner link must be full when it is armed, or the next room that it gets would wake nobody.
  void arm(bool receiving, std::vector<pollfd>& entries) override {
    for (const size_t earlier = entries.size();; entries.resize(earlier)) {
      pass_on();
      inner_->arm(receiving, entries);
      if (!can_pass_on()) return take_state();
      inner_->disarm(false);
    }
  }

  void disarm(bool fired) override {
    inner_->disarm(fired);
    take_state();
  }

  bool delivered() override {
    pass_on();
    return with_state(inner_->delivered() && is_empty());
  }

  void stop_reading() override { inner_->stop_reading(); }

 private:
  struct Queued {
    uint64_t signature;
    std::span<const std::byte> bytes;
    Lending lending;
    std::vector<std::byte> storage;  // Empty if the bytes are lent.
  };

  [[nodiscard]] bool is_empty() const { return begin_ == end_; }
  Queued& at(uint64_t number) { return queue_[number % queue_.size()]; }

  void enqueue(uint64_t signature, std::span<const std::byte> bytes, Lending lending) {
    invariant(end_ - begin_ < queue_.size(), "a backlog has room for a message that is sent");
    Queued& message = at(end_);
    if (lending == Lending::copy && bytes.data() != message.storage.data()) {
      std::ranges::copy(bytes, reserve(bytes.size()));
      bytes = {message.storage.data(), bytes.size()};
    }
    message.signature = signature;
    message.bytes = bytes;
    message.lending = lending;
    ++end_;
  }

  bool can_pass_on() { return !is_empty() && inner_->has_room(at(begin_).bytes.size()); }

  void pass_on() {
    for (; can_pass_on(); ++begin_) {
      Queued& message = at(begin_);
      inner_->send(message.signature, message.bytes, message.lending);
      if (!message.storage.empty()) spare_.push_back(std::move(message.storage));
    }
  }

  void take_state() {
    set_busy(!is_empty() || inner_->busy());
    if (inner_->closed()) set_closed(inner_->why_closed());
  }

  template <class Result>
  Result with_state(Result result) {
    take_state();
    return result;
  }

  const std::unique_ptr<Link> inner_;
  std::vector<Queued> queue_;  // A ring, which holds the messages numbered [begin_, end_).
  uint64_t begin_ = 0;
  uint64_t end_ = 0;
  bool is_direct_ = false;  // The room that `has_room` promised is the inner link's.
  std::vector<std::vector<std::byte>> spare_;  // Storage that is free, the warmest last.
};

}  // namespace

std::unique_ptr<Link> with_backlog(std::unique_ptr<Link> inner, size_t messages) {
  return std::make_unique<BacklogLink>(std::move(inner), messages);
}

}  // namespace tutti
