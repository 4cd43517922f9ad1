// Calls on CUDA memory: their order on streams, the arguments that they refuse, and the memory that
// they use.
#include <catch2/catch.hpp>

#include "tests/cuda/on_gpu.hpp"
#include "tests/failures/faults.hpp"

namespace tutti::testing {
namespace {

using Numbers = std::vector<int32_t>;

tutti_status add_up(const Rank& me, int32_t* data, size_t count, const tutti_options& options,
                    tutti_work** work = nullptr) {
  return tutti_allreduce(me.comm, data, data, count, TUTTI_INT32, TUTTI_SUM, &options, work);
}

TEST_CASE("a call does not block the host, and calls keep their order on any streams") {
  const Arrangement arrangement = GENERATE(from_range(arrangements));
  INFO(arrangement.name);
  run({.threads = arrangement.threads}, [&](Rank& me) {
    OnGpu gpu(me, arrangement);
    int32_t* data = gpu.upload(Numbers(1000, me.rank + 1));
    tutti_options elsewhere = gpu.options();
    elsewhere.stream = gpu.new_stream();
    RANK_OK(add_up(me, data, 1000, gpu.options()));
    gpu.synchronize();
    me.meet("idle");

    const Gate gate(gpu.stream);
    me.meet("gates");
    tutti_work* last = nullptr;
    RANK_OK(add_up(me, data, 1000, gpu.options()));
    RANK_OK(add_up(me, data, 500, elsewhere, &last));
    int done = 1;
    RANK_OK(tutti_work_wait_for(last, 0.02, &done));
    RANK_CHECK(done == 0);
    RANK_OK(barrier(me));  // The host's collectives do not wait for the device's.
    gate.open();
    RANK_OK(finish(last));
    Numbers wanted(1000, 6);
    std::fill_n(wanted.begin(), 500, 12);
    RANK_CHECK(gpu.download(data, 1000) == wanted);
  });
}

TEST_CASE("what a device cannot do is refused, and the communicator goes on") {
  run({}, [](Rank& me) {
    OnGpu gpu(0);
    int32_t* data = gpu.upload(Numbers{1});
    int32_t on_host = 0;
    RANK_FAILS(add_up(me, &on_host, 1, gpu.options()), TUTTI_INVALID_ARGUMENT, "not CUDA memory");
    RANK_FAILS(tutti_mem_register(&on_host, 4, TUTTI_MEMORY_CUDA), TUTTI_INVALID_ARGUMENT,
               "not CUDA memory");

    RANK_FAILS(add_up(me, &on_host, 1, {.struct_size = sizeof(tutti_options), .active = data}),
               TUTTI_UNSUPPORTED, "tutti_work_active");

    tutti_options batched = gpu.options();
    RANK_OK(tutti_batch_create(me.comm, &batched.batch));
    RANK_OK(add_up(me, data, 1, batched));
    RANK_FAILS(add_up(me, &on_host, 1, {.struct_size = sizeof batched, .batch = batched.batch}),
               TUTTI_INVALID_ARGUMENT, "one kind of memory and one stream");
    RANK_OK(tutti_batch_post(batched.batch, nullptr));
    RANK_OK(tutti_batch_destroy(batched.batch));
    RANK_CHECK(gpu.download(data, 1) == Numbers{2});

    if (!has_stand_in()) return;
    OnGpu other(1);
    int32_t* far = other.upload(Numbers{1});
    const tutti_options options = gpu.options();
    RANK_FAILS(add_up(me, far, 1, other.options()), TUTTI_INVALID_ARGUMENT, "used device 0 before");
    RANK_FAILS(add_up(me, data, 1, other.options()), TUTTI_INVALID_ARGUMENT,
               "stream is not one of");
    RANK_FAILS(tutti_allreduce(me.comm, data, far, 1, TUTTI_INT32, TUTTI_SUM, &options, nullptr),
               TUTTI_INVALID_ARGUMENT, "devices 0 and 1");
    // The thread's current device is now the other one.
    RANK_OK(add_up(me, data, 1, options));
    RANK_CUDA(cuCtxSetCurrent(gpu.context));
    RANK_CHECK(gpu.download(data, 1) == Numbers{4});
  });
}

TEST_CASE("a thread is refused the stream on which a sibling's call waits for it") {
  const bool is_default = GENERATE(true, false);
  run({.size = 1, .init = false}, [&](Rank&) {
    std::array<tutti_comm*, 2> comms{};
    RANK_OK(tutti_comm_init_all(nullptr, 2, comms.data()));
    OnGpu gpu(0);
    tutti_options options = gpu.options();
    options.stream = is_default ? nullptr : gpu.new_stream();
    RANK_OK(tutti_barrier(comms[0], &options, nullptr));
    RANK_FAILS(tutti_barrier(comms[1], &options, nullptr), TUTTI_INVALID_ARGUMENT,
               "a stream of its own");
    options = gpu.options();
    tutti_work* work = nullptr;
    RANK_OK(tutti_barrier(comms[1], &options, &work));
    RANK_OK(finish(work));
    for (tutti_comm* comm : comms) RANK_OK(tutti_comm_destroy(comm));
  });
}

TEST_CASE("with no device, a call says what is missing") {
  run({.size = 1}, [](Rank& me) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    const tutti_options options{.struct_size = sizeof options, .memory = TUTTI_MEMORY_CUDA};
    RANK_FAILS(tutti_barrier(me.comm, &options, nullptr), TUTTI_UNSUPPORTED, "needs a usable GPU",
               "CUDA_ERROR_NO_DEVICE");
    RANK_OK(barrier(me));
  });
}

TEST_CASE("threads on one GPU read each other's large buffers where they lie") {
  if (!has_stand_in()) return;
  const Arrangement arrangement = GENERATE(threads_together, threads_apart);
  run({.settings = {{"algorithm", "two_shot"}}, .threads = true}, [&](Rank& me) {
    OnGpu gpu(me, arrangement);
    constexpr size_t count = 1 << 20;
    check(me, gpu, {.count = count});
    me.meet("done");
    // Either way the input is read once, and so is the rank's share of the sum if it is lent.
    const size_t read = STAND_IN(bytes_read)(reinterpret_cast<CUdeviceptr>(gpu.pool.data()));
    RANK_CHECK(read == count * (arrangement.one_gpu ? 6 : 4), "{}", read);
  });
}

TEST_CASE("a small call is one launch, and no payload passes through the host") {
  if (!has_stand_in()) return;
  const int size = GENERATE(2, 4);
  run({.size = size}, [](Rank& me) {
    OnGpu gpu(me.rank);
    check(me, gpu, {});
    const size_t before = STAND_IN(launches)();
    check(me, gpu, {.count = 4096});
    RANK_CHECK(STAND_IN(launches)() == before + 1 && STAND_IN(bytes_moved_on_host)() == 0);
  });
}

TEST_CASE("where processes share a GPU, no kernel spins for a rank that is late") {
  if (!has_stand_in()) return;
  const Settings settings =
      GENERATE(Settings(), Settings{{"transports", "shm"}}, Settings{{"survive", "1"}});
  run({.settings = settings}, [](Rank& me) {
    OnGpu gpu(0);
    check(me, gpu, {});
    if (me.rank == 1) me.await("has waited");
    const size_t before = STAND_IN(launches)();
    tutti_work* work = nullptr;
    const GpuTrial trial(gpu, me.comm, {});
    RANK_OK(trial.post(&work));
    if (me.rank == 0) sleep_for(300ms);
    const size_t waiting = STAND_IN(launches)() - before;
    me.signal("has waited");
    RANK_OK(finish(work));
    trial.verify();
    // The launch that may spin is the last of the call's.
    gpu.synchronize();
    if (me.rank == 0) RANK_CHECK(waiting < STAND_IN(launches)() - before);
  });
}

TEST_CASE("the blocks of many ranks and communicators on one GPU are resident together") {
  run({.size = 3, .threads = true}, [](Rank& me) {
    OnGpu gpu(0);
    std::vector<tutti_comm*> parts(3);
    for (tutti_comm*& part : parts) RANK_OK(tutti_comm_split(me.comm, 0, 0, nullptr, &part));
    std::vector<GpuTrial> trials;
    std::vector<CUstream> streams;
    for (tutti_comm* part : parts) {
      RANK_OK(GpuTrial(gpu, part, {}).post());
      gpu.synchronize();
      RANK_OK(barrier(me));
      trials.emplace_back(gpu, part, Call{.count = 200'000});
      streams.push_back(gpu.new_stream());
    }
    gpu.synchronize();
    // Each rank begins with another communicator, so all of them wait at once.
    for (size_t turn = 0; turn < parts.size(); ++turn) {
      const size_t index = (turn + me.rank) % parts.size();
      tutti_options options = gpu.options();
      options.stream = streams[index];
      RANK_OK(trials[index].post(nullptr, options));
      sleep_for(20ms);
    }
    for (CUstream stream : streams) RANK_CUDA(cuStreamSynchronize(stream));
    for (const GpuTrial& trial : trials) trial.verify();
    for (tutti_comm* part : parts) RANK_OK(tutti_comm_destroy(part));
  });
}

TEST_CASE("destroy finishes what is on the stream, and communicators leave no memory behind") {
  run({.settings = {{"cuda_buffer", "64"}}}, [](Rank& me) {
    OnGpu gpu(me.rank);
    for (int round = 0; round < 6; ++round) {
      tutti_comm* part = nullptr;
      RANK_OK(tutti_comm_split(me.comm, 0, 0, nullptr, &part));
      const GpuTrial trial(gpu, part, {.count = 50'000});
      tutti_work* work = nullptr;
      RANK_OK(trial.post(&work));
      RANK_OK(tutti_comm_destroy(part));
      int done = 0;
      RANK_OK(tutti_work_test(work, &done));
      RANK_CHECK(done == 1);
      RANK_OK(finish(work));
      trial.verify();
    }
    // Two allocations may remain: the test's own, and the last communicator's pool if the peer
    // still had it mapped.
    if (has_stand_in()) RANK_CHECK(STAND_IN(allocations)() <= 2, "{}", STAND_IN(allocations)());
  });
}

}  // namespace
}  // namespace tutti::testing
