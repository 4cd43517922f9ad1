// What docs/reference/numbers.md promises of whole calls: narrow floats are rounded once, and an
// integer mean is exact, in every algorithm.
#include <unistd.h>

#include <algorithm>
#include <catch2/catch.hpp>
#include <deque>
#include <limits>
#include <numeric>

#include "lib/host/plan_cache.hpp"
#include "tests/support/hard_sums.hpp"
#include "tests/support/hosts.hpp"

namespace tutti::testing {
namespace {

constexpr std::array reducing{Operation::allreduce, Operation::reduce, Operation::reduce_scatter,
                              Operation::reduce_scatterv};
constexpr std::array integers{TUTTI_INT8,  TUTTI_INT16,  TUTTI_INT32,  TUTTI_INT64,
                              TUTTI_UINT8, TUTTI_UINT16, TUTTI_UINT32, TUTTI_UINT64};
// A block of this many partials takes more than one tile.
constexpr size_t long_count = 70'001;

// Runs `body` on a part of the job for each algorithm that reduces.
void for_each_algorithm(Rank& me, const std::function<void(tutti_comm*)>& body) {
  for (const char* name :
       {"auto", "one_shot", "star", "two_shot", "doubling", "butterfly", "ring", "binomial",
        "binary", "ordered_tree", "double_tree", "leaders", "lanes"}) {
    fmt::print(stderr, "algorithm={}\n", name);
    tutti_comm* part = nullptr;
    RANK_OK(tutti_comm_split(me.comm, 0, 0, make_config({{"algorithm", name}}).get(), &part));
    body(part);
    RANK_OK(tutti_comm_destroy(part));
  }
}

void check_narrow_floats(const Rank& me, tutti_comm* comm) {
  for (const Operation operation : reducing) {
    for (const NarrowFloat& type : narrow_types) {
      for (const tutti_op op : {TUTTI_SUM, TUTTI_PROD, TUTTI_AVG}) {
        const bool is_long = op == TUTTI_SUM && type.dtype == TUTTI_BFLOAT16;
        Call call = hard_sum(type, op, me.size, is_long ? long_count : 203);
        call.operation = operation;
        check(me, call, {.in_place = me.rank % 2 == 0}, comm);
      }
    }
  }
}

// The inputs are random bits, so most sums leave the type's range.
void check_integer_means(const Rank& me, tutti_comm* comm) {
  for (const Operation operation : reducing) {
    for (const tutti_dtype dtype : integers) {
      const size_t count = dtype == TUTTI_INT8 || dtype == TUTTI_UINT64 ? long_count / 2 : 203;
      check(me, {operation, count, dtype, TUTTI_AVG, 1, count}, {.in_place = me.rank % 2 == 1},
            comm);
    }
  }
}

template <class T>
void check_extreme_means(const Rank& me, tutti_comm* comm, tutti_dtype dtype) {
  constexpr T most = std::numeric_limits<T>::max();
  constexpr T least = std::numeric_limits<T>::min();
  const T step = me.rank == 1 ? 1 : 0;
  std::array<T, 4> data{most, least, T(most - step), T(least + step)};
  RANK_OK(tutti_allreduce(comm, data.data(), data.data(), 4, dtype, TUTTI_AVG, nullptr, nullptr));
  const std::array<T, 4> wanted{most, least, T(most - 1), T(std::is_signed_v<T> ? least + 1 : 0)};
  RANK_CHECK(data == wanted, "dtype {}", int(dtype));
}

// The distinct elements of an allreduce, to which this rank brings `value` in each.
std::vector<double> sums_of(tutti_comm* comm, tutti_dtype dtype, double value) {
  constexpr size_t count = 240;
  Bytes data = encode(dtype, std::vector(count, value));
  RANK_OK(
      tutti_allreduce(comm, data.data(), data.data(), count, dtype, TUTTI_SUM, nullptr, nullptr));
  std::vector<double> sums = decode(dtype, data);
  std::ranges::sort(sums);
  sums.erase(std::unique(sums.begin(), sums.end()), sums.end());
  return sums;
}

}  // namespace

TEST_CASE("narrow floats are rounded once by every algorithm") {
  const auto [size, transport] = GENERATE(std::pair(3, "tcp"), std::pair(6, "shm"));
  run({.size = size, .settings = {{"transports", transport}}}, [](Rank& me) {
    for_each_algorithm(me, [&](tutti_comm* comm) { check_narrow_floats(me, comm); });
  });
}

TEST_CASE("an integer mean is exact in every algorithm") {
  run({.size = 5}, [](Rank& me) {
    for_each_algorithm(me, [&](tutti_comm* comm) {
      check_integer_means(me, comm);
      check_extreme_means<int8_t>(me, comm, TUTTI_INT8);
      check_extreme_means<int16_t>(me, comm, TUTTI_INT16);
      check_extreme_means<int32_t>(me, comm, TUTTI_INT32);
      check_extreme_means<int64_t>(me, comm, TUTTI_INT64);
      check_extreme_means<uint8_t>(me, comm, TUTTI_UINT8);
      check_extreme_means<uint16_t>(me, comm, TUTTI_UINT16);
      check_extreme_means<uint32_t>(me, comm, TUTTI_UINT32);
      check_extreme_means<uint64_t>(me, comm, TUTTI_UINT64);
    });
  });
}

TEST_CASE("the sums of unequal hosts are not rounded or wrapped on their way") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  run({.size = 5,
       .settings = {{"address", Hosts::ipv4(0) + ":29500"},
                    {"algorithm", GENERATE("leaders", "lanes")}},
       .before_init = [&](Rank& me) { hosts.enter(me.rank % 2); }},
      [](Rank& me) {
        check_narrow_floats(me, me.comm);
        check_integer_means(me, me.comm);
      });
}

