// With `survive`, a failure of one rank removes only that rank.
#include <sys/resource.h>

#include <catch2/catch.hpp>

#include "tests/failures/sockets.hpp"
#include "tests/survival/survivors.hpp"

namespace tutti::testing {
namespace {

TEST_CASE("a rank whose wait is interrupted leaves, and the others go on") {
  const std::string wait = GENERATE("collective", "receive");
  for (JobOptions job : as_processes(3, surviving + patient)) {
    job.init = false;
    run(job, [&](Rank& me) {
      static bool pressed = false;
      const ConfigPointer config = make_config(me.settings);
      RANK_OK(tutti_config_set_interrupt(config.get(), [](void*) -> int { return pressed; }, {}));
      RANK_OK(tutti_comm_init(config.get(), &me.comm));
      take_part(me);
      if (me.rank == 0) {
        pressed = true;
        RANK_FAILS(wait == "collective" ? attempt(me, {.count = 1000})
                                        : tutti_recv(me.comm, nullptr, 0, TUTTI_INT8, 1, 0, {}, {}),
                   TUTTI_ABORTED, "interrupt");
        me.signal("interrupted");
      } else {
        me.await("interrupted");
        RANK_MASK(take_part(me), all_but(3, {0}));
      }
      me.meet("over");
    });
  }
}

// Tagged [slow] to keep it out of sanitizer builds, which need address space of their own.
TEST_CASE("a rank that runs out of memory leaves, and the others go on", "[slow]") {
  run({.size = 3, .settings = surviving + patient}, [](Rank& me) {
    take_part(me);
    std::vector<int32_t> values(8 << 20, 1);
    if (me.rank == 0) {
      const rlimit none{0, RLIM_INFINITY};
      RANK_CHECK(setrlimit(RLIMIT_AS, &none) == 0);
    }
    const tutti_status status =
        tutti_allreduce(me.comm, values.data(), values.data(), values.size(), TUTTI_INT32,
                        TUTTI_SUM, nullptr, nullptr);
    if (me.rank == 0) {
      const rlimit all{RLIM_INFINITY, RLIM_INFINITY};
      RANK_CHECK(setrlimit(RLIMIT_AS, &all) == 0);
      RANK_FAILS(status, TUTTI_SYSTEM_ERROR, "memory");
    } else {
      RANK_OK(status);
      RANK_CHECK(values == std::vector<int32_t>(values.size(), 2));
    }
    me.meet("over");
  });
}

// The subcommunicator's rank 0 would win a tie, if it were not known to be dead.
TEST_CASE("a rank that dies inside a split is known to be dead in its subcommunicator") {
  Job job({.size = 3, .settings = surviving + patient}, [](Rank& me) {
    take_part(me);
    tutti_comm* part = nullptr;
    if (me.rank == 0) {
      // Rank 0 dies as soon as it has the subcommunicator's doorbells, which are created before the
      // first barrier.
      const auto descriptors = [] {
        return std::ranges::count_if(
            std::filesystem::directory_iterator("/proc/self/fd"), [](const auto& entry) {
              std::error_code closed;
              return contains(std::filesystem::read_symlink(entry, closed).string(), "eventfd");
            });
      };
      std::thread([descriptors, before = descriptors()] {
        while (descriptors() == before) continue;
        _exit(0);
      }).detach();
    }
    RANK_OK(tutti_comm_split(me.comm, me.rank / 2, 0, nullptr, &part));
    if (me.rank == 0) sleep_until_killed();
    RANK_OK(tutti_barrier(part, nullptr, nullptr));
    RANK_CHECK(active_in(part).back() == 1);
    RANK_OK(tutti_comm_destroy(part));
  });
  job.finish();
}

TEST_CASE("lifelines that were reset are reconnected, so that later deaths are known") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  Job job(across(hosts, 2, 2, surviving + patient), [](Rank& me) {
    if (me.rank == 1) RANK_CHECK(reset_tcp_connections() > 0);
    me.meet("reset");
    take_part(me);
    // One connection is the link, and the second is the lifeline that this rank has reopened.
    while (tcp_connections().size() < 2) sleep_for(1ms);
    sleep_for(beyond_short);
    me.meet("reconnected");
    if (me.rank == 0) _exit(0);
    RANK_MASK(take_part(me), all_but(2, {0}));
  });
  job.finish();
}

TEST_CASE("a replacement shrinks with survivors that have shrunk before") {
  Job job({.size = 3, .settings = surviving + patient}, [](Rank& me) {
    const auto shrink_to = [&](int size) {
      tutti_comm* part = nullptr;
      RANK_OK(tutti_comm_shrink(me.comm, nullptr, &part));
      RANK_CHECK(tutti_comm_size(part) == size);
      RANK_OK(tutti_barrier(part, nullptr, nullptr));
      RANK_OK(tutti_comm_destroy(part));
    };
    if (!me.settings.contains("rejoin")) {
      if (me.rank == 2) _exit(0);
      RANK_MASK(take_part(me), all_but(3, {2}));
      shrink_to(2);
      std::array<char, TUTTI_TICKET_SIZE> ticket{};
      RANK_OK(tutti_comm_ticket(me.comm, ticket.data(), ticket.size()));
      me.signal("ticket", ticket.data());
    }
    admit_somebody(me);
    shrink_to(3);
    me.meet("over");
  });
  job.replace(2, {{"rejoin", "1"}, {"ticket", job.await("ticket")}});
  job.finish();
}

// A callback keeps the progress thread from seeing the loss until the replacement has come.
TEST_CASE("a receive that fails after its peer was replaced names the process that died") {
  Job job({.size = 3, .settings = surviving + patient}, [](Rank& me) {
    const auto receive_from = [&](int peer) {
      tutti_work* work = nullptr;
      RANK_OK(tutti_recv(me.comm, nullptr, 0, TUTTI_INT8, peer, 0, nullptr, &work));
      return work;
    };
    tutti_work* doomed = nullptr;
    if (me.rank == 0) {
      doomed = receive_from(2);
      tutti_work* held = receive_from(1);
      const auto hold = [](void* rank, tutti_status, const char*) {
        static_cast<Rank*>(rank)->signal("held");
        static_cast<Rank*>(rank)->await("admitted");
      };
      RANK_OK(tutti_work_on_done(held, hold, &me));
      RANK_OK(tutti_work_release(held));
      std::array<char, TUTTI_TICKET_SIZE> ticket{};
      RANK_OK(tutti_comm_ticket(me.comm, ticket.data(), ticket.size()));
      me.signal("ticket", ticket.data());
    } else if (me.rank == 1) {
      me.await("ticket");
      RANK_OK(tutti_send(me.comm, nullptr, 0, TUTTI_INT8, 0, 0, nullptr, nullptr));
    } else if (!me.settings.contains("rejoin")) {
      me.signal("victim", std::to_string(getpid()));
      me.await("held");
      _exit(0);
    }
    if (me.rank != 2) me.await("held"), RANK_MASK(take_part(me), all_but(3, {2}));
    admit_somebody(me);
    if (me.rank == 0) {
      me.signal("admitted");
      RANK_FAILS(tutti_work_wait(doomed), TUTTI_PEER_LOST, "pid " + me.await("victim") + ")");
      RANK_OK(tutti_work_release(doomed));
    }
    me.meet("over");
  });
  job.replace(2, {{"rejoin", "1"}, {"ticket", job.await("ticket")}});
  job.finish();
}

}  // namespace
}  // namespace tutti::testing
