// What a job reports by default when it fails or hangs.
#include <catch2/catch.hpp>

#include "tests/failures/faults.hpp"
#include "tests/support/messages.hpp"
#include "tests/tools/program.hpp"

namespace tutti::testing {
namespace {

size_t occurrences(std::string_view text, std::string_view phrase) {
  const size_t first = text.find(phrase);
  return first == std::string_view::npos ? 0 : 1 + occurrences(text.substr(first + 1), phrase);
}

TEST_CASE("a first failure is logged once, though no status is checked") {
  const bool collective = GENERATE(false, true);
  Job job({}, [&](Rank& me) {
    std::array<float, 2> x{};
    for (int call = 0; call < 3; ++call) {
      if (collective) {
        tutti_allreduce(me.comm, x.data(), x.data(), 1 + me.rank, TUTTI_FLOAT32, TUTTI_SUM, {}, {});
      } else if (me.rank == 0) {
        tutti_send(me.comm, x.data(), 1, TUTTI_FLOAT32, 1, 0, {}, {});
      } else {
        tutti_recv(me.comm, x.data(), 2, TUTTI_FLOAT32, 0, 0, {}, {});
      }
    }
    _exit(0);
  });
  job.finish();
  CHECK(occurrences(job.output(1), "tutti: ") == 1);
  CHECK(contains(job.output(1), collective ? "call 1 differs" : "the message is dropped"));
}

TEST_CASE(
    "sends, receives, their deadlock and an init are shown in tutti-info, and logged in time") {
  Job stuck({.size = 3, .settings = patient}, [](Rank& me) {
    me.signal("ready");
    RANK_OK(me.rank == 2 ? Send(me, {0, 9, 1 << 20}).finish()
                         : Receive(me, {1 - me.rank, 7U + me.rank, 8}).finish());
  });
  Job lonely({.size = 3, .settings = patient, .init = false}, [](Rank& me) {
    if (me.rank != 2) me.init();
  });
  stuck.await("ready", 3);
  const auto await = [](const std::function<std::string()>& read, const std::string& phrase) {
    for (const Timer timer; !contains(read(), phrase) && timer.seconds() < 90;) sleep_for(200ms);
    CHECK_THAT(read(), Catch::Contains(phrase));
  };
  const Folder folder;
  const auto info = [&](const Job& job) {
    return [&] { return run_script(folder, fmt::format("tutti-info job {}", job.pid(0))).out; };
  };
  const auto output = [](const Job& job, int rank) {
    return [&job, rank] { return job.output(rank); };
  };
  const std::string cycle =
      "deadlock: rank 0 waits for rank 1 in recv(8 x uint8, from rank 1, tag 7), and rank 1 waits "
      "for rank 0 in recv(8 x uint8, from rank 0, tag 8)";
  await(info(stuck), cycle);
  await(info(stuck), "s for rank 0 in send(1048576 x uint8, to rank 0, tag 9)");
  await(info(lonely), "s in init, for rank 2, which never came");
  for (const int rank : {0, 1, 2}) await(output(stuck, rank), cycle);
  CHECK_THAT(stuck.output(2), Catch::Contains("rank 2 has waited 30 s in send("));
  await(output(lonely, 0), "s in init, for rank 2, which never came");
  await(output(lonely, 1), "rank 1 has waited 3");
  CHECK(occurrences(stuck.output(0), "tutti: ") == 1);
}

TEST_CASE("a timeout calls a cycle of a receive and a collective a deadlock") {
  run({.settings = patient}, [](Rank& me) {
    const tutti_options limited{.struct_size = sizeof limited, .timeout = 2 * short_seconds};
    check(me, {});
    if (me.rank == 0) return RANK_FAILS(Receive(me, {1, 7, 8}).finish(), TUTTI_TIMEOUT, "deadlock");
    RANK_FAILS(tutti_barrier(me.comm, &limited, nullptr), TUTTI_TIMEOUT, "has not arrived",
               "deadlock: rank 0 waits for rank 1 in recv(", "rank 1 waits for rank 0 in call 2");
  });
}

TEST_CASE("a receive that is only posted is no part of a deadlock") {
  run({.settings = patient}, [](Rank& me) {
    const tutti_options limited{.struct_size = sizeof limited, .timeout = short_seconds};
    if (me.rank == 0) {
      Receive posted(me, {1, 7, 8});
      me.await("timed out");
      return RANK_OK(posted.finish());
    }
    RANK_FAILS(Receive(me, {0, 7, 8}, &limited).finish(), TUTTI_TIMEOUT, "has not sent it");
    RANK_CHECK(!contains(tutti_last_error(), "deadlock"), "{}", tutti_last_error());
    me.signal("timed out");
    send(me, {0, 7, 8});
  });
}

}  // namespace
}  // namespace tutti::testing
