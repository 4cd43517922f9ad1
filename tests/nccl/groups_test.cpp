// What a group means: when its calls start, and which of them advance together.
#include <thread>

#include "tests/nccl/ranks.hpp"

namespace tutti::testing {
namespace {

// `waiter` goes on once `stream` has done what it has been given so far.
void order_streams(CUstream stream, CUstream waiter) {
  CUevent event = nullptr;
  RANK_CUDA(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  RANK_CUDA(cuEventRecord(event, stream));
  RANK_CUDA(cuStreamWaitEvent(waiter, event, 0));
}

void copy_on(CUstream stream, void* to, const void* from, size_t count) {
  RANK_CUDA(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from),
                          count * sizeof(int32_t), stream));
}

// Runs `post` and `verify`. On a GPU it then captures `post`, and verifies two replays.
void call_and_replay(const Buffers& buffers, const std::function<void()>& post,
                     const std::function<void()>& verify) {
  post();
  verify();
  if (buffers.place == Place::host) return;
  const Graph graph(buffers.stream, post);
  for (int replay = 0; replay < 2; ++replay) {
    graph.launch(buffers.stream);
    verify();
  }
}

// Checks a result, and clears it for the next run.
bool take(const Buffers& buffers, int32_t* result, size_t count, int32_t value) {
  const bool right = buffers.holds(result, count, value);
  buffers.set(result, count, 0);
  return right;
}

TEST_CASE("the calls of nested groups start at the outermost end") {
  ON_EACH_PLACE;
  run(nccl_job(2), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        int32_t *outer = buffers.make(few, 1), *inner = buffers.make(few, 1);
        RANK_NCCL(ncclGroupStart());
        RANK_NCCL(buffers.sum(outer, few, comm));
        RANK_NCCL(ncclGroupStart());
        RANK_NCCL(buffers.sum(inner, few, comm));
        RANK_NCCL(ncclGroupEnd());
        me.meet("inner end");
        RANK_CHECK(buffers.holds(outer, few, 1) && buffers.holds(inner, few, 1));
        buffers.set(inner, few, 10);
        RANK_NCCL(ncclGroupEnd());
        RANK_CHECK(buffers.holds(outer, few, 2) && buffers.holds(inner, few, 20));
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("a group belongs to its thread") {
  run(nccl_job(2), with_comm(Place::host, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        ncclComm_t other = init_rank(me, "other");
        int32_t* grouped = buffers.make(few, 1);
        RANK_NCCL(ncclGroupStart());
        RANK_NCCL(buffers.sum(grouped, few, comm));
        std::thread([&] {
          RANK_NCCL_GIVES(ncclGroupEnd(), ncclInvalidUsage);
          check_members(me, buffers, other, {0, 1});
        }).join();
        RANK_CHECK(buffers.holds(grouped, few, 1));
        RANK_NCCL(ncclGroupEnd());
        RANK_CHECK(buffers.holds(grouped, few, 2));
        for (ncclComm_t each : {comm, other}) RANK_NCCL(ncclCommDestroy(each));
      }));
}

TEST_CASE("crossed messages on two communicators that share a stream advance together") {
  ON_EACH_PLACE;
  run(nccl_job(2), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        const std::array comms{comm, init_rank(me, "second")};
        const int peer = 1 - me.rank;
        for (const size_t count : {few, many}) {
          int32_t *sent = buffers.make(count, me.rank + 1), *received = buffers.make(count, 0);
          const auto post = [&] {
            RANK_NCCL(ncclGroupStart());
            RANK_NCCL(buffers.receive(received, count, peer, comms[me.rank]));
            RANK_NCCL(buffers.send(sent, count, peer, comms[peer]));
            RANK_NCCL(ncclGroupEnd());
          };
          call_and_replay(buffers, post,
                          [&] { RANK_CHECK(take(buffers, received, count, peer + 1)); });
        }
        for (ncclComm_t each : comms) RANK_NCCL(ncclCommDestroy(each));
      }));
}

