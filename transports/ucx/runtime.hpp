// What all the UCX links of a process share: the context, and a thread that progresses idle
// workers.
//
// UCX may need a worker to be progressed after it has reported a send complete, as when a socket
// took only half of it, and to answer a peer's flush. A rank that computes, or waits on another
// link, would block its peer for that long. So each worker also gets a turn every few
// milliseconds, unless its owner is using it or sleeps on it.
#pragma once

#include <sched.h>
#include <sys/types.h>
#include <ucp/api/ucp.h>
#include <tutti/module.hpp>

#include <atomic>
#include <mutex>

namespace tutti::ucx {

// `what` completes "UCX cannot ...".
void check(ucs_status_t status, const char* what);

// Unlocking is a plain store. A std::mutex would wait there until a message that has just been
// written into shared memory had left this core.
class SpinLock {
 public:
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }
  void lock() {
    while (!try_lock()) sched_yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

// Hold the mutex for every use of the worker, and of what its callbacks touch.
struct Worker {
  ucp_worker_h handle = nullptr;
  SpinLock mutex;
  bool armed = false;

  // Returns whether anything happened.
  bool progress() const {
    bool moved = false;
    while (ucp_worker_progress(handle) != 0) moved = true;
    return moved;
  }
};

class Runtime {
 public:
  // The runtime lasts as long as the process, since UCX is slow to start. A forked child gets its
  // own.
  static Runtime& get();

  [[nodiscard]] ucp_context_h context() const { return context_; }
  // What UCX has found, such as " tcp/lo rc_verbs/mlx5_0:1".
  [[nodiscard]] const std::string& resources() const { return resources_; }
  // UCX never returns from making a worker whose buffers it cannot pin, so this throws beforehand.
  void check_room_for_worker() const;

  void add_worker(Worker& worker);
  void remove_worker(Worker& worker);

 private:
  Runtime();
  void progress_idle_workers();

  const int forks_;
  ucp_context_h context_ = nullptr;
  std::string resources_;

  std::mutex mutex_;
  std::vector<Worker*> workers_;
  bool has_thread_ = false;
  bool exiting_ = false;
};

}  // namespace tutti::ucx
