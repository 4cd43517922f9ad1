// Fused calls in CUDA memory.
#include <bit>
#include <catch2/catch.hpp>
#include <thread>

#include "tests/cuda/on_gpu.hpp"
#include "tests/fused/sample.hpp"

namespace tutti::testing {
namespace {

// With a `shift` of 4 bytes, no buffer is aligned as cuBLASLt needs.
class GpuBufferSpace : public BufferSpace {
 public:
  explicit GpuBufferSpace(OnGpu& gpu, size_t shift = 0) : gpu_(gpu), shift_(shift) {}

  tutti_options options() override { return gpu_.options(); }

  void* put(const Bytes& bytes) override {
    if (bytes.empty()) return nullptr;
    Bytes guarded(guard_bytes + shift_ + bytes.size() + guard_bytes, guard);
    std::ranges::copy(bytes, &guarded[guard_bytes + shift_]);
    return gpu_.upload(guarded) + guard_bytes + shift_;
  }

  Bytes get(const void* data, size_t size) override {
    gpu_.synchronize();
    if (size == 0) return {};
    const Bytes all =
        gpu_.download(static_cast<const std::byte*>(data) - guard_bytes, size + 2 * guard_bytes);
    RANK_CHECK(holds(std::span(all).first(guard_bytes), {guard}));
    RANK_CHECK(holds(std::span(all).last(guard_bytes), {guard}));
    return {all.begin() + guard_bytes, all.end() - guard_bytes};
  }

  void clear() override { gpu_.reuse_pool(); }

 private:
  static constexpr size_t guard_bytes = 64;
  static constexpr std::byte guard{0xff};

  OnGpu& gpu_;
  size_t shift_;
};

// A square call whose matrices hold one value, on two ranks.
struct UniformCall {
  UniformCall(OnGpu& on, size_t length, float value)
      : gpu(on), options(on.options()), in(on.upload(std::vector(length * length, value))) {
    call = {.struct_size = sizeof call,
            .m = length,
            .k = length,
            .n = length,
            .a = in,
            .b = in,
            .out = gpu.upload(std::vector<float>(length * length / 2)),
            .dtype = TUTTI_FLOAT32,
            .out_dtype = TUTTI_FLOAT32,
            .tiles = 4};
  }
  tutti_status run_on(const FusedPointer& fused) const {
    return tutti_matmul_reduce_scatter(fused.get(), &call, &options);
  }
  void set_input(float value) const {
    RANK_CUDA(cuMemsetD32Async(reinterpret_cast<CUdeviceptr>(in), std::bit_cast<uint32_t>(value),
                               call.m * call.k, static_cast<CUstream>(options.stream)));
  }
  [[nodiscard]] bool gave(float value) const {
    const size_t count = call.m * call.n / 2;
    return gpu.download(static_cast<const float*>(call.out), count) == std::vector(count, value);
  }

