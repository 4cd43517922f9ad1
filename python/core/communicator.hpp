// The lifetimes of communicators and work. Python may drop any object, or close a communicator on
// another thread, at any moment; these classes see that the library never notices. The GIL guards
// their members.
#pragma once

#include <tutti/fused.h>
#include <unistd.h>

#include <optional>

#include "python/core/calls.hpp"

namespace tutti::python {

// A posted operation, which keeps its buffers alive until it is known to have ended.
class Work {
 public:
  Work(tutti_work* handle, int ranks, nb::object buffers)
      : handle_(handle), ranks_(ranks), buffers_(std::move(buffers)) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work();

  // Whether it has ended within `seconds`. Raises its failure.
  bool wait(std::optional<double> seconds);
  // Whether it has ended, well or badly, within `seconds`.
  bool ends_within(double seconds);
  void notify(uintptr_t token);
  std::vector<int32_t> active();

 private:
  std::pair<tutti_status, bool> poll(double seconds);

  tutti_work* handle_;
  int ranks_;
  nb::object buffers_;  // null once it has ended
};

class Communicator {
 public:
  explicit Communicator(tutti_comm* comm)
      : rank(tutti_comm_rank(comm)), size(tutti_comm_size(comm)), comm_(comm) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  const int rank;
  const int size;
  // Set by the first fused call, and destroyed with the communicator.
  tutti_fused* fused = nullptr;
  decltype(&tutti_fused_destroy) destroy_fused = nullptr;
  // The last fused call was left on a stream, so `close` must raise its failure.
  bool fused_is_unchecked = false;

  // Calls function(tutti_comm*) without the GIL, and gives its status.
  template <class Function>
  tutti_status attempt(Function&& function) {
    const Use use(*this);
    return unlocked([&] { return function(comm_); });
  }

  // Calls function(tutti_comm*, tutti_work**), which uses `buffers`. Gives a Work if `post` is set,
  // and otherwise None once the operation has ended.
  template <class Function>
  nb::object start(bool post, Function&& function, const auto&... buffers) {
    const Use use(*this);
    if (post) forget_ended_work();
    tutti_work* handle = nullptr;
    const tutti_status status = unlocked([&] { return function(comm_, post ? &handle : nullptr); });
    nb::object work = handle != nullptr ? track(handle, nb::make_tuple(buffers...)) : nb::none();
    check(status);
    return work;
  }

  [[nodiscard]] bool closed() const { return closed_; }
  // Finishes posted work and other threads' calls, and frees the communicator.
  void close();
  // Closes it only if that needs no more than `seconds` of waiting for work.
  void close_if_settled(double seconds);

 private:
  class Use {
   public:
    explicit Use(Communicator& owner) : users_(owner.users_) {
      if (owner.closed_) fail(TUTTI_INVALID_ARGUMENT, "this group is closed");
      ++users_;
    }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() { --users_; }

   private:
    int& users_;
  };

  nb::object track(tutti_work* handle, nb::object buffers);
  void forget_ended_work();

  tutti_comm* comm_;
  const pid_t process_ = getpid();
  bool closed_ = false;
  int users_ = 0;
  std::vector<nb::object> posted_;  // work that may still run, whether or not Python holds it
  size_t next_sweep_ = 1;
};

}  // namespace tutti::python
