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

TEST_CASE("a batch on a device sends first, so a ring needs no order") {
  const Arrangement arrangement = GENERATE(processes_together, threads_apart);
  run({.size = 3, .threads = arrangement.threads}, [&](Rank& me) {
    OnGpu gpu(me, arrangement);
    const int left = (me.rank + 2) % 3;
    const int right = (me.rank + 1) % 3;
    tutti_options options = gpu.options();
    RANK_OK(tutti_batch_create(me.comm, &options.batch));
    for (const size_t count : {100'000, 0, 3}) {
      int32_t* in = gpu.upload(Numbers(count, me.rank));
      int32_t* out = gpu.upload(Numbers(count, -1));
      int32_t* sum = gpu.upload(Numbers{me.rank});
      RANK_OK(tutti_recv(me.comm, out, count, TUTTI_INT32, left, 7, &options, nullptr));
      RANK_OK(add_up(me, sum, 1, options));
      RANK_OK(tutti_send(me.comm, in, count, TUTTI_INT32, right, 7, &options, nullptr));
      RANK_OK(tutti_batch_post(options.batch, nullptr));
      RANK_CHECK(gpu.download(out, count) == Numbers(count, left));
      RANK_CHECK(gpu.download(sum, 1) == Numbers{3});
    }
    RANK_OK(tutti_batch_destroy(options.batch));
  });
}

TEST_CASE("a message passes between a device and a host, and one that differs fails alone") {
  run({}, [](Rank& me) {
    Numbers numbers{4, 5, 6};
    if (me.rank == 1) {
      RANK_OK(tutti_send(me.comm, numbers.data(), 2, TUTTI_INT32, 0, 0, nullptr, nullptr));
      RANK_OK(tutti_send(me.comm, numbers.data(), 3, TUTTI_INT32, 0, 0, nullptr, nullptr));
      RANK_OK(tutti_recv(me.comm, numbers.data(), 2, TUTTI_INT32, 0, 0, nullptr, nullptr));
      RANK_CHECK(numbers == Numbers({5, 6, 6}));
      return;
    }
    OnGpu gpu(0);
    const tutti_options options = gpu.options();
    int32_t* data = gpu.upload(Numbers(3));
    tutti_work* work = nullptr;
    RANK_OK(tutti_recv(me.comm, data, 3, TUTTI_INT32, 1, 0, &options, &work));
    RANK_FAILS(finish(work), TUTTI_MISMATCH, "the message is dropped");
    RANK_OK(tutti_recv(me.comm, data, 3, TUTTI_INT32, 1, 0, &options, nullptr));
    RANK_OK(tutti_send(me.comm, data + 1, 2, TUTTI_INT32, 1, 0, &options, nullptr));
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

    CUgraph graph = nullptr;
    RANK_CUDA(cuStreamBeginCapture(gpu.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    RANK_FAILS(add_up(me, data, 1, gpu.options()), TUTTI_UNSUPPORTED, "CUDA graph");
    RANK_CUDA(cuStreamEndCapture(gpu.stream, &graph));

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

TEST_CASE("threads on one GPU are refused the default stream, on which they would hang") {
  run({.threads = true}, [](Rank& me) {
    OnGpu gpu(0);
    tutti_options options = gpu.options();
    options.stream = nullptr;
    RANK_FAILS(tutti_barrier(me.comm, &options, nullptr), TUTTI_INVALID_ARGUMENT,
               "a stream of its own");
    check(me, gpu, {.count = 100});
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

TEST_CASE("peers read a buffer directly only while it is registered") {
  if (!has_stand_in()) return;
  const Arrangement arrangement = GENERATE(processes_apart, threads_apart);
  run({.settings = {{"cuda_buffer", "64"}}, .threads = arrangement.threads}, [&](Rank& me) {
    OnGpu gpu(me, arrangement);
    const auto pool = reinterpret_cast<CUdeviceptr>(gpu.pool.data());
    // Whether, on every rank, peers read a whole buffer's worth of the pool directly: half from the
    // input, and half from the output.
    const auto is_lent = [&] {
      const size_t before = STAND_IN(bytes_read)(pool);
      check(me, gpu, {.count = 80'000});
      uint8_t lent = STAND_IN(bytes_read)(pool) - before == 80'000 * sizeof(float);
      RANK_OK(tutti_allreduce(me.comm, &lent, &lent, 1, TUTTI_BOOL, TUTTI_BAND, nullptr, nullptr));
      return lent != 0;
    };
    RANK_CHECK(!is_lent());
    RANK_OK(tutti_mem_register(gpu.pool.data(), gpu.pool.size(), TUTTI_MEMORY_CUDA));
    // The peer maps it in the background.
    while (!is_lent()) continue;
    RANK_OK(tutti_mem_deregister(gpu.pool.data()));
    RANK_CHECK(!is_lent());
    RANK_CUDA(cuMemFree(pool));
  });
}

TEST_CASE("ranks that cannot map each other say so, and go through the host") {
  if (!has_stand_in()) return;
  Job job({}, [](Rank& me) {
    OnGpu gpu(me.rank);
    if (me.rank == 1) STAND_IN(fail)("cuIpcOpenMemHandle", 0, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    check(me, gpu, {.count = 10'000});
  });
  job.finish();
  CHECK_THAT(job.output(1), Catch::Contains("through the host") && Catch::Contains("peer access"));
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
    // Two allocations may remain: the pool, and the last communicator's staging memory if the peer
    // still had it mapped.
    if (has_stand_in()) RANK_CHECK(STAND_IN(allocations)() <= 2, "{}", STAND_IN(allocations)());
  });
}

}  // namespace
}  // namespace tutti::testing
