#include "compat/mpi/comm.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "compat/mpi/job.hpp"

namespace tutti::mpi {
namespace {

struct Registry {
  std::shared_mutex calls;
  bool has_left = false;  // Under `calls`.
  std::mutex mutex;       // For the rest, and for each Comm's `freed_at_`.
  uint64_t made = 0;
  std::vector<Comm*> connected;
};

// It is never destroyed, since the frameworks' threads run on during the exit.
Registry& registry = *new Registry;

uint64_t tag_of(const std::vector<int>& members, uint64_t origin) {
  return std::hash<std::string>{}(fmt::format("{} {}", origin, fmt::join(members, " "))) << 2;
}

}  // namespace

Comm::Comm(std::vector<int> members, uint64_t origin)
    : members_(std::move(members)),
      rank_(std::ranges::find(members_, tutti_comm_rank(job_comm())) - members_.begin()),
      tag_(tag_of(members_, origin)) {}

Comm& Comm::create(std::vector<int> members, uint64_t origin) {
  const std::shared_lock guard = begin_call("MPI_Comm_split");
  Comm& comm = *new Comm(std::move(members), origin);
  const std::lock_guard lock(registry.mutex);
  comm.number_ = registry.made++;
  return comm;
}

Comm& Comm::world() {
  if (job_comm() == nullptr) end_job("MPI_COMM_WORLD was used before MPI_Init");
  static Comm& world = []() -> Comm& {
    std::vector<int> members(tutti_comm_size(job_comm()));
    std::iota(members.begin(), members.end(), 0);
    return create(std::move(members), 0);
  }();
  return world;
}

int Comm::member(const char* function, int peer) const {
  if (peer < 0 || peer >= size())
    end_job(
        fmt::format("{}: the peer is {}, but the ranks are 0 to {}", function, peer, size() - 1));
  return members_[peer];
}

std::shared_lock<std::shared_mutex> Comm::begin_call(const char* function) {
  std::shared_lock guard(registry.calls);
  if (registry.has_left) end_job(fmt::format("{} was called while the process exits", function));
  return guard;
}

tutti_comm* Comm::connect(const char* function, uint64_t tag) const {
  // Errors give ranks within the group, so a group with other numbers than the job's has a name.
  const bool is_job = size() == tutti_comm_size(job_comm()) && std::ranges::is_sorted(members_);
  const std::string list = fmt::format("ranks {}", fmt::join(members_, ","));
  const std::string name = is_job ? "" : list.size() <= 40 ? list : list.substr(0, 37) + "...";
  tutti_comm* comm = nullptr;
  check(function, tutti_comm_create_group(job_comm(), members_.data(), size(), tag,
                                          config_of({{"name", name.c_str()}}).get(), &comm));
  return comm;
}

tutti_comm* Comm::communicator(const char* function) {
  std::call_once(connected_, [&] {
    destroy_freed_comms();
    caller_ = std::this_thread::get_id();
    comm_ = connect(function, tag_ + 1);
    const std::lock_guard lock(registry.mutex);
    registry.connected.push_back(this);
  });
  if (caller_ != std::this_thread::get_id()) caller_ = std::thread::id();
  tutti_comm* comm = comm_;
  if (comm == nullptr) end_job(fmt::format("{} was called after MPI_Comm_free", function));
  return comm;
}

void Comm::check_collective(const char* function, tutti_status status) const {
  if (status == TUTTI_OK) return;
  const int blamed = tutti_last_error_rank();
  if (blamed < 0 || members_[blamed] == blamed) return check(function, status);
  end_job(fmt::format("{}: {}; rank {} of that group is rank {} of the job", function,
                      tutti_last_error(), blamed, members_[blamed]));
}

// MLX calls this at once, while its stream may still have collectives on this Comm to make. The two
// would race for their order, so the split has a communicator of its own.
Comm& Comm::split(int color, int key) {
  struct Entry {
    int32_t color, key, member;
  };
  constexpr const char* function = "MPI_Comm_split";
  const Entry mine{color, key, members_[rank_]};
  std::vector<Entry> entries(size());
  {
    const std::shared_lock guard = begin_call(function);
    tutti_comm* comm = connect(function, tag_ + 2);
    check_collective(
        function, tutti_allgather(comm, &mine, entries.data(), 3, TUTTI_INT32, nullptr, nullptr));
    check_collective(function, tutti_comm_destroy(comm));
  }

  std::ranges::stable_sort(entries, {}, &Entry::key);
  std::vector<int> members;
  for (const Entry& entry : entries) {
    if (entry.color == color) members.push_back(entry.member);
  }
  return create(std::move(members), tag_ + 4 * ++splits_);
}

void Comm::free() {
  const std::lock_guard lock(registry.mutex);
  freed_at_ = registry.made;
}

// A thread of MLX's makes its calls in the order in which they were queued. So when it comes to
// this Comm, it has made all its calls on those that were freed before this one was made.
void Comm::destroy_freed_comms() const {
  std::vector<tutti_comm*> unused;
  {
    const std::lock_guard lock(registry.mutex);
    std::erase_if(registry.connected, [&](Comm* other) {
      if (other->freed_at_ > number_ || other->caller_ != std::this_thread::get_id()) return false;
      unused.push_back(other->comm_.exchange(nullptr));
      return true;
    });
  }
  for (tutti_comm* comm : unused) check("MPI_Comm_free", tutti_comm_destroy(comm));
}

void Comm::leave() {
  const std::lock_guard no_calls(registry.calls);
  if (std::exchange(registry.has_left, true)) return;
  for (Comm* comm : registry.connected)
    comm->check_collective("MPI_Finalize", tutti_comm_destroy(comm->comm_));
  check("MPI_Finalize", tutti_comm_destroy(job_comm()));
}

}  // namespace tutti::mpi
