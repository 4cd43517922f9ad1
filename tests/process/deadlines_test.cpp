// Waits for things outside the job: file locks, modules, and the caller's callbacks.
#include <fcntl.h>
#include <sys/file.h>

#include <catch2/catch.hpp>
#include <future>
#include <thread>

#include "lib/modules/regions.hpp"
#include "tests/support/job.hpp"
#include "tests/tools/program.hpp"

namespace tutti::testing {
namespace {

using namespace std::chrono_literals;

// Holds a file's lock, as a rank does if it is stopped in the middle of a write.
Descriptor hold_lock(const std::string& path) {
  Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600), "open");
  REQUIRE(flock(file.get(), LOCK_EX) == 0);
  return file;
}

TEST_CASE("a lock on the trace that is never released blocks no rank, and loses no event",
          "[slow]") {
  const Folder folder;
  Job job({.settings = {{"trace", folder.path()}}}, [](Rank& me) {
    me.signal("begun");
    me.await("locked");
    // Enough events for several writes to the trace.
    for (int call = 0; call < 3000; ++call) RANK_OK(tutti_barrier(me.comm, nullptr, nullptr));
  });
  job.await("begun", 2);
  const std::string path = std::filesystem::directory_iterator(folder.path())->path();
  const Descriptor lock = hold_lock(path);
  job.signal("locked");
  job.finish();
  const std::vector<std::string> lines = lines_of(folder.read(path));
  CHECK(lines.at(0) == "[");
  CHECK(std::ranges::count(lines, "[") == 1);
  CHECK(std::ranges::count_if(lines, [](auto& line) { return contains(line, "barrier"); }) == 6000);
}

TEST_CASE("a lock on the contacts file that is never released blocks neither init nor a rejoin") {
  const Folder folder;
  const Descriptor lock = hold_lock(folder.path("contacts"));
  const Settings settings{{"survive", "1"}, {"contacts", folder.path("contacts")}};
  Job job({.settings = settings}, [](Rank& me) {
    me.signal("joined");
    if (me.rank == 1 && !me.settings.contains("rejoin")) me.await("never");
    for (std::array<int32_t, 2> admitted{}; admitted[1] == 0; std::this_thread::sleep_for(5ms)) {
      RANK_OK(tutti_comm_admit(me.comm, admitted.data()));
    }
  });
  job.await("joined", 2);
  job.kill(1);
  // A stopped rank that resumes and overwrites a longer text leaves a tail like this one.
  folder.write("contacts", folder.read("contacts") + "\"]},\"version\":1}\n");
  job.replace(1, {{"rejoin", "1"}});
  job.finish();
}

TEST_CASE("a module that blocks over one buffer does not block the registration of others") {
  using enum Regions::Origin;
  const bool blocks_in_make = GENERATE(false, true);
  std::vector<std::byte> slow(100), other(100);
  Regions regions;
  std::promise<void> entered, released;
  bool was_released = false;
  const auto block = [&] {
    entered.set_value();
    was_released = released.get_future().wait_for(60s) == std::future_status::ready;
  };
  regions.add(slow, registered);
  std::thread thread([&] {
    regions.keep(slow, nullptr, [&](std::span<std::byte>) {
      if (blocks_in_make) block();
      return std::shared_ptr<void>(slow.data(), [&](void*) { blocks_in_make ? void() : block(); });
    });
    regions.remove(slow.data(), registered);
  });
  entered.get_future().wait();
  regions.add(other, registered);
  CHECK(regions.keep(other, nullptr, [](std::span<std::byte>) { return std::make_shared<int>(); }));
  CHECK(regions.remove(other.data(), registered));
  released.set_value();
  thread.join();
  CHECK(was_released);
}

tutti_status set_nothing(void*, const char*, const void*, size_t) { return TUTTI_OK; }

// A store's `get` that takes 2 s, and counts its calls in the context.
tutti_status get_slowly(void* calls, const char*, void*, size_t, size_t*) {
  ++*static_cast<int*>(calls);
  std::this_thread::sleep_for(2s);
  return TUTTI_TIMEOUT;
}

