// Replacements: new processes that rejoin the job in place of lost ranks.
#include <catch2/catch.hpp>
#include <fstream>

#include "tests/survival/survivors.hpp"

namespace tutti::testing {
namespace {

const Settings rejoining{{"rejoin", "1"}};

bool is_replacement(const Rank& me) { return me.settings.contains("rejoin"); }

void post_ticket(const Rank& me, std::string_view key) {
  std::array<char, TUTTI_TICKET_SIZE> ticket{};
  RANK_OK(tutti_comm_ticket(me.comm, ticket.data(), ticket.size()));
  me.signal(key, ticket.data());
}

// The board, as a store whose keys are written once.
tutti_store store_on(Board& board) {
  const auto set = [](void* context, const char* key, const void* value, size_t size) {
    RANK_CHECK(static_cast<Board*>(context)->count(key) == 0, "{} is set again", key);
    static_cast<Board*>(context)->post(key, {static_cast<const char*>(value), size});
    return TUTTI_OK;
  };
  const auto get = [](void* context, const char* key, void* value, size_t capacity, size_t* size) {
    const std::optional<std::string> found = static_cast<Board*>(context)->find(key);
    if (found) *size = found->copy(static_cast<char*>(value), capacity);
    return found ? TUTTI_OK : TUTTI_TIMEOUT;
  };
  return {sizeof(tutti_store), &board, set, get};
}

// An unlinked file, reached through /proc, so that it leaves nothing behind.
class ScratchFile {
 public:
  std::string path() const { return fmt::format("/proc/{}/fd/{}", owner_, fileno(file_.get())); }

