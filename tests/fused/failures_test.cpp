// Refused arguments, ranks that disagree or are lost, and the lives of the objects.
#include <unistd.h>

#include <catch2/catch.hpp>
#include <cmath>
#include <thread>
#include <tutti/tutti.hpp>

#include "tests/fused/sample.hpp"

namespace tutti::testing {
namespace {

// A call on matrices of ones, with room for any of the shapes below.
struct Ones {
  Ones(size_t m, size_t k, size_t n) : in(2 * k * std::max(m, n), 1), out(2 * m * n) {
    call = {.struct_size = sizeof call,
            .m = m,
            .k = k,
            .n = n,
            .a = in.data(),
            .b = in.data(),
            .out = out.data(),
            .dtype = TUTTI_FLOAT32,
            .out_dtype = TUTTI_FLOAT32};
  }
  tutti_status run_on(const FusedPointer& fused) const {
    return tutti_matmul_reduce_scatter(fused.get(), &call, &options);
  }

  std::vector<float> in, out;
  tutti_matmul call;
  tutti_options options{.struct_size = sizeof options};
};

}  // namespace

TEST_CASE("a refused call names its argument, and was never made") {
  run({}, [](Rank& me) {
    const FusedPointer fused = make_fused(me);
    const auto refuses = [&](tutti_status status, const char* text, const auto& break_call) {
      Ones ones(4, 3, 2);
      break_call(ones);
      if (me.rank == 0) RANK_FAILS(ones.run_on(fused), status, text);
    };
#define REFUSES(status, text, change) refuses(TUTTI_##status, text, [&](Ones& x) { change; })
    REFUSES(INVALID_ARGUMENT, "struct_size of matmul", x.call.struct_size = 0);
    REFUSES(INVALID_ARGUMENT, "a is null", x.call.a = nullptr);
    REFUSES(INVALID_ARGUMENT, "b is null", x.call.b = nullptr);
    REFUSES(INVALID_ARGUMENT, "out is null", x.call.out = nullptr);
    REFUSES(INVALID_ARGUMENT, "lda is 2", x.call.lda = 2);
    REFUSES(INVALID_ARGUMENT, "ldb is 2", (x.call.ldb = 2, x.call.b_transposed = 1));
    REFUSES(INVALID_ARGUMENT, "ldout is", x.call.ldout = SIZE_MAX);
    REFUSES(INVALID_ARGUMENT, "m is", x.call.m = SIZE_MAX);
    REFUSES(INVALID_ARGUMENT, "too large", x.call.m = x.call.n = 1 << 29);
    REFUSES(INVALID_ARGUMENT, "a is not aligned",
            x.call.a = static_cast<const char*>(x.call.a) + 1);
    REFUSES(INVALID_ARGUMENT, "a and out overlap", x.call.out = &x.in[11]);
    REFUSES(INVALID_ARGUMENT, "bias and out overlap",
            (x.call.bias = &x.out[3], x.call.bias_dtype = TUTTI_FLOAT32));
    REFUSES(INVALID_ARGUMENT, "k is 131072", (x.call.k = 131072, x.call.dtype = TUTTI_INT8));
    REFUSES(INVALID_ARGUMENT, "mode is 3", x.call.mode = tutti_fused_mode(3));
    REFUSES(INVALID_ARGUMENT, "bias_place is -1", x.call.bias_place = tutti_bias_place(-1));
    REFUSES(INVALID_ARGUMENT, "no tutti_dtype", x.call.dtype = tutti_dtype(-1));
    REFUSES(INVALID_ARGUMENT, "timeout is", x.options.timeout = NAN);
    REFUSES(UNSUPPORTED, "dtype is float64", x.call.dtype = TUTTI_FLOAT64);
    REFUSES(UNSUPPORTED, "out_dtype is int8", x.call.out_dtype = TUTTI_INT8);
    REFUSES(UNSUPPORTED, "bias_dtype is bool", x.call.bias = x.in.data());
    REFUSES(UNSUPPORTED, "only to a product of int8", x.call.row_scale = x.in.data());
    REFUSES(UNSUPPORTED, "flags", x.options.flags = TUTTI_USE_FACTOR);

    Ones ones(4, 3, 2);
    tutti_weights* weights = nullptr;
    RANK_OK(tutti_weights_create(&ones.call, nullptr, &weights));
    REFUSES(INVALID_ARGUMENT, "both given", x.call.weights = weights);
    REFUSES(INVALID_ARGUMENT, "the weights are 3 x 2 float32, but the call needs 2 x 2",
            (x.call.weights = weights, x.call.b = nullptr, x.call.k = 2));
#undef REFUSES
    RANK_FAILS(tutti_matmul_reduce_scatter(nullptr, &ones.call, nullptr), TUTTI_INVALID_ARGUMENT,
               "fused is null");
    RANK_FAILS(tutti_matmul_reduce_scatter(fused.get(), nullptr, nullptr), TUTTI_INVALID_ARGUMENT,
               "matmul is null");

    // The weights are a copy.
    ones.call.b = nullptr;
    ones.call.weights = weights;
    std::ranges::fill(ones.in, 2);
    RANK_OK(ones.run_on(fused));
    RANK_CHECK(ones.out[3] == 12);
    RANK_OK(tutti_weights_destroy(weights));
  });
}

TEST_CASE("without a GPU, a fused call on CUDA memory says what is missing") {
  const auto hide_gpus = [](Rank&) { setenv("CUDA_VISIBLE_DEVICES", "", 1); };
  run({.size = 1, .before_init = hide_gpus}, [](Rank& me) {
    const FusedPointer fused = make_fused(me);
    Ones ones(4, 3, 2);
    ones.options.memory = TUTTI_MEMORY_CUDA;
    tutti_weights* weights = nullptr;
    RANK_FAILS(ones.run_on(fused), TUTTI_UNSUPPORTED, "CUDA memory needs");
    RANK_FAILS(tutti_weights_create(&ones.call, &ones.options, &weights), TUTTI_UNSUPPORTED,
               "CUDA memory needs");
    ones.options.memory = TUTTI_MEMORY_HOST;
    RANK_OK(ones.run_on(fused));
  });
}

TEST_CASE("ranks that disagree about a fused call are told both calls") {
  const std::string long_label(TUTTI_LABEL_MAX, 'x');
  const std::string other_label = long_label.substr(1) + "y";
  run({.size = 3}, [&](Rank& me) {
    const auto differs = [&](const char* text, const auto& change) {
      const FusedPointer fused = make_fused(me);
      Ones ones(12, 3, 6);
      ones.options.label = long_label.c_str();
      if (me.rank == 1) change(ones);
      RANK_FAILS(ones.run_on(fused), TUTTI_MISMATCH, text,
                 "matmul_reduce_scatter(12 x 6, float32 to float32, direct, tiles 1)");
      RANK_FAILS(ones.run_on(fused), TUTTI_MISMATCH, "failed earlier");
      RANK_FAILS(tutti_fused_status(fused.get()), TUTTI_MISMATCH, text);
    };
    differs("(6 x 12,", [](Ones& x) { std::swap(x.call.m, x.call.n); });
    differs("(0 x 6,", [](Ones& x) { x.call.m = 0; });
    differs("to float16", [](Ones& x) { x.call.out_dtype = TUTTI_FLOAT16; });
    differs("host", [](Ones& x) { x.call.mode = TUTTI_FUSED_HOST; });
    differs("tiles 2", [](Ones& x) { x.call.tiles = 2; });
    differs("xxx...", [&](Ones& x) { x.options.label = other_label.c_str(); });
    RANK_OK(tutti_barrier(me.comm, nullptr, nullptr));
  });
}

TEST_CASE("a rank that is killed among the tiles is named") {
  const tutti_fused_mode mode = GENERATE(TUTTI_FUSED_HOST, TUTTI_FUSED_DIRECT);
  Job job({.size = 3}, [&](Rank& me) {
    const FusedPointer fused = make_fused(me);
    Ones ones(768, 8, 256);
    ones.call.mode = mode;
    ones.call.tiles = 8;
    RANK_OK(ones.run_on(fused));
    me.signal("running");
    tutti_status status = TUTTI_OK;
    while (status == TUTTI_OK) status = ones.run_on(fused);
    RANK_FAILS(status, TUTTI_PEER_LOST, "rank 2");
  });
  job.await("running", 3);
  job.kill(2);
  job.finish();
}

TEST_CASE("a fused call does not go on without a lost rank, though its parent does") {
  Job job({.size = 3, .settings = {{"survive", "1"}}}, [](Rank& me) {
    Config config;
    config.set("name", "layer");
    tutti_fused* made = nullptr;
    RANK_OK(tutti_fused_create(me.comm, config.get(), &made));
    const FusedPointer named(made, tutti_fused_destroy), plain = make_fused(me);
    me.meet("made");
    if (me.rank == 2) _exit(0);
    const Ones ones(6, 3, 2);
    RANK_FAILS(ones.run_on(named), TUTTI_PEER_LOST, "rank 2", "layer");
    RANK_FAILS(ones.run_on(plain), TUTTI_PEER_LOST, "rank 2");
    RANK_FAILS(tutti_fused_create(me.comm, nullptr, &made), TUTTI_PEER_LOST, "needs all the ranks");
    RANK_OK(tutti_barrier(me.comm, nullptr, nullptr));
  });
  job.finish();
}

TEST_CASE("a fused failure gives the rank that it blames, and whether it is an earlier one") {
  Job job({.settings = {{"survive", "1"}}}, [](Rank& me) {
    const FusedPointer fused = make_fused(me);
    me.meet("made");
    if (me.rank == 1) _exit(0);
    const auto has_fields = [](int rank, int is_earlier) {
      return tutti_last_error_rank() == rank && tutti_last_error_is_earlier() == is_earlier;
    };
    Ones ones(6, 3, 2);
    RANK_FAILS(ones.run_on(fused), TUTTI_PEER_LOST, "rank 1");
    RANK_CHECK(tutti_last_error_rank() == 1);
    RANK_FAILS(ones.run_on(fused), TUTTI_PEER_LOST, "failed earlier");
    RANK_CHECK(has_fields(1, 1));
    RANK_FAILS(tutti_fused_status(fused.get()), TUTTI_PEER_LOST, "rank 1");
    RANK_CHECK(has_fields(1, 0));
    ones.call.a = nullptr;
    RANK_FAILS(ones.run_on(fused), TUTTI_INVALID_ARGUMENT, "a is null");
    RANK_CHECK(has_fields(-1, 0));
  });
  job.finish();
}

TEST_CASE("a fused call after an abort of the caller's communicator is an earlier failure") {
  run({.size = 1}, [](Rank& me) {
    const FusedPointer fused = make_fused(me);
    RANK_OK(tutti_comm_abort(me.comm, "enough"));
    RANK_FAILS(tutti_fused_status(fused.get()), TUTTI_ABORTED, "enough");
    RANK_CHECK(tutti_last_error_is_earlier() == 0);
    const std::string cause = tutti_last_error();
    RANK_FAILS(Ones(4, 3, 2).run_on(fused), TUTTI_ABORTED, "enough");
    RANK_CHECK(tutti_last_error_is_earlier() == 1);
    RANK_CHECK(tutti_last_error() == "failed earlier: " + cause);
    me.destroy();
  });
}

TEST_CASE("a fused call times out, and is released by an abort of the caller's communicator") {
  run({}, [](Rank& me) {
    const FusedPointer late = make_fused(me), aborted = make_fused(me);
    Ones ones(16, 3, 2);
    ones.call.mode = TUTTI_FUSED_HOST;
    ones.call.tiles = 8;
    if (me.rank == 0) {
      ones.options.timeout = 0.2;
      RANK_FAILS(ones.run_on(late), TUTTI_TIMEOUT, "rank 1", "matmul_reduce_scatter");
      ones.options.timeout = 0;
      me.signal("timed out");
      RANK_FAILS(ones.run_on(aborted), TUTTI_ABORTED, "rank 1", "enough");
    } else {
      me.await("timed out");
      usleep(50'000);
      RANK_OK(tutti_comm_abort(me.comm, "enough"));
    }
    me.meet("released");
    me.destroy();
  });
}

TEST_CASE("tiles keep apart from the caller's collectives, and outlive its communicator") {
  const Sample sample({64, 5, 300}, 2, 1);
  run({}, [&](Rank& me) {
    const FusedPointer fused = make_fused(me);
    const auto multiply = [&] {
      for (int call = 0; call < 20; ++call) {
        check_sample(me, fused.get(), sample, {TUTTI_FUSED_HOST, 6});
      }
    };
    std::thread beside(multiply);
    for (int call = 0; call < 200; ++call) {
      int sum = 0;
      RANK_OK(tutti_allreduce(me.comm, &call, &sum, 1, TUTTI_INT32, TUTTI_SUM, nullptr, nullptr));
      RANK_CHECK(sum == 2 * call);
    }
    beside.join();
    RANK_OK(me.destroy());
    multiply();
  });
}

}  // namespace tutti::testing
