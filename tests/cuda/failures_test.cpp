// Failures of calls on CUDA memory. The stream must never hang, and the handle and the communicator
// must report the cause.
#include <catch2/catch.hpp>

#include "tests/cuda/on_gpu.hpp"
#include "tests/failures/faults.hpp"

namespace tutti::testing {
namespace {

// The ways in which a call waits: in a kernel that spins; in a stream whose kernel has yielded; and
// for the proxy, on one host without cuda_ipc or on two hosts with it.
enum class Waiting : uint8_t { kernel, yield, host, hosts };

// Runs four ranks for each way of waiting. Each rank has made one call on its GPU when `body`
// begins.
void with_each_wait(const Settings& settings, const std::function<void(Rank&, OnGpu&)>& body,
                    const std::function<void(Job&)>& inject_fault = {}) {
  const Waiting waiting = GENERATE(Waiting::kernel, Waiting::yield, Waiting::host, Waiting::hosts);
  CAPTURE(waiting);
  JobOptions options{.size = 4, .settings = settings + Settings{{"cuda_buffer", "256"}}};
  std::optional<Hosts> hosts;
  if (waiting == Waiting::host) options.settings["transports"] = "tcp";
  if (waiting == Waiting::hosts) {
    if (!Hosts::available()) return;
    options = across(hosts.emplace(2), 2, 4, options.settings);
  }
  Job job(options, [&](Rank& me) {
    OnGpu gpu(waiting == Waiting::yield ? 0 : me.rank);
    check(me, gpu, {});
    me.meet("begun");
    body(me, gpu);
  });
  if (inject_fault) inject_fault(job);
  job.finish();
}

// Posts a call that cannot succeed, and one more behind it. The stream must drain by itself.
void check_fails(Rank& me, OnGpu& gpu, const Call& call, tutti_status status,
                 std::initializer_list<std::string_view> phrases) {
  const GpuTrial trial(gpu, me.comm, call);
  tutti_work* work = nullptr;
  const tutti_status posted = trial.post(&work);
  const tutti_status later = trial.post();
  RANK_CHECK(later == TUTTI_OK || later == status, "{}", tutti_last_error());
  me.signal("posted");
  posted == TUTTI_OK ? trial.verify_poisoned() : trial.verify_surroundings();
  const CheckSite site{__FILE__, __LINE__, "the call"};
  check_status(site, posted == TUTTI_OK ? finish(work) : posted, status, phrases);
  check_status(site, tutti_comm_status(me.comm), status, phrases);
  RANK_FAILS(trial.post(), status, "failed earlier");
  RANK_OK(me.destroy());
}

TEST_CASE("a rank that is killed is named, and the streams go on") {
  const auto body = [](Rank& me, OnGpu& gpu) {
    if (me.rank == 2) sleep_until_killed();
    check_fails(me, gpu, {.count = 100'000}, TUTTI_PEER_LOST, {"rank 2 ", "is lost"});
  };
  with_each_wait(patient, body, [](Job& job) {
    job.await("posted", 3);
    job.kill(2);
  });
}

TEST_CASE("a kill in the middle of calls gives no wrong result") {
  const auto body = [](Rank& me, OnGpu& gpu) {
    tutti_status status = TUTTI_OK;
    for (uint64_t round = 0; status == TUTTI_OK; ++round) {
      gpu.reuse_pool();
      const GpuTrial trial(gpu, me.comm, {.count = 30'000, .seed = round});
      tutti_work* work = nullptr;
      status = trial.post(&work);
      if (status == TUTTI_OK) status = finish(work);
      status == TUTTI_OK ? trial.verify() : trial.verify_surroundings();
      if (round == 3) me.signal("under way");
    }
    RANK_FAILS(status, TUTTI_PEER_LOST, "rank 1 ");
  };
  with_each_wait(patient, body, [](Job& job) {
    job.await("under way", 4);
    job.kill(1);
  });
}

TEST_CASE("calls that differ on a GPU are shown in the error") {
  const Call different = GENERATE(Call{.count = 999}, Call{.count = 100'000},
                                  Call{.operation = Operation::allgather, .count = 1000});
  with_each_wait(patient, [&](Rank& me, OnGpu& gpu) {
    check_fails(me, gpu, me.rank == 3 ? different : Call{.count = 1000}, TUTTI_MISMATCH,
                {"differs: rank", "allreduce(1000 x float32, sum)", "rank 3 in all"});
  });
}

TEST_CASE("once the stream has drained, the status tells whether its calls went well") {
  run({.settings = patient}, [](Rank& me) {
    OnGpu gpu(me.rank);
    check(me, gpu, {});
    const GpuTrial trial(gpu, me.comm, {.count = size_t(10 + me.rank)});
    me.meet("begun");
    RANK_OK(trial.post());
    gpu.synchronize();
    RANK_FAILS(tutti_comm_status(me.comm), TUTTI_MISMATCH, "differs");
  });
}

TEST_CASE("a failed call poisons its outputs, but not what a rank only passes to itself") {
  const bool in_place = GENERATE(false, true);
  run({.size = 3, .settings = patient}, [&](Rank& me) {
    OnGpu gpu(me.rank);
    check(me, gpu, {});
    me.meet("begun");
    if (me.rank == 2) {
      me.await("posted", 2);
      return RANK_OK(tutti_comm_abort(me.comm, "enough"));
    }
    std::vector<GpuTrial> trials;
    for (const Operation operation : all_operations) {
      trials.emplace_back(gpu, me.comm, Call{.operation = operation, .count = 301},
                          Placement{.in_place = in_place});
    }
    for (const GpuTrial& trial : trials) RANK_OK(trial.post());
    me.signal("posted");
    for (const GpuTrial& trial : trials) trial.verify_poisoned();
    RANK_FAILS(tutti_comm_status(me.comm), TUTTI_ABORTED, "enough");
  });
}

TEST_CASE("a borrower fails if its lender has, even though the message has come") {
  run({.settings = patient, .threads = true}, [](Rank& me) {
    OnGpu gpu(0);
    check(me, gpu, {});
    me.meet("begun");
    std::optional<Gate> gate;
    if (me.rank == 1) gate.emplace(gpu.stream);
    me.meet("gated");
    const GpuTrial trial(gpu, me.comm, {.operation = Operation::broadcast, .count = 1 << 20});
    RANK_OK(trial.post());
    me.meet("posted");
    if (me.rank == 0) {
      sleep_for(50ms);
      RANK_OK(tutti_comm_abort(me.comm, "enough"));
      gpu.synchronize();
      RANK_CUDA(cuMemsetD8Async(CUdeviceptr(gpu.pool.data()), 0, 5 << 20, gpu.stream));
      gpu.synchronize();
    }
    me.meet("changed");
    if (gate) gate->open(), trial.verify_poisoned();
    RANK_FAILS(tutti_comm_status(me.comm), TUTTI_ABORTED, "enough");
  });
}

TEST_CASE("a communicator whose CUDA call has failed can be shrunk") {
  const auto body = [](Rank& me, OnGpu& gpu) {
    tutti_comm* part = nullptr;
    if (me.rank == 2) {
      me.signal("idle");
      sleep_until_killed();
    }
    const GpuTrial doomed(gpu, me.comm, {});
    RANK_OK(doomed.post());
    me.signal("idle");
    gpu.synchronize();
    RANK_FAILS(tutti_comm_status(me.comm), TUTTI_PEER_LOST, "rank 2 ");
    RANK_OK(tutti_comm_shrink(me.comm, nullptr, &part));
    RANK_CHECK(tutti_comm_size(part) == 3);
    const GpuTrial trial(gpu, part, {.count = 5000});
    RANK_OK(trial.post());
    trial.verify();
    RANK_OK(tutti_comm_destroy(part));
  };
  with_each_wait(patient, body, [](Job& job) {
    job.await("idle", 4);
    job.kill(2);
  });
}

TEST_CASE("a call on a device differs from the same one on the host") {
  const bool is_first = GENERATE(true, false);
  run({.settings = patient}, [&](Rank& me) {
    OnGpu gpu(me.rank);
    if (!is_first) check(me, gpu, {});
    if (me.rank == 0) return check_fails(me, gpu, {}, TUTTI_MISMATCH, {"differs"});
    RANK_FAILS(attempt(me, {}), TUTTI_MISMATCH, "differs");
  });
}

TEST_CASE("a call on the host is not taken for a peer's later one, after its call on a device") {
  run({.settings = patient}, [](Rank& me) {
    OnGpu gpu(me.rank);
    check(me, gpu, {});
    const Call call{.operation = Operation::broadcast};
    if (me.rank == 1) return RANK_FAILS(attempt(me, call), TUTTI_MISMATCH, "took host memory");
    // Neither of the root's calls needs its peer.
    const GpuTrial trial(gpu, me.comm, call);
    if (trial.post() == TUTTI_OK) attempt(me, call);
    RANK_FAILS(barrier(me), TUTTI_MISMATCH, "took host memory");
  });
}

TEST_CASE("the two ends of a block on a device compare their counts") {
  run({.settings = patient}, [](Rank& me) {
    OnGpu gpu(me.rank);
    const tutti_options options = gpu.options();
    const std::array<void*, 2> outs{gpu.pool.data() + 1024, gpu.pool.data() + 2048};
    const std::array<size_t, 2> counts{10, 9};
    tutti_work* work = nullptr;
    RANK_OK(tutti_gatherv(me.comm, gpu.pool.data(), 10, outs.data(), counts.data(), TUTTI_INT8, 0,
                          &options, &work));
    // Rank 1 needs nothing from the root, and so may learn of it only later.
    const tutti_status status = finish(work);
    RANK_FAILS(status == TUTTI_OK && me.rank == 1 ? barrier(me) : status, TUTTI_MISMATCH,
               "rank 1 sends 10 elements to rank 0, which expects 9");
  });
}

TEST_CASE("an abort releases the streams") {
  with_each_wait(patient, [](Rank& me, OnGpu& gpu) {
    if (me.rank != 1) return check_fails(me, gpu, {.count = 100'000}, TUTTI_ABORTED, {"enough"});
    me.await("posted", 3);
    RANK_OK(tutti_comm_abort(me.comm, "enough"));
  });
}

TEST_CASE("an abort releases threads on one GPU, and a stream that waits for a message") {
  run({.size = 3, .settings = patient, .threads = true}, [](Rank& me) {
    OnGpu gpu(0);
    check(me, gpu, {});
    const tutti_options options = gpu.options();
    if (me.rank == 1)
      RANK_OK(tutti_recv(me.comm, gpu.pool.data(), 9, TUTTI_INT8, 2, 0, &options, nullptr));
    me.meet("begun");
    if (me.rank == 0) return check_fails(me, gpu, {}, TUTTI_ABORTED, {"enough"});
    if (me.rank == 2) {
      me.await("posted");
      RANK_OK(tutti_comm_abort(me.comm, "enough"));
    }
    gpu.synchronize();
    RANK_FAILS(tutti_comm_status(me.comm), TUTTI_ABORTED, "enough");
  });
}

TEST_CASE("a rank that is stopped is named to a stream that waits") {
  Job job({.settings = {{"silence", short_setting}}}, [](Rank& me) {
    OnGpu gpu(0);
    check(me, gpu, {});
    me.meet("begun");
    if (me.rank == 1) raise(SIGSTOP);
    check_fails(me, gpu, {}, TUTTI_PEER_LOST, {"rank 1 ", "silent"});
  });
  CHECK(job.wait(0) == 0);
  job.kill(1);
  job.finish();
}

TEST_CASE("a timeout tells a rank that is late from a stream that is") {
  const bool posts = GENERATE(false, true);
  run({.settings = patient}, [&](Rank& me) {
    OnGpu gpu(me.rank);
    check(me, gpu, {});
    tutti_options options = gpu.options();
    if (me.rank == 1) {
      const Gate gate(gpu.stream);
      if (posts) RANK_OK(tutti_barrier(me.comm, &options, nullptr));
      RANK_OK(tutti_comm_status(me.comm));
      me.meet("ready");
      me.await("timed out");
      gate.open();
      gpu.synchronize();
      return RANK_FAILS(tutti_comm_status(me.comm), TUTTI_TIMEOUT);
    }
    me.meet("ready");
    options.timeout = 0.3;
    tutti_work* work = nullptr;
    RANK_OK(tutti_barrier(me.comm, &options, &work));
    RANK_FAILS(finish(work), TUTTI_TIMEOUT, "rank 1 ",
               posts ? "its stream has not reached it" : "has not arrived");
    me.signal("timed out");
  });
}

TEST_CASE("an error of CUDA's reaches every rank, with its text") {
  if (!has_stand_in()) return;
  with_each_wait(patient, [](Rank& me, OnGpu& gpu) {
    if (me.rank == 1) STAND_IN(fail)("cuLaunchKernel", 1, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    // Rank 1's first launch succeeds, so with all ranks in it, the call could succeed too.
    if (me.rank == 0) me.await("posted", 3);
    check_fails(me, gpu, {.count = 100'000}, TUTTI_SYSTEM_ERROR,
                {"rank 1 ", "cuLaunchKernel gave CUDA_ERROR_LAUNCH_OUT_OF", "too many resources"});
  });
}

TEST_CASE("a kernel's fault ends the calls of every rank") {
  if (!has_stand_in()) return;
  run({.settings = patient}, [](Rank& me) {
    OnGpu gpu(me.rank);
    const tutti_options options = gpu.options();
    std::byte* data = me.rank == 0 ? gpu.pool.data() : &gpu.pool.back() - 99;
    tutti_work* work = nullptr;
    const tutti_status posted =
        tutti_allreduce(me.comm, data, data, 1000, TUTTI_INT8, TUTTI_SUM, &options, &work);
    RANK_FAILS(posted == TUTTI_OK ? finish(work) : posted, TUTTI_SYSTEM_ERROR, "rank 1 ",
               "illegal memory access");
  });
}

}  // namespace
}  // namespace tutti::testing
