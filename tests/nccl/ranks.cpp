#include "tests/nccl/ranks.hpp"

#include <algorithm>
#include <cstring>
#include <thread>

namespace tutti::testing {
namespace {

std::vector<int32_t> elements_of_value(size_t count, int32_t value) {
  std::vector<int32_t> elements(count);
  for (size_t index = 0; index < count; ++index) elements[index] = value * int32_t(index % 7 + 1);
  return elements;
}

ncclResult_t poll_state(ncclComm_t comm, bool until_error) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    const ncclResult_t state = state_of(comm);
    if (state != ncclInProgress && !(until_error && state == ncclSuccess)) return state;
  }
}

}  // namespace

void check_nccl(const CheckSite& site, ncclResult_t result, ncclResult_t expected,
                std::initializer_list<std::string_view> phrases) {
  const std::string text = ncclGetLastError(nullptr);
  if (result != expected) {
    fail_rank(site, fmt::format("to give {}, not {}: {}", int(expected), int(result), text));
  }
  for (const std::string_view phrase : phrases) {
    if (!contains(text, phrase))
      fail_rank(site, fmt::format("to say \"{}\", not: {}", phrase, text));
  }
}

Buffers::Buffers(Place where, int device) : place(where) {
  if (place == Place::host) return;
  gpu_.emplace(device);
  RANK_CUDA(cuDeviceGetCount(&ordinal));
  ordinal = device % ordinal;
  stream = new_stream();
}

int32_t* Buffers::make(size_t count, int32_t value) {
  if (!gpu_) return host_.emplace_back(elements_of_value(count, value)).data();
  select();
  int32_t* buffer = gpu_->upload(elements_of_value(count, value));
  gpu_->synchronize();
  return buffer;
}

void Buffers::set(int32_t* buffer, size_t count, int32_t value) const {
  const std::vector<int32_t> elements = elements_of_value(count, value);
  if (!gpu_) return void(std::ranges::copy(elements, buffer));
  select();
  RANK_CUDA(cuMemcpyHtoDAsync(reinterpret_cast<CUdeviceptr>(buffer), elements.data(),
                              count * sizeof *buffer, gpu_->stream));
  gpu_->synchronize();
}

bool Buffers::holds_now(const int32_t* buffer, size_t count, int32_t value) const {
  select();
  return (gpu_ ? gpu_->download(buffer, count) : std::vector(buffer, buffer + count)) ==
         elements_of_value(count, value);
}

bool Buffers::holds(const int32_t* buffer, size_t count, int32_t value) const {
  synchronize();
  return holds_now(buffer, count, value);
}

void Buffers::select() const {
  if (gpu_) RANK_CUDA(cuCtxSetCurrent(gpu_->context));
}

cudaStream_t Buffers::new_stream() const {
  select();
  return gpu_ ? gpu_->new_stream() : nullptr;
}

void Buffers::synchronize() const {
  if (gpu_) RANK_CUDA(cuStreamSynchronize(stream));
}

ncclResult_t Buffers::outcome(ncclResult_t returned, ncclComm_t comm) const {
  synchronize();
  return returned != ncclSuccess ? returned : state_of(comm);
}

ncclUniqueId shared_id(const Rank& me, std::string_view key, int maker) {
  ncclUniqueId id;
  if (me.rank == maker) {
    RANK_NCCL(ncclGetUniqueId(&id));
    me.signal(key, {id.internal, sizeof id});
  }
  const std::string bytes = me.await(key);
  RANK_CHECK(bytes.size() == sizeof id);
  std::memcpy(&id, bytes.data(), sizeof id);
  return id;
}

ncclComm_t init_rank(const Rank& me, std::string_view key) {
  ncclComm_t comm = nullptr;
  RANK_NCCL(ncclCommInitRank(&comm, me.size, shared_id(me, key), me.rank));
  return comm;
}

ncclConfig_t non_blocking() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclNumResults;
  RANK_NCCL(ncclCommGetAsyncError(comm, &state));
  return state;
}

ncclResult_t final_state(ncclComm_t comm) { return poll_state(comm, false); }
ncclResult_t first_error(ncclComm_t comm) { return poll_state(comm, true); }

void check_members(const Rank& me, Buffers& buffers, ncclComm_t comm,
                   const std::vector<int>& members) {
  int rank = -1, size = -1;
  RANK_NCCL(ncclCommUserRank(comm, &rank));
  RANK_NCCL(ncclCommCount(comm, &size));
  RANK_CHECK(size == std::ssize(members) && members.at(rank) == me.rank, "{} of {}", rank, size);

  const int32_t* own = buffers.make(few, me.rank + 1);
  int32_t* all = buffers.make(size * few, 0);
  RANK_NCCL(ncclAllGather(own, all, few, ncclInt32, comm, buffers.stream));
  for (int index = 0; index < size; ++index) {
    RANK_CHECK(buffers.holds(all + index * few, few, members[index] + 1));
  }
  const int left = (rank + size - 1) % size;
  int32_t* received = buffers.make(few, 0);
  RANK_NCCL(ncclGroupStart());
  RANK_NCCL(buffers.receive(received, few, left, comm));
  RANK_NCCL(buffers.send(own, few, (rank + 1) % size, comm));
  RANK_NCCL(ncclGroupEnd());
  RANK_CHECK(buffers.holds(received, few, members[left] + 1));
}

JobOptions nccl_job(int size, const Settings& variables) {
  Settings all = variables;
  all.insert({{"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_CONF_FILE", "/dev/null"}, {"NCCL_DEBUG", ""}});
  const auto set_variables = [all](Rank&) {
    for (const auto& [name, value] : all) {
      value.empty() ? unsetenv(name.c_str()) : setenv(name.c_str(), value.c_str(), 1);
    }
  };
  return {.size = size,
          .init = false,
          .before_init = set_variables,
          .deadline = std::chrono::seconds(20)};
}

RankFunction with_comm(Place place, const NcclBody& body) {
  return [=](Rank& me) {
    Buffers buffers(place, me.rank);
    body(me, buffers, init_rank(me));
  };
}

}  // namespace tutti::testing
