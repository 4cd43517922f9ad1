// How calls reach tutti. In a group, each communicator's calls on CUDA memory are one batch, and so
// are its messages on host memory. Its collectives on host memory are not: a batch would coalesce
// them, and NCCL does not ask the ranks to group their collectives alike.
#include "compat/nccl/call.hpp"

#include <algorithm>
#include <set>

namespace tutti::nccl {
namespace {

constexpr uint64_t message_tag = 0;

[[gnu::always_inline]] inline tutti_status post(const Call& call, tutti_comm* comm,
                                                cudaStream_t stream, tutti_batch* batch,
                                                tutti_work** work) {
  tutti_options storage;
  const tutti_options* options = nullptr;
  const bool has_scalar = call.scalar.type != ncclNumTypes;
  if (call.memory == TUTTI_MEMORY_CUDA || batch != nullptr || has_scalar) {
    storage = {
        .struct_size = sizeof storage, .batch = batch, .stream = stream, .memory = call.memory};
    storage.flags = TUTTI_WAIT_IN_KERNEL;
    options = &storage;
  }
  if (const void* const address = call.scalar.address; has_scalar) {
    storage.scalar = address != nullptr ? address : &call.scalar.value;
    storage.scalar_memory = address != nullptr ? memory_of(address) : TUTTI_MEMORY_HOST;
  }
  const Abi& tutti = abi();
  const auto& [kind, _, in, out, count, dtype, op, peer, own_stream, memory, scalar] = call;
  using enum Call::Kind;
  // clang-format off
  switch (kind) {
    case allreduce:      return tutti.allreduce(comm, in, out, count, dtype, op, options, work);
    case reduce:         return tutti.reduce(comm, in, out, count, dtype, op, peer, options, work);
    case reduce_scatter: return tutti.reduce_scatter(comm, in, out, count, dtype, op, options, work);
    case broadcast:      return tutti.broadcast(comm, in, out, count, dtype, peer, options, work);
    case allgather:      return tutti.allgather(comm, in, out, count, dtype, options, work);
    case alltoall:       return tutti.alltoall(comm, in, out, count, dtype, options, work);
    case gather:         return tutti.gather(comm, in, out, count, dtype, peer, options, work);
    case scatter:        return tutti.scatter(comm, in, out, count, dtype, peer, options, work);
    case send:           return tutti.send(comm, in, count, dtype, peer, message_tag, options, work);
    default:             return tutti.recv(comm, out, count, dtype, peer, message_tag, options, work);
  }
  // clang-format on
}

Error error_in(Comm& comm, tutti_status status) {
  Error error = error_of(status);
  if (error.is_comm_failure) comm.fail(error);
  return error;
}

void check_in(Comm& comm, tutti_status status) {
  if (status != TUTTI_OK) throw error_in(comm, status);
}

[[noreturn]] void refuse_lone_message_to_self() {
  throw Error(ncclInvalidUsage, "a message to oneself needs its send and its receive in one group");
}

// One communicator's calls in a group.
struct Share {
  explicit Share(Comm& its_comm) : comm(&its_comm), use(its_comm) {}

  Comm* comm;
  Comm::Use use;
  bool has_host_messages = false;
  bool has_host_collectives = false;
  int unreceived_from_self = 0;
  std::vector<cudaStream_t> streams;  // Of its calls on CUDA memory.
  bool is_forked = false;
};

class GroupLaunch {
 public:
  explicit GroupLaunch(std::span<const Call> calls) : calls_(calls) {
    for (const Call& call : calls) add(call);
    if (std::ranges::any_of(shares_, &Share::unreceived_from_self)) refuse_lone_message_to_self();
  }

  void run() {
    try {
      for (const Share& share : shares_) post_on_host(share);
      for (Share& share : shares_) post_on_device(share);
    } catch (const std::exception&) {
      give_up(current_error());
    }
    for (const Share& share : shares_) join_streams(share);
    await_works();
    if (error_) throw Error(*error_);
  }

 private:
  void add(const Call& call) {
    const auto found = std::ranges::find(shares_, call.comm, &Share::comm);
    Share& share = found != shares_.end() ? *found : shares_.emplace_back(*call.comm);
    if (call.is_message() && call.peer == call.comm->rank())
      share.unreceived_from_self += call.kind == Call::Kind::send ? 1 : -1;
    if (call.memory == TUTTI_MEMORY_HOST) {
      (call.is_message() ? share.has_host_messages : share.has_host_collectives) = true;
    } else if (std::ranges::count(share.streams, call.stream) == 0) {
      share.streams.push_back(call.stream);
    }
    if (!is_mixed_ && share.has_host_messages && !share.streams.empty()) check_order_of_messages();
  }

