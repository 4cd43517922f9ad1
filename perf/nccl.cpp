// Times what libnccl.so.2 adds to a call on host memory. Blocks of one call alternate between
// NCCL's ABI and tutti's own, so that a drift in the machine's speed affects both alike:
//
//     tutti-run -n 2 --bind-to core nccl_perf
#include "compat/nccl/nccl.hpp"

#include <tutti/tutti.hpp>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include "perf/json_file.hpp"

namespace {

using namespace tutti::nccl;
using tutti::perf::Json;

void check(ncclResult_t result) {
  if (result != ncclSuccess) throw std::runtime_error(ncclGetLastError(nullptr));
}

void check(tutti_status status) { tutti::throw_if_failed(status); }

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[static_cast<size_t>(share * static_cast<double>(values.size()))];
}

struct Benchmark {
  tutti::Comm comm;
  int rounds = 0, calls = 0;
  std::vector<float> in = std::vector<float>(1024, static_cast<float>(comm.rank() + 1));
  std::vector<float> out = std::vector<float>(in.size() * comm.size());
  Json results = Json::array();

  double nanoseconds_a_call(const auto& call) const {
    comm.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) call();
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    return time.count() / calls;
  }

  // Also warms the call up.
  std::vector<float> output_of(const auto& call) {
    std::ranges::fill(out, 0.0f);
    nanoseconds_a_call(call);
    return out;
  }

  void compare(const char* name, const auto& through_tutti, const auto& through_nccl) {
    if (output_of(through_tutti) != output_of(through_nccl)) {
      throw std::runtime_error(fmt::format("{}: the two ABIs give different results", name));
    }
    std::vector<double> tutti_ns(rounds), nccl_ns(rounds), added(rounds);
    for (int round = 0; round < rounds; ++round) {  // Each goes first in half of the rounds.
      if (round % 2 == 0) tutti_ns[round] = nanoseconds_a_call(through_tutti);
      nccl_ns[round] = nanoseconds_a_call(through_nccl);
      if (round % 2 == 1) tutti_ns[round] = nanoseconds_a_call(through_tutti);
    }
    comm.allreduce(tutti_ns, tutti_ns, TUTTI_MAX);
    comm.allreduce(nccl_ns, nccl_ns, TUTTI_MAX);
    std::ranges::transform(nccl_ns, tutti_ns, added.begin(), std::minus());
    const double own = quantile(tutti_ns, 0.5), other = quantile(nccl_ns, 0.5);
    const double low = quantile(added, 0.25), median = quantile(added, 0.5);
    const double high = quantile(added, 0.75);
    results.push_back({{"case", name},
                       {"tutti_ns", own},
                       {"nccl_ns", other},
                       {"added_ns", median},
                       {"added_quartiles_ns", {low, high}}});
    if (comm.rank() == 0) {
      std::printf("%-32s%8.0f%8.0f%8.0f%8.0f to %.0f\n", name, own, other, median, low, high);
    }
  }
};

void compare_all(Benchmark& benchmark, ncclComm_t nccl) {
  tutti_comm* const comm = benchmark.comm.get();
  const float* const in = benchmark.in.data();
  float* const out = benchmark.out.data();
  const auto tutti_sum = [=](size_t count) {
    check(tutti_allreduce(comm, in, out, count, TUTTI_FLOAT32, TUTTI_SUM, nullptr, nullptr));
  };
  const auto nccl_sum = [=](size_t count) {
    check(ncclAllReduce(in, out, count, ncclFloat32, ncclSum, nccl, nullptr));
  };
  benchmark.compare(
      "allreduce, 8 B", [=] { tutti_sum(2); }, [=] { nccl_sum(2); });
  benchmark.compare(
      "allreduce, 4 KiB", [=] { tutti_sum(1024); }, [=] { nccl_sum(1024); });
  benchmark.compare(
      "broadcast, 8 B",
      [=] { check(tutti_broadcast(comm, in, out, 2, TUTTI_FLOAT32, 0, nullptr, nullptr)); },
      [=] { check(ncclBroadcast(in, out, 2, ncclFloat32, 0, nccl, nullptr)); });
  benchmark.compare(
      "allgather, 8 B",
      [=] { check(tutti_allgather(comm, in, out, 2, TUTTI_FLOAT32, nullptr, nullptr)); },
      [=] { check(ncclAllGather(in, out, 2, ncclFloat32, nccl, nullptr)); });
  benchmark.compare(
      "allreduce in a group, 8 B", [=] { tutti_sum(2); },
      [=] {
        check(ncclGroupStart());
        nccl_sum(2);
        check(ncclGroupEnd());
      });

  const int rank = benchmark.comm.rank(), size = benchmark.comm.size();
  const int right = (rank + 1) % size, left = (rank + size - 1) % size;
  tutti_options batched{};
  batched.struct_size = sizeof batched;
  check(tutti_batch_create(comm, &batched.batch));
  benchmark.compare(
      "send and receive in a group, 8 B",
      [&] {
        check(tutti_send(comm, in, 2, TUTTI_FLOAT32, right, 0, &batched, nullptr));
        check(tutti_recv(comm, out, 2, TUTTI_FLOAT32, left, 0, &batched, nullptr));
        check(tutti_batch_post(batched.batch, nullptr));
      },
      [=] {
        check(ncclGroupStart());
        check(ncclSend(in, 2, ncclFloat32, right, nccl, nullptr));
        check(ncclRecv(out, 2, ncclFloat32, left, nccl, nullptr));
        check(ncclGroupEnd());
      });
  check(tutti_batch_destroy(batched.batch));
}

ncclComm_t init_nccl_beside(const tutti::Comm& comm) {
  ncclUniqueId id{};
  if (comm.rank() == 0) check(ncclGetUniqueId(&id));
  check(tutti_broadcast(comm.get(), &id, &id, sizeof id, TUTTI_UINT8, 0, nullptr, nullptr));
  ncclComm_t nccl = nullptr;
  check(ncclCommInitRank(&nccl, comm.size(), id, comm.rank()));
  return nccl;
}

}  // namespace

int main(int argc, char** argv) try {
  std::string json;
  int rounds = 101, calls = 1000;
  CLI::App app("Times calls on host memory through libnccl.so.2 and through tutti's own ABI.");
  app.add_option("--rounds", rounds, "Blocks for each ABI")->check(CLI::PositiveNumber);
  app.add_option("-n", calls, "Calls in a block")->check(CLI::PositiveNumber);
  app.add_option("-J,--json", json, "Also write the results to this file");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  Benchmark benchmark{.comm = tutti::Comm(), .rounds = rounds, .calls = calls};
  const bool reports = benchmark.comm.rank() == 0;
  if (reports) std::printf("%-32s%8s%8s%8s    quartiles\n", "ns", "tutti", "NCCL", "added");
  auto* const nccl = init_nccl_beside(benchmark.comm);
  compare_all(benchmark, nccl);
  check(ncclCommDestroy(nccl));
  if (reports && !json.empty()) {
    tutti::perf::write_json_file(
        json, {{"ranks", benchmark.comm.size()}, {"results", benchmark.results}});
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
