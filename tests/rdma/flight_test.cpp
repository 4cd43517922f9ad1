// What the links of TRANSPORT_UNDER_TEST do when they are told that their path is long.
#include <catch2/catch.hpp>

#include "tests/rdma/counters.hpp"
#include "tests/transports/ends.hpp"

namespace tutti::testing {
namespace {

// The second link carries the ends' signals, so a reader that waits for one sleeps on both.
Scene long_path(size_t flight_bytes) {
  const char* name = std::getenv("TRANSPORT_UNDER_TEST");
  REQUIRE(name != nullptr);
  return {.subject = module_subject(name, flight_bytes), .links = 2};
}

void offer(const End& end, uint64_t signature, size_t size) {
  std::vector<std::byte> bytes = pattern(signature, size);
  RANK_CHECK(end.sleep_until(false, [&] { return end.link().has_room(size); }));
  end.put(0, signature, bytes, signature % 2 == 0 ? Way::copy : Way::reserve);
}

void wait_until_idle(const End& end) {
  RANK_CHECK(end.sleep_until(false, [&] { return !end.link().busy(); }));
}

// The first end sends all the messages before the second looks at any.
void pass_at_once(const End& end, uint64_t count, size_t size) {
  if (end.first()) {
    for (uint64_t number = 0; number < count; ++number) offer(end, number, size);
    end.send(0, 0, Way::copy, 1);
    end.receive(0, 0, 1);
  } else {
    end.receive(0, 0, 1);
    for (uint64_t number = 0; number < count; ++number) end.receive(number, size);
    end.send(0, 0, Way::copy, 1);
  }
}

TEST_CASE("a link takes flight_bytes before its reader releases anything", "[.flight]") {
  const auto [flight, size] = GENERATE(table<size_t, size_t>({{4 * mebi, 4300},
                                                              {8 * mebi, 20'000},
                                                              {8 * mebi, 64 << 10},
                                                              {32 * mebi, max_message_bytes}}));
  run_ends(long_path(flight),
           [count = flight / size, size = size](End& end) { pass_at_once(end, count, size); });
}

TEST_CASE("flight_bytes arrive unasked, and are read with no help from the sender", "[.flight]") {
  constexpr size_t flight = 4 * mebi;
  const size_t size = GENERATE(size_t{32} << 10, max_message_bytes);
  run_ends(long_path(flight), [=](End& end) {
    const uint64_t count = flight / size;
    pass_at_once(end, count, size);  // A link may take its memory only when it is first needed.
    if (end.first()) {
      for (uint64_t number = 0; number < count; ++number) offer(end, number, size);
      wait_until_idle(end);
      end.send(0, 0, Way::copy, 1);
      return void(end.me.await("read"));
    }
    end.receive(0, 0, 1);
    for (uint64_t number = 0; number < count; ++number) {
      RANK_CHECK(end.sleep_until(true, [&] { return end.link().peek() != nullptr; }));
      RANK_CHECK(end.link().peek()->data != nullptr, "message {} has to be fetched", number);
      end.receive(number, size);
    }
    end.me.signal("read");
  });
}

TEST_CASE("on a long path, verbs locks memory only as the traffic needs it", "[.verbs]") {
  run_ends(long_path(32 * mebi), [](End& end) {
    const auto check_pinned = [&](size_t least, size_t most) {
      RANK_CHECK(pinned_bytes() >= least && pinned_bytes() < most, "{} bytes", pinned_bytes());
      end.me.meet(std::to_string(most));
    };
    check_pinned(0, 900 << 10);
    for (int round = 0; round < 20; ++round) pass_at_once(end, 1, 40'000);
    check_pinned(900 << 10, 2 * mebi);
    pass_at_once(end, 16, max_message_bytes);
    check_pinned(4 * mebi, 10 * mebi);
    end.finish_sending();
    end.me.meet("done");
    end.close();
    RANK_CHECK(pinned_bytes() == 0);
  });
}

TEST_CASE("on a long path, verbs lends few messages while its ring grows", "[.verbs]") {
  run_ends(long_path(4 * mebi), [](End& end) {
    constexpr uint64_t count = 30;
    constexpr size_t size = 20'000;
    end.me.meet("linked");  // From here on, the reader answers nothing until it is told to.
    if (end.first()) {
      for (uint64_t number = 0; number < count; ++number) {
        offer(end, number, size);
        if (number + 1 == link_depth) RANK_CHECK(!end.link().has_room(size));
        if (number + 1 == link_depth) end.me.signal("lent");
      }
      return;
    }
    end.me.await("lent");
    for (uint64_t number = 0; number < count; ++number) {
      RANK_CHECK(end.sleep_until(true, [&] { return end.link().peek() != nullptr; }));
      RANK_CHECK((end.link().peek()->data == nullptr) == (number < link_depth), "{}", number);
      end.receive(number, size);
    }
  });
}

TEST_CASE("on a long path, verbs works on if one end is short of locked memory", "[.verbs]") {
  const int short_end = GENERATE(0, 1);
  const size_t bytes = GENERATE(5 * mebi, 24 * mebi);  // For no larger ring, and for one.
  Scene scene = long_path(8 * mebi);
  // The kernel refuses a device to a process whose rights have changed since it was opened.
  scene.subject.start = [start = scene.subject.start] {
    limit_locked_memory(RLIM_INFINITY);
    return start();
  };
  run_ends(scene, [=](End& end) {
    const rlimit limit{bytes, bytes};
    if (end.me.rank == short_end) RANK_CHECK(setrlimit(RLIMIT_MEMLOCK, &limit) == 0);
    end.me.meet("limited");
    for (uint64_t number = 0; number < 40; ++number) {
      if (end.first()) {
        offer(end, number, max_message_bytes);
      } else {
        sleep_for(5ms);  // A reader that lags makes the sender ask for more.
        end.receive(number, max_message_bytes);
      }
    }
    wait_until_idle(end);
    if (end.me.rank == short_end) RANK_CHECK(pinned_bytes() < 6 * mebi, "{}", pinned_bytes());
    end.finish_sending();
    end.me.meet("done");
  });
}

}  // namespace
}  // namespace tutti::testing
