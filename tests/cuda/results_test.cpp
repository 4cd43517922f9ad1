// Compares the results of collectives on CUDA memory with the scalar reference.
#include <catch2/catch.hpp>

#include "tests/cuda/on_gpu.hpp"
#include "tests/support/dice.hpp"
#include "tests/support/hard_sums.hpp"
#include "tests/support/hosts.hpp"

using namespace tutti::testing;

namespace {

// Every operation at sizes around a pack, a slot and many slots of a buffer of 64 KiB.
void check_operations(const Rank& me, OnGpu& gpu, bool rounding) {
  uint64_t seed = 0;
  for (const Operation operation : all_operations) {
    for (const size_t count : {0, 1, 1027, 21'001}) {
      ++seed;
      check(me, gpu,
            {.operation = operation,
             .count = count,
             .op = seed % 3 == 0 ? TUTTI_AVG : TUTTI_SUM,
             .root = int(seed % me.size),
             .seed = seed,
             .rounding = rounding},
            {.in_place = (seed / 4 + seed + me.rank) % 2 == 0});
    }
  }
}

// Each rank chooses where its buffers lie, and whether it takes a handle. Several calls are in
// flight at once, so that a fast rank reaches staging memory that a slow rank is still using.
void check_random_calls(const Rank& me, OnGpu& gpu, uint64_t seed, int rounds, bool any_floats) {
  Dice common(seed);
  Dice own(seed * 100 + me.rank);
  for (int round = 0; round < rounds; ++round) {
    gpu.reuse_pool();
    std::vector<GpuTrial> trials;
    for (int index = 0; index < 4; ++index) {
      Call call = random_call(common, me.size, any_floats);
      call.count = std::min<size_t>(call.count, 40'000 / element_size(call.dtype));
      trials.emplace_back(
          gpu, me.comm, call,
          Placement{.in_place = own.one_in(2), .skew = own.one_in(4) ? own.below(16) : 0});
    }
    me.note(fmt::format("seed {}, round {}", seed, round));
    for (const GpuTrial& trial : trials) {
      tutti_work* work = nullptr;
      RANK_OK(trial.post(own.one_in(3) ? &work : nullptr));
      if (work != nullptr) RANK_OK(finish(work));
    }
    gpu.synchronize();
    RANK_OK(tutti_comm_status(me.comm));
    for (const GpuTrial& trial : trials) trial.verify();
  }
}

}  // namespace

TEST_CASE("every operation works with processes or threads, on one GPU or several") {
  const Arrangement arrangement = GENERATE(from_range(arrangements));
  const int size = GENERATE(2, 3);
  INFO(size << " " << arrangement.name);
  run({.size = size, .settings = {{"cuda_buffer", "64"}}, .threads = arrangement.threads},
      [&](Rank& me) {
        OnGpu gpu(me, arrangement);
        check_operations(me, gpu, true);
      });
}

TEST_CASE("one rank copies, and scales") {
  run({.size = 1}, [](Rank& me) {
    OnGpu gpu(0);
    check_operations(me, gpu, true);
    check(me, gpu, {.count = 5000, .dtype = TUTTI_BFLOAT16, .seed = 2, .factors = true});
    check(me, gpu, {.count = 5000, .seed = 3, .factors = true}, {.in_place = true});
  });
}

TEST_CASE("large calls are shared between many thread blocks") {
  const Arrangement arrangement = GENERATE(processes_apart, processes_together, threads_together);
  INFO(arrangement.name);
  run({.size = 3, .threads = arrangement.threads}, [&](Rank& me) {
    OnGpu gpu(me, arrangement);
    for (const Operation operation : all_operations) {
      check(me, gpu, {.operation = operation, .count = 70'001, .root = 1, .rounding = true});
    }
  });
}

TEST_CASE("every type and operator gives the bits of the reproducible order") {
  const auto [size, algorithm] = GENERATE(std::pair(2, "two_shot"), std::pair(5, "one_shot"),
                                          std::pair(9, "one_shot"), std::pair(6, "butterfly"));
  INFO(size << " ranks");
  run({.size = size, .settings = {{"algorithm", algorithm}, {"cuda_buffer", "1024"}}},
      [](Rank& me) {
        OnGpu gpu(me.rank);
        uint64_t seed = 0;
        for (const tutti_dtype dtype : all_dtypes) {
          for (const tutti_op op : all_ops) {
            if (!has_meaning(dtype, op)) continue;
            Call call{.count = 203, .dtype = dtype, .op = op, .seed = ++seed, .rounding = true};
            check(me, gpu, call);
            if (!is_floating(dtype) || (op != TUTTI_SUM && op != TUTTI_AVG)) continue;
            call.rounding = false;
            call.factors = true;
            check(me, gpu, call);
          }
        }
      });
}

// Random bytes contain every kind of number: denormals, infinities, NaNs, both zeros, and bools
// that are neither 0 nor 1. With two ranks, the inputs also cover every pair of 8-bit floats, and
// rank 0's covers every 16-bit float.
TEST_CASE("any bytes give on the GPU what they give on the host") {
  const int size = GENERATE(2, 3);
  run({.size = size, .settings = {{"reproducible", "1"}}}, [](Rank& me) {
    OnGpu gpu(me.rank);
    for (const tutti_dtype dtype : all_dtypes) {
      const size_t width = element_size(dtype);
      const bool all_codes = me.size == 2 && width <= 2 && is_floating(dtype);
      const size_t count = all_codes ? 1 << 16 : 1 << 11;
      Bytes input = random_bytes(dtype * 8 + me.rank, count * width);
      for (size_t at = 0; at < input.size() && all_codes; ++at) {
        if (width == 1) input[at] = std::byte(at >> 8 * me.rank);
        if (width == 2 && me.rank == 0) input[at] = std::byte(at / 2 >> 8 * (at % 2));
      }
      // Random bytes almost never make a special value of a wide float, so some are put in.
      if (width > 2 && is_floating(dtype)) {
        Dice dice(dtype * 8 + me.rank);
        std::vector<double> values(is_complex(dtype) ? count : count / 2);
        for (double& value : values)
          value = dice.pick<double>({0, -0.0, 1, -1, INFINITY, -INFINITY, NAN});
        std::ranges::copy(encode(dtype, values), input.begin());
      }
      for (const tutti_op op : all_ops) {
        if (!has_meaning(dtype, op)) continue;
        tutti_options on_host{.struct_size = sizeof on_host};
        tutti_options on_gpu = gpu.options();
        if (op == TUTTI_AVG && is_floating(dtype)) {
          on_host.flags = on_gpu.flags = TUTTI_USE_FACTOR;
          on_host.factor = on_gpu.factor = 1.1 + me.rank;
        }
        gpu.reuse_pool();
        std::byte* data = gpu.upload(input);
        Bytes wanted(input.size());
        RANK_OK(tutti_allreduce(me.comm, data, data, count, dtype, op, &on_gpu, nullptr));
        RANK_OK(tutti_allreduce(me.comm, input.data(), wanted.data(), count, dtype, op, &on_host,
                                nullptr));
        RANK_CHECK(same_values(dtype, gpu.download(data, input.size()), wanted), "dtype {}, op {}",
                   int(dtype), int(op));
      }
    }
  });
}

TEST_CASE("random calls agree with the reference, with some ranks' buffers registered") {
  const uint64_t first = from_environment("CUDA_SEED", 1);
  const uint64_t seed = GENERATE_COPY(range(first, first + from_environment("CUDA_SEEDS", 8)));
  Dice dice(seed);
  const Arrangement arrangement = arrangements[seed % arrangements.size()];
  const int size = 2 + static_cast<int>(dice.below(3));
  const Settings settings{{"cuda_buffer", dice.pick<std::string>({"8", "32", "128"})},
                          {"algorithm", dice.pick<std::string>({"auto", "one_shot", "two_shot"})}};
  INFO("CUDA_SEED=" << seed << ": " << size << " " << arrangement.name);
  run({.size = size, .settings = settings, .threads = arrangement.threads}, [&](Rank& me) {
    OnGpu gpu(me, arrangement);
    const bool registers = (seed / 4 + me.rank) % 3 != 0;
    if (registers) RANK_OK(tutti_mem_register(gpu.pool.data(), gpu.pool.size(), TUTTI_MEMORY_CUDA));
    check_random_calls(me, gpu, seed, 20, true);
    if (registers) RANK_OK(tutti_mem_deregister(gpu.pool.data()));
  });
}

TEST_CASE("ranks that may not use CUDA IPC go through the proxy") {
  const std::string transports = GENERATE("shm", "tcp");
  run({.size = 3, .settings = {{"transports", transports}, {"cuda_buffer", "256"}}}, [](Rank& me) {
    OnGpu gpu(me.rank);
    check_operations(me, gpu, true);
    check_random_calls(me, gpu, 7, 10, true);
  });
}

TEST_CASE("reproducible=1 gives the host's bits with any algorithm that it allows") {
  const std::string algorithm = GENERATE("one_shot", "halving", "ordered_tree", "ring");
  const int size = GENERATE(7, 19);
  if (size > 9 && algorithm != "one_shot") return;
  run({.size = size,
       .settings = {{"algorithm", algorithm}, {"reproducible", "1"}, {"cuda_buffer", "512"}},
       .threads = true},
      [](Rank& me) {
        OnGpu gpu(me.rank);
        for (const tutti_dtype dtype : {TUTTI_FLOAT32, TUTTI_BFLOAT16, TUTTI_FLOAT8_E5M2}) {
          for (const Operation operation :
               {Operation::allreduce, Operation::reduce, Operation::reduce_scatter}) {
            check(me, gpu,
                  {.operation = operation,
                   .count = 1501,
                   .dtype = dtype,
                   .op = TUTTI_AVG,
                   .rounding = true});
          }
        }
      });
}

TEST_CASE("several hosts give the same results") {
  if (!Hosts::available()) return;
  // The ranks of a host are not adjacent.
  const auto [size, reproducible] =
      GENERATE(std::pair(4, false), std::pair(4, true), std::pair(3, false));
  const Hosts hosts(2);
  run({.size = size,
       .settings = {{"address", Hosts::ipv4(0) + ":29500"},
                    {"cuda_buffer", "256"},
                    {"reproducible", reproducible ? "1" : "0"}},
       .before_init = [&](Rank& me) { hosts.enter(me.rank % 2); }},
      [any_floats = reproducible](Rank& me) {
        OnGpu gpu(me.rank);

        check_operations(me, gpu, any_floats);
        check(me, gpu, {.count = 9001, .dtype = TUTTI_INT8, .op = TUTTI_AVG});
        check(me, gpu, {.count = 901, .dtype = TUTTI_UINT64, .op = TUTTI_AVG});
        for (const NarrowFloat& type : narrow_types) {
          for (const tutti_op op : {TUTTI_SUM, TUTTI_PROD})
            check(me, gpu, hard_sum(type, op, me.size, 901));
        }
        check(me, gpu, {.count = 9001, .op = TUTTI_AVG, .seed = 1, .factors = true});
        check(me, gpu, {.dtype = TUTTI_FLOAT16, .op = TUTTI_AVG, .values = [](int) {
                          return std::vector{60'000.0};
                        }});
        check_random_calls(me, gpu, 3, 5, any_floats);
      });
}
