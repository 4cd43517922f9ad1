// Process ids that say nothing about who a peer is. This program replaces the two functions from
// which the library gets them.
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <catch2/catch.hpp>

#include "tests/support/job.hpp"

namespace {
std::optional<pid_t> false_own_id;
std::optional<pid_t> false_peer_id;
}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {
pid_t getpid() noexcept { return false_own_id.value_or(static_cast<pid_t>(syscall(SYS_getpid))); }

int getsockopt(int socket, int level, int name, void* value, socklen_t* size) noexcept {
  const long result = syscall(SYS_getsockopt, socket, level, name, value, size);
  if (result == 0 && level == SOL_SOCKET && name == SO_PEERCRED && false_peer_id) {
    static_cast<ucred*>(value)->pid = *false_peer_id;
  }
  return static_cast<int>(result);
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace tutti::testing {
namespace {

TEST_CASE("forked ranks with equal addresses add up rightly, whatever their ids are said to be") {
  enum class Lie : uint8_t { peer_is_self, peer_is_zero, all_are_equal, ids_are_swapped };
  const Lie lie =
      GENERATE(Lie::peer_is_self, Lie::peer_is_zero, Lie::all_are_equal, Lie::ids_are_swapped);
  const char* single_copy = GENERATE("0", "1");
  const auto start_lying = [=](Rank& me) {
    me.signal(fmt::format("id {}", me.rank), std::to_string(getpid()));
    if (lie == Lie::peer_is_self) false_peer_id = getpid();
    if (lie == Lie::peer_is_zero) false_peer_id = 0;
    // The test's own process has memory at the same addresses too.
    if (lie == Lie::all_are_equal) false_own_id = false_peer_id = getppid();
    if (lie == Lie::ids_are_swapped) {
      false_peer_id = getpid();
      false_own_id = std::stoi(me.await(fmt::format("id {}", 1 - me.rank)));
    }
  };
  std::vector<float> in(1 << 20);
  std::vector<float> out(in.size());
  run({.settings = {{"transports", "shm"}, {"single_copy", single_copy}},
       .before_init = start_lying},
      [&](Rank& me) {
        std::ranges::fill(in, me.rank == 0 ? 1 : 10);
        for (int round = 0; round < 2; ++round) {
          RANK_OK(tutti_allreduce(me.comm, in.data(), out.data(), in.size(), TUTTI_FLOAT32,
                                  TUTTI_SUM, nullptr, nullptr));
          RANK_CHECK(std::ranges::count(out, 11) == std::ssize(out), "1 + 10 gave {}", out[0]);
        }
        RANK_OK(me.destroy());
        false_own_id.reset();  // The leak check needs the true one.
      });
}

// A socket pair has its maker's id at both ends, as every socket has in such a sandbox.
TEST_CASE("an inherited PMI_FD is used even if its peer seems to be this process") {
  const bool inherited = GENERATE(true, false);
  run({.size = 1, .init = false}, [=](Rank& me) {
    std::array sockets{-1, -1};
    const int kind = SOCK_STREAM | (inherited ? 0 : SOCK_CLOEXEC);
    RANK_CHECK(socketpair(AF_UNIX, kind, 0, sockets.data()) == 0);
    clearenv();
    setenv("PMI_FD", std::to_string(sockets[0]).c_str(), 1);
    setenv("PMI_RANK", "1", 1);
    setenv("PMI_SIZE", "2", 1);
    shutdown(sockets[1], SHUT_WR);
    me.settings.clear();
    RANK_CHECK(me.init() != TUTTI_OK);
    RANK_CHECK(contains(tutti_last_error(), "did not inherit") != inherited, "{}",
               tutti_last_error());
    std::array<char, 64> heard{};
    recv(sockets[1], heard.data(), heard.size() - 1, MSG_DONTWAIT);
    RANK_CHECK(contains(heard.data(), "cmd=init") == inherited);
  });
}

}  // namespace
}  // namespace tutti::testing
