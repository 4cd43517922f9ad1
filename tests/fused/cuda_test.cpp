// Fused calls in CUDA memory.
#include <catch2/catch.hpp>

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
  [[nodiscard]] bool gave(float value) const {
    const size_t count = call.m * call.n / 2;
    return gpu.download(static_cast<const float*>(call.out), count) == std::vector(count, value);
  }

  OnGpu& gpu;
  tutti_options options;
  const float* in;
  tutti_matmul call;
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

TEST_CASE("in the direct mode peers map the tiles, and they are freed afterwards") {
  if (!has_stand_in()) return;
  run({.settings = {{"cuda_buffer", "64"}}}, [](Rank& me) {
    OnGpu gpu(me.rank);
    const size_t before = STAND_IN(allocations)();
    FusedPointer fused = make_fused(me);
    UniformCall uniform(gpu, 128, 1);
    uniform.call.tiles = 2;
    uniform.call.mode = TUTTI_FUSED_HOST;
    RANK_OK(uniform.run_on(fused));
    RANK_CHECK(uniform.gave(2 * 128));

    // There will be two more blocks: this rank's slots, and its peer's.
    const size_t staged = STAND_IN(allocations)();
    uniform.call.mode = TUTTI_FUSED_DIRECT;
    for (int mapped = 0; mapped == 0;) {
      mapped = STAND_IN(allocations)() == staged + 2;
      RANK_OK(
          tutti_allreduce(me.comm, &mapped, &mapped, 1, TUTTI_INT32, TUTTI_MIN, nullptr, nullptr));
      RANK_OK(uniform.run_on(fused));
      RANK_CHECK(uniform.gave(2 * 128));
    }
    RANK_OK(tutti_fused_destroy(fused.release()));
    // The communicator leaves its staging if the peer still has it open.
    RANK_CHECK(STAND_IN(allocations)() <= before + 1);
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
    RANK_FAILS(uniform.run_on(fused), TUTTI_UNSUPPORTED, "CUDA graph");
    RANK_CUDA(cuStreamEndCapture(gpu.stream, &graph));

    // The legacy stream would wait for a blocking stream, so it is refused during its capture too.
    UniformCall on_legacy(gpu, 8, 1);
    on_legacy.options.stream = nullptr;
    CUstream blocking = nullptr;
    RANK_CUDA(cuStreamCreate(&blocking, CU_STREAM_DEFAULT));
    RANK_CUDA(cuStreamBeginCapture(blocking, CU_STREAM_CAPTURE_MODE_GLOBAL));
    RANK_FAILS(on_legacy.run_on(fused), TUTTI_UNSUPPORTED, "CUDA graph");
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
