// Sums whose last bits depend on the order of their terms.
#pragma once

#include <random>

#include "tests/survival/survivors.hpp"

namespace tutti::testing {

// A hash of the result of an allreduce and of a reduce-scatter of seeded floats.
inline std::string digest_of_sums(const Rank& me, size_t count) {
  std::mt19937 random(me.rank);
  std::vector<float> in(count);
  for (float& value : in) value = std::uniform_real_distribution<float>(-1, 1)(random);
  const size_t block = count / me.size;
  std::vector<float> out(count + block);
  RANK_OK(tutti_allreduce(me.comm, in.data(), out.data(), count, TUTTI_FLOAT32, TUTTI_SUM, {}, {}));
  RANK_OK(tutti_reduce_scatter(me.comm, in.data(), out.data() + count, block, TUTTI_FLOAT32,
                               TUTTI_SUM, {}, {}));
  const std::string_view bytes(reinterpret_cast<char*>(out.data()), out.size() * sizeof(float));
  return std::to_string(std::hash<std::string_view>()(bytes));
}

// Rank 0's digests for each count.
inline std::string digests_of(const JobOptions& options, const std::vector<size_t>& counts) {
  Job job(options, [&](Rank& me) {
    std::string digests;
    for (const size_t count : counts) digests += digest_of_sums(me, count) + " ";
    if (me.rank == 0) me.signal("digests", digests);
  });
  std::string digests = job.await("digests");
  job.finish();
  return digests;
}

}  // namespace tutti::testing
