// The lifetimes of communicators and work. Python may drop any object, or close a communicator on
// another thread or in a signal handler, at any moment; these classes keep the library's objects
// and the buffers alive while they are in use. The GIL guards their members.
#pragma once

#include <tutti/fused.h>

#include <map>
#include <optional>

#include "python/core/layout.hpp"
#include "python/core/posted_op.hpp"

namespace tutti::python {

// Python's handle of a posted operation.
class Work {
 public:
  Work(nb::object communicator, std::shared_ptr<PostedOp> posted)
      : communicator_(std::move(communicator)), posted_(std::move(posted)) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work() { posted_->watch(); }

  // Whether the operation has ended within `seconds`. Raises its failure.
  bool wait(std::optional<double> seconds);
  // As `wait`, but does not raise the operation's failure.
  bool ends_within(double seconds);
  // The tutti.Error of an operation that has failed, or else None. The failure stays unseen.
  nb::object error();
  // A failure is *seen* once the program has been given it. `close` neither waits for an operation
  // that is marked as seen nor raises its failure.
  void set_seen(bool seen);
  // Has `Communicator::check_streams` raise the failure, if the program has not seen it by then.
  void leave_on_stream();
  void notify(uintptr_t token);
  std::vector<int32_t> active();
  [[nodiscard]] PostedOp& posted() const { return *posted_; }

 private:
  nb::object communicator_;
  std::shared_ptr<PostedOp> posted_;
};

class Communicator {
 public:
  // Wraps `comm` in a Python object, which lives at least until it has been closed, and its failure
  // raised or printed.
  static nb::object adopt(tutti_comm* comm);
  // Starts to close every communicator. The process's exit waits for that, and reports failures.
  static void close_all_at_exit();

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  const int rank;
  const int size;
  // Set by the first fused call, and destroyed with the communicator.
  tutti_fused* fused = nullptr;
  decltype(&tutti_fused_destroy) destroy_fused = nullptr;
  // The last fused call was left on a stream, so `close` must raise its failure.
  bool fused_is_unchecked = false;
  // A call has been left on a stream or in a graph, and has no handle that would show its failure.
  bool uses_streams = false;

  // Calls function(tutti_comm*) without the GIL, and returns its status, which the caller must
  // raise.
  template <class Function>
  tutti_status call_library(Function&& function) {
    const CallGuard guard(*this);
    return after_call(call_without_gil([&] { return function(comm_); }));
  }

  // As `call_library`, for a call that all ranks must make in the same order.
  template <class Function>
  tutti_status ordered_call(Function&& function) {
    run_pending_phases();
    return call_library(function);
  }

  // As `ordered_call`, for a call that consists of several collectives. A signal handler's calls
  // must not come between them.
  tutti_status multi_phase_call(const std::function<tutti_status(tutti_comm*)>& function);
  // Sets the phases that remain of the main thread's call. A signal handler's call runs them first.
  void set_pending_phases(std::function<void()> phases);

  // Calls function(tutti_comm*, tutti_work**), which uses `buffers`. Returns a Work if `post` is
  // set, and otherwise None once the operation has ended.
  template <class Function>
  nb::object start(bool post, Function&& function, const auto&... buffers) {
    run_pending_phases();
    const CallGuard guard(*this);
    tutti_work* handle = nullptr;
    const tutti_status status =
        call_without_gil([&] { return function(comm_, post ? &handle : nullptr); });
    nb::object work = handle != nullptr ? track(handle, nb::make_tuple(buffers...)) : nb::none();
    check(after_call(status));
    return work;
  }

  // The last collective that may still write an array, or null.
  std::shared_ptr<PostedOp> last_running();

  // Whether the communicator has failed. Asking does not mark the failure as seen.
  bool has_failed();
  // Marks the communicator's failure, if there is one, as seen, so that `close` does not raise it.
  void mark_failure_seen();
  // Raises the first unseen failure of an operation that was left on a stream. It does not wait.
  void check_streams();
  // Releases the buffers of an operation that has ended, and drops it unless it has a failure
  // that nobody has seen.
  void release(PostedOp& posted);

  [[nodiscard]] bool closed() const { return closed_; }
  // Finishes posted work and other threads' calls, frees the communicator, and raises a failure
  // that nobody has seen. Unless `may_block`, it returns false after `grace_seconds`, and the
  // closing goes on in the background. `raise_remote` adds another rank's abort or timeout that no
  // call has met.
  bool close(bool may_block, bool raise_remote);
  // Closes for the garbage collector. No caller could catch a failure, so it is reported at exit.
  void close_in_background();
  // Closes after an exception in the program, and interrupts work that outlasts `seconds`.
  void force_close(double seconds);

 private:
  friend class Work;

  // The communicator is not destroyed while a CallGuard exists. Only holders of the GIL write the
  // count.
  class CallGuard {
   public:
    explicit CallGuard(Communicator& owner) : CallGuard(owner.active_calls_) {
      if (owner.closed()) fail(TUTTI_INVALID_ARGUMENT, "this group is closed");
    }
    explicit CallGuard(std::atomic<int>& calls) : active_calls_(calls) { add(1); }
    CallGuard(const CallGuard&) = delete;
    CallGuard& operator=(const CallGuard&) = delete;
    ~CallGuard() { add(-1); }

   private:
    void add(int change) {
      active_calls_.store(active_calls_.load(std::memory_order_relaxed) + change,
                          std::memory_order_release);
    }

    std::atomic<int>& active_calls_;
  };

  explicit Communicator(tutti_comm* comm)
      : rank(tutti_comm_rank(comm)), size(tutti_comm_size(comm)), comm_(comm) {}

  void run_pending_phases() {
    if (pending_phases_ && on_main_thread()) [[unlikely]] {
      std::exchange(pending_phases_, {})();
    }
  }

  tutti_status after_call(tutti_status status) {
    if (status > TUTTI_UNSUPPORTED) [[unlikely]] {
      mark_failure_seen();
    } else if (status == TUTTI_OK && any_has_ended && PyErr_Occurred() == nullptr) [[unlikely]] {
      release_ended();
    }
    return status;
  }

  nb::object track(tutti_work* handle, nb::object buffers);
  [[nodiscard]] bool is_inherited() const { return getpid() != process_; }
  bool begin_closing();
  [[nodiscard]] bool runs_only(bool (*matches)(const PostedOp&)) const;
  [[nodiscard]] bool may_never_close() const;
  [[nodiscard]] std::optional<Outcome> unseen_failure(bool raise_remote) const;
  void unregister();
  static void finish_at_exit(int status, void* context);

  tutti_comm* const comm_;
  const pid_t process_ = getpid();
  std::atomic<int> active_calls_ = 0;
  std::function<void()> pending_phases_;
  // By number: the operations that may still run, and those whose failure nobody has seen.
  std::map<uint64_t, std::shared_ptr<PostedOp>> posted_;
  uint64_t posts_ = 0;
  bool had_failed_ = false;  // before the destroy; written by the closing thread
  bool failure_seen_ = false;
  bool closed_ = false;
  std::optional<BackgroundCall> closing_;
  bool program_has_ended_ = false;
};

}  // namespace tutti::python