  // Messages on the two kinds of memory are posted apart, so they would lose their order.
  void check_order_of_messages() {
    is_mixed_ = true;
    std::map<std::tuple<Comm*, Call::Kind, int>, tutti_memory> kinds;
    for (const Call& call : calls_) {
      if (!call.is_message()) continue;
      if (kinds.try_emplace({call.comm, call.kind, call.peer}, call.memory).first->second ==
          call.memory)
        continue;
      throw Error(
          ncclInvalidUsage,
          fmt::format("a group's {} rank {} must all be on host memory, or all on CUDA memory",
                      call.kind == Call::Kind::send ? "sends to" : "receives from", call.peer));
    }
  }

  void post_on_host(const Share& share) {
    // A blocking call is faster, and will do where nothing else has to advance beside it.
    const bool blocks = shares_.size() == 1 && share.streams.empty() &&
                        !(share.has_host_messages && share.has_host_collectives);
    const auto next_work = [&] {
      return blocks ? nullptr : &works_.emplace_back(share.comm, nullptr).second;
    };
    for (const Call& call : calls_) {
      if (call.comm != share.comm || call.memory != TUTTI_MEMORY_HOST) continue;
      if (call.is_message()) {
        check_in(*share.comm, post(call, share.use.get(), nullptr, share.comm->batch(), nullptr));
      } else {
        start(share, post(call, share.use.get(), nullptr, nullptr, next_work()));
      }
    }
    if (share.has_host_messages) start(share, abi().batch_post(share.comm->batch(), next_work()));
  }

  // A batch has one stream, and blocks it. So a communicator that names several streams, or one
  // that another communicator names too, runs on a side stream, which is forked from those and
  // joined to them once all communicators have been launched.
  void post_on_device(Share& share) {
    if (share.streams.empty()) return;
    const DeviceScope scope(share.comm->device());
    cudaStream_t stream = share.streams.front();
    const auto shares_stream = [&](const Share& other) {
      return &other != &share && other.comm->device() == share.comm->device() &&
             std::ranges::count(other.streams, stream) != 0;
    };
    if (share.streams.size() > 1 || std::ranges::any_of(shares_, shares_stream)) {
      const SideStream& side = share.comm->side_stream();
      share.is_forked = true;
      for (cudaStream_t given : share.streams) side.wait_for(given);
      stream = side.get();
    }
    for (const Call& call : calls_) {
      if (call.comm != share.comm || call.memory != TUTTI_MEMORY_CUDA) continue;
      check_in(*share.comm, post(call, share.use.get(), stream, share.comm->batch(), nullptr));
    }
    start(share, abi().batch_post(share.comm->batch(), nullptr));
  }

  void start(const Share& share, tutti_status status) {
    check_in(*share.comm, status);
    has_started_ = true;
  }

  // The calls that have started may wait for those that now never will.
  void give_up(const Error& error) {
    error_ = error;
    for (const Share& share : shares_) {
      share.comm->discard_batch();
      if (has_started_) share.comm->fail({error.result, error.what(), true});
    }
  }

  void join_streams(const Share& share) try {
    if (!share.is_forked) return;
    const DeviceScope scope(share.comm->device());
    for (cudaStream_t given : share.streams) share.comm->side_stream().block(given);
  } catch (const std::exception&) {
    give_up(error_.value_or(current_error()));
  }

  // A wait advances one communicator, and leaves the others to threads that must first wake. So
  // this thread advances them all in turn, for about as long as that would take.
  void await_works() {
    if (works_.empty()) return;
    const auto is_done = [](const auto& entry) {
      int done = 1;
      if (entry.second != nullptr) abi().work_test(entry.second, &done);
      return done != 0;
    };
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (std::ranges::count_if(works_, is_done) < std::ssize(works_) &&
           std::chrono::steady_clock::now() < until)
      continue;
    for (const auto& [comm, work] : works_) {
      if (work == nullptr) continue;
      if (const tutti_status status = abi().work_wait(work); status != TUTTI_OK)
        error_ = error_.value_or(error_in(*comm, status));
      abi().work_release(work);
    }
  }

  std::span<const Call> calls_;
  std::vector<Share> shares_;
  std::vector<std::pair<Comm*, tutti_work*>> works_;
  std::optional<Error> error_;
  bool has_started_ = false;
  bool is_mixed_ = false;
};

}  // namespace

void launch(const Call& call) {
  Comm& comm = *call.comm;
  if (call.is_message() && call.peer == comm.rank()) refuse_lone_message_to_self();
  const Comm::Use use(comm);
  std::optional<DeviceScope> scope;
  if (call.memory == TUTTI_MEMORY_CUDA) scope.emplace(comm.device());
  check_in(comm, post(call, use.get(), call.stream, nullptr, nullptr));
}

void launch(std::span<const Call> calls) {
  calls.size() == 1 ? launch(calls.front()) : GroupLaunch(calls).run();
}

}  // namespace tutti::nccl
