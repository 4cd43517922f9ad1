// What is peculiar to UCX: its settings, its signal handlers and its log.
#include <catch2/catch.hpp>
#include <csignal>
#include <cstdlib>

#include "tests/rdma/counters.hpp"
#include "tests/transports/outputs.hpp"

namespace tutti::testing {
namespace {

std::vector<void*> signal_handlers_and_stack() {
  stack_t stack{};
  sigaltstack(nullptr, &stack);
  std::vector<void*> found{stack.ss_sp};
  for (int number = 1; number < SIGRTMIN - 2; ++number) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    found.push_back(reinterpret_cast<void*>(action.sa_handler));
  }
  return found;
}

JobOptions with_variables(const std::string& transports, const Settings& variables) {
  return {.settings = {{"transports", transports}, {"log", "info"}}, .before_init = [=](Rank&) {
            for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
          }};
}

TEST_CASE("UCX leaves the signal handlers as they were", "[.ucx]") {
  JobOptions options = with_variables("ucx", {{"UCX_HANDLE_ERRORS", "bt"}});
  options.init = false;
  run(options, [](Rank& me) {
    std::signal(SIGBUS, [](int) { _exit(3); });
    const std::vector before = signal_handlers_and_stack();
    RANK_OK(me.init());
    check(me, {.count = 100'000});
    RANK_CHECK(signal_handlers_and_stack() == before);
  });
}

TEST_CASE("UCX's own settings choose its transports and its protocols", "[.ucx]") {
  const std::string transports = GENERATE("tcp", "posix,cma");
  const std::string threshold = GENERATE("1", "inf");
  Job job(with_variables("ucx", {{"UCX_TLS", transports},
                                 {"UCX_NET_DEVICES", "lo"},
                                 {"UCX_RNDV_THRESH", threshold},
                                 {"UCX_LOG_LEVEL", "info"}}),
          [](Rank& me) {
            for (const size_t count : {0, 1, 1000, 300'000}) check(me, {.count = count});
          });
  job.finish();
  CHECK(contains(job.output(0), "am(tcp/lo") == (transports == "tcp"));
  CHECK(contains(job.output(0), "am(posix/memory") == (transports != "tcp"));
}

TEST_CASE("if UCX cannot start, one warning says so, and stdout stays empty", "[.ucx]") {
  JobOptions options = with_variables("ucx,tcp", {{"UCX_TLS", "pigeon"}});
  options.init = false;
  Job job(options, [](Rank& me) {
    std::FILE* output = std::tmpfile();
    dup2(fileno(output), STDOUT_FILENO);
    RANK_OK(me.init());
    check(me, {.count = 100});
    std::fflush(stdout);
    RANK_CHECK(lseek(STDOUT_FILENO, 0, SEEK_END) == 0);
  });
  job.finish();
  CHECK(lines_with(job, 0, "ucx is unusable: UCX cannot start").size() == 1);
  CHECK_THAT(job.output(0), Catch::Contains("pigeon"));
  CHECK(transport_used(job, 0, 1) == "tcp");
}

}  // namespace
}  // namespace tutti::testing
