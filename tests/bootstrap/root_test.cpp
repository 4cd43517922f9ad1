// Init on one host: ranks that are missing, differ or leave, stray connections, and too few
// descriptors.
#include <arpa/inet.h>
#include <malloc.h>
#include <sodium.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <filesystem>
#include <thread>

#include "tests/bootstrap/checks.hpp"

namespace tutti::testing {
namespace {

using namespace std::chrono_literals;
namespace fs = std::filesystem;

// Waits until something listens at the port of this host.
Descriptor connect_to(int port) {
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  for (;; std::this_thread::sleep_for(2ms)) {
    Descriptor connection(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
    if (connect(connection.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) ==
        0) {
      return connection;
    }
  }
}

void limit_descriptors(rlim_t most) {
  const rlimit limit{most, most};
  RANK_CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

ptrdiff_t entries_of(const char* folder) {
  return std::distance(fs::directory_iterator(folder), {});
}

TEST_CASE("a rank that never starts is named on every other rank") {
  const int absent = GENERATE(0, 1);
  // The rank with the short timeout ends the other ranks' waits too.
  const int short_timeout_rank = GENERATE(0, 2);
  run({.size = 3, .init = false}, [&](Rank& me) {
    me.meet("started");
    if (me.rank == absent) return;
    if (me.rank == short_timeout_rank || absent == 0)
      me.settings["timeout"] = absent == 0 ? "0.2" : "1";
    RANK_FAILS(me.init(), TUTTI_TIMEOUT, fmt::format("waiting for rank {}", absent));
    RANK_CHECK(me.comm == nullptr && !contains(tutti_last_error(), "rank 2"));
  });
}

TEST_CASE("of many missing ranks the first are named, and the rest counted") {
  run({.size = 1, .settings = {{"size", "131072"}, {"timeout", "0.1"}}, .init = false},
      [](Rank& me) {
        RANK_FAILS(me.init(), TUTTI_TIMEOUT, "rank 1, rank 2", "rank 8 and 131063 more");
      });
}

TEST_CASE("a rank that exits straight after init fails nobody's init") {
  const int leaver = GENERATE(0, 1, 2);
  for (int round = 0; round < 3; ++round) {
    run({.size = 3}, [&](Rank& me) {
      if (me.rank == leaver) _exit(0);
      RANK_FAILS(tutti_barrier(me.comm, nullptr, nullptr), TUTTI_PEER_LOST,
                 fmt::format("rank {} (", leaver));
    });
  }
}

TEST_CASE("a rank that dies in init is named") {
  const int victim = GENERATE(0, 1);
  Job job({.size = 3, .settings = {{"size", "4"}}, .init = false}, [&](Rank& me) {
    // By the fifth call of its interrupt callback, a client has waited long enough for the root to
    // have registered it.
    const auto config = make_config(me.settings);
    const auto asked = [](void* rank) {
      return static_cast<Rank*>(rank)->signal(
                 fmt::format("asked {}", static_cast<Rank*>(rank)->rank)),
             0;
    };
    if (me.rank != 0) me.await("asked 0");
    RANK_OK(tutti_config_set_interrupt(config.get(), asked, &me));
    RANK_FAILS(tutti_comm_init(config.get(), &me.comm), TUTTI_PEER_LOST,
               fmt::format("rank {} (", victim), "left during init");
  });
  for (const char* key : {"asked 1", "asked 2"}) job.await(key, 5);
  job.kill(victim);
  job.finish();
}

TEST_CASE("the interrupt callback ends init") {
  const std::string rank = GENERATE("0", "1");
  run({.size = 1, .settings = {{"rank", rank}, {"size", "2"}}, .init = false}, [](Rank& me) {
    int calls = 0;
    const auto config = make_config(me.settings);
    const auto third = [](void* count) -> int { return ++*static_cast<int*>(count) == 3; };
    RANK_OK(tutti_config_set_interrupt(config.get(), third, &calls));
    RANK_FAILS(tutti_comm_init(config.get(), &me.comm), TUTTI_ABORTED, "interrupted");
  });
}

TEST_CASE("ranks that differ fail init, and all are told how") {
  struct Difference {
    Settings changes;
    std::string first, second;
  };
  const auto [changes, first, second] =
      GENERATE(Difference{{{"algorithm", "ring"}}, "algorithm=auto", "algorithm=ring"},
               Difference{{{"reproducible", "1"}}, "reproducible=0", "reproducible=1"},
               Difference{{{"size", "4"}}, "differ in size", "has 4"},
               Difference{{{"rank", "1"}}, "two processes claim one rank", "rank 1 (host"});
  run({.size = 3, .init = false}, [&, changes = changes, first = first, second = second](Rank& me) {
    for (const auto& [key, value] : me.rank == 2 ? changes : Settings()) me.settings[key] = value;
    me.meet("started");
    RANK_FAILS(me.init(), TUTTI_MISMATCH, first, second);
  });
}

TEST_CASE("ranks with no transport in common fail init") {
  run({.size = 2, .init = false}, [](Rank& me) {
    me.settings["transports"] = me.rank == 0 ? "shm" : "tcp";
    RANK_FAILS(me.init(), TUTTI_UNSUPPORTED, "no transport joins rank 0", "rank 1");
  });
}

// The frame header and the start of a hello are the same in every wire version. This test builds
// them by hand, so it fails if they change.
TEST_CASE("a rank of another wire version is told so") {
  run({.size = 2, .init = false}, [](Rank& me) {
    if (me.rank == 0)
      return RANK_FAILS(me.init(), TUTTI_MISMATCH, "wire version", "rank 1 has 999");
    struct {
      uint32_t magic = 0x69747574, length = 8;
      std::array<uint8_t, 16> seal{};
      std::array<uint32_t, 2> version_and_rank{999, 1};
    } hello;
    const std::array<uint32_t, 3> no_secret_and_no_name{2, 0, 0};
    std::array<uint8_t, 32> key{};
    const auto bytes = [](const auto& array) { return reinterpret_cast<const uint8_t*>(&array); };
    crypto_generichash(key.data(), 32, bytes(no_secret_and_no_name), 12, nullptr, 0);
    crypto_generichash(hello.seal.data(), 16, bytes(hello.version_and_rank), 8, key.data(), 32);
    const Descriptor to_root = connect_to(std::stoi(port_of(me)));
    RANK_CHECK(write(to_root.get(), &hello, sizeof hello) == sizeof hello);
    std::string answer(1000, '\0');
    RANK_CHECK(recv(to_root.get(), answer.data(), answer.size(), MSG_WAITALL) > 0);
    RANK_CHECK(contains(answer, "wire version"));
  });
}

TEST_CASE("ranks init again and again at one address, one of them slowly") {
  run({.size = 3, .init = false}, [](Rank& me) {
    for (int round = 0; round < 200; ++round) {
      RANK_OK(me.init());
      if (me.rank == round % 3) std::this_thread::sleep_for(1ms);
      int value = me.rank == 0 ? round : -1;
      RANK_OK(tutti_broadcast(me.comm, &value, &value, 1, TUTTI_INT32, 0, nullptr, nullptr));
      RANK_CHECK(value == round);
      RANK_OK(me.destroy());
    }
  });
}

TEST_CASE("a subcommunicator goes on after rank 0 has left") {
  Job job({.size = 4}, [](Rank& me) {
    tutti_comm* part = nullptr;
    RANK_OK(tutti_comm_split(me.comm, me.rank == 0 ? -1 : 0, 0, nullptr, &part));
    RANK_OK(me.destroy());
    if (me.rank == 0) return;
    me.comm = part;
    me.await("left");
    check_group(part, me.rank - 1, 3);
  });
  REQUIRE(job.wait(0) == 0);
  job.signal("left");
  job.finish();
}

TEST_CASE("four jobs that start together stay apart") {
  const std::array<ReservedPort, 4> ports;
  run({.size = 12, .init = false}, [&](Rank& me) {
    const int job = me.rank % 4;
    me.settings = {
        {"rank", std::to_string(me.rank / 4)}, {"size", "3"}, {"address", ports[job].address()}};
    me.meet("started");
    RANK_OK(me.init());
    int sum = 0;
    RANK_OK(tutti_allreduce(me.comm, &me.rank, &sum, 1, TUTTI_INT32, TUTTI_SUM, nullptr, nullptr));
    RANK_CHECK(sum == 3 * job + 12);
  });
}

TEST_CASE("a busy port is named") {
  run({.size = 2, .settings = {{"rank", "0"}, {"size", "3"}}, .init = false}, [](Rank& me) {
    if (me.rank == 1) {
      connect_to(std::stoi(port_of(me)));
      RANK_FAILS(me.init(), TUTTI_SYSTEM_ERROR, "port " + port_of(me), "busy");
      return me.signal("tried");
    }
    const auto config = make_config(me.settings);
    const auto tried = [](void* board) { return static_cast<Board*>(board)->count("tried"); };
    RANK_OK(tutti_config_set_interrupt(config.get(), tried, &me.board));
    RANK_FAILS(tutti_comm_init(config.get(), &me.comm), TUTTI_ABORTED);
  });
}

// Opens connections that close at once, stay silent, send junk, stop halfway through a frame, or
// claim too great a length.
std::vector<Descriptor> open_stray_connections(int port) {
  using namespace std::string_literals;
  const std::string seal(16, 's');
  std::vector<Descriptor> connections;
  for (const std::string& text :
       {""s, "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"s, "tuti"s, "tuti\xff\xff\xff\xff" + seal,
        "tuti\x08\0\0\0"s + seal + "half", "tuti\x04\0\0\0"s + seal + "junk"}) {
    connect_to(port);
    for (int copy = 0; copy < 40; ++copy) {
      send(connections.emplace_back(connect_to(port)).get(), text.data(), text.size(),
           MSG_NOSIGNAL);
    }
  }
  return connections;
}

// A silent connection is dropped only after 5 s, so a job that waited for one would time out.
TEST_CASE("stray connections to the root and to a rank's listener do not block the job") {
  const ReservedPort own;
  run({.size = 3, .settings = {{"transports", "tcp"}, {"secret", "ours"}}, .init = false},
      [&](Rank& me) {
        std::vector<Descriptor> strays;
        if (me.rank == 0) me.settings["ports"] = std::to_string(own.number());
        if (me.rank == 1) strays = open_stray_connections(std::stoi(port_of(me)));
        if (me.rank != 0) me.settings["timeout"] = "4";
        if (me.rank == 1) me.signal("strays connected");
        if (me.rank == 2) me.await("strays connected");
        RANK_OK(me.init());
        if (me.rank == 2) strays = open_stray_connections(own.number());
        me.meet("more strays connected");
        check_job(me);
      });
}

TEST_CASE("a rank with another job's secret or name is turned away") {
  const std::string key = GENERATE("secret", "name");
  run({.size = 3, .settings = {{"size", "2"}, {key, "ours"}}, .init = false}, [&](Rank& me) {
    if (me.rank == 2) {
      connect_to(std::stoi(port_of(me)));
      me.settings[key] = "theirs";
      me.settings["rank"] = "1";
      me.settings["timeout"] = "1";
      RANK_FAILS(me.init(), TUTTI_TIMEOUT, "the same secret and name");
      RANK_CHECK(!contains(tutti_last_error(), "theirs"));
      return me.signal("turned away");
    }
    if (me.rank == 1) me.await("turned away");
    RANK_OK(me.init());
    check_group(me.comm, me.rank, 2);
  });
}

TEST_CASE("inits that succeed and fail leave no descriptor, thread or memory") {
  run({.size = 2, .init = false}, [](Rank& me) {
    const auto make = [&](int round) {
      const bool fails = round % 5 == 4;
      me.settings["algorithm"] = fails && me.rank == 1 ? "ring" : "auto";
      me.settings["transports"] = round % 2 == 0 ? "shm" : "tcp";
      if (fails) return RANK_FAILS(me.init(), TUTTI_MISMATCH);
      RANK_OK(me.init());
      check_job(me);
      RANK_OK(me.destroy());
    };
    make(0);
    std::this_thread::sleep_for(20ms);  // A thread that has been joined is listed a moment longer.
    const ptrdiff_t descriptors = entries_of("/proc/self/fd");
    const ptrdiff_t threads = entries_of("/proc/self/task");
    for (int round = 0; round < 100; ++round) make(round);
    const size_t heap = mallinfo2().uordblks;  // By now, the allocator's caches are full.
    for (int round = 100; round < 500; ++round) make(round);
    RANK_CHECK(mallinfo2().uordblks <= heap + 400 * 64, "{} bytes more",
               mallinfo2().uordblks - heap);
    RANK_CHECK(entries_of("/proc/self/fd") == descriptors);
    me.note("waiting for threads to end");
    while (entries_of("/proc/self/task") > threads) std::this_thread::sleep_for(1ms);
  });
}

TEST_CASE("when rank 0 has too few descriptors, all hear of the limit and the need") {
  run({.size = 20, .init = false}, [](Rank& me) {
    if (me.rank == 0) limit_descriptors(entries_of("/proc/self/fd") + 12);
    me.meet("started");
    RANK_FAILS(me.init(), TUTTI_SYSTEM_ERROR, "rank 0", "ulimit -n", "20 ranks");
  });
}

TEST_CASE("wherever in init a rank runs out of descriptors, it names the limit") {
  if (sanitized) return;  // A sanitizer needs descriptors of its own to check an exception's type.
  const int limited_rank = GENERATE(0, 1);
  for (int spare = 0, succeeded = 0; succeeded == 0; ++spare) {
    REQUIRE(spare < 32);
    Job job({.size = 2, .settings = {{"timeout", "30"}}, .init = false}, [&](Rank& me) {
      if (me.rank == limited_rank) {
        const int lowest = Descriptor(dup(0), "dup").get();
        limit_descriptors(lowest + spare);
      }
      const tutti_status status = me.init();
      if (me.rank != limited_rank) pause();
      if (status != TUTTI_OK) RANK_FAILS(status, TUTTI_SYSTEM_ERROR, "ulimit -n");
      _exit(status == TUTTI_OK ? 0 : 1);
    });
    succeeded = job.wait(limited_rank) == 0 ? 1 : 0;
  }
}

TEST_CASE("256 ranks init, add up and exit with 1024 descriptors each") {
  const std::string transport = GENERATE("shm", "tcp");
  run({.size = sanitized ? 24 : 256,
       .settings = {{"transports", transport}},
       .before_init = [](Rank&) { limit_descriptors(1024); }},
      [](Rank& me) {
        int sum = 0;
        RANK_OK(
            tutti_allreduce(me.comm, &me.rank, &sum, 1, TUTTI_INT32, TUTTI_SUM, nullptr, nullptr));
        RANK_CHECK(sum == me.size * (me.size - 1) / 2);
      });
}

}  // namespace
}  // namespace tutti::testing
