// Every algorithm on every layout of ranks, plain and replayed. By default each layout takes a few
// of the algorithms, in turn. With CUDA_EVERY=1 it takes them all.
#include <catch2/catch.hpp>

#include "tests/cuda/on_gpu.hpp"
#include "tests/failures/faults.hpp"
#include "tests/support/dice.hpp"

namespace tutti::testing {
namespace {

const std::vector<std::string> algorithms{
    "auto",      "one_shot",       "two_shot", "star",   "pairwise",     "doubling",
    "butterfly", "bruck",          "binomial", "binary", "ordered_tree", "ring",
    "leaders",   "leaders_direct", "relay",    "lanes",  "double_tree",  "lanes_butterfly"};

void check_algorithms(const Rank& me, OnGpu& gpu, uint64_t seed) {
  const size_t step = from_environment("CUDA_EVERY", 0) != 0 ? 1 : sanitized ? 18 : 9;
  for (size_t index = seed % step; index < algorithms.size(); index += step) {
    me.note(algorithms[index]);
    tutti_comm* part = nullptr;
    RANK_OK(tutti_comm_split(me.comm, 0, 0, make_config({{"algorithm", algorithms[index]}}).get(),
                             &part));
    check_with_replays(me, gpu, part, every_operation(seed * 100 + index, me.size, 12'000));
    RANK_OK(tutti_comm_destroy(part));
  }
}

TEST_CASE("every algorithm is right for 1 to 9 ranks on one host") {
  const int size = GENERATE(range(1, 10));
  const bool threads = GENERATE(false, true);
  CAPTURE(size, threads);
  run({.size = size, .settings = {{"cuda_buffer", "256"}}, .threads = threads, .deadline = 600s},
      [&](Rank& me) {
        OnGpu gpu(me.rank / (size % 3 + 1));
        check_algorithms(me, gpu, size + (threads ? 4 : 0));
        if (STAND_IN(bytes_moved_on_host) != nullptr)
          RANK_CHECK(STAND_IN(bytes_moved_on_host)() == 0);
      });
}

TEST_CASE("every algorithm is right for 2 to 9 ranks on unequal hosts") {
  if (!Hosts::available()) return;
  const int size = GENERATE(range(2, 10));
  CAPTURE(size);
  const Hosts hosts(3);
  JobOptions options = across(hosts, 3, size, {{"cuda_buffer", "256"}});
  options.before_init = [&](Rank& me) { hosts.enter(me.rank % 3 == 1 ? 1 : me.rank == 5 ? 2 : 0); };
  options.deadline = 600s;
  run(options, [&](Rank& me) {
    OnGpu gpu(me.rank);
    check_algorithms(me, gpu, size + 1);
  });
}

// Two processes on two hosts have `size` ranks between them, as threads.
TEST_CASE("every algorithm is right for threads on unequal hosts") {
  if (!Hosts::available()) return;
  const int size = GENERATE(3, 6, 9);
  CAPTURE(size);
  const Hosts hosts(2);
  JobOptions options = across(hosts, 2, 2, {{"cuda_buffer", "256"}});
  options.init = false;
  options.deadline = 600s;
  run(options, [&](Rank& process) {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < size; ++rank) {
      if ((rank % 3 == 1 ? 1 : 0) != process.rank) continue;
      threads.emplace_back([&, rank] {
        Rank me{rank, size, process.board,
                process.settings +
                    Settings{{"rank", std::to_string(rank)}, {"size", std::to_string(size)}}};
        RANK_OK(me.init());
        OnGpu gpu(rank);
        check_algorithms(me, gpu, size / 3 + 2);
        RANK_OK(me.destroy());
      });
    }
  });
}

TEST_CASE("the ranks of a host map each other, however unequal the hosts") {
  if (!Hosts::available() || !has_stand_in()) return;
  const Hosts hosts(2);
  JobOptions options = across(hosts, 2, 4, {{"algorithm", "ring"}});
  options.before_init = [&](Rank& me) { hosts.enter(me.rank / 3); };
  run(options, [](Rank& me) {
    OnGpu gpu(me.rank);
    check(me, gpu, {.count = 40'000});
    // Only rank 1 has both its neighbours on its host.
    RANK_CHECK((STAND_IN(bytes_moved_on_host)() == 0) == (me.rank == 1));
  });
}

}  // namespace
}  // namespace tutti::testing