  OnGpu& gpu;
  tutti_options options;
  const float* in;
  tutti_matmul call;
};

// What `body` puts on the stream, as a graph that can be launched.
class Replay {
 public:
  Replay(CUstream stream, const auto& body) {
    CUgraph graph = nullptr;
    RANK_CUDA(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    body();
    RANK_CUDA(cuStreamEndCapture(stream, &graph));
    RANK_CUDA(cuGraphInstantiate(&executable_, graph, 0));
    RANK_CUDA(cuGraphDestroy(graph));
  }
  Replay(const Replay&) = delete;
  ~Replay() { cuGraphExecDestroy(executable_); }

  void launch(CUstream stream) const { RANK_CUDA(cuGraphLaunch(executable_, stream)); }

 private:
  CUgraphExec executable_ = nullptr;
};

}  // namespace

TEST_CASE("eight GPUs multiply float16, and int8 with scales") {
  const Sample floats = within_a_twentieth({128, 512, 256, TUTTI_FLOAT16, TUTTI_FLOAT16});
  const Sample bytes = within_a_twentieth({.m = 128,
                                           .k = 512,
                                           .n = 256,
                                           .dtype = TUTTI_INT8,
                                           .out_dtype = TUTTI_BFLOAT16,
                                           .int8_limit = 10,
                                           .row_scale = true,
                                           .column_scale = true});
  run({.size = 8}, [&](Rank& me) {
    OnGpu gpu(me.rank);
    const FusedPointer fused = make_fused(me);
    for (const Sample* sample : {&floats, &bytes}) {
      check_sample(me, fused.get(), *sample, {TUTTI_FUSED_DIRECT, 0, 0, true}, GpuBufferSpace(gpu));
      check_sample(me, fused.get(), *sample, {TUTTI_FUSED_HOST, 4, 0, true}, GpuBufferSpace(gpu));
    }
  });
}

TEST_CASE("random calls on GPUs give the reference's result") {
  struct Scenario {
    int size;
    Arrangement arrangement;
    Settings settings;
  };
  Dice dice(from_environment("SEED", 1));
  for (const Scenario& scenario :
       {Scenario{1, processes_apart}, Scenario{3, processes_apart}, Scenario{2, processes_together},
        Scenario{3, processes_apart, {{"transports", "tcp"}}}, Scenario{4, threads_apart},
        Scenario{2, threads_together}}) {
    CAPTURE(scenario.size, scenario.arrangement.name);
    std::vector<std::pair<Sample, CallVariant>> calls;
    for (int call = 0; call < 40; ++call) {
      Sample sample(random_spec(dice), scenario.size, dice.below(1000));
      CallVariant variant = random_variant(dice);
      // Freeing weights waits for the whole device.
      if (scenario.arrangement.threads && scenario.arrangement.one_gpu) variant.prepared = false;
      calls.emplace_back(std::move(sample), variant);
    }
    calls.emplace_back(extreme_sample(7, 5003, 19, scenario.size, -128, 127), CallVariant{});
    calls.emplace_back(extreme_sample(7, 5008, 8, scenario.size, -128, -128), CallVariant{});
    calls.emplace_back(Sample({4099, 3, 2}, scenario.size, 1), CallVariant{.tiles = 1});
    run({.size = scenario.size,
         .settings = scenario.settings,
         .threads = scenario.arrangement.threads},
        [&](Rank& me) {
          OnGpu gpu(me, scenario.arrangement);
          const FusedPointer fused = make_fused(me);
          for (size_t index = 0; const auto& [sample, variant] : calls) {
            check_sample(me, fused.get(), sample, variant,
                         GpuBufferSpace(gpu, ++index % 3 == 0 ? 4 : 0));
          }
          RANK_OK(tutti_fused_status(fused.get()));
        });
  }
}

TEST_CASE("a fused call keeps its place on the stream, whichever streams came before") {
  run({}, [](Rank& me) {
    OnGpu gpu(me.rank);
    const FusedPointer fused = make_fused(me);
    UniformCall first(gpu, 16, 1), second(gpu, 16, 3);
    const float* twos = gpu.upload(std::vector(16 * 16, 2.0F));
    RANK_OK(first.run_on(fused));
    RANK_CHECK(first.gave(2 * 16));

    // These return while their stream stands still, and read what comes before them on it.
    CUstream other = gpu.new_stream();
    const Gate gate(gpu.stream);
    RANK_CUDA(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(first.in),
                            reinterpret_cast<CUdeviceptr>(twos), 16 * 16 * sizeof *twos,
                            gpu.stream));
    tutti_weights* weights = nullptr;
    RANK_OK(tutti_weights_create(&first.call, &first.options, &weights));
    second.call.b = nullptr;
    second.call.weights = weights;
    second.options.stream = other;
    RANK_OK(second.run_on(fused));
    RANK_OK(first.run_on(fused));
    me.meet("posted");
    RANK_CHECK(cuStreamQuery(other) == CUDA_ERROR_NOT_READY);
    gate.open();
    RANK_CHECK(first.gave(2 * 16 * 2 * 2));
    RANK_CHECK(second.gave(2 * 16 * 3 * 2));
    RANK_OK(tutti_weights_destroy(weights));
  });
}

TEST_CASE("captured fused calls are replayed on new inputs, between plain calls") {
  const Arrangement arrangement = GENERATE(from_range(arrangements));
  CAPTURE(arrangement.name);
  run({.threads = arrangement.threads}, [&](Rank& me) {
    OnGpu gpu(me, arrangement);
    const FusedPointer fused = make_fused(me);
    // No operand of the first is aligned, so it needs every kind of scratch memory.
    const UniformCall first(gpu, 10, 1), second(gpu, 16, 1), larger(gpu, 64, 1);
    const Replay replay(gpu.stream, [&] {
      RANK_OK(first.run_on(fused));
      RANK_OK(second.run_on(fused));
    });
    RANK_CHECK(first.gave(0));
    for (const float value : {2.0F, 3.0F, 4.0F}) {
      for (const UniformCall* call : {&first, &second, &larger}) call->set_input(value);
      replay.launch(gpu.stream);
      RANK_OK(larger.run_on(fused));
      RANK_CHECK(first.gave(2 * 10 * value * value));
      RANK_CHECK(second.gave(2 * 16 * value * value));
      RANK_CHECK(larger.gave(2 * 64 * value * value));
    }
    RANK_OK(tutti_fused_status(fused.get()));
    me.meet("done");
  });
}

TEST_CASE("replays and plain fused calls on different streams take turns with the scratch memory") {
  const bool replay_is_first = GENERATE(true, false);
  run({}, [&](Rank& me) {
    OnGpu gpu(me.rank);
    const FusedPointer fused = make_fused(me);
    UniformCall plain(gpu, 16, 2), captured(gpu, 16, 3);
    plain.call.tiles = captured.call.tiles = 1;
    RANK_OK(plain.run_on(fused));
    const Replay replay(gpu.stream, [&] { RANK_OK(captured.run_on(fused)); });
    gpu.synchronize();

    // Rank 0's first product waits in its slot for rank 1, while its second call is free to start.
    CUstream other = gpu.new_stream();
    const Gate gate(gpu.stream);
    if (me.rank == 0) gate.open();
    plain.options.stream = replay_is_first ? other : gpu.stream;
    for (const bool replays : {replay_is_first, !replay_is_first}) {
      if (replays) replay.launch(replay_is_first ? gpu.stream : other);
      if (!replays) RANK_OK(plain.run_on(fused));
    }
    me.meet("posted");
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    gate.open();
    RANK_CUDA(cuStreamSynchronize(other));
    RANK_CHECK(plain.gave(2 * 16 * 2 * 2));
    RANK_CHECK(captured.gave(2 * 16 * 3 * 3));
  });
}

TEST_CASE("a plain fused call and another capture may come while a capture is open") {
  run({}, [](Rank& me) {
    OnGpu gpu(me.rank);
    const FusedPointer fused = make_fused(me);
    UniformCall outer(gpu, 16, 1), plain(gpu, 16, 2), inner(gpu, 16, 3);
    CUstream first = gpu.new_stream(), second = gpu.new_stream();
    outer.options.stream = first;
    inner.options.stream = second;
    std::optional<Replay> nested;
    const Replay replay(first, [&] {
      RANK_OK(outer.run_on(fused));
      RANK_OK(plain.run_on(fused));
      nested.emplace(second, [&] { RANK_OK(inner.run_on(fused)); });
      RANK_OK(outer.run_on(fused));
    });
    RANK_CHECK(plain.gave(2 * 16 * 2 * 2));
    nested->launch(gpu.stream);
    replay.launch(gpu.stream);
    RANK_CHECK(outer.gave(2 * 16));
    RANK_CHECK(inner.gave(2 * 16 * 3 * 3));
  });
}

TEST_CASE("a graph waits for prepared weights, and keeps them and the scratch memory") {
  run({}, [](Rank& me) {
    OnGpu gpu(me.rank);
    FusedPointer fused = make_fused(me);
    UniformCall uniform(gpu, 16, 1), source(gpu, 16, 3);
    RANK_OK(uniform.run_on(fused));
    gpu.synchronize();
    CUstream other = gpu.new_stream();
    source.options.stream = other;
    const Gate gate(other);
    tutti_weights* weights = nullptr;
    RANK_OK(tutti_weights_create(&source.call, &source.options, &weights));
    uniform.call.b = nullptr;
    uniform.call.weights = weights;
    const Replay replay(gpu.stream, [&] { RANK_OK(uniform.run_on(fused)); });
    RANK_OK(tutti_weights_destroy(weights));
    replay.launch(gpu.stream);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    gate.open();
    RANK_CHECK(uniform.gave(2 * 16 * 3));

    // This replay has no result, but an access to freed memory would be an error of the stream's.
    me.meet("replayed");
    RANK_OK(tutti_fused_destroy(fused.release()));
    replay.launch(gpu.stream);
    gpu.synchronize();
  });
}

TEST_CASE("a fused object's memory is freed, also after a graph has kept it") {
  if (!has_stand_in()) return;
  run({.size = 1}, [](Rank& me) {
    OnGpu gpu(me.rank);
    UniformCall uniform(gpu, 16, 1);
    uniform.call.m = 8;
    const auto use_another = [&] {
      RANK_OK(uniform.run_on(make_fused(me)));
      return STAND_IN(allocations)();
    };
    const size_t before = STAND_IN(allocations)();
    RANK_CHECK(use_another() == before);
    {
      FusedPointer fused = make_fused(me);
      const Replay replay(gpu.stream, [&] { RANK_OK(uniform.run_on(fused)); });
      fused.reset();
      RANK_CHECK(STAND_IN(allocations)() > before);
    }
    // CUDA tells of a graph's end on a thread of its own.
    while (use_another() != before) std::this_thread::yield();
  });
}

TEST_CASE("a capture can end after a fused call in it has failed") {
  if (!has_stand_in()) return;
  run({.size = 1}, [](Rank& me) {
    OnGpu gpu(me.rank);
    const FusedPointer fused = make_fused(me);
    UniformCall uniform(gpu, 16, 1);
    uniform.call.m = 8;
    STAND_IN(fail)("enqueue", 2, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    const Replay replay(gpu.stream, [&] {
      RANK_FAILS(uniform.run_on(fused), TUTTI_SYSTEM_ERROR, "cublasLtMatmul gave");
    });
  });
}

TEST_CASE("a fused call refuses memory and streams that are not its GPU's") {
  if (!has_stand_in()) return;
  run({}, [](Rank& me) {
    OnGpu other(2), gpu(me.rank);
    const FusedPointer fused = make_fused(me);
    const std::vector<float> on_host(64);
    const auto refuses = [&](const char* text, const auto& break_call) {
      UniformCall uniform(gpu, 8, 1);
      break_call(uniform);
      RANK_FAILS(uniform.run_on(fused), TUTTI_INVALID_ARGUMENT, text);
    };
    refuses("b is not CUDA memory", [&](UniformCall& x) { x.call.b = on_host.data(); });
    refuses("out belongs to another CUDA device or context than a",
            [&](UniformCall& x) { x.call.out = other.pool.data(); });
    refuses("stream belongs to another", [&](UniformCall& x) { x.options.stream = other.stream; });

    const UniformCall uniform(gpu, 8, 1);
    CUgraph graph = nullptr;
    RANK_CUDA(cuStreamBeginCapture(gpu.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    tutti_weights* weights = nullptr;
    RANK_FAILS(tutti_weights_create(&uniform.call, &uniform.options, &weights),
               TUTTI_INVALID_ARGUMENT, "being captured");
    RANK_CUDA(cuStreamEndCapture(gpu.stream, &graph));

    // The legacy stream would wait for a blocking stream, so it is refused during its capture.
    UniformCall on_legacy(gpu, 8, 1);
    on_legacy.options.stream = nullptr;
    CUstream blocking = nullptr;
    RANK_CUDA(cuStreamCreate(&blocking, CU_STREAM_DEFAULT));
    RANK_CUDA(cuStreamBeginCapture(blocking, CU_STREAM_CAPTURE_MODE_GLOBAL));
    RANK_FAILS(on_legacy.run_on(fused), TUTTI_INVALID_ARGUMENT, "default stream");
    RANK_CUDA(cuStreamEndCapture(blocking, &graph));
    RANK_OK(uniform.run_on(fused));
    RANK_CHECK(uniform.gave(2 * 8));
    refuses("than the first call", [&](UniformCall& x) { x.call.a = other.pool.data(); });
  });
}

TEST_CASE("a fused call that fails lets the stream go on, and the status says why") {
  const bool differs = GENERATE(true, false);
  if (!differs && !has_stand_in()) return;
  run({}, [&](Rank& me) {
    OnGpu gpu(me.rank);
    const FusedPointer fused = make_fused(me);
    UniformCall uniform(gpu, 16, 1);
    RANK_OK(uniform.run_on(fused));
    gpu.synchronize();
    me.meet("begun");
    if (me.rank == 1 && differs) uniform.call.out_dtype = TUTTI_FLOAT16;
    if (me.rank == 1 && !differs) STAND_IN(fail)("enqueue", 2, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    const tutti_status posted = uniform.run_on(fused);
    gpu.synchronize();

    const tutti_status status = differs ? TUTTI_MISMATCH : TUTTI_ABORTED;
    const char* text = differs ? "float32 to float16" : "cublasLtMatmul gave";
    RANK_CHECK(posted == TUTTI_OK || posted == status || (!differs && me.rank == 1));
    tutti_status later = TUTTI_OK;
    while (later == TUTTI_OK) later = tutti_fused_status(fused.get());
    RANK_FAILS(later, status, text);
    RANK_FAILS(uniform.run_on(fused), status, "failed earlier");
  });
}

}  // namespace tutti::testing