tutti_status init_with_store(const Settings& settings, const tutti_store& store) {
  const ConfigPointer config = make_config(settings);
  RANK_OK(tutti_config_set_store(config.get(), &store));
  tutti_comm* comm = nullptr;
  return tutti_comm_init(config.get(), &comm);
}

// If init counted only half a second for each call of `get`, it would make six calls.
TEST_CASE("the time for which a store's get waits counts towards init's timeout") {
  run({.init = false}, [](Rank& me) {
    Settings settings{{"rank", "1"}, {"size", "20"}, {"timeout", "3"}};
    if (me.rank == 1) settings.insert({{"survive", "1"}, {"rejoin", "1"}});
    int calls = 0;
    const tutti_store store{sizeof store, &calls, set_nothing, get_slowly};
    RANK_FAILS(init_with_store(settings, store), TUTTI_TIMEOUT, "store");
    RANK_CHECK(calls <= 3, "{} calls", calls);
  });
}

TEST_CASE("the time for which a process is stopped inside a store's get does not count") {
  Job job({.size = 1, .init = false}, [](Rank&) {
    const auto get = [](void* calls, const char*, void*, size_t, size_t*) {
      if (++*static_cast<int*>(calls) > 1) return TUTTI_ABORTED;
      std::raise(SIGSTOP);
      return TUTTI_TIMEOUT;
    };
    int calls = 0;
    const tutti_store store{sizeof store, &calls, set_nothing, get};
    RANK_FAILS(init_with_store({{"rank", "1"}, {"size", "2"}, {"timeout", "3"}}, store),
               TUTTI_ABORTED);
  });
  job.await_stop(0);
  std::this_thread::sleep_for(3.5s);
  job.resume(0);
  job.finish();
}

// If the wait counted only half a second for each callback, it would make seven calls.
TEST_CASE("the time for which an interrupt callback blocks counts towards a call's timeout") {
  run({.init = false}, [](Rank& me) {
    static int calls = 0;
    static bool blocks = false;
    const auto ask = [](void*) {
      if (blocks) std::this_thread::sleep_for(2s);
      calls += blocks ? 1 : 0;
      return 0;
    };
    const ConfigPointer config = make_config(me.settings);
    RANK_OK(tutti_config_set_interrupt(config.get(), ask, nullptr));
    RANK_OK(tutti_comm_init(config.get(), &me.comm));
    if (me.rank == 0) {
      blocks = true;
      const tutti_options brief{.struct_size = sizeof brief, .timeout = 4};
      RANK_FAILS(tutti_barrier(me.comm, &brief, nullptr), TUTTI_TIMEOUT);
      RANK_CHECK(calls <= 4, "{} calls", calls);
      blocks = false;
    }
    me.meet("timed out");
    me.destroy();
  });
}

TEST_CASE("a store's struct may be of another version, as options may") {
  run({.size = 1, .init = false}, [](Rank&) {
    const ConfigPointer config = make_config({});
    struct {
      tutti_store store;
      void* later_field;
    } newer{{sizeof newer, nullptr, set_nothing, get_slowly}, nullptr};
    RANK_OK(tutti_config_set_store(config.get(), &newer.store));
    newer.later_field = &newer;
    RANK_FAILS(tutti_config_set_store(config.get(), &newer.store), TUTTI_UNSUPPORTED, "store");
    // A shorter struct is read as far as it goes, and today every field is needed.
    newer.store.struct_size = offsetof(tutti_store, get);
    RANK_FAILS(tutti_config_set_store(config.get(), &newer.store), TUTTI_INVALID_ARGUMENT,
               "needs both set and get");
    newer.store.struct_size = 0;
    RANK_FAILS(tutti_config_set_store(config.get(), &newer.store), TUTTI_INVALID_ARGUMENT,
               "struct_size");
  });
}

}  // namespace
}  // namespace tutti::testing
