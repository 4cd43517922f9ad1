// Ownership of file descriptors, and what a fork does to the library's state.
#pragma once

#include <tutti/transport.hpp>

#include <atomic>
#include <cerrno>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

namespace tutti {

class SystemFailure : public Failure {
 public:
  SystemFailure(int error, const std::string& text)
      : Failure(TUTTI_SYSTEM_ERROR, text), error_(error) {}

  // Descriptors have run out, so the same call may work later.
  [[nodiscard]] bool is_shortage() const {
    return error_ == EMFILE || error_ == ENFILE || in_flight();
  }
  // The user's processes have more descriptors in flight through Unix sockets than this process may
  // have open. Root has no such limit.
  [[nodiscard]] bool in_flight() const { return error_ == ETOOMANYREFS; }

 private:
  int error_;
};

// The failure for the current errno. `what` completes "cannot ...".
SystemFailure system_failure(std::string_view what);

// Throws that failure if errno says that descriptors have run out.
inline void throw_if_shortage(std::string_view what) {
  if (errno == EMFILE || errno == ENFILE) throw system_failure(what);
}

// Grows by one in the child of each fork. Objects of an earlier generation belong to the parent.
extern std::atomic<int> fork_generation;
void watch_forks();

// The process's one T. It is never destroyed, since the library's threads may outlive `main`, and a
// forked child gets a new one, since the parent's may have been locked at the fork.
template <class T>
T& per_process() {
  struct Instance {
    int generation = fork_generation;
    Instance* inherited = nullptr;
    T value{};
  };
  static std::atomic<Instance*> current;
  Instance* instance = current;
  if (instance != nullptr && instance->generation == fork_generation) return instance->value;
  watch_forks();
  auto fresh = std::make_unique<Instance>();
  fresh->inherited = instance;
  return current.compare_exchange_strong(instance, fresh.get()) ? fresh.release()->value
                                                                : instance->value;
}

// The process's one T for as long as anyone holds it. The arguments are for making a new one.
template <class T>
std::shared_ptr<T> shared_in_process(const auto&... arguments) {
  auto& [mutex, held] = per_process<std::pair<std::mutex, std::weak_ptr<T>>>();
  const std::lock_guard lock(mutex);
  std::shared_ptr<T> shared = held.lock();
  if (!shared) held = shared = std::make_shared<T>(arguments...);
  return shared;
}

// A forked child closes every Descriptor at once. Otherwise it would keep its parent's connections
// open, and so hide the parent's death.
class Descriptor {
 public:
  Descriptor() = default;
  // Owns what `open` returns, with no moment between at which a fork could miss it. If that is
  // negative, the descriptor is empty and errno is as `open` left it.
  explicit Descriptor(const std::function<int()>& open);
  static std::vector<Descriptor> open_several(const std::function<std::vector<int>()>& open);

  Descriptor(Descriptor&& other) noexcept { swap(other); }
  Descriptor& operator=(Descriptor other) noexcept {
    swap(other);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  void swap(Descriptor& other) noexcept {
    std::swap(number_, other.number_);
    std::swap(generation_, other.generation_);
  }

  int number_ = -1;
  int generation_ = 0;
};

// Wakes a thread that sleeps in poll.
class Doorbell {
 public:
  Doorbell();
  void ring() const;
  void clear() const;
  [[nodiscard]] pollfd entry() const { return {event_.get(), POLLIN, 0}; }

 private:
  Descriptor event_;
};

}  // namespace tutti
