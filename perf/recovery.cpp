// Times how long the survivors of a SIGKILL take to finish their next collective. In each round one
// rank kills itself in the middle of a run of allreduces, and the job then takes it back:
//
//     tutti-run -n 8 --restart 100 recovery_perf
#include <tutti/tutti.hpp>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <vector>

#include "perf/json_file.hpp"

namespace {

constexpr int rounds = 25;
constexpr size_t elements = 4096;

// All ranks of a host read the same clock, so their times can be compared.
double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

bool has_all(const tutti::Comm& comm) { return std::ranges::count(comm.active(), 0) == 0; }

}  // namespace

int main(int argc, char** argv) try {
  std::string json;
  CLI::App app("Times the recovery from a killed rank. Start it with tutti-run --restart.");
  app.add_option("-J,--json", json, "Also write the results to this file");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  const tutti::Comm comm;
  std::vector<float> data(elements);
  // A replacement rank starts with zeros here, so an allreduce with MAX gives it the earlier times.
  std::vector<double> seconds(rounds);
  for (comm.admit();;) {
    comm.allreduce(seconds, seconds, TUTTI_MAX);
    const auto round = std::ranges::find(seconds, 0.0) - seconds.begin();
    if (round == rounds) break;
    for (int call = 0; call < 100; ++call) comm.allreduce(data, data);
    std::array began{now()};
    comm.allreduce(began, began, TUTTI_MIN);
    if (comm.rank() == round % comm.size()) std::raise(SIGKILL);
    do comm.allreduce(data, data);
    while (has_all(comm));
    seconds[round] = now() - began[0];
    while (!has_all(comm)) comm.admit();
  }
  std::ranges::sort(seconds);
  if (comm.rank() == 0) {
    std::printf(
        "%d ranks, %d kills: the last survivor finished after %.1f ms (median), %.1f ms at most\n",
        comm.size(), rounds, 1e3 * seconds[rounds / 2], 1e3 * seconds.back());
    if (!json.empty()) {
      tutti::perf::write_json_file(json, {{"ranks", comm.size()}, {"seconds", seconds}});
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
