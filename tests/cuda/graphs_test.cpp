// Calls that are captured in CUDA graphs and replayed.
#include <sys/resource.h>

#include <catch2/catch.hpp>

#include "tests/cuda/on_gpu.hpp"
#include "tests/failures/faults.hpp"

namespace tutti::testing {
namespace {

// Over mapped links, over mapped links on a shared GPU, and through the proxy.
void on_each_link(int size, const std::function<void(Rank&, OnGpu&)>& body,
                  const std::function<void(Job&)>& inject_fault = {}) {
  const std::string link = GENERATE("mapped", "shared", "proxy");
  CAPTURE(link);
  const Settings settings{{"cuda_buffer", "256"},
                          {"transports", link == "proxy" ? "tcp" : "cuda_ipc,shm"}};
  Job job({.size = size, .settings = patient + settings}, [&](Rank& me) {
    OnGpu gpu(link == "shared" ? 0 : me.rank);
    body(me, gpu);
  });
  if (inject_fault) inject_fault(job);
  job.finish();
}

void double_up(const Rank& me, const OnGpu& gpu, int32_t* data, size_t count, CUstream stream) {
  tutti_options options = gpu.options();
  options.stream = stream;
  RANK_OK(tutti_allreduce(me.comm, data, data, count, TUTTI_INT32, TUTTI_SUM, &options, nullptr));
}

// Each sum doubles the value in place, so two calls that ran at once would lose a doubling.
TEST_CASE("replays and plain calls keep their order on any streams, and ranks may differ in that") {
  on_each_link(2, [](Rank& me, OnGpu& gpu) {
    constexpr size_t count = 5000;
    int32_t* data = gpu.upload(std::vector<int32_t>(count, 1));
    gpu.synchronize();
    const std::array streams{gpu.stream, gpu.new_stream(), gpu.new_stream()};
    const Graph graph(gpu.stream, [&] { double_up(me, gpu, data, count, gpu.stream); });
    for (int turn = 0; turn < 20; ++turn) {
      CUstream stream = streams[(turn + turn / 3) % streams.size()];
      (turn + me.rank) % 3 == 0 ? double_up(me, gpu, data, count, stream) : graph.launch(stream);
      if (turn % 7 == 0) RANK_OK(barrier(me));
    }
    for (CUstream stream : streams) RANK_CUDA(cuStreamSynchronize(stream));
    RANK_CHECK(gpu.download(data, count) == std::vector<int32_t>(count, 1 << 20));
  });
}

TEST_CASE("the calls of one capture keep their order on its branches, and their handles are done") {
  on_each_link(2, [](Rank& me, OnGpu& gpu) {
    int32_t* data = gpu.upload(std::vector<int32_t>(100, 1));
    CUstream branch = gpu.new_stream();
    CUevent event = nullptr;
    RANK_CUDA(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    const Graph graph(gpu.stream, [&] {
      RANK_CUDA(cuEventRecord(event, gpu.stream));
      RANK_CUDA(cuStreamWaitEvent(branch, event, 0));
      for (int turn = 0; turn < 4; ++turn)
        double_up(me, gpu, data, 100 - turn, turn % 2 == 0 ? branch : gpu.stream);
      RANK_CUDA(cuEventRecord(event, branch));
      RANK_CUDA(cuStreamWaitEvent(gpu.stream, event, 0));
      const tutti_options options = gpu.options();
      tutti_work* work = nullptr;
      RANK_OK(tutti_barrier(me.comm, &options, &work));
      RANK_OK(finish(work));
    });
    for (int replay = 0; replay < 3; ++replay) graph.launch(gpu.stream);
    RANK_CHECK(gpu.download(data + 96, 4) == std::vector({1 << 12, 1 << 9, 1 << 6, 1 << 3}));
  });
}

TEST_CASE("a replay that differs is named, after more calls than the kernel's log holds") {
  on_each_link(3, [](Rank& me, OnGpu& gpu) {
    int32_t* data = gpu.upload(std::vector<int32_t>(20));
    const Graph common(gpu.stream, [&] {
      for (int turn = 0; turn < 4; ++turn) double_up(me, gpu, data, 1 + turn, gpu.stream);
    });
    const GpuTrial trial(gpu, me.comm, {.count = size_t(me.rank == 2 ? 11 : 10)});
    tutti_options options = gpu.options();
    options.label = "logits";
    const Graph last(gpu.stream, [&] { RANK_OK(trial.post(nullptr, options)); });
    for (int replay = 0; replay < 70; ++replay) common.launch(gpu.stream);
    gpu.synchronize();
    me.meet("replayed");
    last.launch(gpu.stream);
    trial.verify_poisoned();
    RANK_FAILS(tutti_comm_status(me.comm), TUTTI_MISMATCH, "CUDA call 281 differs",
               "rank 2 in allreduce(11 x float32, sum, label \"logits\")");
  });
}

TEST_CASE("a rank that is lost in a replay is named, and later replays only poison") {
  const auto body = [](Rank& me, OnGpu& gpu) {
    const GpuTrial trial(gpu, me.comm, {.count = 30'000});
    const Graph graph(gpu.stream, [&] { RANK_OK(trial.post()); });
    graph.launch(gpu.stream);
    trial.verify();
    // The proxy is asleep by now.
    sleep_for(150ms);
    me.signal("idle");
    if (me.rank == 1) sleep_until_killed();
    for (int replay = 0; replay < 2; ++replay) {
      trial.restore();
      graph.launch(gpu.stream);
      trial.verify_poisoned();
      RANK_BLAMES(tutti_comm_status(me.comm), 1, "CUDA call 2");
    }
  };
  on_each_link(3, body, [](Job& job) {
    job.await("idle", 3);
    job.kill(1);
  });
}

TEST_CASE("destroy waits for replays, and a graph that outlives its communicator only poisons") {
  on_each_link(2, [](Rank& me, OnGpu& gpu) {
    const GpuTrial trial(gpu, me.comm, {.count = 30'000});
    int32_t* message = gpu.upload(std::vector<int32_t>(2, me.rank));
    const Graph graph(gpu.stream, [&] { RANK_OK(trial.post()); });
    const Graph receive(gpu.stream, [&] {
      const tutti_options options = gpu.options();
      RANK_OK(tutti_recv(me.comm, message, 2, TUTTI_INT32, 1 - me.rank, 0, &options, nullptr));
    });
    if (me.rank == 1) sleep_for(50ms);
    graph.launch(gpu.stream);
    RANK_OK(me.destroy());
    trial.verify();
    me.meet("destroyed");
    if (me.rank == 1) return;
    graph.launch(gpu.stream);
    for (int replay = 0; replay < 2; ++replay) receive.launch(gpu.stream);
    trial.verify_poisoned();
    RANK_CHECK(gpu.download(message, 2) == std::vector({-1, -1}));
  });
}

TEST_CASE("sends and receives are replayed, with new data each time") {
  const size_t count = GENERATE(3, 100'000);
  on_each_link(3, [&](Rank& me, OnGpu& gpu) {
    int32_t* data = gpu.upload(std::vector<int32_t>(count, me.rank));
    int32_t* arrived = gpu.upload(std::vector<int32_t>(count, -1));
    const auto pass_on = [&] {
      const tutti_options options = gpu.options();
      RANK_OK(
          tutti_send(me.comm, data, count, TUTTI_INT32, (me.rank + 1) % 3, 5, &options, nullptr));
      RANK_OK(tutti_recv(me.comm, arrived, count, TUTTI_INT32, (me.rank + 2) % 3, 5, &options,
                         nullptr));
      RANK_CUDA(
          cuMemcpyAsync(CUdeviceptr(data), CUdeviceptr(arrived), count * sizeof *data, gpu.stream));
    };
    const Graph graph(gpu.stream, pass_on);
    for (int turn = 0; turn < 7; ++turn) turn == 3 ? pass_on() : graph.launch(gpu.stream);
    RANK_CHECK(gpu.download(data, count) == std::vector<int32_t>(count, (me.rank + 2) % 3));
  });
}

TEST_CASE("the proxy of a graph that is not being replayed sleeps") {
  run({.settings = {{"transports", "tcp"}}}, [](Rank& me) {
    OnGpu gpu(me.rank);
    const GpuTrial trial(gpu, me.comm, {});
    const Graph graph(gpu.stream, [&] { RANK_OK(trial.post()); });
    graph.launch(gpu.stream);
    trial.verify();
    const auto sleeps = [] {
      rusage usage{};
      getrusage(RUSAGE_SELF, &usage);
      return usage.ru_nvcsw;
    };
    sleep_for(1s);
    const long before = sleeps();
    const Timer timer;
    sleep_for(500ms);
    RANK_CHECK(double(sleeps() - before) < 150 * timer.seconds(), "{}", sleeps() - before);
  });
}

}  // namespace
}  // namespace tutti::testing
