// Jobs between hosts whose packets are delayed.
#include <sys/prctl.h>
#include <sys/wait.h>

#include <catch2/catch.hpp>

#include "perf/yardstick/delay.hpp"
#include "tests/scaling/sums.hpp"
#include "tests/support/dice.hpp"
#include "tests/transports/own_sockets.hpp"

namespace tutti::testing {
namespace {

// Hosts that reach each other only through a relay, which is a child process.
class DistantHosts : public Hosts {
 public:
  DistantHosts(int count, std::chrono::microseconds delay) : Hosts(count, 0), count_(count) {
    Board board;
    relay_ = fork();
    if (relay_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      relay(delay, board);
    }
    while (board.count("ready") == 0) {
      REQUIRE(waitpid(relay_, nullptr, WNOHANG) == 0);
      sleep_for(1ms);
    }
    for (int host = 0; host < count; ++host) {
      run(host, fmt::format("ip address add {}/24 dev eth0 && ip link set eth0 up", ipv4(host)));
    }
  }
  DistantHosts(const DistantHosts&) = delete;
  ~DistantHosts() {
    kill(relay_, SIGKILL);
    waitpid(relay_, nullptr, 0);
  }

  [[nodiscard]] JobOptions job(int size, const Settings& settings = {}) const {
    return across(*this, count_, size, settings);
  }

 private:
  [[noreturn]] void relay(std::chrono::microseconds delay, Board& board) const try {
    yardstick::DelayRelay relay(delay);
    for (int host = 0; host < count_; ++host) {
      enter(host);
      relay.add_host("eth0", ipv4(host));
    }
    board.post("ready", {});
    relay.run();
    _exit(0);
  } catch (const std::exception& error) {
    fmt::print(stderr, "the relay failed: {}\n", error.what());
    _exit(1);
  }

  int count_;
  pid_t relay_;
};

TEST_CASE("every collective is right over long links, with any algorithm") {
  if (!Hosts::available()) return;
  const DistantHosts hosts(2, 300us);
  const std::string algorithm =
      GENERATE("auto", "direct", "ring", "tree", "halving", "double_tree", "hierarchical");
  if (!is_sampled()) return;
  run(hosts.job(5, {{"algorithm", algorithm}, {"threads", "2"}}), [](Rank& me) {
    Dice own(me.rank + 1);
    for (const Operation operation : all_operations) {
      check(me, {.operation = operation, .count = 150'001, .root = 3}, random_placement(own));
    }
    check(me, {.count = 5'500'001}, random_placement(own));
  });
}

TEST_CASE("a sum has the same bits over long links as over short ones", "[slow]") {
  if (!Hosts::available()) return;
  const int size = GENERATE(7, 9);
  const std::vector<size_t> counts{9, 3'000, 100'000, 600'000};
  const Hosts near(7);
  const DistantHosts far(7, 5ms);
  CHECK(digests_of(far.job(size), counts) == digests_of(across(near, 7, size, {}), counts));
}

TEST_CASE("a long link has several connections, unless the setting gives their number") {
  if (!Hosts::available()) return;
  const DistantHosts hosts(2, 10ms);
  const auto [setting, expected] = GENERATE(std::pair("auto", 8U), std::pair("2", 2U));
  run(hosts.job(2, {{"connections", setting}}), [wanted = expected](Rank& me) {
    check(me, {.count = 1'000'000});
    // Both ends may dial at once, and a connection that is declined takes a moment to close.
    while (own_sockets(IPPROTO_TCP, false).size() != wanted) sleep_for(1ms);
    me.meet("counted");
  });
}

TEST_CASE("a job over long links loses a rank in mid-call, and takes a replacement") {
  if (!Hosts::available()) return;
  const DistantHosts hosts(2, 1ms);
  const Call large{.count = 1'500'000};
  Job job(hosts.job(4, surviving), [&](Rank& me) {
    if (!me.settings.contains("rejoin")) {
      std::array<char, TUTTI_TICKET_SIZE> ticket{};
      RANK_OK(tutti_comm_ticket(me.comm, ticket.data(), ticket.size()));
      if (me.rank == 0) me.signal("ticket", ticket.data());
      take_part(me, large);
      me.signal("under way");
      while (take_part(me, large) != all_but(4, {1})) continue;
    }
    admit_somebody(me);
    RANK_MASK(take_part(me, large), all_but(4, {}));
  });
  job.await("under way", 4);
  job.kill(1);
  job.replace(1, {{"rejoin", "1"}, {"ticket", job.await("ticket")}, {"address", ""}});
  job.finish();
}

}  // namespace
}  // namespace tutti::testing
