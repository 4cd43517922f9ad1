// Init from a unique id, which any process may have made.
#include <unistd.h>

#include <catch2/catch.hpp>
#include <filesystem>
#include <thread>

#include "tests/bootstrap/checks.hpp"

namespace tutti::testing {
namespace {

// The job's last process makes the id.
void take_id(Rank& me, std::string_view key = "id") {
  if (me.rank == me.size - 1) {
    std::array<char, TUTTI_UNIQUE_ID_SIZE> id{};
    RANK_OK(tutti_unique_id_create(make_config({{"interface", "lo"}}).get(), id.data(), id.size()));
    me.signal(key, id.data());
  }
  me.settings.erase("address");
  me.settings["interface"] = "lo";
  me.settings["ticket"] = me.await(key);
}

ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

TEST_CASE("a unique id serves one init, and then leaves nothing open in its maker") {
  run({.size = 4, .init = false}, [](Rank& me) {
    const ptrdiff_t before = open_descriptors();
    take_id(me);
    if (me.rank == 3) {
      while (open_descriptors() != before)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      return me.signal("closed");
    }
    me.settings["size"] = "3";
    if (me.rank == 0) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    RANK_OK(me.init());
    check_group(me.comm, me.rank, 3);
    RANK_OK(me.destroy());
    me.await("closed");
    RANK_FAILS(me.init(), TUTTI_PEER_LOST, "the unique id leads nowhere");
  });
}

TEST_CASE("init from a unique id names a rank 0 that is late, or is there twice") {
  run({.settings = {{"timeout", "0.3"}}, .init = false}, [](Rank& me) {
    take_id(me);
    if (me.rank == 1) RANK_FAILS(me.init(), TUTTI_TIMEOUT, "rank 0, which has not called init");
    me.meet("timed out");
    me.settings["timeout"] = "60";
    me.settings["rank"] = "0";
    RANK_FAILS(me.init(), TUTTI_MISMATCH, "rank 0");
    me.meet("told");
  });
}

TEST_CASE("ranks that wait for rank 0 are told when the maker of their unique id ends") {
  run({.size = 3, .init = false}, [](Rank& me) {
    take_id(me);
    if (me.rank == 1) RANK_FAILS(me.init(), TUTTI_PEER_LOST, "the process that made it has ended");
    if (me.rank == 2) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  });
}

TEST_CASE("a unique id needs its whole buffer, and its whole text") {
  run({.size = 1, .init = false}, [](Rank& me) {
    std::array<char, TUTTI_UNIQUE_ID_SIZE - 1> small{};
    RANK_FAILS(tutti_unique_id_create(nullptr, small.data(), small.size()), TUTTI_INVALID_ARGUMENT,
               "TUTTI_UNIQUE_ID_SIZE");
    take_id(me);
    const std::string whole = std::exchange(me.settings["ticket"], me.await("id").substr(0, 20));
    RANK_FAILS(me.init(), TUTTI_INVALID_ARGUMENT, "cut short");
    me.settings["ticket"] = whole;
    RANK_OK(me.init());
  });
}

}  // namespace
}  // namespace tutti::testing
