// Work handles, callbacks, the ways to create a communicator, and which objects may outlive which.
#include <atomic>
#include <catch2/catch.hpp>
#include <cmath>
#include <cstdlib>
#include <deque>
#include <thread>

#include "tests/support/messages.hpp"

namespace tutti::testing {
namespace {

const Call many_tiles{.count = 500'000};

void signal_done(void* rank, tutti_status status, const char* text) {
  RANK_CHECK(status == TUTTI_OK, "{}", text);
  const Rank& me = *static_cast<Rank*>(rank);
  me.signal(fmt::format("done {}", me.rank));
}

TEST_CASE("work advances with no further call") {
  for (const JobOptions& job : on_each_transport(3)) {
    run(job, [](Rank& me) {
      for (int poster = 0; poster < me.size; ++poster) {
        // The other ranks can finish their barrier only after all the poster's operations have
        // progressed.
        const std::string key = fmt::format("others done {}", poster);
        const Message message{(poster + (me.rank == poster ? 1 : 0)) % me.size, 0, 1 << 20};
        if (me.rank != poster) {
          if (me.rank == (poster + 1) % me.size) receive(me, message);
          check(me, many_tiles);
          check(me, {Operation::barrier});
          me.signal(key);
          continue;
        }
        const Trial trial(me.comm, many_tiles);
        tutti_work* work = nullptr;
        tutti_work* barrier = nullptr;
        Send posted(me, message);
        RANK_OK(trial.post(&work));
        RANK_OK(tutti_barrier(me.comm, nullptr, &barrier));
        me.await(key, me.size - 1);
        RANK_OK(finish(barrier));
        RANK_OK(finish(work));
        RANK_OK(posted.finish());
        trial.verify();
      }
    });
  }
}

TEST_CASE("a handle can be polled, waited for with a deadline, and waited for again") {
  for (const JobOptions& job : on_each_transport(2)) {
    run(job, [](Rank& me) {
      const Trial trial(me.comm, many_tiles);
      tutti_work* work = nullptr;
      int done = 0;
      if (me.rank == 1) me.await("gave up");
      RANK_OK(trial.post(&work));
      if (me.rank == 0) {
        for (double seconds : {0.0, 0.02}) {
          done = 1;
          RANK_OK(tutti_work_wait_for(work, seconds, &done));
          RANK_CHECK(done == 0);
        }
        me.signal("gave up");
        RANK_OK(tutti_work_wait_for(work, INFINITY, &done));
        RANK_CHECK(done == 1);
      }
      while (done == 0) RANK_OK(tutti_work_test(work, &done));
      trial.verify();
      RANK_OK(tutti_work_wait(work));
      RANK_OK(finish(work));
    });
  }
}

TEST_CASE("several threads wait for one handle") {
  run({}, [](Rank& me) {
    const Trial trial(me.comm, many_tiles);
    tutti_work* work = nullptr;
    RANK_OK(trial.post(&work));
    std::vector<std::jthread> waiters(3);
    for (std::jthread& waiter : waiters) {
      waiter = std::jthread([&] {
        RANK_OK(tutti_work_wait(work));
        trial.verify();
      });
    }
    waiters.clear();
    RANK_OK(tutti_work_release(work));
  });
}

TEST_CASE("destroy finishes posted work, whose handles may be released before or used after") {
  for (const JobOptions& job : on_each_transport(3)) {
    run(job, [](Rank& me) {
      const Trial released(me.comm, many_tiles);
      const Trial kept(me.comm, {Operation::alltoall, 1000});
      tutti_work* work = nullptr;
      RANK_OK(released.post(&work));
      RANK_OK(tutti_work_release(work));
      RANK_OK(kept.post(&work));
      Send sent(me, {(me.rank + 1) % 3, 0, 1 << 20});
      Receive received(me, {(me.rank + 2) % 3, 0, 1 << 20});
      RANK_OK(me.destroy());
      released.verify();
      kept.verify();
      int done = 0;
      RANK_OK(tutti_work_test(work, &done));
      RANK_CHECK(done == 1);
      RANK_OK(tutti_work_on_done(work, signal_done, &me));
      RANK_CHECK(me.board.count(fmt::format("done {}", me.rank)) == 1);
      RANK_OK(finish(work));
      RANK_OK(sent.finish());
      RANK_OK(received.finish());
    });
  }
}

// Doubles a number on two ranks repeatedly. Each allreduce is posted by the callback of the one
// before.
struct Chain {
  void post() {
    RANK_OK(tutti_allreduce(me.comm, &value, &value, 1, TUTTI_INT64, TUTTI_SUM, nullptr, &work));
    RANK_OK(tutti_work_on_done(work, advance, this));
  }

  static void advance(void* context, tutti_status status, const char* text) {
    RANK_CHECK(status == TUTTI_OK, "{}", text);
    Chain& chain = *static_cast<Chain*>(context);
    RANK_OK(tutti_work_release(chain.work));
    if (--chain.left > 0) return chain.post();
    signal_done(&chain.me, status, text);
  }

  Rank& me;
  int left;
  int64_t value = 1;
  tutti_work* work = nullptr;
};

TEST_CASE("a callback may release its handle and post the next operation") {
  for (const JobOptions& job : on_each_transport(2)) {
    run(job, [](Rank& me) {
      Chain chain{me, 60};
      chain.post();
      me.await(fmt::format("done {}", me.rank));
      RANK_CHECK(chain.value == int64_t{1} << 60);
    });
  }
}

TEST_CASE("an abort reaches each callback once, with its reason, and outlives the communicator") {
  run({}, [](Rank& me) {
    const tutti_callback record = [](void* rank, tutti_status status, const char* text) {
      RANK_CHECK(status == TUTTI_ABORTED && contains(text, "out of coffee"), "{}", text);
      static_cast<Rank*>(rank)->signal("called");
    };
    tutti_work* work = nullptr;
    RANK_OK(tutti_comm_on_abort(me.comm, record, &me));
    if (me.rank == 0) {
      RANK_OK(tutti_barrier(me.comm, nullptr, &work));
      RANK_OK(tutti_work_on_done(work, record, &me));
    }
    me.meet("ready");
    if (me.rank == 1) RANK_OK(tutti_comm_abort(me.comm, "out of coffee"));
    me.await("called", 3);
    RANK_FAILS(tutti_comm_status(me.comm), TUTTI_ABORTED, "out of coffee");
    RANK_OK(tutti_comm_on_abort(me.comm, record, &me));
    RANK_OK(me.destroy());
    me.meet("destroyed");
    RANK_CHECK(me.board.count("called") == 5);
    if (me.rank == 0) RANK_FAILS(finish(work), TUTTI_ABORTED, "out of coffee");
  });
}

TEST_CASE("one thread drives all the ranks through handles") {
  run({.size = 1, .init = false}, [](Rank&) {
    std::vector<tutti_comm*> comms(4);
    RANK_OK(tutti_comm_init_all(nullptr, 4, comms.data()));
    for (Operation operation : all_operations) {
      for (size_t count : {3, 100'000}) {
        std::deque<std::pair<Trial, tutti_work*>> posted;
        for (tutti_comm* comm : comms) {
          auto& [trial, work] = posted.emplace_back(Trial(comm, {operation, count}), nullptr);
          RANK_OK(trial.post(&work));
        }
        for (auto& [trial, work] : posted) {
          RANK_OK(finish(work));
          trial.verify();
        }
      }
    }
    for (tutti_comm* comm : comms) RANK_OK(tutti_comm_destroy(comm));
  });
}

tutti_comm* split(tutti_comm* comm, int color, int key) {
  tutti_comm* part = comm;
  RANK_OK(tutti_comm_split(comm, color, key, nullptr, &part));
  return part;
}

// The job's ranks that form `part`, in its order.
std::vector<int> members(const Rank& me, tutti_comm* part) {
  std::vector<int> ranks(tutti_comm_size(part));
  RANK_OK(tutti_allgather(part, &me.rank, ranks.data(), 1, TUTTI_INT32, nullptr, nullptr));
  RANK_CHECK(ranks[tutti_comm_rank(part)] == me.rank);
  return ranks;
}

TEST_CASE("split orders the new ranks by key, then by rank, and leaves out a negative color") {
  for (const JobOptions& job : on_each_transport(5)) {
    run(job, [](Rank& me) {
      const auto check_split = [&](int color, int key, const std::vector<int>& expected) {
        tutti_comm* part = split(me.comm, color, key);
        RANK_CHECK((part == nullptr) == (color < 0));
        if (part == nullptr) return;
        RANK_CHECK(members(me, part) == expected);
        RANK_OK(tutti_comm_destroy(part));
      };
      check_split(me.rank % 2, 0, me.rank % 2 == 0 ? std::vector{0, 2, 4} : std::vector{1, 3});
      check_split(INT32_MAX, -me.rank / 2, {4, 2, 3, 0, 1});
      check_split(me.rank, 0, {me.rank});
      check_split(me.rank < 2 ? -1 - me.rank : 7, 0, {2, 3, 4});
      check_split(-1, 0, {});
    });
  }
}

TEST_CASE("create_group needs only its members, and keeps their order") {
  for (const JobOptions& job : on_each_transport(3)) {
    run(job, [](Rank& me) {
      // Rank 1 takes no part in the first two, and has a collective pending on the parent.
      tutti_work* barrier = nullptr;
      if (me.rank == 1) RANK_OK(tutti_barrier(me.comm, nullptr, &barrier));
      for (const std::vector<int>& ranks : {std::vector{2, 0}, {0}, {1, 2, 0}}) {
        if (std::ranges::count(ranks, me.rank) == 0) continue;
        tutti_comm* part = nullptr;
        RANK_OK(tutti_comm_create_group(me.comm, ranks.data(), ranks.size(), 7, nullptr, &part));
        RANK_CHECK(members(me, part) == ranks);
        RANK_OK(tutti_comm_destroy(part));
      }
      RANK_OK(me.rank == 1 ? finish(barrier) : tutti_barrier(me.comm, nullptr, nullptr));
    });
  }
}

TEST_CASE("create_group joins more ranks than one level of its tree holds") {
  run({.size = 12, .threads = true}, [](Rank& me) {
    const std::vector ranks{3, 11, 0, 7, 1, 10, 2, 9, 4, 8, 6};
    if (me.rank == 5) return;
    tutti_comm* part = nullptr;
    RANK_OK(tutti_comm_create_group(me.comm, ranks.data(), ranks.size(), 0, nullptr, &part));
    RANK_CHECK(members(me, part) == ranks);
    RANK_OK(tutti_comm_destroy(part));
  });
}

TEST_CASE("create_group refuses bad lists, and tells all members when they disagree") {
  for (const bool lists_differ : {true, false}) {
    run({.size = 3}, [&](Rank& me) {
      tutti_comm* part = nullptr;
      const auto create = [&](const std::vector<int>& ranks, const Settings& settings = {}) {
        return tutti_comm_create_group(me.comm, ranks.data(), ranks.size(), 0,
                                       make_config(settings).get(), &part);
      };
      RANK_FAILS(create({}), TUTTI_INVALID_ARGUMENT, "at least one rank");
      RANK_FAILS(create({me.rank, 3}), TUTTI_INVALID_ARGUMENT, "0 to 2");
      RANK_FAILS(create({me.rank, me.rank}), TUTTI_INVALID_ARGUMENT, "twice");
      RANK_FAILS(create({(me.rank + 1) % 3}), TUTTI_INVALID_ARGUMENT, "lacks the calling rank");
      RANK_FAILS(create({me.rank}, {{"survive", "1"}}), TUTTI_UNSUPPORTED, "survive");
      const tutti_status status = me.rank < 2    ? create({0, 1, 2})
                                  : lists_differ ? create({0, 2, 1})
                                                 : create({0, 1, 2}, {{"reproducible", "1"}});
      RANK_FAILS(status, TUTTI_MISMATCH, "rank 0 and rank 2",
                 "differ in the ranks or the settings");
      RANK_CHECK(part == nullptr);
    });
  }
}

TEST_CASE("dozens of subcommunicators, some of them nested, outlive their parent") {
  for (const JobOptions& job : on_each_transport(4)) {
    run(job, [](Rank& me) {
      std::vector<tutti_comm*> parts(sanitized ? 12 : 48);
      for (int index = 0; index < std::ssize(parts); ++index) {
        tutti_comm* parent = index % 4 == 3 ? parts[index - 1] : me.comm;
        parts[index] = split(parent, (me.rank + index) % 4 / 3, -me.rank);
      }
      RANK_OK(me.destroy());
      for (tutti_comm* part : parts) check(me, {.count = 1000}, {}, part);
      for (tutti_comm* part : parts) RANK_OK(tutti_comm_destroy(part));
    });
  }
}

TEST_CASE("communicators progress independently, whatever the order in which ranks start them") {
  for (const JobOptions& job : on_each_transport(2)) {
    run(job, [](Rank& me) {
      std::vector comms{me.comm, split(me.comm, 0, 0)};
      tutti_comm* part = comms[1];
      if (me.rank == 1) std::swap(comms[0], comms[1]);
      std::jthread other([&] {
        for (int round = 0; round < 5; ++round) {
          const Trial trial(comms[0], many_tiles);
          RANK_OK(trial.post());
          trial.verify();
        }
      });
      for (int round = 0; round < 5; ++round) check(me, many_tiles, {}, comms[1]);
      other.join();

      const Trial first(comms[0], many_tiles);
      tutti_work* work = nullptr;
      RANK_OK(first.post(&work));
      check(me, many_tiles, {}, comms[1]);
      RANK_OK(finish(work));
      first.verify();
      RANK_OK(tutti_comm_destroy(part));
    });
  }
}

TEST_CASE("with no launcher there is a group of one, unless strict is set") {
  run({.size = 1, .init = false}, [](Rank& me) {
    clearenv();
    RANK_OK(tutti_comm_init(nullptr, &me.comm));
    RANK_CHECK(tutti_comm_rank(me.comm) == 0 && tutti_comm_size(me.comm) == 1);
    for (Operation operation : all_operations) {
      for (bool in_place : {false, true}) {
        check(me, {.operation = operation, .count = 1001, .rounding = true}, {in_place});
      }
    }
    tutti_comm* strict = nullptr;
    RANK_FAILS(tutti_comm_init(make_config({{"strict", "1"}}).get(), &strict),
               TUTTI_INVALID_ARGUMENT, "strict");
  });
}

TEST_CASE("a second init gives the same ranks, while the first communicator lives") {
  run({.size = 3}, [](Rank& me) {
    tutti_comm* first = me.comm;
    RANK_OK(me.init());
    RANK_CHECK((members(me, me.comm) == std::vector{0, 1, 2}));
    check(me, {.count = 100}, {}, first);
    std::vector<int32_t> active(me.size, -1);
    RANK_OK(tutti_comm_active(first, active.data()));
    RANK_CHECK(active == std::vector<int32_t>(me.size, 1));
    RANK_OK(tutti_comm_destroy(first));
  });
}

TEST_CASE("ranks bootstrap through a ticket") {
  run({.size = 3, .init = false}, [](Rank& me) {
    if (me.rank == 0) {
      std::string ticket(TUTTI_TICKET_SIZE, '\0');
      const ConfigPointer config = make_config({{"interface", "lo"}});
      RANK_FAILS(tutti_ticket_create(config.get(), ticket.data(), 4), TUTTI_INVALID_ARGUMENT,
                 "capacity");
      RANK_OK(tutti_ticket_create(config.get(), ticket.data(), ticket.size()));
      me.signal("ticket", ticket.substr(0, ticket.find('\0')));
    }
    me.settings.erase("address");
    me.settings["interface"] = "lo";
    me.settings["ticket"] = me.await("ticket");
    RANK_OK(me.init());
    check(me, {.count = 1000});
  });
}

tutti_store store_on(Board& board) {
  const auto set = [](void* context, const char* key, const void* value, size_t size) {
    Board& table = *static_cast<Board*>(context);
    RANK_CHECK(table.count(key) == 0, "{} is written twice", key);
    table.post(key, {static_cast<const char*>(value), size});
    return TUTTI_OK;
  };
  const auto get = [](void* context, const char* key, void* value, size_t capacity, size_t* size) {
    const std::optional<std::string> found = static_cast<Board*>(context)->find(key);
    if (!found) return TUTTI_TIMEOUT;
    found->copy(static_cast<char*>(value), capacity);
    *size = found->size();
    return TUTTI_OK;
  };
  return {sizeof(tutti_store), &board, set, get};
}

ConfigPointer config_with_store(const tutti_store& store, int rank, int size, const char* name) {
  ConfigPointer config = make_config({{"rank", std::to_string(rank)},
                                      {"size", std::to_string(size)},
                                      {"name", name},
                                      {"interface", "lo"}});
  RANK_OK(tutti_config_set_store(config.get(), &store));
  return config;
}

TEST_CASE("ranks bootstrap through the caller's store, several of one process at once") {
  const int threads_each = GENERATE(1, 3);
  run({.size = 2, .init = false}, [&](Rank& me) {
    const auto be_rank = [&](int rank) {
      for (const char* name : {"first", "second"}) {
        const auto config = config_with_store(store_on(me.board), rank, 2 * threads_each, name);
        tutti_comm* comm = nullptr;
        RANK_OK(tutti_comm_init(config.get(), &comm));
        RANK_CHECK(tutti_comm_rank(comm) == rank);
        const Trial trial(comm, {Operation::alltoall, 50'000});
        RANK_OK(trial.post());
        trial.verify();
        RANK_OK(tutti_comm_destroy(comm));
      }
    };
    std::deque<std::jthread> threads;
    for (int index = 0; index < threads_each; ++index) {
      threads.emplace_back(be_rank, 2 * index + me.rank);
    }
  });
}

TEST_CASE("a store serves one name again and again, whether rank 0 comes first or last") {
  run({.size = 3, .init = false}, [](Rank& me) {
    const auto config = config_with_store(store_on(me.board), me.rank, 3, "again");
    for (int round = 0; round < 6; ++round) {
      if ((me.rank == 0) == (round % 2 == 0))
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
      RANK_OK(tutti_comm_init(config.get(), &me.comm));
      check(me, {.count = 100});
      RANK_OK(me.destroy());
    }
    RANK_CHECK(me.board.count("tutti/ticket/again/5") == 1 &&
               me.board.count("tutti/ticket/again/6") == 0);
  });
}

TEST_CASE("a store that fails ends init") {
  run({.size = 2, .init = false}, [](Rank& me) {
    const tutti_store broken{
        sizeof broken, nullptr,
        [](void*, const char*, const void*, size_t) { return TUTTI_SYSTEM_ERROR; },
        [](void*, const char*, void*, size_t, size_t*) { return TUTTI_SYSTEM_ERROR; }};
    RANK_FAILS(tutti_comm_init(config_with_store(broken, me.rank, 2, "job").get(), &me.comm),
               TUTTI_SYSTEM_ERROR, "store");
  });
}

// A config whose interrupt callback returns true once `pressed` is set.
ConfigPointer interruptible(const Rank& me, std::atomic<bool>& pressed) {
  ConfigPointer config = make_config(me.settings);
  const auto ask = [](void* flag) -> int { return *static_cast<std::atomic<bool>*>(flag); };
  RANK_OK(tutti_config_set_interrupt(config.get(), ask, &pressed));
  return config;
}

TEST_CASE("the interrupt callback ends a wait, and aborts the communicator") {
  const std::string wait = GENERATE("barrier", "handle", "receive");
  run({.init = false}, [&](Rank& me) {
    std::atomic<bool> pressed = false;
    RANK_OK(tutti_comm_init(interruptible(me, pressed).get(), &me.comm));
    me.meet("ready");
    if (me.rank == 0) {
      pressed = true;
      tutti_work* work = nullptr;
      if (wait == "handle") RANK_OK(tutti_barrier(me.comm, nullptr, &work));
      RANK_FAILS(wait == "handle" ? finish(work)
                 : wait == "barrier"
                     ? tutti_barrier(me.comm, nullptr, nullptr)
                     : tutti_recv(me.comm, nullptr, 0, TUTTI_INT8, 1, 0, nullptr, nullptr),
                 TUTTI_ABORTED, "interrupt");
      RANK_FAILS(tutti_comm_status(me.comm), TUTTI_ABORTED);
    } else {
      RANK_FAILS(tutti_recv(me.comm, nullptr, 0, TUTTI_INT8, 0, 0, nullptr, nullptr), TUTTI_ABORTED,
                 "rank 0");
    }
  });
}

TEST_CASE("the interrupt callback ends an init that waits for a rank") {
  const int alone = GENERATE(0, 1);
  run({.init = false}, [&](Rank& me) {
    std::atomic<bool> pressed = true;
    if (me.rank != alone) return;
    RANK_FAILS(tutti_comm_init(interruptible(me, pressed).get(), &me.comm), TUTTI_ABORTED,
               "interrupt");
  });
}

}  // namespace
}  // namespace tutti::testing