TEST_CASE("24 float8 ones sum to 24 round a ring") {
  run({.size = 24, .settings = {{"algorithm", "ring"}}}, [](Rank& me) {
    for (const tutti_dtype dtype : {TUTTI_FLOAT8_E4M3, TUTTI_FLOAT8_E5M2}) {
      RANK_CHECK(sums_of(me.comm, dtype, 1) == std::vector{24.0});
    }
  });
}

TEST_CASE("a fused batch, a sum with factors and a sum after a loss are rounded once") {
  const Settings settings{{"algorithm", "ring"}, {"survive", "1"}};
  run({.size = 6, .settings = settings}, [](Rank& me) {
    tutti_batch* batch = nullptr;
    RANK_OK(tutti_batch_create(me.comm, &batch));
    std::deque<Trial> trials;
    for (const NarrowFloat& type : narrow_types) {
      Call call = hard_sum(type, TUTTI_SUM, me.size, 100);
      for (const bool factors : {false, true}) {
        // Twice the largest float16 here is infinite before it is added.
        call.factors = factors && type.dtype != TUTTI_FLOAT16;
        check(me, call);
        RANK_OK(trials.emplace_back(me.comm, call).post(nullptr, {.batch = batch}));
      }
    }
    RANK_OK(tutti_batch_post(batch, nullptr));
    for (const Trial& trial : trials) trial.verify();
    RANK_OK(tutti_batch_destroy(batch));

    me.meet("checked");
    if (me.rank == 2) _exit(0);
    RANK_CHECK(sums_of(me.comm, TUTTI_BFLOAT16, me.rank == 0 ? 256 : 1) == std::vector{260.0});
  });
}

TEST_CASE("narrow_partials rounds at each step, except in a mean or if reproducible is set") {
  const Settings settings{{"algorithm", "ring"}, {"narrow_partials", "1"}};
  run({.size = 5, .settings = settings}, [](Rank& me) {
    // 256 absorbs each 1 that is added after it, and each block starts at another rank.
    const double value = me.rank == 0 ? 256 : 1;
    RANK_CHECK(sums_of(me.comm, TUTTI_BFLOAT16, value) == (std::vector{256.0, 260.0}));
    check(me, hard_sum(narrow_types[0], TUTTI_AVG, me.size, 203));
    check(me, {.count = 203, .dtype = TUTTI_INT8, .op = TUTTI_AVG});

    const Settings ordered{{"reproducible", "1"}, {"algorithm", "butterfly"}};
    tutti_comm* part = nullptr;
    RANK_OK(tutti_comm_split(me.comm, 0, 0, make_config(ordered).get(), &part));
    check_narrow_floats(me, part);
    RANK_OK(tutti_comm_destroy(part));
  });
}

TEST_CASE("ranks must agree on narrow_partials") {
  run({.size = 2, .init = false}, [](Rank& me) {
    me.settings["narrow_partials"] = std::to_string(me.rank);
    RANK_FAILS(me.init(), TUTTI_MISMATCH, "narrow_partials=0", "narrow_partials=1");
  });
}

TEST_CASE("only a plan with partial sums pays for their width in its tiles") {
  const auto tiles = [](int size, const char* algorithm, tutti_dtype dtype, tutti_op op) {
    tutti::Settings settings;
    settings.algorithm = algorithm;
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    PlanCache plan_cache({{.sites = std::vector<Site>(size)}, ranks, 0, size}, settings);
    const tutti::Call call{.collective = Collective::allreduce,
                           .dtype = static_cast<uint8_t>(dtype),
                           .op = static_cast<uint8_t>(op),
                           .count = (48 << 20) / element_size(dtype)};
    return plan_cache.find(call, nullptr).tiling_of({call}).tiles;
  };
  for (const auto& [size, algorithm] : {std::pair(2, "ring"), std::pair(4, "one_shot"),
                                        std::pair(4, "star"), std::pair(4, "two_shot")}) {
    const size_t usual = tiles(size, algorithm, TUTTI_FLOAT32, TUTTI_SUM);
    CHECK(tiles(size, algorithm, TUTTI_BFLOAT16, TUTTI_SUM) == usual);
    CHECK(tiles(size, algorithm, TUTTI_INT8, TUTTI_AVG) == usual);
  }
  CHECK(tiles(4, "ring", TUTTI_BFLOAT16, TUTTI_SUM) ==
        2 * tiles(4, "ring", TUTTI_FLOAT32, TUTTI_SUM));
}

}  // namespace tutti::testing