TEST_CASE("one group mixes collectives and messages on a communicator and its parts") {
  ON_EACH_PLACE;
  run(nccl_job(3), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        ncclComm_t part = nullptr;
        RANK_NCCL(ncclCommSplit(comm, me.rank / 2, 0, &part, nullptr));
        const int left = (me.rank + 2) % 3, right = (me.rank + 1) % 3;
        const int32_t* own = buffers.make(many, me.rank + 1);
        int32_t *total = buffers.make(many, 0), *partial = buffers.make(few, 0);
        int32_t *first = buffers.make(many, 0), *second = buffers.make(few, 0);
        int32_t* from_self = buffers.make(many, 0);
        const auto post = [&] {
          RANK_NCCL(ncclGroupStart());
          RANK_NCCL(buffers.receive(first, many, left, comm));
          RANK_NCCL(ncclAllReduce(own, partial, few, ncclInt32, ncclSum, part, buffers.stream));
          RANK_NCCL(buffers.receive(from_self, many, me.rank, comm));
          RANK_NCCL(buffers.send(own, many, right, comm));
          RANK_NCCL(ncclAllReduce(own, total, many, ncclInt32, ncclSum, comm, buffers.stream));
          RANK_NCCL(buffers.send(own, few, right, comm));
          RANK_NCCL(buffers.receive(second, few, left, comm));
          RANK_NCCL(buffers.send(own, many, me.rank, comm));
          RANK_NCCL(ncclGroupEnd());
        };
        call_and_replay(buffers, post, [&] {
          RANK_CHECK(take(buffers, total, many, 6) && take(buffers, partial, few, 3));
          RANK_CHECK(take(buffers, first, many, left + 1) && take(buffers, second, few, left + 1));
          RANK_CHECK(take(buffers, from_self, many, me.rank + 1));
        });
        for (ncclComm_t each : {comm, part}) RANK_NCCL(ncclCommDestroy(each));
      }));
}

