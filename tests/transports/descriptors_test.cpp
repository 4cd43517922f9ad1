// Links and requests where descriptors are scarce: for a moment, for good, or for many ranks.
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/un.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <cstring>
#include <ctime>
#include <numeric>
#include <thread>

#include "lib/os/mapping.hpp"
#include "tests/support/messages.hpp"
#include "tests/transports/own_sockets.hpp"

namespace tutti::testing {
namespace {

using namespace std::chrono_literals;

// Root is exempt from the limit on descriptors in flight.
void become_ordinary_user(rlim_t descriptors) {
  constexpr uid_t nobody = 65534;
  const rlimit limit{descriptors, descriptors};
  RANK_CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
  if (geteuid() != 0) return;
  RANK_CHECK(setuid(nobody) == 0);
  // A change of user clears both.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_DUMPABLE, 1);
}

void allow_64(Rank& /*me*/) { become_ordinary_user(64); }
void allow_1024(Rank& /*me*/) { become_ordinary_user(1024); }

std::vector<Descriptor> use_up_descriptors(int spare = 0) {
  std::vector<Descriptor> held;
  for (int number = 0; (number = dup(STDERR_FILENO)) >= 0;) held.emplace_back(number, "dup");
  for (; spare > 0; --spare) held.pop_back();
  return held;
}

// They count as in flight until the sockets close.
std::vector<Descriptor> put_in_flight(size_t count) {
  std::array numbers{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM, 0, numbers.data());
  std::vector<Descriptor> held;
  for (const int number : numbers) held.emplace_back(number, "socketpair");
  try {
    send_files(numbers[0], std::array{std::byte{}}, std::vector(count, STDERR_FILENO));
  } catch (const SystemFailure& failure) {
    // Other processes of this user have done it already.
    RANK_CHECK(failure.in_flight(), "{}", failure.what());
  }
  return held;
}

std::jthread release_soon(std::vector<Descriptor> held) {
  return std::jthread([held = std::move(held)]() mutable {
    std::this_thread::sleep_for(400ms);
    held.clear();
  });
}

// A sanitizer needs descriptors of its own to check an exception's type.
constexpr bool can_run_out = !sanitized;

TEST_CASE("a link is made although a rank's own code uses up its descriptors for a moment") {
  if (!can_run_out) return;
  // With more to spare it gets further: to the socket, to each memory file, to the peer's files.
  const int spare = GENERATE(0, 1, 2, 3, 5);
  run({.before_init = allow_64}, [=](Rank& me) {
    const std::jthread hog =
        me.rank == 1 ? release_soon(use_up_descriptors(spare)) : std::jthread();
    me.meet("short");
    check(me, {.count = 100'000});
    RANK_CHECK(tcp_connections().empty());
  });
}

TEST_CASE("a rank that cannot accept for a moment neither fails nor spins") {
  if (!can_run_out) return;
  run({.before_init = allow_64}, [](Rank& me) {
    if (me.rank == 1) {
      const std::vector<Descriptor> held = use_up_descriptors();
      me.signal("short");
      const std::clock_t before = std::clock();
      std::this_thread::sleep_for(600ms);
      RANK_CHECK(std::clock() - before < CLOCKS_PER_SEC / 20);
    }
    me.await("short");
    check(me, {});
  });
}

TEST_CASE("a split waits for a moment's shortage of descriptors") {
  if (!can_run_out) return;
  run({.before_init = allow_64}, [](Rank& me) {
    check(me, {});
    const std::jthread hog = me.rank == 1 ? release_soon(use_up_descriptors()) : std::jthread();
    tutti_comm* part = nullptr;
    RANK_OK(tutti_comm_split(me.comm, 0, 0, nullptr, &part));
    check(me, {}, {}, part);
    RANK_OK(tutti_comm_destroy(part));
  });
}

TEST_CASE("a shortage of descriptors that lasts is an error that names the limit") {
  if (!can_run_out) return;
  const int caller = GENERATE(0, 1);
  Job job({.before_init =
               [](Rank& me) {
                 allow_64(me);
                 if (me.rank == 1) me.settings["silence"] = "1";
               }},
          [=](Rank& me) {
            const auto held = me.rank == 1 ? use_up_descriptors() : std::vector<Descriptor>();
            me.meet("short");
            if (me.rank == caller) tutti_barrier(me.comm, nullptr, nullptr);
            if (me.rank == 0) me.await("never");
            while (tutti_comm_status(me.comm) == TUTTI_OK) std::this_thread::sleep_for(10ms);
            RANK_FAILS(tutti_comm_status(me.comm), TUTTI_SYSTEM_ERROR, "rank 1", "ulimit -n");
            _exit(0);
          });
  CHECK(job.wait(1) == 0);
}

TEST_CASE("a shrink returns an error if the shortage of descriptors lasts") {
  if (!can_run_out) return;
  run({.settings = {{"silence", "1"}}, .before_init = allow_64}, [](Rank& me) {
    check(me, {});
    if (me.rank == 1) _exit(0);
    RANK_FAILS(tutti_barrier(me.comm, nullptr, nullptr), TUTTI_PEER_LOST);
    std::this_thread::sleep_for(200ms);  // The service thread closes its last connections.
    const std::vector<Descriptor> held = use_up_descriptors();
    const rlimit none{0, 64};
    RANK_CHECK(setrlimit(RLIMIT_NOFILE, &none) == 0);
    tutti_comm* part = nullptr;
    RANK_FAILS(tutti_comm_shrink(me.comm, nullptr, &part), TUTTI_SYSTEM_ERROR, "ulimit -n");
    _exit(0);
  });
}

TEST_CASE("a link is made once the user has few enough descriptors in flight") {
  run({.before_init = allow_64}, [](Rank& me) {
    const std::jthread hog = me.rank == 1 ? release_soon(put_in_flight(100)) : std::jthread();
    me.meet("in flight");
    check(me, {.count = 100'000});
  });
}

TEST_CASE("ranks of one host do not fall back to TCP while a Unix listener's backlog is full") {
  Job job({}, [](Rank& me) {
    if (me.rank == 1) {
      const int listener = unix_listeners().at(0);
      sockaddr_un address{};
      socklen_t length = sizeof address;
      RANK_CHECK(getsockname(listener, reinterpret_cast<sockaddr*>(&address), &length) == 0);
      RANK_CHECK(listen(listener, 0) == 0);
      me.signal("name", address.sun_path + 1);
      me.await("rank 0 is linked");
    } else {
      const std::string name = me.await("name");
      sockaddr_un address{AF_UNIX};
      const socklen_t length =
          offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, name.size());
      me.await("stopped");
      // A connection stays in the backlog after it has closed.
      for (int error = 0; error != EAGAIN;) {
        const Descriptor caller(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket");
        error =
            connect(caller.get(), reinterpret_cast<sockaddr*>(&address), length) == 0 ? 0 : errno;
        RANK_CHECK(error == 0 || error == EAGAIN, "{}", std::strerror(error));
      }
      me.signal("full");
    }
    me.rank == 0 ? send(me, {1, 0, 8}) : receive(me, {0, 0, 8});
    RANK_CHECK(tcp_connections().empty());
    me.signal("rank 0 is linked");
    me.meet("checked");
  });
  job.await("name");
  job.stop(1);
  job.signal("stopped");
  job.await("full");
  std::this_thread::sleep_for(300ms);
  job.resume(1);
  job.finish();
}

// Each rank sends its number to every other.
void send_to_all(const Rank& me) {
  std::vector<int32_t> heard(me.size, me.rank);
  std::vector<tutti_work*> works;
  for (int peer = 0; peer < me.size; ++peer) {
    if (peer == me.rank) continue;
    RANK_OK(
        tutti_recv(me.comm, &heard[peer], 1, TUTTI_INT32, peer, 0, nullptr, &works.emplace_back()));
    RANK_OK(tutti_send(me.comm, &me.rank, 1, TUTTI_INT32, peer, 0, nullptr, &works.emplace_back()));
  }
  for (tutti_work* work : works) RANK_OK(finish(work));
  for (int peer = 0; peer < me.size; ++peer) RANK_CHECK(heard[peer] == peer);
}

TEST_CASE("128 ranks of an ordinary user link each to each with 1024 descriptors", "[slow]") {
  const bool threads = GENERATE(true, false);
  // A busy machine must not make a rank look silent.
  const Settings settings{{"survive", "1"}, {"silence", "200"}};
  run({.size = sanitized ? 24 : 128,
       .settings = settings,
       .threads = threads,
       .before_init = allow_1024,
       .deadline = 600s},
      [](Rank& me) {
        for (const Operation operation : all_operations) check(me, {operation, 3, TUTTI_INT32});
        send_to_all(me);
        tutti_comm* part = nullptr;
        RANK_OK(tutti_comm_split(me.comm, me.rank % 4, 0, nullptr, &part));
        check(me, {Operation::alltoall, 50, TUTTI_INT32}, {}, part);
        RANK_OK(tutti_comm_destroy(part));
        std::vector<int32_t> active(me.size);
        RANK_OK(tutti_comm_active(me.comm, active.data()));
        RANK_CHECK(std::reduce(active.begin(), active.end()) == me.size);
      });
}

// It has no majority, so only the lifelines can tell it that the others have ended.
TEST_CASE("a surviving thread goes on alone when the other threads have left") {
  run({.size = 3, .settings = {{"survive", "1"}}, .threads = true}, [](Rank& me) {
    check(me, {});
    if (me.rank < 2) return;
    int32_t sum = 5;
    RANK_OK(tutti_allreduce(me.comm, &sum, &sum, 1, TUTTI_INT32, TUTTI_SUM, nullptr, nullptr));
    RANK_CHECK(sum == 5);
  });
}

TEST_CASE("threads are linked through TCP if shared memory is not allowed") {
  run({.size = 3, .settings = {{"transports", "tcp"}}, .threads = true}, [](Rank& me) {
    send_to_all(me);
    RANK_CHECK(tcp_connections().size() >= 4);
    me.meet("counted");
  });
}

TEST_CASE("a rank has links to threads and to processes at once") {
  const ReservedPort port;
  run({.init = false}, [&](Rank& process) {
    std::vector<std::jthread> threads;
    threads.reserve(2);
    for (const int rank : {process.rank, process.rank + 2}) {
      threads.emplace_back([&, rank] {
        Rank me{rank,
                4,
                process.board,
                {{"rank", std::to_string(rank)}, {"size", "4"}, {"address", port.address()}}};
        RANK_OK(me.init());
        for (const Operation operation : all_operations) check(me, {operation, 50'000});
        send_to_all(me);
        RANK_OK(me.destroy());
      });
    }
  });
}

}  // namespace
}  // namespace tutti::testing
