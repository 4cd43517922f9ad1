// The Machine of transports/cuda_ipc/kernel.hpp for the host. It is one block, whose threads run
// one after another between barriers, in changing orders. It needs no driver.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstring>
#include <random>

#include "transports/cuda_ipc/move.hpp"

namespace tutti::stand_in {

// The two for packs are the plain accesses to a whole Pack, which carry payload and never flags.
enum class Access : uint8_t { read, read_pack, write, write_pack, atomic_write, array };

// The simplest memory policy. `locate` gives the host address at which an access is to be made.
struct PlainMemory {
  static void* locate(cuda::Address at, size_t /*bytes*/, size_t /*alignment*/, Access /*access*/) {
    return reinterpret_cast<void*>(at);
  }
  static void pause() {}
};

template <class Memory = PlainMemory>
class HostBlock {
 public:
  using Address = cuda::Address;
  using Pack = cuda::Pack;

  HostBlock(uint32_t block, uint32_t blocks, uint32_t seed)
      : block_(block), blocks_(blocks), random_(seed) {}

  // Runs a kernel, such as cuda::Kernel with cuda::Shared. Shared memory starts as garbage.
  template <template <class> class Kernel, class Shared>
  void run(const auto& launch) {
    alignas(Shared) std::byte shared[sizeof(Shared)];
    std::memset(shared, 0xcd, sizeof shared);
    Kernel<HostBlock>(*this, *reinterpret_cast<Shared*>(shared), launch).run();
  }

  [[nodiscard]] uint32_t block() const { return block_; }
  [[nodiscard]] uint32_t blocks() const { return blocks_; }

  [[gnu::always_inline]] void each(const auto& body) {
    const auto scramble = static_cast<int>(random_() % cuda::block_threads);
    for (int thread = 0; thread < cuda::block_threads; ++thread) body(thread ^ scramble);
  }
  void each_alone(const auto& body) { each(body); }
  bool any(const auto& question) {
    bool answer = false;
    each([&](int thread) { answer = question(thread) || answer; });
    return answer;
  }

  template <class T>
  static T load(Address from) {
    T value;
    std::memcpy(&value, at<T>(from, std::is_same_v<T, Pack> ? Access::read_pack : Access::read),
                sizeof value);
    return value;
  }
  template <class T>
  static void store(Address to, T value) {
    std::memcpy(at<T>(to, std::is_same_v<T, Pack> ? Access::write_pack : Access::write), &value,
                sizeof value);
  }
  template <class T>
  static T* array(Address start, size_t count) {
    return static_cast<T*>(Memory::locate(start, count * sizeof(T), alignof(T), Access::array));
  }

  // These acquire and release in place of the fences around them, which ThreadSanitizer cannot see.
  template <class T>
  static T peek(Address from) {
    return acquire_from(*at<T>(from, Access::read));
  }
  static Pack peek_pack(Address from) {
    Pack& pack = *at<Pack>(from, Access::read);
    return {acquire_from(pack.low), acquire_from(pack.high)};
  }
  static uint32_t acquire(Address from) { return peek<uint32_t>(from); }
  template <class T>
  static void post(Address to, T value) {
    release_to(*at<T>(to, Access::atomic_write), value);
  }
  // Which half comes first changes with the address, and with a packet's number.
  static void post(Address to, Pack value) {
    Pack& pack = *at<Pack>(to, Access::atomic_write);
    const bool is_high_first = (to / sizeof pack + (value.low >> 32)) % 2 != 0;
    if (is_high_first) release_to(pack.high, value.high);
    release_to(pack.low, value.low);
    if (!is_high_first) release_to(pack.high, value.high);
  }
  // With fetch_add, GCC 12.2 compiles a caller's `add(to, x) + x` as twice the old value.
  static uint32_t add(Address to, uint32_t value) {
    const std::atomic_ref word(*at<uint32_t>(to, Access::atomic_write));
    uint32_t old = word.load(std::memory_order_relaxed);
    while (!word.compare_exchange_weak(old, old + value)) {
    }
    return old;
  }
  static void fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
  static void fence_device() { fence(); }
  static void pause() { Memory::pause(); }

 private:
  template <class T>
  static T* at(Address address, Access access) {
    return static_cast<T*>(Memory::locate(address, sizeof(T), sizeof(T), access));
  }
  template <class T>
  static T acquire_from(T& word) {
    return std::atomic_ref(word).load(std::memory_order_acquire);
  }
  template <class T>
  static void release_to(T& word, T value) {
    std::atomic_ref(word).store(value, std::memory_order_release);
  }

  uint32_t block_;
  uint32_t blocks_;
  std::minstd_rand random_;
};

}  // namespace tutti::stand_in
