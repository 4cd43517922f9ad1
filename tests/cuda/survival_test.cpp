// Communicators with survive=1, on CUDA memory.
#include <catch2/catch.hpp>

#include "tests/cuda/on_gpu.hpp"
#include "tests/support/dice.hpp"
#include "tests/survival/survivors.hpp"

namespace tutti::testing {
namespace {

const Settings surviving_on_gpus = surviving + patient + Settings{{"cuda_buffer", "256"}};

// Makes a call, plain or from a graph, and checks it against the mask that the kernel has written.
Mask take_part_on_gpu(const Rank& me, OnGpu& gpu, const Call& call, bool in_place = false,
                      bool is_replayed = false) {
  me.note(describe(call, {.in_place = in_place}));
  gpu.reuse_pool();
  const GpuTrial trial(gpu, me.comm, call, {.in_place = in_place});
  tutti_options options = gpu.options();
  options.active = gpu.upload(Mask(me.size, 7));
  tutti_work* work = nullptr;
  const auto post = [&] { RANK_OK(trial.post(&work, options)); };
  is_replayed ? Graph(gpu.stream, post).launch(gpu.stream) : post();
  const Mask mask = gpu.download(options.active, me.size);
  RANK_OK(tutti_work_wait(work));
  Mask on_host(me.size);
  RANK_OK(tutti_work_active(work, on_host.data()));
  RANK_OK(finish(work));
  RANK_MASK(on_host, mask);
  RANK_MASK(active_in(me.comm), mask);
  trial.verify(mask);
  return mask;
}

TEST_CASE("survivors of a kill get the same result and the same mask") {
  const uint64_t first = from_environment("CUDA_SEED", 1);
  const uint64_t seed = GENERATE_COPY(range(first, first + from_environment("CUDA_SEEDS", 6)));
  INFO("CUDA_SEED=" << seed);
  constexpr int size = 4;
  const int victim = 1 + int(seed % 3);
  const Settings links{{"transports", seed % 3 == 0 ? "tcp" : "cuda_ipc,shm"},
                       {"algorithm", seed % 2 == 0 ? "ring" : "auto"}};
  Job job({.size = size, .settings = surviving_on_gpus + links}, [&](Rank& me) {
    OnGpu gpu(seed % 3 == 1 ? 0 : me.rank);
    me.signal("under way");
    std::string masks;
    for (uint64_t round = 0, rounds_without = 0; rounds_without < 2; ++round) {
      for (Call call : every_operation(seed * 100 + round, size, 20'000)) {
        call.root = 0;
        const Mask mask =
            take_part_on_gpu(me, gpu, call, call.seed % 2 == 0, (call.seed + me.rank) % 3 == 0);
        masks += char('0' + mask[victim]);
        // Calls on host memory go on beside them.
        if (call.seed % 5 == 0) take_part(me);
      }
      rounds_without += masks.back() == '0' ? 1 : 0;
    }
    me.signal(fmt::format("masks {}", me.rank), std::to_string(std::hash<std::string>()(masks)));
  });
  job.await("under way", size);
  sleep_for(std::chrono::milliseconds(Dice(seed).below(150)));
  job.kill(victim);
  for (int rank = 1; rank < size; ++rank) {
    if (rank != victim) CHECK(job.await(fmt::format("masks {}", rank)) == job.await("masks 0"));
  }
  job.finish();
}

// A block that has carried out an order may yield while another has yet to.
TEST_CASE("processes that share a GPU and survive resume each block where it was") {
  run({.size = 3, .settings = surviving_on_gpus + Settings{{"algorithm", "ring"}}}, [](Rank& me) {
    OnGpu gpu(0);
    for (uint64_t seed = 0; seed < 20; ++seed)
      take_part_on_gpu(me, gpu, {.count = 1100 + 400 * seed, .seed = seed});
  });
}

TEST_CASE("a graph that was captured before a loss goes on after it") {
  run({.size = 3, .settings = surviving_on_gpus}, [](Rank& me) {
    OnGpu gpu(me.rank);
    const GpuTrial trial(gpu, me.comm, {.count = 50'000, .op = TUTTI_AVG}, {.in_place = true});
    tutti_options options = gpu.options();
    options.active = gpu.upload(Mask(3));
    const Graph graph(gpu.stream, [&] { RANK_OK(trial.post(nullptr, options)); });
    for (const Mask& mask : {Mask{1, 1, 1}, Mask{0, 1, 1}, Mask{0, 0, 1}}) {
      if (mask[me.rank] == 0) return;
      graph.launch(gpu.stream);
      RANK_MASK(gpu.download(options.active, 3), mask);
      trial.verify(mask);
      trial.restore();
    }
  });
}

TEST_CASE("a rank that is lost before the first call on CUDA memory is left out") {
  run({.size = 3, .settings = surviving_on_gpus}, [](Rank& me) {
    if (me.rank == 0) _exit(0);
    OnGpu gpu(me.rank);
    RANK_MASK(take_part_on_gpu(me, gpu, {.count = 9000}), all_but(3, {0}));
  });
}

TEST_CASE("a call whose root is lost fails alone, and so does a message from a lost rank") {
  run({.size = 3, .settings = surviving_on_gpus}, [](Rank& me) {
    OnGpu gpu(me.rank);
    take_part_on_gpu(me, gpu, {});
    me.meet("begun");
    if (me.rank == 0) _exit(0);
    const GpuTrial trial(gpu, me.comm, {.operation = Operation::broadcast, .count = 100});
    tutti_work* work = nullptr;
    RANK_OK(trial.post(&work));
    RANK_FAILS(finish(work), TUTTI_PEER_LOST, "is the root of CUDA call");
    trial.verify_poisoned();

    const tutti_options options = gpu.options();
    int32_t* data = gpu.upload(Mask(2));
    RANK_OK(tutti_recv(me.comm, data, 2, TUTTI_INT32, 0, 0, &options, nullptr));
    RANK_CHECK(gpu.download(data, 2) == Mask(2, -1));
    RANK_MASK(take_part_on_gpu(me, gpu, {.count = 9000}), all_but(3, {0}));
    RANK_FAILS(me.destroy(), TUTTI_PEER_LOST, "rank 0 ");
  });
}

TEST_CASE("a rank that is stopped in a call is left out, and poisons its output when it resumes") {
  Job job({.size = 3, .settings = surviving + Settings{{"silence", short_setting}}}, [](Rank& me) {
    OnGpu gpu(me.rank);
    take_part_on_gpu(me, gpu, {});
    me.meet("begun");
    if (me.rank != 2) {
      me.await("posted");
      sleep_for(20ms);
      RANK_MASK(take_part_on_gpu(me, gpu, {.count = 9000}), all_but(3, {2}));
      me.signal("gone on");
      me.await("resumed");
      return RANK_MASK(take_part_on_gpu(me, gpu, {.count = 9001}), all_but(3, {2}));
    }
    const GpuTrial trial(gpu, me.comm, {.count = 9000});
    RANK_OK(trial.post());
    me.signal("posted");
    raise(SIGSTOP);
    trial.verify_poisoned();
    RANK_FAILS(tutti_comm_status(me.comm), TUTTI_PEER_LOST, "fenced");
    me.signal("resumed");
  });
  job.await_stop(2);
  job.await("gone on", 2);
  job.resume(2);
  job.finish();
}

TEST_CASE("a replacement takes part in calls on CUDA memory, also in old graphs") {
  Job job({.size = 3, .settings = surviving_on_gpus}, [](Rank& me) {
    OnGpu gpu(me.rank);
    OnGpu captured(me.rank, 1 << 20);
    const GpuTrial trial(captured, me.comm, {.count = 20'000});
    std::optional<Graph> graph;
    if (!me.settings.contains("rejoin")) {
      graph.emplace(captured.stream, [&] { RANK_OK(trial.post()); });
      take_part_on_gpu(me, gpu, {.count = 9000});
      std::array<char, TUTTI_TICKET_SIZE> ticket{};
      RANK_OK(tutti_comm_ticket(me.comm, ticket.data(), ticket.size()));
      me.signal(fmt::format("ticket {}", me.rank), ticket.data());
      me.meet("begun");
      if (me.rank == 1) _exit(0);
      RANK_MASK(take_part_on_gpu(me, gpu, {.count = 9000}), all_but(3, {1}));
    }
    RANK_MASK(admit_somebody(me), Mask({0, 1, 0}));
    graph ? graph->launch(captured.stream) : RANK_OK(trial.post());
    trial.verify();
    for (const Call& call : every_operation(5, 3, 20'000)) {
      RANK_MASK(take_part_on_gpu(me, gpu, call), Mask(3, 1));
      take_part(me);
    }
  });
  CHECK(job.wait(1) == 0);
  job.replace(1, {{"rejoin", "1"}, {"ticket", job.await("ticket 0")}});
  job.finish();
}

TEST_CASE("without survive=1 the mask has all ranks") {
  run({}, [](Rank& me) {
    OnGpu gpu(me.rank);
    RANK_MASK(take_part_on_gpu(me, gpu, {.operation = Operation::barrier}), Mask(2, 1));
  });
}

}  // namespace
}  // namespace tutti::testing
