// Helpers for ranks that call NCCL's API, on host memory or on a GPU's.
#pragma once

#include <nccl.h>

#include <catch2/catch.hpp>
#include <deque>

#include "tests/cuda/on_gpu.hpp"

#define RANK_NCCL(call) RANK_NCCL_GIVES(call, ncclSuccess)
// Checks that `call` returns `result`, and that ncclGetLastError() contains each further argument.
#define RANK_NCCL_GIVES(call, result, ...) \
  ::tutti::testing::check_nccl({__FILE__, __LINE__, #call}, call, result, {__VA_ARGS__})

namespace tutti::testing {

void check_nccl(const CheckSite& site, ncclResult_t result, ncclResult_t expected,
                std::initializer_list<std::string_view> phrases);

enum class Place { host, cuda };

// Counts of int32. A large message fits no eager limit, so its send waits for its receive.
inline constexpr size_t few = 5;
inline constexpr size_t many = 300'001;

// One rank's buffers and stream. Element i of a buffer "of value v" is v * (i % 7 + 1), so a sum of
// such buffers is one too.
class Buffers {
 public:
  Buffers(Place where, int device);

  int32_t* make(size_t count, int32_t value);
  // Neither waits for `stream`.
  void set(int32_t* buffer, size_t count, int32_t value) const;
  bool holds_now(const int32_t* buffer, size_t count, int32_t value) const;
  // Waits for `stream` first.
  bool holds(const int32_t* buffer, size_t count, int32_t value) const;

  // These do nothing on the host.
  void select() const;
  cudaStream_t new_stream() const;
  void synchronize() const;

  ncclResult_t sum(int32_t* buffer, size_t count, ncclComm_t comm) const {
    return ncclAllReduce(buffer, buffer, count, ncclInt32, ncclSum, comm, stream);
  }
  ncclResult_t send(const int32_t* buffer, size_t count, int peer, ncclComm_t comm) const {
    return ncclSend(buffer, count, ncclInt32, peer, comm, stream);
  }
  ncclResult_t receive(int32_t* buffer, size_t count, int peer, ncclComm_t comm) const {
    return ncclRecv(buffer, count, ncclInt32, peer, comm, stream);
  }
  // How a call has ended: its own error, or else the communicator's once the stream has passed it.
  ncclResult_t outcome(ncclResult_t returned, ncclComm_t comm) const;

  Place place;
  int ordinal = 0;
  cudaStream_t stream = nullptr;

 private:
  std::optional<OnGpu> gpu_;  // Its stream is for copies.
  std::deque<std::vector<int32_t>> host_;
};

// `maker` makes an id, and the other ranks get it from the board. Each key can be used once.
ncclUniqueId shared_id(const Rank& me, std::string_view key = "id", int maker = 0);
ncclComm_t init_rank(const Rank& me, std::string_view key = "id");
ncclConfig_t non_blocking();

ncclResult_t state_of(ncclComm_t comm);
// Polls until the state is not ncclInProgress.
ncclResult_t final_state(ncclComm_t comm);
// Polls until the state is an error.
ncclResult_t first_error(ncclComm_t comm);

// Checks that `comm` has the job's ranks `members`, in that order, and that it carries a collective
// and a ring of messages.
void check_members(const Rank& me, Buffers& buffers, ncclComm_t comm,
                   const std::vector<int>& members);

// Ranks that start with no communicator, use loopback, and have these environment variables. An
// empty value unsets its variable.
JobOptions nccl_job(int size, const Settings& variables = {});

using NcclBody = std::function<void(Rank&, Buffers&, ncclComm_t)>;
// Gives `body` the rank's buffers and a communicator of all ranks, which `body` must end.
RankFunction with_comm(Place place, const NcclBody& body);

}  // namespace tutti::testing

CATCH_REGISTER_ENUM(tutti::testing::Place, tutti::testing::Place::host, tutti::testing::Place::cuda)

// Declares `place`, and runs the rest of the test case once for each.
#define ON_EACH_PLACE                                     \
  const Place place = GENERATE(Place::host, Place::cuda); \
  CAPTURE(place)
