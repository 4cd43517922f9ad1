// Bad arguments and handles, registration, memory, and the functions that are not supported.
#include <dlfcn.h>

#include <cstring>
#include <set>

#include "tests/nccl/ranks.hpp"

namespace tutti::testing {
namespace {

size_t occurrences(std::string_view text, std::string_view phrase) {
  size_t count = 0;
  for (size_t at = text.find(phrase); at != text.npos; at = text.find(phrase, at + 1)) ++count;
  return count;
}

TEST_CASE("the version is 2.27.3, and each result has a text of its own") {
  run(nccl_job(1), [](Rank&) {
    RANK_CHECK(std::string_view(ncclGetLastError(nullptr)).empty());
    int version = 0, profiled = 0;
    RANK_NCCL(ncclGetVersion(&version));
    RANK_NCCL(pncclGetVersion(&profiled));
    RANK_CHECK(version == NCCL_VERSION(2, 27, 3) && profiled == version);
    RANK_NCCL_GIVES(ncclGetVersion(nullptr), ncclInvalidArgument);
    std::set<std::string> texts;
    for (int result = 0; result <= ncclNumResults; ++result) {
      texts.insert(ncclGetErrorString(ncclResult_t(result)));
    }
    RANK_CHECK(texts.size() == ncclNumResults + 1);
  });
}

TEST_CASE("init refuses bad arguments without using up its id") {
  run(nccl_job(1), [](Rank& me) {
    const ncclUniqueId id = shared_id(me);
    ncclComm_t comm = nullptr;
    RANK_NCCL_GIVES(ncclGetUniqueId(nullptr), ncclInvalidArgument);
    RANK_NCCL_GIVES(ncclCommInitRank(nullptr, 1, id, 0), ncclInvalidArgument);
    for (const auto& [size, rank] : {std::pair{0, 0}, {-1, 0}, {2, 2}, {2, -1}}) {
      RANK_NCCL_GIVES(ncclCommInitRank(&comm, size, id, rank), ncclInvalidArgument);
    }
    ncclConfig_t blank{}, undecided = NCCL_CONFIG_INITIALIZER;
    undecided.blocking = 2;
    RANK_NCCL_GIVES(ncclCommInitRankConfig(&comm, 1, id, 0, &blank), ncclInvalidArgument,
                    "NCCL_CONFIG_INITIALIZER");
    RANK_NCCL_GIVES(ncclCommInitRankConfig(&comm, 1, id, 0, &undecided), ncclInvalidArgument,
                    "blocking");
    RANK_NCCL_GIVES(ncclCommInitAll(nullptr, 1, nullptr), ncclInvalidArgument);
    RANK_NCCL_GIVES(ncclCommInitAll(&comm, -1, nullptr), ncclInvalidArgument);
    for (const int device : {-1, 9999}) {
      RANK_NCCL_GIVES(ncclCommInitAll(&comm, 1, &device), ncclInvalidArgument);
    }
    RANK_CHECK(comm == nullptr);
    RANK_NCCL(ncclCommInitRankConfig(&comm, 1, id, 0, nullptr));
    RANK_NCCL(ncclCommDestroy(comm));
  });
}

TEST_CASE("a config of an older NCCL is not read beyond its size") {
  run(nccl_job(1), [](Rank& me) {
    ncclConfig_t config = non_blocking();
    config.size = offsetof(ncclConfig_t, splitShare);
    config.version = NCCL_VERSION(2, 17, 1);
    const Buffer old(config.size, Memory::fenced);
    std::memcpy(old.data(), &config, config.size);
    ncclComm_t comm = nullptr;
    RANK_NCCL_GIVES(ncclCommInitRankConfig(&comm, 1, shared_id(me), 0,
                                           reinterpret_cast<ncclConfig_t*>(old.data())),
                    ncclInProgress);
    RANK_NCCL(final_state(comm));
    RANK_NCCL(ncclCommDestroy(comm));
  });
}

TEST_CASE("a null, foreign or destroyed handle is refused") {
  run(nccl_job(1), with_comm(Place::host, [](Rank&, Buffers& buffers, ncclComm_t destroyed) {
        RANK_NCCL(ncclCommDestroy(destroyed));
        RANK_NCCL(ncclCommDestroy(nullptr));
        RANK_NCCL(ncclCommAbort(nullptr));
        int32_t* buffer = buffers.make(few, 1);
        auto* foreign = reinterpret_cast<ncclComm_t>(buffers.make(1000, 1));
        for (ncclComm_t comm : {ncclComm_t{}, foreign, destroyed}) {
          int number = 0;
          ncclResult_t state{};
          ncclComm_t part = nullptr;
          ncclRedOp_t op{};
          void* handle = nullptr;
          for (const ncclResult_t result :
               {ncclCommCount(comm, &number), ncclCommUserRank(comm, &number),
                ncclCommCuDevice(comm, &number), ncclCommGetAsyncError(comm, &state),
                buffers.sum(buffer, few, comm), buffers.send(buffer, few, 0, comm),
                ncclCommSplit(comm, 0, 0, &part, nullptr),
                ncclCommRegister(comm, buffer, 4, &handle),
                ncclRedOpCreatePreMulSum(&op, buffer, ncclInt32, ncclScalarHostImmediate, comm)}) {
            RANK_NCCL_GIVES(result, ncclInvalidArgument, "comm");
          }
          if (comm != nullptr) RANK_NCCL_GIVES(ncclCommDestroy(comm), ncclInvalidArgument);
        }
      }));
}

TEST_CASE("a handle's own mark lies where NCCL looks for its magic number") {
  run(nccl_job(1), with_comm(Place::host, [](Rank&, Buffers&, ncclComm_t comm) {
        RANK_CHECK(std::memcmp(comm, "tutinccl", 8) == 0);
      }));
}

TEST_CASE("a refused call leaves its communicator as it was, and a count of 0 needs no buffer") {
  ON_EACH_PLACE;
  run(nccl_job(2), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        int32_t* data = buffers.make(2 * few, 1);
        cudaStream_t stream = buffers.stream;
        ncclComm_t part = nullptr;
        const auto shrink_without = [&](std::vector<int> ranks, int flags = NCCL_SHRINK_DEFAULT) {
          return ncclCommShrink(comm, ranks.data(), ranks.size(), &part, nullptr, flags);
        };
#define REFUSED(call, ...) RANK_NCCL_GIVES(call, ncclInvalidArgument, __VA_ARGS__)
        if (me.rank == 0) {
          REFUSED(ncclAllReduce(data, data, few, ncclNumTypes, ncclSum, comm, stream), "type");
          REFUSED(ncclAllReduce(data, data, few, ncclInt32, ncclNumOps, comm, stream), "op");
          REFUSED(ncclAllReduce(data, data, few, ncclInt32, ncclMaxRedOp, comm, stream), "op");
          REFUSED(ncclAllReduce(nullptr, data, few, ncclInt32, ncclSum, comm, stream));
          REFUSED(ncclAllReduce(data, nullptr, few, ncclInt32, ncclSum, comm, stream));
          REFUSED(buffers.sum(data, SIZE_MAX / 2, comm));
          REFUSED(buffers.send(data, SIZE_MAX / 4 + 2, 1, comm));
          REFUSED(buffers.send(nullptr, few, 1, comm));
          for (const int rank : {-1, 2}) {
            REFUSED(ncclBcast(data, few, ncclInt32, rank, comm, stream), "root");
            REFUSED(ncclReduce(data, data, few, ncclInt32, ncclSum, rank, comm, stream), "root");
            REFUSED(buffers.send(data, few, rank, comm));
            REFUSED(buffers.receive(data, few, rank, comm));
            REFUSED(shrink_without({rank}));
          }
          REFUSED(shrink_without({0}));
          REFUSED(shrink_without({0}, NCCL_SHRINK_ABORT));
          REFUSED(ncclCommShrink(comm, nullptr, 1, &part, nullptr, NCCL_SHRINK_DEFAULT));
          REFUSED(ncclCommSplit(comm, 0, 0, nullptr, nullptr));
          REFUSED(ncclCommCount(comm, nullptr));
          REFUSED(ncclCommGetAsyncError(comm, nullptr));
        }
        RANK_NCCL(state_of(comm));
        for (const bool grouped : {false, true}) {
          if (grouped) RANK_NCCL(ncclGroupStart());
          int32_t* none = me.rank == 0 ? nullptr : data;
          RANK_NCCL(buffers.sum(none, 0, comm));
          RANK_NCCL(ncclAllGather(none, none, 0, ncclInt32, comm, stream));
          RANK_NCCL(ncclBcast(none, 0, ncclInt32, 1, comm, stream));
          RANK_NCCL(me.rank == 0 ? buffers.send(none, 0, 1, comm)
                                 : buffers.receive(none, 0, 0, comm));
          if (grouped) RANK_NCCL(ncclGroupEnd());
        }
        check_members(me, buffers, comm, {0, 1});
        RANK_CHECK(buffers.holds(data, 2 * few, 1));
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("an empty collective is no call, so one rank may make it alone") {
  ON_EACH_PLACE;
  run(nccl_job(2), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        if (me.rank == 0) RANK_NCCL(buffers.sum(nullptr, 0, comm));
        me.meet("returned");
        check_members(me, buffers, comm, {0, 1});
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("a premultiplied sum serves one type and one communicator, until it is destroyed") {
  ON_EACH_PLACE;
  run(nccl_job(1), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        ncclComm_t other = init_rank(me, "other");
        int32_t scalar = 3, *data = buffers.make(few, 1);
        ncclRedOp_t op{};
        const auto reduce_as = [&](ncclDataType_t type, ncclComm_t on) {
          return ncclAllReduce(data, data, few, type, op, on, buffers.stream);
        };
        REFUSED(ncclRedOpCreatePreMulSum(&op, nullptr, ncclInt32, ncclScalarHostImmediate, comm));
        REFUSED(
            ncclRedOpCreatePreMulSum(&op, &scalar, ncclNumTypes, ncclScalarHostImmediate, comm));
        RANK_NCCL(ncclRedOpCreatePreMulSum(&op, &scalar, ncclInt32, ncclScalarHostImmediate, comm));
        REFUSED(reduce_as(ncclFloat32, comm));
        REFUSED(reduce_as(ncclInt32, other));
        REFUSED(ncclRedOpDestroy(op, other));
        RANK_NCCL(reduce_as(ncclInt32, comm));
        RANK_CHECK(buffers.holds(data, few, 3));  // A single rank multiplies too.
        RANK_NCCL(ncclRedOpDestroy(op, comm));
        REFUSED(reduce_as(ncclInt32, comm));
        REFUSED(ncclRedOpDestroy(op, comm));
        REFUSED(ncclRedOpDestroy(ncclSum, comm));
        for (ncclComm_t each : {comm, other}) RANK_NCCL(ncclCommDestroy(each));
      }));
}

TEST_CASE("registrations and windows may overlap, and end with their communicator") {
  ON_EACH_PLACE;
  run(nccl_job(2), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        int32_t* data = buffers.make(many, 1);
        const size_t bytes = many * sizeof *data;
        void *whole = nullptr, *again = nullptr, *piece = nullptr;
        ncclWindow_t window = nullptr;
        RANK_NCCL(ncclCommRegister(comm, data, bytes, &whole));
        RANK_NCCL(ncclCommRegister(comm, data, bytes, &again));
        if (me.rank == 0) RANK_NCCL(ncclCommRegister(comm, data + 1000, 4000, &piece));
        RANK_NCCL(ncclGroupStart());
        RANK_NCCL(ncclCommWindowRegister(comm, data, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
        RANK_NCCL(ncclGroupEnd());
        RANK_CHECK(whole != nullptr && window != nullptr);
        REFUSED(ncclCommRegister(comm, data, bytes, nullptr));
        RANK_NCCL(buffers.sum(data, many, comm));
        RANK_CHECK(buffers.holds(data, many, 2));

        RANK_NCCL(ncclCommDeregister(comm, whole));
        RANK_NCCL(ncclCommDeregister(comm, again));
        RANK_NCCL(ncclCommDeregister(comm, nullptr));
        RANK_CHECK(ncclCommDeregister(comm, &me) != ncclSuccess);
        RANK_NCCL(ncclCommWindowDeregister(comm, window));
        RANK_NCCL(buffers.sum(data, many, comm));
        RANK_CHECK(buffers.holds(data, many, 4));
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("ncclMemAlloc gives memory on the current GPU, which ncclMemFree gives back") {
  run(nccl_job(1), [](Rank& me) {
    const Buffers buffers(Place::cuda, 1);
    void* memory = nullptr;
    REFUSED(ncclMemAlloc(nullptr, 1));
    RANK_CHECK(ncclMemAlloc(&memory, SIZE_MAX / 2) != ncclSuccess);
    const Graph graph(buffers.stream, [&] { RANK_NCCL(ncclMemAlloc(&memory, 1000)); });
    const auto attribute = [&](CUpointer_attribute name) {
      int value = 0;
      void* to = &value;
      RANK_CUDA(cuPointerGetAttributes(1, &name, &to, reinterpret_cast<CUdeviceptr>(memory)));
      return value;
    };

    RANK_CHECK(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE) == CU_MEMORYTYPE_DEVICE);
    RANK_CHECK(attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) == buffers.ordinal);
    RANK_NCCL(ncclMemFree(memory));
    RANK_CHECK(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE) == 0);
    RANK_NCCL(ncclMemFree(nullptr));
    RANK_CHECK(ncclMemFree(&me) != ncclSuccess);
  });
}
#undef REFUSED

TEST_CASE("a function that is not supported fails, and logs its name once") {
  Job job(nccl_job(1), [](Rank&) {
    const auto call = [](const char* name) {
      const auto function = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, name));
      RANK_CHECK(function != nullptr, "{}", name);
      return function();
    };
    for (int round = 0; round < 3; ++round) {
      RANK_NCCL_GIVES(ncclResult_t(call("ncclDevCommCreate")), ncclInvalidUsage,
                      "ncclDevCommCreate");
      RANK_NCCL_GIVES(ncclResult_t(call("pncclDevCommDestroy")), ncclInvalidUsage);
      RANK_CHECK(call("ncclTeamRankToWorld") == -1 && call("ncclLLA2ACalcSlots") == -1);
    }
  });
  job.finish();
  const std::string log = job.output(0);
  CAPTURE(log);
  for (const char* name : {"ncclDevCommCreate", "ncclDevCommDestroy", "ncclTeamRankToWorld"}) {
    CHECK(occurrences(log, fmt::format("{} is not supported", name)) == 1);
  }
}

}  // namespace
}  // namespace tutti::testing
