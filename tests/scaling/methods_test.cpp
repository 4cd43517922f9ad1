// Repeated calls, whose method changes while they run.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <catch2/catch.hpp>

#include "tests/scaling/sums.hpp"
#include "tests/support/dice.hpp"

namespace tutti::testing {
namespace {

// From now on, the kernel answers this process's process_vm_readv with `action`.
void filter_single_copies(uint32_t action) {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, action),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{rules.size(), rules.data()};
  RANK_CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  RANK_CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) ==
             0);
}

TEST_CASE("a repeated sum keeps its bits through the trials of other methods") {
  const int size = GENERATE(3, 6);
  for (const JobOptions& job : on_each_transport(size)) {
    if (!is_sampled()) continue;
    run(job, [](Rank& me) {
      const std::string first = digest_of_sums(me, 70'000);
      for (int call = 0; call < 150; ++call) RANK_CHECK(digest_of_sums(me, 70'000) == first);
    });
  }
}

TEST_CASE("ranks that differ in buffers, blocking and single_copy go through trials together") {
  const auto differ = [](Rank& me) {
    me.settings["single_copy"] = std::array{"0", "1", "auto"}[me.rank];
  };
  run({.size = 3, .settings = {{"survive", GENERATE("0", "1")}}, .before_init = differ},
      [](Rank& me) {
        Dice own(me.rank + 1);
        for (uint64_t round = 0; round < 30; ++round) {
          for (const Operation operation :
               {Operation::allgather, Operation::alltoall, Operation::reduce_scatterv}) {
            const Trial trial(me.comm, {operation, 6'000, TUTTI_COMPLEX128}, random_placement(own));
            tutti_work* work = nullptr;
            RANK_OK(trial.post(own.one_in(2) ? &work : nullptr));
            if (work != nullptr) RANK_OK(finish(work));
            trial.verify();
          }
        }
      });
}

TEST_CASE("a call that differs during a trial is a mismatch") {
  const int calls_before = GENERATE(7, 9);
  run({.settings = patient}, [&](Rank& me) {
    for (int call = 0; call < calls_before; ++call) check(me, {.count = 100'000});
    const Call like_the_exchange{.count = 2, .dtype = TUTTI_INT64, .op = TUTTI_MAX};
    RANK_FAILS(attempt(me, me.rank == 0 ? Call{.count = 100'000} : like_the_exchange),
               TUTTI_MISMATCH, fmt::format("call {} differs", calls_before + 1));
  });
}

TEST_CASE("messages still arrive when the kernel begins to refuse single copies") {
  run({.size = 3, .settings = patient + Settings{{"single_copy", "1"}}}, [](Rank& me) {
    const auto exchange = [&] {
      check(me, {Operation::alltoall, 400'000});
      const std::vector<int32_t> out(300'000, me.rank);
      std::vector<int32_t> in(out.size());
      const int before = (me.rank + 2) % 3;
      tutti_work* send = nullptr;
      RANK_OK(tutti_send(me.comm, out.data(), out.size(), TUTTI_INT32, (me.rank + 1) % 3, 0, {},
                         &send));
      RANK_OK(tutti_recv(me.comm, in.data(), in.size(), TUTTI_INT32, before, 0, {}, {}));
      RANK_OK(finish(send));
      RANK_CHECK(in == std::vector(in.size(), before));
    };
    exchange();
    if (me.rank != 0) filter_single_copies(SECCOMP_RET_ERRNO | EPERM);
    exchange();
    exchange();
  });
}

TEST_CASE("no single copy is tried outside a trial, or ever with single_copy=0") {
  const auto [setting, calls] = GENERATE(std::pair("auto", 7), std::pair("0", 200));
  run({.settings = {{"single_copy", setting}},
       .before_init = [](Rank&) { filter_single_copies(SECCOMP_RET_KILL_PROCESS); }},
      [count = calls](Rank& me) {
        for (int call = 0; call < count; ++call) digest_of_sums(me, 70'000);
      });
}

}  // namespace
}  // namespace tutti::testing
