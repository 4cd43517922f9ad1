// What a program can learn of a failure and of a communicator without reading any text.
#include <catch2/catch.hpp>
#include <tutti/tutti.hpp>

#include "tests/failures/faults.hpp"

namespace tutti::testing {
namespace {

bool last_error_is(int rank, int is_earlier) {
  return tutti_last_error_rank() == rank && tutti_last_error_is_earlier() == is_earlier;
}

TEST_CASE(
    "every rank learns who aborted, and a later call says that the failure is an earlier one") {
  run({.size = 4, .settings = patient}, [](Rank& me) {
    static std::atomic<int> in_callback = -2;
    const auto note_rank = [](void*, tutti_status, const char*) {
      in_callback = tutti_last_error_rank();
    };
    RANK_OK(tutti_comm_on_abort(me.comm, note_rank, nullptr));
    me.meet("subscribed");
    if (me.rank == 2) RANK_OK(tutti_comm_abort(me.comm, "enough"));
    while (in_callback == -2) sleep_for(1ms);
    RANK_CHECK(in_callback == 2);
    RANK_FAILS(tutti_comm_status(me.comm), TUTTI_ABORTED);
    RANK_CHECK(last_error_is(2, 0));
    RANK_FAILS(barrier(me), TUTTI_ABORTED);
    RANK_CHECK(last_error_is(2, 1));
    RANK_FAILS(tutti_barrier(nullptr, nullptr, nullptr), TUTTI_INVALID_ARGUMENT);
    RANK_CHECK(last_error_is(-1, 0));
    me.meet("checked");
  });
}

TEST_CASE("a timeout blames the rank that is late, and not one that waits for it too") {
  run({.size = 4, .settings = {{"timeout", short_setting}, {"algorithm", "ring"}}}, [](Rank& me) {
    if (me.rank != 1) {
      RANK_FAILS(attempt(me, {.count = 1000}), TUTTI_TIMEOUT);
      RANK_CHECK(tutti_last_error_rank() == 1, "{}", tutti_last_error());
    }
    me.meet("timed out");
    me.destroy();
  });
}

TEST_CASE("a receive that times out blames its peer, and a mismatch blames no rank") {
  run({.settings = patient}, [](Rank& me) {
    const tutti_options brief{.struct_size = sizeof brief, .timeout = 0.05};
    RANK_FAILS(tutti_recv(me.comm, nullptr, 0, TUTTI_INT8, 1 - me.rank, 0, &brief, nullptr),
               TUTTI_TIMEOUT);
    RANK_CHECK(last_error_is(1 - me.rank, 0));
    me.meet("timed out");
    RANK_FAILS(attempt(me, {.count = size_t(10 + me.rank)}), TUTTI_MISMATCH);
    RANK_CHECK(tutti_last_error_rank() == -1);
  });
}

TEST_CASE("a work's callback sees the blamed rank, and leaves the thread's last error as it was") {
  run({.settings = patient}, [](Rank& me) {
    const tutti_options brief{.struct_size = sizeof brief, .timeout = 0.05};
    tutti_work* work = nullptr;
    RANK_OK(tutti_recv(me.comm, nullptr, 0, TUTTI_INT8, 1 - me.rank, 0, &brief, &work));
    RANK_FAILS(tutti_work_wait(work), TUTTI_TIMEOUT);
    RANK_OK(tutti_set_last_failure("the caller's own", 7, 0));
    int in_callback = -2;
    const auto note_rank = [](void* rank, tutti_status, const char*) {
      *static_cast<int*>(rank) = tutti_last_error_rank();
    };
    RANK_OK(tutti_work_on_done(work, note_rank, &in_callback));
    RANK_CHECK(in_callback == 1 - me.rank && last_error_is(7, 0));
    tutti_work_release(work);
    me.meet("timed out");
  });
}

TEST_CASE("a call may fail in an exit handler, after the thread's own objects have gone") {
  run({.size = 1}, [](Rank& me) {
    RANK_FAILS(tutti_comm_setting(me.comm, "no such key", nullptr, 0), TUTTI_INVALID_ARGUMENT);
    std::atexit([] {
      RANK_FAILS(tutti_barrier(nullptr, nullptr, nullptr), TUTTI_INVALID_ARGUMENT, "null");
      _exit(0);
    });
    std::exit(1);
  });
}

TEST_CASE("a communicator reports its settings, a part's own too, but not its secret") {
  run({.settings = {{"survive", " Yes"}, {"silence", "30"}, {"secret", "hush"}}}, [](Rank& me) {
    tutti::Config config;
    config.set("survive", "off");
    tutti_comm* made = nullptr;
    RANK_OK(tutti_comm_split(me.comm, 0, 0, config.get(), &made));
    const Comm part(made);
    RANK_CHECK(part.setting("survive") == "0" && part.setting("SILENCE") == "30");
    RANK_CHECK(part.setting("algorithm") == "auto" && part.setting("trace").empty());
    RANK_CHECK(part.setting("name") == "/part 1.0");

    std::array<char, 2> value{};
    RANK_OK(tutti_comm_setting(me.comm, "survive", value.data(), value.size()));
    RANK_CHECK(std::string_view(value.data()) == "1");
    const auto read = [&](const char* key) {
      return tutti_comm_setting(me.comm, key, value.data(), value.size());
    };
    RANK_FAILS(read("silence"), TUTTI_INVALID_ARGUMENT, "needs 3 bytes");
    RANK_FAILS(read("secret"), TUTTI_INVALID_ARGUMENT, "confidential");
    RANK_FAILS(read("survival"), TUTTI_INVALID_ARGUMENT, "no setting");
    RANK_FAILS(read(nullptr), TUTTI_INVALID_ARGUMENT, "key");
  });
}

TEST_CASE("a config reports the value that an init would use") {
  tutti::Config config;
  std::array<char, 8> value{};
  const auto read = [&](const char* key) {
    REQUIRE(tutti_config_setting(config.get(), key, value.data(), value.size()) == TUTTI_OK);
    return std::string(value.data());
  };
  CHECK(read("survive") == "0");
  config.set("survive", " Yes");
  CHECK(read("survive") == "1");
  CHECK(tutti_config_setting(nullptr, "secret", value.data(), value.size()) ==
        TUTTI_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace tutti::testing
