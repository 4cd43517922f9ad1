// The results of collectives, on each transport and with each algorithm.
#include <algorithm>
#include <array>
#include <catch2/catch.hpp>
#include <cfenv>
#include <cmath>
#include <cstdlib>
#include <deque>
#include <random>

#include "tests/support/dice.hpp"

namespace tutti::testing {
namespace {

constexpr size_t mebi = 1 << 20;
const Settings reproducible{{"reproducible", "1"}};

// Runs `body` on each transport with each algorithm. `sampled(n)` is true at every n-th use, with a
// different offset in each job, so the jobs divide the calls that are too slow for each job to
// make.
using Sampler = std::function<bool(int)>;
void sweep(int size, const std::function<void(Rank&, const Sampler&)>& body) {
  int start = 0;
  for (const JobOptions& job : with_each_algorithm(size)) {
    run(job, [&](Rank& me) {
      int uses = start;
      body(me, [&](int stride) { return uses++ % (sanitized ? 11 * stride : stride) == 0; });
    });
    ++start;
  }
}

// Checks that all ranks pass the same `bytes` under this key.
void check_same_everywhere(const Rank& me, const std::string& key,
                           std::span<const std::byte> bytes) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const std::string digest = std::to_string(std::hash<std::string_view>{}(text));
  me.signal(key, digest);
  me.await(key, me.size);
  RANK_CHECK(me.await(key) == digest);
}

TEST_CASE("eight ranks reduce values from 0 to 10 within each type's tolerance", "[slow]") {
  const std::map<tutti_dtype, double> tolerances{
      {TUTTI_INT8, 0},        {TUTTI_UINT8, 0},        {TUTTI_INT16, 0},      {TUTTI_UINT16, 0},
      {TUTTI_INT32, 0},       {TUTTI_UINT32, 0},       {TUTTI_FLOAT32, 1e-6}, {TUTTI_FLOAT16, 5e-3},
      {TUTTI_BFLOAT16, 1e-1}, {TUTTI_COMPLEX64, 1e-6},
  };
  const auto values = [](int rank) {
    std::mt19937 random(rank);
    std::vector<double> drawn(2 * pattern_period);
    for (double& value : drawn) value = std::uniform_real_distribution<double>(0, 10)(random);
    return drawn;
  };
  sweep(8, [&](Rank& me, const Sampler& sampled) {
    for (const auto& [dtype, tolerance] : tolerances) {
      for (tutti_op op : {TUTTI_SUM, TUTTI_MIN, TUTTI_MAX}) {
        for (size_t count : {size_t{7}, size_t{10}, size_t{1024}, mebi}) {
          if (!sampled(count == mebi ? 17 : 1)) continue;
          check(me, {.count = count,
                     .dtype = dtype,
                     .op = op,
                     .values = values,
                     .tolerance = op == TUTTI_SUM ? tolerance : 0});
        }
      }
    }
  });
}

TEST_CASE("every type is gathered, and reduced by every operator that has a meaning for it",
          "[slow]") {
  sweep(GENERATE(2, 3, 4), [](Rank& me, const Sampler& sampled) {
    for (tutti_dtype dtype : all_dtypes) {
      for (size_t count : {0, 1, 3, 35, 1001}) {
        if (sampled(1)) check(me, {Operation::allgather, count, dtype});
        for (tutti_op op : all_ops) {
          if (has_meaning(dtype, op) && sampled(1))
            check(me, {Operation::allreduce, count, dtype, op});
        }
      }
    }
  });
}

TEST_CASE("64 MiB are reduced and gathered", "[slow]") {
  const size_t count = (sanitized ? 4 : 64) * mebi / sizeof(float);
  for (const JobOptions& job : on_each_transport(GENERATE(2, 4))) {
    run(job, [&](Rank& me) {
      check(me, {Operation::allreduce, count});
      check(me, {Operation::allgather, count / me.size});
      if (me.size == 2) check(me, {Operation::reduce_scatter, count / 4 + 1}, {.skew = 4});
    });
  }
}

TEST_CASE("every operation moves many tiles, in place and not") {
  sweep(3, [](Rank& me, const Sampler& sampled) {
    for (Operation operation : all_operations) {
      for (bool in_place : {false, true}) {
        if (sampled(3)) check(me, {operation, 300'007, TUTTI_FLOAT32, TUTTI_AVG, 1, 2}, {in_place});
      }
    }
  });
}

TEST_CASE("few elements, odd alignments and buffers that end at a guard page") {
  sweep(5, [](Rank& me, const Sampler& sampled) {
    uint64_t seed = 0;
    for (Operation operation : all_operations) {
      for (tutti_dtype dtype : {TUTTI_INT8, TUTTI_BFLOAT16, TUTTI_FLOAT32, TUTTI_COMPLEX128}) {
        for (size_t count : {0, 1, 4, 67, 4099}) {
          const int root = static_cast<int>(++seed / 5 % 5);
          const Memory memory = (seed + me.rank) % 2 == 0 ? Memory::fenced : Memory::heap;
          if (!sampled(3)) continue;
          check(me, {operation, count, dtype, TUTTI_SUM, root, seed},
                {seed % 7 < 2, memory, memory, (seed + me.rank) % 16});
        }
      }
    }
  });
}

TEST_CASE("a sum of random floats has the same bits on every rank, and again on a rerun",
          "[slow]") {
  for (const JobOptions& options : with_each_algorithm(sanitized ? 3 : 5)) {
    // The rerun changes what must not affect the result: the buffers and the floating-point mode.
    const auto bits_of_sum = [&](const Placement& placement, int rounding_mode) {
      Job job(options, [&](Rank& me) {
        const Trial trial(me.comm, {.count = 4099, .rounding = true}, placement);
        std::fesetround(rounding_mode);
        RANK_OK(trial.post());
        RANK_CHECK(std::fegetround() == rounding_mode);
        check_same_everywhere(me, "bits", trial.output());
      });
      job.finish();
      return job.await("bits");
    };
    CHECK(bits_of_sum({}, FE_TONEAREST) ==
          bits_of_sum({true, Memory::mapped, Memory::mapped, 4}, FE_UPWARD));
  }
}

TEST_CASE("NaN, negative zero and overflow follow the rules at each rank and SIMD position") {
  sweep(3, [](Rank& me, const Sampler& sampled) {
    // Every seventh number is `special`, so it appears at every position of a SIMD vector.
    const auto with_special = [](double special, double usual) {
      return [=](int rank) {
        std::vector<double> values(14, usual);
        values[rank] = values[rank + 7] = special;
        return values;
      };
    };
    const auto check_positions = [&](tutti_dtype dtype, tutti_op op, double special, double usual) {
      if (!sampled(1)) return;
      check(me,
            {.count = 7 * 67, .dtype = dtype, .op = op, .values = with_special(special, usual)});
    };
    for (tutti_dtype dtype : all_dtypes) {
      for (tutti_op op : {TUTTI_SUM, TUTTI_MIN, TUTTI_MAX}) {
        if (!is_floating(dtype)) continue;
        if (!is_complex(dtype) || op == TUTTI_SUM) check_positions(dtype, op, NAN, 1);
        check_positions(dtype, op, -0.0, 0.0);
        check_positions(dtype, op, 0.0, -0.0);
      }
    }
    check_positions(TUTTI_INT8, TUTTI_SUM, 127, 100);
    check_positions(TUTTI_UINT8, TUTTI_SUM, 255, 200);
    check_positions(TUTTI_INT16, TUTTI_SUM, -32768, -30000);
    check_positions(TUTTI_UINT16, TUTTI_SUM, 65535, 60000);
    for (tutti_dtype dtype : {TUTTI_UINT8, TUTTI_UINT16, TUTTI_UINT32, TUTTI_UINT64}) {
      check_positions(dtype, TUTTI_MIN, 1, std::ldexp(1, 8 * element_size(dtype) - 1));
    }
    check_positions(TUTTI_FLOAT16, TUTTI_AVG, 60000, 60000);
    check_positions(TUTTI_FLOAT8_E4M3, TUTTI_SUM, 448, 256);
  });
}

TEST_CASE("reproducible rounds a bfloat16 sum once, whatever the count and the transport") {
  for (const JobOptions& job : on_each_transport(8, reproducible)) {
    run(job, [](Rank& me) {
      for (size_t count : {1, 1000, 200'003}) {
        const auto values = [&](int rank) { return std::vector(16, rank == 3 ? 256.0 : 1.0); };
        const Trial trial(me.comm, {.count = count, .dtype = TUTTI_BFLOAT16, .values = values});
        RANK_OK(trial.post());
        RANK_CHECK(holds(trial.output(), encode(TUTTI_BFLOAT16, std::vector(16, 264.0))));
      }
    });
  }
}

TEST_CASE("reproducible gives the reference's bits from every reduction") {
  const int size = GENERATE(2, 3, 6, 7);
  Settings settings = reproducible;
  if (size % 3 == 0) settings["algorithm"] = "ring";  // which reproducible overrides
  for (const JobOptions& job : on_each_transport(size, settings)) {
    run(job, [](Rank& me) {
      for (Operation operation : all_operations) {
        for (tutti_dtype dtype : {TUTTI_FLOAT32, TUTTI_BFLOAT16, TUTTI_COMPLEX128}) {
          if (!reduces(operation)) continue;
          Call call{.operation = operation, .dtype = dtype, .root = me.size - 1, .rounding = true};
          for (tutti_op op : {TUTTI_PROD, TUTTI_AVG, TUTTI_SUM}) {
            call.op = op;
            call.count = 3 * pattern_period;
            check(me, call);
          }
          call.count = (sanitized ? mebi / 4 : 2 * mebi) / me.size / element_size(dtype);
          check(me, call, {.in_place = me.rank % 2 == 0});
        }
      }
    });
  }
}

TEST_CASE("mapped buffers are freed and made again between calls, and mix with private ones") {
  for (const JobOptions& job : on_each_transport(3)) {
    run(job, [](Rank& me) {
      // A new allocation of the same size tends to get the old address, with other contents.
      uint64_t seed = 0;
      for (Operation operation : all_operations) {
        for (int private_rank : {-1, -1, 0}) {
          const Memory in = me.rank == private_rank ? Memory::heap : Memory::mapped;
          ++seed;
          check(me, {.operation = operation, .count = sanitized ? 20'011 : 100'003, .seed = seed},
                {.in_place = seed % 4 == 0, .in = in, .out = Memory::mapped});
        }
      }
    });
  }
}

TEST_CASE("registered memory gives the right results, before and after it is deregistered") {
  for (const JobOptions& job : on_each_transport(2)) {
    run(job, [](Rank& me) {
      std::vector<int32_t> data(100'000, me.rank + 1);
      RANK_OK(tutti_mem_register(data.data(), data.size() * sizeof(int32_t), TUTTI_MEMORY_HOST));
      for (int32_t sum : {3, 6, 12}) {
        if (sum == 12) RANK_OK(tutti_mem_deregister(data.data()));
        RANK_OK(tutti_allreduce(me.comm, data.data(), data.data(), data.size(), TUTTI_INT32,
                                TUTTI_SUM, nullptr, nullptr));
        RANK_CHECK(data == std::vector(data.size(), sum));
      }
      RANK_FAILS(tutti_mem_deregister(data.data()), TUTTI_INVALID_ARGUMENT, "memory");
    });
  }
}

TEST_CASE("threads gather unequal rows, and scatter them by the balanced partition") {
  run({.size = GENERATE(1, 4), .threads = true}, [](Rank& me) {
    constexpr size_t row = 3;
    for (int round = 0; round < 67; ++round) {
      std::vector<std::vector<double>> all(me.size);
      std::vector<void*> outs;
      std::vector<size_t> counts;
      std::vector<double> joined;
      for (int rank = 0; rank < me.size; ++rank) {
        all[rank].assign(row * (rank + 1), round + rank / 8.0);
        joined.insert(joined.end(), all[rank].begin(), all[rank].end());
        counts.push_back(all[rank].size());
      }
      std::vector<double> got(joined.size());
      for (size_t rank = 0, at = 0; rank < counts.size(); at += counts[rank++]) {
        outs.push_back(&got[at]);
      }
      const std::vector<double>& mine = all[me.rank];
      RANK_OK(tutti_gatherv(me.comm, mine.data(), mine.size(), outs.data(), counts.data(),
                            TUTTI_FLOAT64, 0, nullptr, nullptr));
      RANK_CHECK(got == (me.rank == 0 ? joined : std::vector<double>(got.size())));
      RANK_OK(tutti_allgatherv(me.comm, mine.data(), mine.size(), outs.data(), counts.data(),
                               TUTTI_FLOAT64, nullptr, nullptr));
      RANK_CHECK(got == joined);

      for (int rank = 0; rank < me.size; ++rank) {
        size_t begin = 0;
        size_t end = 0;
        RANK_OK(tutti_partition(joined.size(), me.size, rank, &begin, &end));
        outs[rank] = &joined[begin];
        counts[rank] = end - begin;
      }
      got.assign(counts[me.rank], -1);
      RANK_OK(tutti_scatterv(me.comm, outs.data(), counts.data(), got.data(), got.size(),
                             TUTTI_FLOAT64, 0, nullptr, nullptr));
      RANK_CHECK(std::equal(got.begin(), got.end(), static_cast<double*>(outs[me.rank])));
    }
    check(me, {Operation::allgatherv, 12, TUTTI_COMPLEX128});
    check(me, {Operation::gatherv, 12, TUTTI_COMPLEX128});
  });
}

// Each call uses either the whole job's communicator or this rank's subcommunicator. `shared` has
// the same seed on all ranks. `own` makes the choices in which ranks may differ, such as whether to
// block.
void run_random_program(Rank& me, uint64_t seed) {
  Dice shared(seed);
  Dice own(seed * 31 + me.rank + 1);
  tutti_comm* part = nullptr;
  RANK_OK(tutti_comm_split(me.comm, static_cast<int>(own.below(2)), static_cast<int>(own.below(4)),
                           nullptr, &part));
  std::deque<std::pair<Trial, tutti_work*>> pending;
  const auto finish_oldest = [&] {
    RANK_OK(finish(pending.front().second));
    pending.front().first.verify();
    pending.pop_front();
  };
  for (int step = 0; step < 40; ++step) {
    tutti_comm* comm = shared.one_in(3) ? part : me.comm;
    Dice dice(shared.below(UINT64_MAX));
    const Call call =
        random_call(dice, tutti_comm_size(comm), me.settings.contains("reproducible"));
    const Placement placement = random_placement(own);
    if (own.one_in(2)) {
      check(me, call, placement, comm);
    } else {
      me.note("posted " + describe(call, placement));
      auto& [trial, work] = pending.emplace_back(Trial(comm, call, placement), nullptr);
      RANK_OK(trial.post(&work));
    }
    while (!pending.empty() && own.one_in(3)) finish_oldest();
  }
  while (!pending.empty()) finish_oldest();
  RANK_OK(tutti_comm_destroy(part));
}

TEST_CASE("random programs agree with the scalar reference") {
  const uint64_t first = from_environment("PROPERTY_SEED", 1);
  const uint64_t runs = from_environment("PROPERTY_RUNS", sanitized ? 20 : 120);
  for (uint64_t seed = first; seed < first + runs; ++seed) {
    INFO("repeat with PROPERTY_SEED=" << seed << " PROPERTY_RUNS=1");
    Dice dice(~seed);
    JobOptions job = dice.pick(with_each_algorithm(1 + static_cast<int>(dice.below(9))));
    if (dice.one_in(4)) job.settings["reproducible"] = "1";
    if (dice.one_in(3)) job.settings["single_copy"] = "1";
    REQUIRE_NOTHROW(run(job, [&](Rank& me) { run_random_program(me, seed); }));
  }
}

}  // namespace
}  // namespace tutti::testing
