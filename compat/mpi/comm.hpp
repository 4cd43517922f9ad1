// What an MPI_Comm points to: a list of the job's ranks. Its sends and receives use the job's
// communicator, under a tag of its own. Its collectives use a communicator that the members make at
// the first one. So making an MPI_Comm needs no other rank, which XLA relies on (trampoline.cpp).
#pragma once

#include <tutti/tutti.h>

#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <thread>
#include <vector>

namespace tutti::mpi {

class Comm {
 public:
  // All members give the same `origin`, which tells apart Comms of the same ranks. A Comm is never
  // deleted, since MLX may free a handle while a call that uses it is still queued.
  static Comm& create(std::vector<int> members, uint64_t origin);
  static Comm& world();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] uint64_t tag() const { return tag_; }
  // The rank in the job of this Comm's rank `peer`.
  [[nodiscard]] int member(const char* function, int peer) const;

  // Runs call(tutti_comm*), and ends the job if it fails.
  void collective(const char* function, const auto& call) {
    const std::shared_lock guard = begin_call(function);
    check_collective(function, call(communicator(function)));
  }
  // Collective.
  Comm& split(int color, int key);
  void free();

  // Keeps `leave` from destroying a communicator during a call.
  static std::shared_lock<std::shared_mutex> begin_call(const char* function);
  // Destroys the communicators, so that a rank which still waits for this one fails.
  static void leave();

 private:
  Comm(std::vector<int> members, uint64_t origin);

  tutti_comm* communicator(const char* function);
  tutti_comm* connect(const char* function, uint64_t tag) const;
  void destroy_freed_comms() const;
  void check_collective(const char* function, tutti_status status) const;

  const std::vector<int> members_;
  const int rank_;
  const uint64_t tag_;   // The next two tags serve to make communicators.
  uint64_t number_ = 0;  // How many Comms this process had made before.
  std::atomic<uint64_t> splits_ = 0;

  std::once_flag connected_;
  std::atomic<tutti_comm*> comm_ = nullptr;
  // The thread that has made all its collectives, or no thread's id if several have.
  std::atomic<std::thread::id> caller_;
  uint64_t freed_at_ = UINT64_MAX;  // How many Comms had been made by then.
};

}  // namespace tutti::mpi