TEST_CASE("a group on several streams follows the work of each, and each follows the group") {
  const bool one_communicator = GENERATE(true, false);
  CAPTURE(one_communicator);
  run(nccl_job(2), with_comm(Place::cuda, [&](Rank& me, Buffers& buffers, ncclComm_t comm) {
        ncclComm_t other = one_communicator ? comm : init_rank(me, "other");
        for (ncclComm_t each : {comm, other}) check_members(me, buffers, each, {0, 1});
        const std::array streams{buffers.stream, buffers.new_stream()};
        const int32_t* source = buffers.make(many, me.rank + 1);
        const std::array sums{buffers.make(many, 0), buffers.make(many, 0)};
        const std::array results{buffers.make(many, 0), buffers.make(many, 0)};
        const auto post = [&] {
          for (int side : {0, 1}) copy_on(streams[side], sums[side], source, many);
          RANK_NCCL(ncclGroupStart());
          RANK_NCCL(ncclAllReduce(sums[0], sums[0], many, ncclInt32, ncclSum, comm, streams[0]));
          RANK_NCCL(ncclAllReduce(sums[1], sums[1], many, ncclInt32, ncclMax, other, streams[1]));
          RANK_NCCL(ncclGroupEnd());
          for (int side : {0, 1}) copy_on(streams[side], results[side], sums[side], many);
        };
        const auto verify = [&] {
          RANK_CHECK(take(buffers, results[0], many, 3) && take(buffers, results[1], many, 2));
        };
        // Each stream of rank 1 is late once, which makes rank 0's streams wait in the group.
        for (const int late : {0, 1}) {
          std::optional<Gate> gate;
          if (me.rank == 1) gate.emplace(streams[late]);
          post();
          me.meet(fmt::format("posted {}", late));
          std::this_thread::sleep_for(std::chrono::milliseconds(20));
          RANK_CHECK(cuStreamQuery(streams[late]) == CUDA_ERROR_NOT_READY);
          me.meet(fmt::format("queried {}", late));
          if (gate) gate->open();
          RANK_CUDA(cuStreamSynchronize(streams[1]));
          verify();
        }
        const auto fork_and_join = [&] {
          order_streams(streams[0], streams[1]);
          post();
          order_streams(streams[1], streams[0]);
        };
        call_and_replay(buffers, fork_and_join, verify);
        if (other != comm) RANK_NCCL(ncclCommDestroy(other));
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("ranks need not group their calls alike") {
  ON_EACH_PLACE;
  run(nccl_job(3), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        const std::array counts{few, few, size_t{1}, many, few, few};
        // Rank 0 makes no group, rank 1 one for every two calls, and rank 2 one for all.
        const size_t calls_in_group = std::array<size_t, 3>{0, 2, counts.size()}[me.rank];
        const int32_t* own = buffers.make(many, me.rank + 1);
        std::vector<int32_t*> sums, messages;
        for (const size_t count : counts) {
          sums.push_back(buffers.make(count, 0));
          messages.push_back(buffers.make(count, 0));
        }
        const auto in_groups = [&](const std::function<ncclResult_t(size_t)>& call) {
          for (size_t index = 0; index < counts.size(); ++index) {
            if (me.rank != 0 && index % calls_in_group == 0) RANK_NCCL(ncclGroupStart());
            RANK_NCCL(call(index));
            if (me.rank != 0 && (index + 1) % calls_in_group == 0) RANK_NCCL(ncclGroupEnd());
          }
        };
        const auto post = [&] {
          in_groups([&](size_t index) {
            return ncclAllReduce(own, sums[index], counts[index], ncclInt32, ncclSum, comm,
                                 buffers.stream);
          });
          in_groups([&](size_t index) {  // Rank 2 sends to the two others.
            if (me.rank != 2) return buffers.receive(messages[index], counts[index], 2, comm);
            RANK_NCCL(buffers.send(own, counts[index], 0, comm));
            return buffers.send(own, counts[index], 1, comm);
          });
        };
        call_and_replay(buffers, post, [&] {
          for (size_t index = 0; index < counts.size(); ++index) {
            RANK_CHECK(take(buffers, sums[index], counts[index], 6));
            RANK_CHECK(me.rank == 2 || take(buffers, messages[index], counts[index], 3));
          }
        });
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("a bad argument in a group fails its call and the group's end, and nothing starts") {
  ON_EACH_PLACE;
  run(nccl_job(2), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        int32_t* buffer = buffers.make(few, 1);
        if (me.rank == 0) {
          RANK_NCCL(ncclGroupStart());
          RANK_NCCL(buffers.sum(buffer, few, comm));
          RANK_NCCL(buffers.send(buffer, few, 1, comm));
          RANK_NCCL(ncclGroupStart());
          RANK_NCCL_GIVES(buffers.send(buffer, few, 77, comm), ncclInvalidArgument, "77");
          ncclGroupEnd();
          RANK_NCCL_GIVES(ncclGroupEnd(), ncclInvalidArgument, "77");
          RANK_CHECK(buffers.holds(buffer, few, 1));
        }
        RANK_NCCL_GIVES(ncclGroupEnd(), ncclInvalidUsage);
        RANK_NCCL(ncclGroupStart());
        RANK_NCCL(ncclGroupEnd());
        check_members(me, buffers, comm, {0, 1});
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("ncclGroupSimulateEnd ends the group, starts nothing, and gives no estimate") {
  run(nccl_job(2), with_comm(Place::host, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        int32_t* buffer = buffers.make(few, 1);
        ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
        RANK_NCCL(ncclGroupStart());
        RANK_NCCL(buffers.sum(buffer, few, comm));
        info.estimatedTime = 5;
        RANK_NCCL(ncclGroupSimulateEnd(&info));
        RANK_CHECK(info.estimatedTime < 0);
        RANK_NCCL_GIVES(ncclGroupEnd(), ncclInvalidUsage);
        check_members(me, buffers, comm, {0, 1});
        RANK_CHECK(buffers.holds(buffer, few, 1));
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("a group may have host and CUDA buffers, and a message one of each") {
  run(nccl_job(2), with_comm(Place::cuda, [](Rank& me, Buffers& gpu, ncclComm_t comm) {
        Buffers host(Place::host, 0);
        Buffers& own = me.rank == 0 ? host : gpu;
        int32_t *on_host = host.make(many, 1), *on_gpu = gpu.make(many, 2);
        int32_t *sent = own.make(many, me.rank + 5), *received = own.make(many, 0);
        RANK_NCCL(ncclGroupStart());
        RANK_NCCL(gpu.sum(on_host, many, comm));
        RANK_NCCL(gpu.receive(received, many, 1 - me.rank, comm));
        RANK_NCCL(gpu.sum(on_gpu, many, comm));
        RANK_NCCL(gpu.send(sent, many, 1 - me.rank, comm));
        RANK_NCCL(ncclGroupEnd());
        RANK_CHECK(host.holds(on_host, many, 2) && own.holds(received, many, 6 - me.rank));
        RANK_CHECK(gpu.holds(on_gpu, many, 4));
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("pinned memory and a scalar on the device are read in the stream's order") {
  run(nccl_job(2), with_comm(Place::cuda, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        check_members(me, buffers, comm, {0, 1});
        int32_t* pinned = nullptr;
        RANK_CUDA(cuMemHostAlloc(reinterpret_cast<void**>(&pinned), sizeof *pinned, 0));
        int32_t* scalar = buffers.make(1, 0);
        ncclRedOp_t op{};
        RANK_NCCL(ncclRedOpCreatePreMulSum(&op, scalar, ncclInt32, ncclScalarDevice, comm));
        *pinned = 0;
        const Gate gate(buffers.stream);
        RANK_NCCL(ncclAllReduce(pinned, pinned, 1, ncclInt32, op, comm, buffers.stream));
        RANK_NCCL(ncclRedOpDestroy(op, comm));
        *pinned = 7;
        buffers.set(scalar, 1, me.rank == 0 ? 10 : 100);
        gate.open();
        buffers.synchronize();
        RANK_CHECK(*pinned == 770, "{}", *pinned);
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("the premultiplied sums of one group each keep their own scalar") {
  ON_EACH_PLACE;
  run(nccl_job(2), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        const int32_t* own = buffers.make(few, 1);
        std::vector<int32_t*> sums(20);
        for (int32_t*& sum : sums) sum = buffers.make(few, 0);
        const auto post = [&] {
          RANK_NCCL(ncclGroupStart());
          for (int32_t index = 0; index < std::ssize(sums); ++index) {
            ncclRedOp_t op = ncclSum;  // Rank 1 stays with the plain sum, whose scalar is 1.
            if (me.rank == 0) {
              RANK_NCCL(
                  ncclRedOpCreatePreMulSum(&op, &index, ncclInt32, ncclScalarHostImmediate, comm));
            }
            RANK_NCCL(ncclAllReduce(own, sums[index], few, ncclInt32, op, comm, buffers.stream));
            if (me.rank == 0) RANK_NCCL(ncclRedOpDestroy(op, comm));
          }
          RANK_NCCL(ncclGroupEnd());
        };
        call_and_replay(buffers, post, [&] {
          for (int index = 0; index < std::ssize(sums); ++index) {
            RANK_CHECK(take(buffers, sums[index], few, index + 1), "sum {}", index);
          }
        });
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("one thread inits, splits, shrinks, finalizes and destroys all ranks in groups") {
  ON_EACH_PLACE;
  const bool blocking = GENERATE(true, false);
  CAPTURE(blocking);
  run(nccl_job(1), [&](Rank& me) {
    constexpr int size = 3;
    std::deque<Buffers> buffers;
    for (int rank = 0; rank < size; ++rank) buffers.emplace_back(place, rank);
    using Comms = std::array<ncclComm_t, size>;
    Comms whole{}, reversed{}, shrunk{};
    const auto on_each = [&](const Comms& comms, const std::function<ncclResult_t(int)>& call) {
      const auto accepts = [&](ncclResult_t result) {
        return result == ncclSuccess || (!blocking && result == ncclInProgress);
      };
      RANK_NCCL(ncclGroupStart());
      for (int rank = 0; rank < size; ++rank) {
        buffers[rank].select();
        RANK_CHECK(accepts(call(rank)), "{}", ncclGetLastError(nullptr));
      }
      RANK_CHECK(accepts(ncclGroupEnd()), "{}", ncclGetLastError(nullptr));
      for (ncclComm_t comm : comms) {
        if (comm != nullptr) RANK_NCCL(final_state(comm));
      }
    };
    const ncclUniqueId id = shared_id(me);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    on_each(whole, [&](int rank) {
      return ncclCommInitRankConfig(&whole[rank], size, id, rank, &config);
    });
    on_each(whole, [&](int rank) {
      return ncclCommSplit(whole[rank], 0, -rank, &reversed[rank], nullptr);
    });
    int excluded = 0;
    on_each(whole, [&](int rank) {
      if (rank == excluded) return ncclSuccess;
      return ncclCommShrink(whole[rank], &excluded, 1, &shrunk[rank], nullptr, NCCL_SHRINK_DEFAULT);
    });

    for (const auto& [comms, root] : {std::pair{whole, 0}, {reversed, 2}, {shrunk, 1}}) {
      std::array<int32_t*, size> data{};
      for (int rank = 0; rank < size; ++rank) data[rank] = buffers[rank].make(many, rank + 1);
      const auto on_members = [&](const Comms& polled, const auto& call) {
        on_each(polled, [&](int rank) { return comms[rank] ? call(rank) : ncclSuccess; });
      };
      on_members(comms, [&](int rank) {
        return ncclBcast(data[rank], many, ncclInt32, 0, comms[rank], buffers[rank].stream);
      });
      for (int rank = 0; rank < size; ++rank) {
        RANK_CHECK(buffers[rank].holds(data[rank], many, (comms[rank] ? root : rank) + 1));
      }
      on_members(comms, [&](int rank) { return ncclCommFinalize(comms[rank]); });
      on_members({}, [&](int rank) { return ncclCommDestroy(comms[rank]); });
    }
  });
}

}  // namespace
}  // namespace tutti::testing
