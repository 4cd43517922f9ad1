// Memory for the messages that a UCX link has to copy.
#pragma once

#include <array>
#include <cstdlib>
#include <new>
#include <utility>

#include "lib/os/lazy_memory.hpp"
#include "transports/credits.hpp"

namespace tutti::ucx {

struct Buffer {
  [[nodiscard]] bool holds(size_t size) const { return data != nullptr && size <= capacity; }

  std::byte* data = nullptr;
  size_t capacity = 0;
  std::unique_ptr<void, void (*)(void*)> on_heap{nullptr, std::free};
};

// Buffers for one message each, the warmest first. How many are in use at once depends on timing,
// so there are enough from the start for a short path's full window and a reserved slot. Only a
// long path needs more, and those come from the heap, each as large as its message.
class BufferPool {
 public:
  BufferPool() {
    for (size_t index = 0; index < count_; ++index) {
      free_[index] = memory_.data() + index * max_message_bytes;
    }
  }

  // For UCX's callbacks, which must not throw. The data is null if memory has run out.
  Buffer try_take(size_t size) {
    if (count_ > 0) return {free_[--count_], max_message_bytes};
    void* memory = std::malloc(std::max<size_t>(size, 1));
    return {static_cast<std::byte*>(memory), size, {memory, std::free}};
  }
  Buffer take(size_t size) {
    Buffer buffer = try_take(size);
    if (buffer.data == nullptr) throw std::bad_alloc();
    return buffer;
  }

  // The bytes stay readable until another buffer is taken or given back, as those of a reserved
  // slot must when its send is over at once.
  void give_back(Buffer& buffer) {
    if (buffer.data == nullptr) return;
    last_ = std::exchange(buffer, {});
    if (!last_.on_heap) free_[count_++] = last_.data;
  }

 private:
  std::array<std::byte*, credit_messages + 1> free_{};
  size_t count_ = free_.size();
  LazyMemory memory_{free_.size() * max_message_bytes};
  Buffer last_;
};

}  // namespace tutti::ucx