 private:
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{std::tmpfile(), std::fclose};
  pid_t owner_ = getpid();
};

// Admits `rank`, and then checks an allreduce and a ring of sends on the whole job.
void admit_and_check(Rank& me, int rank) {
  Mask expected(me.size);
  expected[rank] = 1;
  RANK_MASK(admit_somebody(me), expected);
  RANK_MASK(active_in(me.comm), Mask(me.size, 1));
  RANK_MASK(take_part(me, {.count = 100'000}), Mask(me.size, 1));
  int32_t got = -1;
  tutti_work* work = nullptr;
  RANK_OK(tutti_send(me.comm, &me.rank, 1, TUTTI_INT32, (me.rank + 1) % me.size, 0, {}, &work));
  RANK_OK(tutti_recv(me.comm, &got, 1, TUTTI_INT32, (me.rank + me.size - 1) % me.size, 0, {}, {}));
  RANK_OK(finish(work));
  RANK_CHECK((got + 1) % me.size == me.rank);
  RANK_OK(barrier(me));
}

TEST_CASE("every rank is replaced in turn, found by ticket, store or file") {
  const std::string way = GENERATE("ticket", "store", "contacts");
  CAPTURE(way);
  constexpr int size = 3;
  const std::array<ScratchFile, size> files;
  JobOptions options{.size = size, .settings = surviving + patient, .init = false};
  options.settings["transports"] = way == "store" ? "tcp" : "shm";
  options.settings["secret"] = "shared, with a comma";
  Job job(options, [&](Rank& me) {
    if (way == "contacts") me.settings["contacts"] = files[me.rank].path();
    const ConfigPointer config = make_config(me.settings);
    const tutti_store store = store_on(me.board);
    if (way == "store") RANK_OK(tutti_config_set_store(config.get(), &store));
    RANK_OK(tutti_comm_init(config.get(), &me.comm));
    post_ticket(me, fmt::format("ticket {} {}", me.rank, is_replacement(me)));
    for (int turn = is_replacement(me) ? me.rank : 0; turn < size; ++turn) {
      if (turn == me.rank && !is_replacement(me)) _exit(0);
      admit_and_check(me, turn);
    }
    tutti_comm* part = nullptr;
    RANK_OK(tutti_comm_split(me.comm, 0, 0, nullptr, &part));
    check(me, {}, {}, part);
    RANK_OK(tutti_comm_destroy(part));
  });
  for (int rank = 0; rank < size; ++rank) {
    CHECK(job.wait(rank) == 0);
    const std::string key = rank == 0 ? "ticket 1 false" : fmt::format("ticket {} true", rank - 1);
    job.replace(rank, rejoining + (way == "ticket" ? Settings{{way, job.await(key)}} : Settings()));
  }
  job.finish();
}

TEST_CASE("a replacement on another host finds the job at a survivor's address") {
  if (!Hosts::available()) return;
  const Hosts hosts(3);
  JobOptions options = across(hosts, 2, 2, surviving + patient + Settings{{"ports", "7000"}});
  options.before_init = [&](Rank& me) { hosts.enter(is_replacement(me) ? 2 : me.rank); };
  Job job(options, [](Rank& me) {
    if (me.rank == 0 && !is_replacement(me)) _exit(0);
    admit_and_check(me, 0);
  });
  job.wait(0);
  job.replace(0, rejoining + Settings{{"address", Hosts::ipv4(1) + ":7000"}});
  job.finish();
}

TEST_CASE("a replacement waits until the survivors choose to admit it") {
  Job job({.size = 2, .settings = surviving + patient}, [](Rank& me) {
    if (is_replacement(me)) return me.signal("admitted"), admit_and_check(me, 1);
    if (me.rank == 1) _exit(0);
    post_ticket(me, "ticket");
    me.await("started");
    for (const Timer timer; timer.seconds() < 0.3;) RANK_MASK(take_part(me), all_but(2, {1}));
    RANK_CHECK(me.board.count("admitted") == 0);
    admit_and_check(me, 1);
  });
  job.replace(1, rejoining + Settings{{"ticket", job.await("ticket")}});
  job.signal("started");
  job.finish();
}

struct Rejection {
  Settings settings;
  tutti_status status;
  std::string phrase;
};

TEST_CASE("a replacement that cannot join is told why, and the job goes on") {
  const std::vector<Rejection> rejections{
      {{{"size", "3"}}, TUTTI_MISMATCH, "size 3"},
      {{{"reproducible", "1"}}, TUTTI_MISMATCH, "reproducible=1"},
      {{{"secret", "another"}}, TUTTI_PEER_LOST, "another secret"},
      {{{"survive", "0"}}, TUTTI_INVALID_ARGUMENT, "survive is not"},
      {{{"timeout", "0.3"}}, TUTTI_TIMEOUT, "tutti_comm_admit"},
      {{{"timeout", "0.3"}, {"rank", "0"}}, TUTTI_TIMEOUT, "counts it as running"},
  };
  Job job({.size = 2, .settings = surviving + patient, .init = false}, [&](Rank& me) {
    if (is_replacement(me)) {
      for (const Rejection& rejection : rejections) {
        RANK_FAILS(tutti_comm_init(make_config(me.settings + rejection.settings).get(), &me.comm),
                   rejection.status, rejection.phrase);
      }
      me.signal("tried");
      me.await("ended");
      return RANK_FAILS(me.init(), TUTTI_PEER_LOST, "no rank of the job is there");
    }
    RANK_OK(me.init());
    if (me.rank == 1) _exit(0);
    take_part(me);
    post_ticket(me, "ticket");
    me.await("tried");
    RANK_MASK(take_part(me), all_but(2, {1}));
    RANK_OK(me.destroy());
    me.signal("ended");
  });
  job.replace(1, rejoining + Settings{{"ticket", job.await("ticket")}});
  job.finish();
}

TEST_CASE("a contacts file opens as it was written or re-saved, and any other is refused") {
  const ScratchFile file;
  const auto attempt_with = [&](const std::string& text, tutti_status status, const char* phrase) {
    std::ofstream(file.path()) << text;
    const Settings settings = surviving + rejoining + Settings{{"contacts", file.path()}};
    run({.size = 1, .settings = settings, .init = false}, [&](Rank& me) {
      me.settings["size"] = "2";
      me.settings.erase("address");
      RANK_FAILS(me.init(), status, phrase);
    });
  };
  const ReservedPort closed;
  attempt_with("{\r\n  \"version\": 1,\r\n\r\n  \"communicators\": {\"\": [\"tutti1,s,0," +
                   closed.address() + "\"]}\r\n}\r\n",
               TUTTI_PEER_LOST, closed.address().c_str());
  attempt_with("", TUTTI_INVALID_ARGUMENT, "needs a way to a running rank");
  attempt_with(R"({"version": 2})", TUTTI_INVALID_ARGUMENT, "has version 2");
  attempt_with("notes of somebody's", TUTTI_INVALID_ARGUMENT, "is not a contacts file");
}

TEST_CASE("without survive, admit lets nobody in, and there is no ticket") {
  run({.size = 2}, [](Rank& me) {
    Mask admitted(2, -1);
    RANK_OK(tutti_comm_admit(me.comm, admitted.data()));
    RANK_MASK(admitted, Mask(2));
    std::array<char, TUTTI_TICKET_SIZE> ticket{};
    RANK_FAILS(tutti_comm_ticket(me.comm, ticket.data(), ticket.size()), TUTTI_INVALID_ARGUMENT,
               "survive=1");
  });
}

}  // namespace
}  // namespace tutti::testing
