// The results of fused calls in host memory.
#include <dnnl.h>

#include <catch2/catch.hpp>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <numeric>

#include "tests/fused/sample.hpp"
#include "tests/support/hosts.hpp"

namespace tutti::testing {
namespace {

// oneDNN reads its limit at its first use, which is in the ranks.
void cap_instructions(const std::string& cap) { setenv("DNNL_MAX_CPU_ISA", cap.c_str(), 1); }

void check_cap(const std::string& cap) {
  const bool has_vnni = (dnnl_get_effective_cpu_isa() & dnnl_cpu_isa_avx512_core_vnni) ==
                        dnnl_cpu_isa_avx512_core_vnni;
  RANK_CHECK(cap == "ALL" || !has_vnni);
}

void check_in_both_modes(const std::vector<Sample>& samples, int size) {
  for (const char* transport : {"shm", "tcp"}) {
    run({.size = size, .settings = {{"transports", transport}}}, [&](Rank& me) {
      const FusedPointer fused = make_fused(me);
      for (const Sample& sample : samples) {
        check_sample(me, fused.get(), sample, {.mode = TUTTI_FUSED_DIRECT});
        check_sample(me, fused.get(), sample, {.mode = TUTTI_FUSED_HOST, .tiles = 4});
      }
    });
  }
}

// Converts the values by multiplying them by one, on a communicator of one rank.
Bytes convert(tutti_fused* fused, const Bytes& values, tutti_dtype from, tutti_dtype to) {
  const size_t count = values.size() / element_size(from);
  const Bytes one = encode(from, std::array{1.0});
  Bytes out(count * element_size(to));
  const tutti_matmul call{.struct_size = sizeof call,
                          .m = 1,
                          .k = 1,
                          .n = count,
                          .a = one.data(),
                          .b = values.data(),
                          .out = out.data(),
                          .dtype = from,
                          .out_dtype = to};
  RANK_OK(tutti_matmul_reduce_scatter(fused, &call, nullptr));
  return out;
}

// The sign of a zero is lost in a sum.
bool are_equal(const std::vector<double>& some, const std::vector<double>& others) {
  return std::ranges::equal(some, others, [](double one, double other) {
    return one == other || (std::isnan(one) && std::isnan(other));
  });
}

}  // namespace

TEST_CASE("eight ranks multiply float16") {
  check_in_both_modes({within_a_twentieth({128, 512, 256, TUTTI_FLOAT16, TUTTI_FLOAT16})}, 8);
}

TEST_CASE("eight ranks multiply int8 and scale it before the sum") {
  const auto sample = [](tutti_dtype out_dtype, bool row_scale) {
    return within_a_twentieth({.m = 128,
                               .k = 512,
                               .n = 256,
                               .dtype = TUTTI_INT8,
                               .out_dtype = out_dtype,
                               .int8_limit = 10,
                               .row_scale = row_scale,
                               .column_scale = true});
  };
  check_in_both_modes({sample(TUTTI_FLOAT16, false), sample(TUTTI_BFLOAT16, true)}, 8);
}

TEST_CASE("a product of int8 is exact over the full range, with every instruction set") {
  std::vector<Sample> samples;
  for (const int a : {-128, 127}) {
    for (const int b : {-128, 127}) {
      samples.push_back(extreme_sample(7, 5003, 19, 2, a, b));
      samples.push_back(extreme_sample(2, 131071, 1, 2, a, b));
    }
  }
  samples.push_back(extreme_sample(3, 131071, 3, 2, 127, -128));
  samples.emplace_back(CallSpec{67, 257, 131, TUTTI_INT8}, 2, 1);
  samples.back().tolerance.assign(67 * 131, 0);
  for (const std::string cap : {"ALL", "AVX512_CORE", "AVX2_VNNI", "AVX2", "SSE41"}) {
    run({.before_init = [&](Rank&) { cap_instructions(cap); }}, [&](Rank& me) {
      check_cap(cap);
      const FusedPointer fused = make_fused(me);
      for (const Sample& sample : samples) {
        check_sample(me, fused.get(), sample, {.mode = TUTTI_FUSED_DIRECT});
        check_sample(me, fused.get(), sample, {TUTTI_FUSED_HOST, 2, 3, true, false});
        check_sample(me, fused.get(), sample, {.prepared = true});
      }
    });
  }
}

TEST_CASE("random calls of every type, shape and layout give the reference's result") {
  struct Scenario {
    int size;
    const char* transport;
    const char* algorithm;
    std::string cap;
    bool threads = false;
  };
  Dice dice(from_environment("SEED", 1));
  for (const Scenario& scenario :
       {Scenario{1, "shm", "auto", "ALL"}, Scenario{2, "shm", "auto", "AVX2"},
        Scenario{3, "tcp", "auto", "ALL"}, Scenario{3, "shm", "ring", "AVX2"},
        Scenario{4, "shm", "halving", "AVX512_CORE"}, Scenario{5, "shm", "auto", "ALL", true}}) {
    std::vector<std::pair<Sample, CallVariant>> calls;
    for (int call = 0; call < 100; ++call) {
      Sample sample(random_spec(dice), scenario.size, dice.below(1000));
      calls.emplace_back(std::move(sample), random_variant(dice));
    }
    run({.size = scenario.size,
         .settings = {{"transports", scenario.transport}, {"algorithm", scenario.algorithm}},
         .threads = scenario.threads,
         .before_init = [&](Rank&) { cap_instructions(scenario.cap); }},
        [&](Rank& me) {
          const FusedPointer fused = make_fused(me);
          for (const auto& [sample, variant] : calls)
            check_sample(me, fused.get(), sample, variant);
        });
  }
}

TEST_CASE("large calls, which lend their tiles and pack b, give the same bits each time") {
  const int size = GENERATE(1, 2);  // One rank has all the cores for its threads.
  std::vector<Sample> samples;
  for (const tutti_dtype dtype : {TUTTI_FLOAT32, TUTTI_BFLOAT16, TUTTI_INT8}) {
    const tutti_dtype out_dtype = dtype == TUTTI_FLOAT32 ? dtype : TUTTI_BFLOAT16;
    samples.emplace_back(CallSpec{1031, 17, 263, dtype, out_dtype}, size, 1);
  }
  run({.size = size}, [&](Rank& me) {
    const FusedPointer fused = make_fused(me);
    for (const Sample& sample : samples) {
      for (const CallVariant variant :
           {CallVariant{TUTTI_FUSED_HOST}, CallVariant{TUTTI_FUSED_HOST, 3},
            CallVariant{TUTTI_FUSED_DIRECT, 3, 1, true}}) {
        RANK_CHECK(check_sample(me, fused.get(), sample, variant) ==
                   check_sample(me, fused.get(), sample, variant));
      }
    }
  });
}

TEST_CASE("every float16 and bfloat16 is read, and results round to nearest even in any mode") {
  const tutti_dtype dtype = GENERATE(TUTTI_FLOAT16, TUTTI_BFLOAT16);
  std::vector<uint16_t> codes(1 << 16);
  std::iota(codes.begin(), codes.end(), 0);
  const auto code_bytes = std::as_bytes(std::span(codes));
  const Bytes narrow(code_bytes.begin(), code_bytes.end());
  const std::vector<double> values = decode(dtype, narrow);
  // Each value, the tie above it, and the floats on either side of that.
  std::vector<double> around = values;
  for (size_t code = 0; code + 1 < codes.size(); ++code) {
    const bool is_largest = std::isinf(values[code + 1]);
    const double step =
        is_largest ? values[code] - values[code - 1] : values[code + 1] - values[code];
    const auto tie = float(values[code] + step / 2);
    around.insert(around.end(), {tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
  }
  const Bytes wide = encode(TUTTI_FLOAT32, around);
  const std::vector<double> rounded = decode(dtype, encode(dtype, around));

  // The CPU's bfloat16 instructions treat denormals as zero.
  run({.size = 1, .before_init = [](Rank&) { cap_instructions("AVX2"); }}, [&](Rank& me) {
    const FusedPointer fused = make_fused(me);
    RANK_CHECK(are_equal(decode(TUTTI_FLOAT32, convert(fused.get(), narrow, dtype, TUTTI_FLOAT32)),
                         values));
    std::fesetround(FE_UPWARD);
    const Bytes out = convert(fused.get(), wide, TUTTI_FLOAT32, dtype);
    RANK_CHECK(std::fegetround() == FE_UPWARD);
    std::fesetround(FE_TONEAREST);
    RANK_CHECK(are_equal(decode(dtype, out), rounded));
  });
}

TEST_CASE("between hosts the direct mode is the host-driven one") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  const Sample sample({131, 13, 521}, 3, 1);
  run({.size = 3,
       .settings = {{"address", Hosts::ipv4(0) + ":29500"}},
       .before_init = [&](Rank& me) { hosts.enter(me.rank % 2); }},
      [&](Rank& me) {
        int shares = -1;
        RANK_OK(tutti_comm_shares_memory(me.comm, &shares));
        RANK_CHECK(shares == 0);
        // In shared memory these two modes would be a mismatch.
        const tutti_fused_mode mode = me.rank == 0 ? TUTTI_FUSED_DIRECT : TUTTI_FUSED_HOST;
        check_sample(me, make_fused(me).get(), sample, {mode});
      });
}

}  // namespace tutti::testing
