// The lifetimes of communicators and work. Python may drop any object, or close a communicator on
// another thread or in a signal handler, at any moment; these classes see that the library never
// notices. The GIL guards their members.
#pragma once

#include <tutti/fused.h>

#include <map>
#include <optional>

#include "python/core/layout.hpp"
#include "python/core/posted.hpp"

namespace tutti::python {

// Python's handle of a posted operation.
class Work {
 public:
  Work(nb::object communicator, std::shared_ptr<Posted> posted)
      : communicator_(std::move(communicator)), posted_(std::move(posted)) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work() { posted_->watch(); }

  // Whether it has ended within `seconds`. Raises its failure.
  bool wait(std::optional<double> seconds);
  // Whether it has ended, well or badly, within `seconds`.
  bool ends_within(double seconds);
  // Says whether its failure, if it has one, is no longer for `close` to raise. Nor does `close`
  // then wait for it.
  void set_seen(bool seen);
  void notify(uintptr_t token);
  std::vector<int32_t> active();
  [[nodiscard]] Posted& posted() const { return *posted_; }

 private:
  nb::object communicator_;
  std::shared_ptr<Posted> posted_;
};

class Communicator {
 public:
  // The object lives at least until it has been closed, and its failure raised or printed.
  static nb::object adopt(tutti_comm* comm);
  // Starts to close every communicator. The process's exit waits for that, and reports failures.
  static void leave_all();

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  const int rank;
  const int size;
  // Set by the first fused call, and destroyed with the communicator.
  tutti_fused* fused = nullptr;
  decltype(&tutti_fused_destroy) destroy_fused = nullptr;
  // The last fused call was left on a stream, so `close` must raise its failure.
  bool fused_is_unchecked = false;
  // A call has been left on a stream, and has no handle that would show its failure.
  bool uses_streams = false;

  // Calls function(tutti_comm*) without the GIL, and gives its status, which the caller must raise.
  template <class Function>
  tutti_status query(Function&& function) {
    const Use use(*this);
    return noted(unlocked([&] { return function(comm_); }));
  }

  // The same for a call that the ranks must make in one order.
  template <class Function>
  tutti_status attempt(Function&& function) {
    finish_rounds();
    return query(function);
  }

  // The same for a call of several collectives, between which a handler's calls must not come.
  tutti_status attempt_rounds(const std::function<tutti_status(tutti_comm*)>& function);
  // Sets what remains of the main thread's call. A handler's call runs that first.
  void set_remaining_rounds(std::function<void()> rounds);

  // Calls function(tutti_comm*, tutti_work**), which uses `buffers`. Gives a Work if `post` is set,
  // and otherwise None once the operation has ended.
  template <class Function>
  nb::object start(bool post, Function&& function, const auto&... buffers) {
    finish_rounds();
    const Use use(*this);
    tutti_work* handle = nullptr;
    const tutti_status status = unlocked([&] { return function(comm_, post ? &handle : nullptr); });
    nb::object work = handle != nullptr ? track(handle, nb::make_tuple(buffers...)) : nb::none();
    check(noted(status));
    return work;
  }

  // The last collective that may still write an array, or null.
  std::shared_ptr<Posted> last_running();

  // Whether the communicator has failed. The program has not seen a failure by asking this.
  bool has_failed();
  // The program knows of the communicator's failure, if there is one, so `close` must not raise it.
  void note_failure();
  // Releases the buffers of an operation that has ended, and forgets it unless it has a failure
  // that nobody has seen.
  void retire(Posted& posted);

  [[nodiscard]] bool closed() const { return closed_; }
  // Finishes posted work and other threads' calls, frees the communicator, and raises a failure
  // that nobody has seen. Unless `is_patient`, it gives false after the grace, and the closing goes
  // on in the background. `of_any_rank` adds another rank's abort or timeout that no call has met.
  bool close(bool is_patient, bool of_any_rank);
  // Closes where nobody could catch an error, which is therefore kept for the exit.
  void leave();
  // Closes after an error of the program's, and gives up work that outlasts `seconds`.
  void abandon(double seconds);

 private:
  friend class Work;

  // The communicator is not destroyed during a Use. Only holders of the GIL write the count.
  class Use {
   public:
    explicit Use(Communicator& owner) : Use(owner.users_) {
      if (owner.closed()) fail(TUTTI_INVALID_ARGUMENT, "this group is closed");
    }
    explicit Use(std::atomic<int>& users) : users_(users) { add(1); }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() { add(-1); }

   private:
    void add(int change) {
      users_.store(users_.load(std::memory_order_relaxed) + change, std::memory_order_release);
    }

    std::atomic<int>& users_;
  };

  explicit Communicator(tutti_comm* comm)
      : rank(tutti_comm_rank(comm)), size(tutti_comm_size(comm)), comm_(comm) {}

  void finish_rounds() {
    if (remaining_rounds_ && on_main_thread()) [[unlikely]] {
      std::exchange(remaining_rounds_, {})();
    }
  }

  tutti_status noted(tutti_status status) {
    if (status > TUTTI_UNSUPPORTED) [[unlikely]] {
      note_failure();
    } else if (status == TUTTI_OK && any_has_ended && PyErr_Occurred() == nullptr) [[unlikely]] {
      release_ended();
    }
    return status;
  }

  nb::object track(tutti_work* handle, nb::object buffers);
  [[nodiscard]] bool is_inherited() const { return getpid() != process_; }
  bool begin_closing();
  [[nodiscard]] bool runs_only(bool (*is_of_kind)(const Posted&)) const;
  [[nodiscard]] bool may_never_close() const;
  [[nodiscard]] std::optional<Outcome> unseen_failure(bool of_any_rank) const;
  void forget();
  static void finish_all(int status, void* context);

  tutti_comm* const comm_;
  const pid_t process_ = getpid();
  std::atomic<int> users_ = 0;
  std::function<void()> remaining_rounds_;
  // By number: the operations that may still run, and those whose failure nobody has seen.
  std::map<uint64_t, std::shared_ptr<Posted>> posted_;
  uint64_t posts_ = 0;
  bool had_failed_ = false;  // before the destroy, whose thread writes this
  bool failure_seen_ = false;
  bool closed_ = false;
  std::optional<BackgroundCall> closing_;
  bool program_has_ended_ = false;
};

}  // namespace tutti::python
