// What the ranks of a job derive from their cards: threads, channels, delay and connections.
#include "lib/control/cores.hpp"

#include <catch2/catch.hpp>

#include "lib/topology/quota.hpp"
#include "tests/tools/program.hpp"

namespace tutti {
namespace {

using Threads = std::vector<int>;

Card on_cpus(uint64_t mask, uint64_t host = 0) {
  return {.host = host, .transports = {"tcp"}, .machine = host, .cpus = {mask}};
}

Roster roster_of(std::vector<Card> cards) { return FlatRoster{.cards = std::move(cards)}.unfold(); }

TEST_CASE("a rank has a thread for each CPU of its own") {
  CHECK(threads_of(std::array{on_cpus(0xff), on_cpus(0xf00)}) == Threads{8, 4});
  CHECK(threads_of(std::array{on_cpus(0xff), on_cpus(0xff, 1)}) == Threads{8, 8});
  CHECK(threads_of(std::vector(3, on_cpus(0x1ff))) == Threads{3, 3, 3});
  CHECK(threads_of(std::vector(3, on_cpus(0x3))) == Threads{1, 1, 1});
  CHECK(threads_of(std::array{on_cpus(~uint64_t{0}), Card{}}) == Threads{max_channels, 1});

  std::vector<Card> containers{on_cpus(0xff, 0), on_cpus(0xff, 1)};
  containers[1].machine = 0;
  containers[1].quota_millicpus = 3000;
  CHECK(threads_of(containers) == Threads{4, 3});

  std::vector<Card> cards{on_cpus(0xff), on_cpus(0xff00)};
  cards[0].quota_millicpus = cards[1].quota_millicpus = 5000;
  CHECK(threads_of(cards) == Threads{2, 2});
  cards[1].threads = 5;
  CHECK(threads_of(cards) == Threads{2, 5});
}

TEST_CASE("the rank with the fewest threads decides the channels, and the whole job counts") {
  const Roster roster = roster_of({on_cpus(0xff), on_cpus(0xff), on_cpus(0x700)});
  CHECK(roster.cluster().channels == 3);
  CHECK(roster.only(std::array{0, 1}).cluster().channels == 4);

  std::vector<Card> many(128);
  for (size_t rank = 0; rank < many.size(); ++rank) many[rank] = on_cpus(0xffff, rank);
  CHECK(roster_of(many).cluster().channels == 1);
  for (Card& card : many) card.descriptors = 8192;
  CHECK(roster_of(many).cluster().channels == 4);
}

TEST_CASE("delay deepens the pipelines and adds connections, but not within a host") {
  std::vector<Card> cards{on_cpus(1, 0), on_cpus(1, 1), on_cpus(2, 1), on_cpus(1, 2)};
  CHECK(roster_of(cards).cluster().depth == 1);
  CHECK(roster_of(cards).connections_to(1) == 1);

  for (Card& card : std::span(cards).subspan(1)) card.delay_microseconds = 5000;
  const Roster roster = roster_of(cards);
  CHECK(roster.cluster().delay == Approx(5e-3));
  CHECK(roster.cluster().depth == 64);
  CHECK(roster.connections_between(0, 1) == 4);
  CHECK(roster.connections_between(1, 2) == 1);
  CHECK(roster.only(std::array{1, 2}).cluster().depth == 1);
  // These two may be near each other, or as far apart as from rank 0.
  CHECK(roster.only(std::array{1, 3}).cluster().delay == 0);
  CHECK(roster.only(std::array{1, 3}).cluster().depth == 64);
}

TEST_CASE("the quota is the least of a cgroup's and its ancestors', in either version") {
  const testing::Folder folder;
  const auto write = [&](const std::string& file, const char* text) {
    std::filesystem::create_directories(std::filesystem::path(folder.path(file)).parent_path());
    folder.write(file, text);
  };
  CHECK(!cpu_quota(folder.path()));

  write("proc/self/cgroup", "0::/pods/one\n");
  write("sys/fs/cgroup/pods/one/cpu.max", "max 100000\n");
  CHECK(!cpu_quota(folder.path()));
  write("sys/fs/cgroup/pods/cpu.max", "250000 100000\n");
  CHECK(cpu_quota(folder.path()) == 2.5);

  write("proc/self/cgroup", "5:cpuset:/a\n4:cpu,cpuacct:/docker/hidden\n0::/\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n");
  CHECK(!cpu_quota(folder.path()));
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  CHECK(cpu_quota(folder.path()) == 4);
}

}  // namespace
}  // namespace tutti
