// Calls on drivers that are awkward in the ways that the stand-in knows, and from one thread that
// drives many ranks.
#include <catch2/catch.hpp>
#include <deque>

#include "tests/cuda/on_gpu.hpp"
#include "tests/failures/faults.hpp"
#include "tests/transports/outputs.hpp"

namespace tutti::testing {
namespace {

// Where the driver waits for a kernel, set-up gives a mapping up after half of this.
const Settings soon_silent{{"silence", sanitized ? "8" : "3"}, {"cuda_buffer", "512"}};

RankFunction in_mode(const std::string& mode) {
  return [mode](Rank&) { setenv("STAND_IN_MODES", mode.c_str(), 1); };
}

TEST_CASE("every operation is right in each awkward mode of the driver") {
  if (!has_stand_in()) return;
  const std::string mode = GENERATE("waits", "lost_writes", "wrong_reads", "no_peer_access",
                                    "old_driver,late_host_nodes");
  const Arrangement arrangement = GENERATE(from_range(arrangements));
  INFO(mode << ", " << arrangement.name);
  const bool is_unmappable = !arrangement.one_gpu && mode != "waits" && !contains(mode, "old");
  Job job({.size = 3,
           .settings = soon_silent,
           .threads = arrangement.threads,
           .before_init = in_mode(mode)},
          [&](Rank& me) {
            OnGpu gpu(me, arrangement);
            me.meet("allocated");
            check_with_replays(me, gpu, me.comm, every_operation(mode.size(), me.size, 30'000));
            if (mode != "waits") RANK_CHECK((STAND_IN(bytes_moved_on_host)() > 0) == is_unmappable);
          });
  job.finish();
  const size_t warnings = lines_with(job, 1, "goes through the host").size();
  if (is_unmappable) CHECK(warnings == (arrangement.threads ? 3 : 1));
  if (!is_unmappable && (mode != "waits" || !arrangement.threads)) CHECK(warnings == 0);
}

TEST_CASE("one pair that cannot map says so, and the other pairs keep their links") {
  if (!has_stand_in()) return;
  Job job({.size = 4, .settings = {{"algorithm", "two_shot"}}}, [](Rank& me) {
    OnGpu gpu(me.rank);
    if (me.rank == 1) STAND_IN(fail)("cuIpcOpenMemHandle", 0, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    check(me, gpu, {.count = 100'000});
    RANK_CHECK((STAND_IN(bytes_moved_on_host)() > 0) == (me.rank < 2));
  });
  job.finish();
  CHECK_THAT(job.output(1), Catch::Contains("of rank 0") && Catch::Contains("peer access"));
}

TEST_CASE("a first collective does not hang behind a receive, in a driver that waits") {
  if (!has_stand_in()) return;
  run({.settings = soon_silent, .before_init = in_mode("waits")}, [](Rank& me) {
    OnGpu gpu(me.rank);
    int32_t* data = gpu.upload(std::vector<int32_t>{me.rank});
    gpu.synchronize();
    tutti_options aside = gpu.options();
    aside.stream = gpu.new_stream();
    if (me.rank == 0) RANK_OK(tutti_recv(me.comm, data, 1, TUTTI_INT32, 1, 0, &aside, nullptr));
    const GpuTrial trial(gpu, me.comm, {.count = 1000});
    RANK_OK(trial.post());
    trial.verify();
    if (me.rank == 1) RANK_OK(tutti_send(me.comm, data, 1, TUTTI_INT32, 0, 0, &aside, nullptr));
    RANK_CUDA(cuStreamSynchronize(static_cast<CUstream>(aside.stream)));
    RANK_CHECK(gpu.download(data, 1).front() == 1);
  });
}

TEST_CASE("one thread drives many ranks, from their first call on") {
  const std::string mode = GENERATE("", "waits");
  const bool one_gpu = GENERATE(true, false);
  const bool is_captured = GENERATE(false, true);
  const Settings more = GENERATE(Settings(), Settings{{"survive", "1"}});
  if (!mode.empty() && (is_captured || !more.empty() || !has_stand_in())) return;
  CAPTURE(mode, one_gpu, is_captured, more);
  run({.size = 1, .init = false, .before_init = in_mode(mode)}, [&](Rank&) {
    constexpr int size = 4;
    std::array<tutti_comm*, size> comms{};
    RANK_OK(tutti_comm_init_all(make_config(soon_silent + more).get(), size, comms.data()));
    std::deque<OnGpu> gpus;
    std::array<std::vector<GpuTrial>, size> trials;
    std::array<int32_t*, size> messages{};
    for (int rank = 0; rank < size; ++rank) {
      OnGpu& gpu = gpus.emplace_back(one_gpu ? 0 : rank);
      for (const Call& call : every_operation(1, size, 30'000))
        trials[rank].emplace_back(gpu, comms[rank], call);
      messages[rank] = gpu.upload(std::vector<int32_t>(6000, rank));
    }
    // All of a rank's calls are made before the next rank's first.
    std::deque<Graph> graphs;
    for (int rank = 0; rank < size; ++rank) {
      OnGpu& gpu = gpus[rank];
      const auto post = [&] {
        const tutti_options options = gpu.options();
        for (const GpuTrial& trial : trials[rank]) RANK_OK(trial.post());
        RANK_OK(tutti_send(comms[rank], messages[rank], 3000, TUTTI_INT32, (rank + 1) % size, 0,
                           &options, nullptr));
        RANK_OK(tutti_recv(comms[rank], messages[rank] + 3000, 3000, TUTTI_INT32,
                           (rank + size - 1) % size, 0, &options, nullptr));
      };
      RANK_CUDA(cuCtxSetCurrent(gpu.context));
      is_captured ? graphs.emplace_back(gpu.stream, post).launch(gpu.stream) : post();
    }
    for (int rank = 0; rank < size; ++rank) {
      RANK_CUDA(cuCtxSetCurrent(gpus[rank].context));
      for (const GpuTrial& trial : trials[rank]) trial.verify();
      RANK_CHECK(gpus[rank].download(messages[rank] + 3000, 3000) ==
                 std::vector(3000, (rank + size - 1) % size));
    }
    for (tutti_comm* comm : comms) RANK_OK(tutti_comm_destroy(comm));
  });
}

TEST_CASE("without a NIC that reaches the GPU, gpudirect=1 warns and goes through the host") {
  if (!has_stand_in()) return;
  const std::string mode = GENERATE("", "unordered_rdma");
  Job job({.settings = {{"gpudirect", "1"}, {"transports", "tcp"}}, .before_init = in_mode(mode)},
          [](Rank& me) {
            OnGpu gpu(me.rank);
            check(me, gpu, {.count = 500'000});
          });
  job.finish();
  CHECK_THAT(job.output(0),
             Catch::Contains(mode.empty() ? "cannot reach GPU memory" : "does not order"));
}

// tests/rdma/guest.sh runs this on Soft-RoCE, with a stand-in for dma-buf.
TEST_CASE("with gpudirect=1, large payloads go from GPU to GPU through the NIC", "[.gpudirect]") {
  const bool is_on = GENERATE(true, false);
  const Settings settings{{"gpudirect", is_on ? "1" : "0"},
                          {"transports", "verbs"},
                          {"verbs_devices", "rxe0"},
                          {"cuda_buffer", "2048"},
                          {"silence", "inf"}};
  run({.settings = settings, .deadline = 600s}, [&](Rank& me) {
    OnGpu gpu(me.rank);
    check(me, gpu, {});
    const size_t before = STAND_IN(bytes_moved_on_host)();
    check(me, gpu, {.count = 1 << 17, .dtype = TUTTI_INT32});
    RANK_CHECK((STAND_IN(bytes_moved_on_host)() == before) == is_on);
  });
}

}  // namespace
}  // namespace tutti::testing
