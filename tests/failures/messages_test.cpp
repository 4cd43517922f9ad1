// Messages that time out, are received late, or lose their connection, and how destroy reports
// them.
#include <catch2/catch.hpp>
#include <deque>

#include "tests/failures/faults.hpp"
#include "tests/failures/sockets.hpp"
#include "tests/support/messages.hpp"

namespace tutti::testing {
namespace {

constexpr size_t beyond_eager = 64 << 10;  // too large to be sent eagerly
constexpr tutti_options brief{.struct_size = sizeof brief, .timeout = 0.2};
const Settings over_tcp{{"transports", "tcp"}};

TEST_CASE("more sends than a link holds time out alone, and no later receive or probe sees them") {
  for (const JobOptions& job : on_each_transport(2)) {
    run(job, [](Rank& me) {
      me.rank == 0 ? send(me, {1, 1000, 8}) : receive(me, {0, 1000, 8});
      if (me.rank == 0) {
        std::deque<Send> sends;
        for (uint64_t tag = 0; tag < 200; ++tag)
          sends.emplace_back(me, Message{1, tag, beyond_eager}, &brief);
        for (Send& posted : sends) RANK_FAILS(posted.finish(), TUTTI_TIMEOUT, "rank 1");
      }
      me.meet("timed out");
      if (me.rank == 1) {
        size_t count = 0;
        tutti_dtype dtype = TUTTI_BOOL;
        RANK_FAILS(tutti_probe(me.comm, &count, &dtype, 0, 1, &brief, nullptr), TUTTI_TIMEOUT);
        RANK_FAILS(Receive(me, {0, 0, beyond_eager}, &brief).finish(), TUTTI_TIMEOUT);
        RANK_FAILS(Receive(me, {0, 2, 8}, &brief).finish(), TUTTI_TIMEOUT);
      }
      check(me, {});
      me.rank == 0 ? send(me, {1, 0, beyond_eager, 1}) : receive(me, {0, 0, beyond_eager, 1});
    });
  }
}

TEST_CASE("a message whose timeout counts from a wait may be posted long before its match") {
  tutti_options from_wait = brief;
  from_wait.flags = TUTTI_TIMEOUT_FROM_WAIT;
  run({}, [&](Rank& me) {
    if (me.rank == 0) {
      Send posted(me, {1, 0, beyond_eager}, &from_wait);
      Receive awaited(me, {1, 1, 8}, &from_wait);
      // This one began later, and so times out after the two above would have.
      RANK_FAILS(Receive(me, {1, 2, 8}, &from_wait).finish(), TUTTI_TIMEOUT, "rank 1");
      me.signal("timed out");
      me.await("matched");
      RANK_OK(posted.finish());
      RANK_OK(awaited.finish());
    } else {
      me.await("timed out");
      receive(me, {0, 0, beyond_eager});
      send(me, {0, 1, 8});
      me.signal("matched");
    }
  });
}

TEST_CASE("a receive that times out before its data comes leaves the message to the next") {
  for (const JobOptions& options : as_processes(2)) {
    Job job(options, [](Rank& me) {
      const Message large{1 - me.rank, 0, 1 << 20, 7};
      if (me.rank == 0) {
        Send posted(me, large);
        send(me, {1, 1, 8});
        raise(SIGSTOP);
        RANK_OK(posted.finish());
        return me.signal("sent");
      }
      me.await("stopped");
      RANK_FAILS(Receive(me, large, &brief).finish(), TUTTI_TIMEOUT);
      me.signal("timed out");
      me.await("sent");
      receive(me, large);
    });
    job.await_stop(0);
    job.signal("stopped");
    job.await("timed out");
    job.resume(0);
    job.finish();
  }
}

TEST_CASE("no receive gets a later message in place of one that was lost with its sender") {
  for (const JobOptions& options : as_processes(2)) {
    Job job(options, [](Rank& me) {
      if (me.rank == 0) {
        const Send never_moves(me, {1, 0, beyond_eager, 1});
        send(me, {1, 0, 8, 2});
        _exit(0);
      }
      RANK_BLAMES(Receive(me, {0, 1, 8}).finish(), 0);
      RANK_BLAMES(Receive(me, {0, 0, beyond_eager, 1}).finish(), 0);
      receive(me, {0, 0, 8, 2});
    });
    job.finish();
  }
}

// Rank 0's sends succeed, but most of their bytes stay in its socket.
void send_more_than_the_peer_holds(Rank& me) {
  me.rank == 0 ? send(me, {1, 1, 8}) : receive(me, {0, 1, 8});
  check(me, {});
  resize_tcp_buffers(me.rank == 0 ? SO_SNDBUF : SO_RCVBUF, me.rank == 0 ? 1 << 20 : 4096);
  me.meet("resized");
  for (int seed = 0; seed < 8 && me.rank == 0; ++seed) send(me, {1, 0, 30'000, seed});
}

TEST_CASE("destroy waits beyond the silence for a receiver that is late") {
  run({.settings = over_tcp + Settings{{"silence", short_setting}}}, [](Rank& me) {
    send_more_than_the_peer_holds(me);
    if (me.rank == 0) return;
    sleep_for(beyond_short);
    for (int seed = 0; seed < 8; ++seed) receive(me, {0, 0, 30'000, seed});
  });
}

TEST_CASE("destroy names a receiver that never comes") {
  const std::string receiver = GENERATE("computes", "waits in a barrier", "is stopped", "leaves");
  CAPTURE(receiver);
  JobOptions options{.settings = over_tcp + patient};
  if (receiver == "computes") options.settings["timeout"] = std::to_string(2 * short_seconds);
  if (receiver == "is stopped") options.settings["silence"] = short_setting;
  Job job(options, [&](Rank& me) {
    send_more_than_the_peer_holds(me);
    if (me.rank == 1) {
      me.await("sent");
      if (receiver == "is stopped") raise(SIGSTOP);
      if (receiver == "waits in a barrier") RANK_BLAMES(barrier(me), 0);
      if (receiver != "leaves") me.await("destroyed");
      return;
    }
    me.signal("sent");
    if (receiver == "leaves") return;
    const tutti_status status = receiver == "computes"     ? TUTTI_TIMEOUT
                                : receiver == "is stopped" ? TUTTI_PEER_LOST
                                                           : TUTTI_MISMATCH;
    RANK_FAILS(me.destroy(), status, "in destroy", "rank 1 (", "has not received");
    me.signal("destroyed");
  });
  if (receiver == "is stopped") job.await("destroyed"), job.resume(1);
  job.finish();
}

TEST_CASE("destroy returns a failure that nobody has seen, and no other") {
  const std::string handle = GENERATE("dropped", "kept", "waited for", "given a callback");
  CAPTURE(handle);
  Job job({}, [&](Rank& me) {
    if (me.rank == 1) return void(me.await("destroyed"));
    const Buffer in(beyond_eager);
    tutti_work* work = nullptr;
    RANK_OK(tutti_send(me.comm, in.data(), beyond_eager, TUTTI_UINT8, 1, 7, &brief, &work));
    if (handle == "waited for") RANK_FAILS(tutti_work_wait(work), TUTTI_TIMEOUT);
    if (handle == "given a callback") {
      RANK_OK(tutti_work_on_done(
          work, [](void*, tutti_status, const char*) {}, nullptr));
    }
    if (handle != "kept") RANK_OK(tutti_work_release(work));
    if (handle == "dropped" || handle == "kept") {
      RANK_FAILS(me.destroy(), TUTTI_TIMEOUT, "send(", "tag 7");
    } else {
      RANK_OK(me.destroy());
    }
    if (handle == "kept") RANK_FAILS(finish(work), TUTTI_TIMEOUT);
    me.signal("destroyed");
  });
  job.finish();
  CHECK(contains(job.output(0), "tag 7"));
}

TEST_CASE("ranks in destroy do not wait for receives that nothing will match") {
  run({.size = 3, .settings = patient}, [](Rank& me) {
    Receive spare(me, {(me.rank + 1) % 3, 0, 8});
    RANK_FAILS(me.destroy(), TUTTI_PEER_LOST, "recv(");
    RANK_FAILS(spare.finish(), TUTTI_PEER_LOST);
  });
}

TEST_CASE("messages go on after an idle connection is reset") {
  const int resetter = GENERATE(0, 1);
  run({.settings = over_tcp + patient}, [&](Rank& me) {
    for (int round = 0; round < 3; ++round) {
      for (const size_t size : {size_t{8}, beyond_eager}) {
        const Message message{1 - me.rank, 0, size, round};
        me.rank == round % 2 ? send(me, message) : receive(me, message);
      }
      me.meet(fmt::format("idle {}", round));
      if (me.rank == resetter) RANK_CHECK(reset_tcp_connections() > 0);
      me.meet(fmt::format("reset {}", round));
    }
  });
}

// A log callback blocks rank 0's service thread while rank 1's reply to its connection request is
// still unread.
TEST_CASE("a reset while a link is being made is noticed by the end that has not got the link") {
  Job job({.size = 3, .settings = over_tcp + patient + Settings{{"log", "info"}}}, [](Rank& me) {
    const auto hold = [](void* rank, tutti_log_level /*level*/, const char* text) {
      static std::atomic<bool> has_held = false;
      if (!contains(text, "linked to rank 2") || has_held.exchange(true)) return;
      static_cast<Rank*>(rank)->signal("held");
      static_cast<Rank*>(rank)->await("sent");
      reset_tcp_connections();
    };
    if (me.rank == 0) RANK_OK(tutti_set_log_callback(hold, &me));
    me.signal("ready");
    me.await("stopped");
    if (me.rank == 0) {
      Receive first(me, {1, 0, 8});
      Send unrelated(me, {2, 0, 8});
      RANK_FAILS(first.finish(), TUTTI_PEER_LOST, "was lost");
      RANK_OK(unrelated.finish());
      me.signal("told");
      receive(me, {1, 0, 8, 1});
    } else if (me.rank == 1) {
      send(me, {0, 0, 8});
      me.signal("sent");
      me.await("told");
      send(me, {0, 0, 8, 1});
    }
    me.meet("done");
  });
  job.await("ready", 3);
  job.stop(1);
  job.signal("stopped");
  job.await("held");
  job.resume(1);
  job.finish();
}

TEST_CASE("a reset fails the receives whose messages it lost, and none gets another's") {
  run({.settings = over_tcp + patient}, [](Rank& me) {
    send_more_than_the_peer_holds(me);
    std::optional<Send> unmatched;
    if (me.rank == 0) unmatched.emplace(me, Message{1, 2, beyond_eager, 9});
    if (me.rank == 0) RANK_CHECK(reset_tcp_connections() > 0);
    me.meet("reset");
    if (me.rank == 0) {
      RANK_OK(unmatched->finish());  // Its envelope had not arrived, so tutti sends that again.
      me.await("received");
      return send(me, {1, 0, 30'000, 8});
    }
    int lost = 0;
    for (int seed = 0; seed < 8; ++seed) {
      const tutti_status status = Receive(me, {0, 0, 30'000, seed}).finish();
      if (status != TUTTI_OK) RANK_FAILS(status, TUTTI_PEER_LOST, "connection", "was lost");
      lost += status != TUTTI_OK ? 1 : 0;
    }
    RANK_CHECK(lost > 0);
    receive(me, {0, 2, beyond_eager, 9});
    me.signal("received");
    receive(me, {0, 0, 30'000, 8});
  });
}

TEST_CASE("messages go on with a rank that was silent and has come back") {
  for (const JobOptions& options : as_processes(2, {{"silence", short_setting}})) {
    Job job(options, [](Rank& me) {
      const Message message{1 - me.rank, 0, 8};
      me.rank == 0 ? send(me, message) : receive(me, message);
      if (me.rank == 1) {
        raise(SIGSTOP);
        return receive(me, {0, 0, beyond_eager, 1});
      }
      RANK_BLAMES(Receive(me, message).finish(), 1, "silent");
      me.signal("given up");
      while (Send(me, {1, 0, beyond_eager, 1}).finish() != TUTTI_OK) sleep_for(10ms);
    });
    job.await("given up");
    job.resume(1);
    job.finish();
  }
}

}  // namespace
}  // namespace tutti::testing
