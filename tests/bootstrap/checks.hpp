// Helpers for the tests of the bootstrap.
#pragma once

#include <chrono>
#include <cstdlib>
#include <numeric>

#include "tests/support/job.hpp"

namespace tutti::testing {

// Exchanges data with every other rank, in messages of `count` elements.
inline void check_group(tutti_comm* comm, int rank, int size, size_t count = 1) {
  RANK_CHECK(tutti_comm_rank(comm) == rank && tutti_comm_size(comm) == size, "it is {} of {}",
             tutti_comm_rank(comm), tutti_comm_size(comm));
  std::vector<int> in(size * count), out(size * count);
  std::iota(in.begin(), in.end(), rank << 24);
  RANK_OK(tutti_alltoall(comm, in.data(), out.data(), count, TUTTI_INT32, nullptr, nullptr));
  for (size_t i = 0; i < out.size(); ++i) {
    RANK_CHECK(size_t(out[i]) == (i / count << 24) + rank * count + i % count);
  }
}

inline void check_job(Rank& me) { check_group(me.comm, me.rank, me.size); }

// Sets up a rank as a launcher would: with these environment variables, and without the settings
// `rank`, `size` and `address`.
inline void launch_with(Rank& me, const Settings& variables) {
  for (const char* key : {"rank", "size", "address"}) me.settings.erase(key);
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
}

inline std::string port_of(const Rank& me) {
  const std::string& address = me.settings.at("address");
  return address.substr(address.rfind(':') + 1);
}

}  // namespace tutti::testing
