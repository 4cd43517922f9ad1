// tutti-run on one host, with shell scripts as ranks.
#include <fmt/core.h>
#include <netinet/in.h>
#include <sched.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <list>
#include <random>
#include <set>
#include <sstream>
#include <thread>

#include "tests/tools/program.hpp"

using namespace tutti::testing;
using Catch::Contains;
using Lines = std::vector<std::string>;

namespace {

Outcome run(const std::string& script) { return run_script(Folder(), script); }

// Each rank prints the ids of its agent, of itself, of a child and of a daemon, and then waits.
constexpr const char* rank_with_children =
    R"(sh -c 'sleep 600 & echo $PPID $$ $! $(setsid sleep 600 >/dev/null & echo $!); wait')";

int try_to_listen(int port, int reuse_address) {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &reuse_address, sizeof reuse_address);
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  const bool listens =
      bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 &&
      listen(listener, 1) == 0;
  const int error = listens ? 0 : errno;
  close(listener);
  return error;
}

}  // namespace

TEST_CASE("each rank gets four variables, and the user's") {
  const Outcome outcome = run(R"(for name in ${!TUTTI_@}; do unset $name; done
      TUTTI_RANK=9 TUTTI_SECRET=old KEPT=1 tutti-run -n 2 --tag -x 'A=b c=d' -x KEPT env |
      grep -E '^\[1\] (TUTTI_|A=|KEPT=)')");
  const Lines lines = sorted_lines(outcome.out);
  REQUIRE(lines.size() == 6);
  CHECK(lines[0] == "[1] A=b c=d");
  CHECK(lines[1] == "[1] KEPT=1");
  CHECK_THAT(lines[2], Catch::StartsWith("[1] TUTTI_ADDRESS=127.0.0.1:"));
  CHECK(lines[3] == "[1] TUTTI_RANK=1");
  CHECK_THAT(lines[4], Catch::Matches(R"(\[1\] TUTTI_SECRET=[0-9a-f]{32})"));
  CHECK(lines[5] == "[1] TUTTI_SIZE=2");
}

TEST_CASE("the variables of an outer launcher do not reach the ranks") {
  const Outcome outcome = run(R"(export TUTTI_TICKET=old TUTTI_REJOIN=1 TUTTI_CONTACTS=/proc/old \
      TUTTIRUN_REPORTS=old TUTTI_ADDRESS=old TUTTI_SECRET=old RANK=old MASTER_ADDR=old \
      MASTER_PORT=old TORCHELASTIC_USE_AGENT_STORE=old TORCHELASTIC_ERROR_FILE=old
      tutti-run -n 1 -genvall env | grep -E '^(TUTTI|RANK|MASTER|TORCH).*(old|REJOIN)'
      tutti-run -n 1 -x MASTER_PORT -x MASTER_ADDR=mine printenv MASTER_PORT MASTER_ADDR)");
  CHECK(outcome.out + outcome.err == "old\nmine\n");
}

TEST_CASE("ranks that share a host divide its CPUs among their threads") {
  const Outcome outcome = run(R"(unset OMP_NUM_THREADS; cpus=$(nproc)
      tutti-run -n 1 printenv OMP_NUM_THREADS 2>/dev/null
      tutti-run -n $((cpus + 1)) printenv OMP_NUM_THREADS | uniq
      echo $(($(tutti-run -n 2 --bind none printenv OMP_NUM_THREADS | uniq) - (cpus > 1 ? cpus / 2 : 1))))");
  CHECK(outcome.out == "1\n0\n");
}

TEST_CASE("jobs that start together hold two ports and a secret each") {
  const Folder folder;
  std::list<Script> jobs;
  for (int i = 0; i < 4; ++i) {
    jobs.emplace_back(folder, R"(exec tutti-run -n 2 sh -c '
        echo ${TUTTI_ADDRESS#*:} $MASTER_PORT $TUTTI_SECRET; exec sleep 600')");
  }
  std::set<std::string> words;
  for (const Script& job : jobs) {
    const Lines lines = job.await_lines(2);
    CHECK(lines[0] == lines[1]);
    std::string port, store_port, secret;
    std::istringstream(lines[0]) >> port >> store_port >> secret;
    words.insert({port, store_port, secret});
    for (const std::string& held : {port, store_port}) {
      CHECK(try_to_listen(std::stoi(held), 0) == EADDRINUSE);
      CHECK(try_to_listen(std::stoi(held), 1) == 0);
    }
  }
  CHECK(words.size() == 12);
}

TEST_CASE("all that follows the program's name is the program's") {
  for (const std::string separator : {"", "--"}) {
    CHECK(
        run("tutti-run -n 1 " + separator + " printf '<%s>' -n 5 --help -- ++ '' '[a,b]' -x").out ==
        "<-n><5><--help><--><++><><[a,b]><-x>");
  }
  CHECK(run("mkdir 'a b'; tutti-run -n 1 --wdir 'a b' sh -c 'basename \"$PWD\"'").out == "a b\n");
  CHECK(run("R=$(which tutti-run); PATH=/bin $R -n 1 tutti-run --version").status == 0);
}

TEST_CASE("a program is found as mpirun and torchrun find it") {
  CHECK(run("cp /bin/echo a.out; tutti-run -n 1 a.out here").out == "here\n");
  CHECK(run("echo 'print(6 * 7)' >a.py; tutti-run -n 1 a.py").out == "42\n");
  CHECK(run("tutti-run -n 1 -- echo : -n 2").out == ": -n 2\n");
}

TEST_CASE("mpirun's options are obeyed, or a line says that they are not") {
  const auto [options, out, err] = GENERATE(table<std::string, std::string, std::string>({
      {"--allow-run-as-root -oversubscribe -q -tag-output", "[0] \n", ""},
      {"-l -iface eth1", "[0] eth1\n", ""},
      {"-mca btl_tcp_if_include eth1", "eth1\n", ""},
      {"--mca btl ^openib -gmca pml ob1 --prefix /opt", "\n",
       "tutti-run: ignoring what does not apply to tutti: --mca btl, -gmca pml, --prefix\n"},
      {"-x NEVER_SET", "\n", "tutti-run: -x: NEVER_SET is not set, so it is not passed on\n"},
      {"-display-map -bind-to none -report-bindings", "\n",
       "tutti-run: localhost runs ranks 0\ntutti-run: rank 0 runs on CPUs: all\n"},
  }));
  const Outcome outcome = run("tutti-run -np 1 " + options + " sh -c 'echo $TUTTI_INTERFACE'");
  CAPTURE(options);
  CHECK(outcome.status == 0);
  CHECK(outcome.out == out);
  CHECK(outcome.err == err);
}

TEST_CASE("a mistake in the command is one line that names it") {
  const auto [arguments, status, text] = GENERATE(table<std::string, int, std::string>({
      {"-n 8 no-such-program", 127, "cannot run 'no-such-program': No such file"},
      {"-n 8 /etc/passwd", 126, "Permission denied"},
      {"-n 2 --wdir /no/such true", 1, "cannot enter '/no/such'"},
      {"-n 0 true", 2, "-n"},
      {"-n two true", 2, "two"},
      {"true", 2, "-n"},
      {"-n 2", 2, "name a program"},
      {"-n 2 --tags true", 2, "no option --tags"},
      {"-n 2 --bind cores true", 2, "share"},
      {"-n 2 --grace nan true", 2, "--grace"},
      {"-n 2 -hostfil=secret true", 2, "no option -hostfil;"},
      {"-n 2 -h localhost true", 2, "start no program"},
      {"-n 2 -np 3 true", 2, "-np is given twice"},
      {"-n 2 --wdir --tag true", 2, "--wdir needs FOLDER"},
      {"-n 2 --tag=no true", 2, "--tag takes no value"},
      {"-n 2 -mca btl", 2, "-mca needs KEY VALUE"},
      {"-n 2 --rankfile ranks true", 2, "--rankfile is not supported"},
      {"--map-by ppr:2:socket true", 2, "use ppr:N:node"},
      {"-n 1 true : -n 1 false", 2, "one program"},
      {"-n 2 --timeout 1 sleep 600", 110, "has run for 1 s"},
      {"-n 2 -x TUTTI_RANK=3 true", 2, "sets TUTTI_RANK"},
  }));
  const Outcome outcome = run("tutti-run " + arguments);
  CAPTURE(arguments, outcome.err);
  CHECK(outcome.status == status);
  CHECK(lines_of(outcome.err).size() == 1);
  CHECK_THAT(outcome.err, Contains(text));
}

TEST_CASE("ranks are bound within the CPUs that the launcher may use") {
  cpu_set_t allowed;
  REQUIRE(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
  Lines cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE && cpus.size() < 2; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(std::to_string(cpu));
  }
  const auto bindings = [](const std::string& within, const std::string& options) {
    return sorted_lines(run(fmt::format("taskset -c {} tutti-run {} awk '/Cpus_allowed_list/ "
                                        "{{print $2}}' /proc/self/status",
                                        within, options))
                            .out);
  };
  CHECK(bindings(cpus.back(), "-n 1") == Lines{cpus.back()});
  if (cpus.size() < 2) return;
  const std::string pair = cpus[0] + "," + cpus[1];
  const std::string both = bindings(pair, "-n 1 --bind none").at(0);
  std::sort(cpus.begin(), cpus.end());
  CHECK(both.find_first_of(",-") != std::string::npos);
  CHECK(bindings(pair, "-n 1") == Lines{both});
  CHECK(bindings(pair, "-n 2") == cpus);
  CHECK(bindings(pair, "-n 2 --bind none") == Lines(2, both));
  CHECK(bindings(pair, "-n 3") == Lines(3, both));
  CHECK(bindings(pair, "-n 4") == Lines{cpus[0], cpus[0], cpus[1], cpus[1]});
}

TEST_CASE("the options --bind-to and --map-by choose the CPUs") {
  // hwloc takes the machine from this variable, and then only pretends to bind.
  const auto [options, expected] = GENERATE(table<std::string, std::string>({
      {"-n 2", "0-3 4-7"},
      {"-n 2 --bind-to core", "0-1 2-3"},
      {"-n 2 --bind-to core --map-by socket", "0-1 4-5"},
      {"-n 2 --bind-to hwthread:3", "0-2 3-5"},
      {"-n 2 --map-by slot:PE=2", "0-3 4-7"},
      {"-n 3 --bind-to socket:overload-allowed", "0-3 0-3 4-7"},
  }));
  const Outcome outcome =
      run("HWLOC_SYNTHETIC='package:2 core:2 pu:2' tutti-run -report-bindings " + options +
          " true 2>&1 | sed 's/.*: //' | xargs");
  CAPTURE(options);
  CHECK(outcome.out == expected + "\n");
}

TEST_CASE("lines stay whole, in order, and on their stream") {
  // Each line is written in two pieces, and is longer than a pipe's atomic write.
  const std::string job =
      R"(tutti-run -n 4 --tag sh -c 'long=$(printf %5000s); for i in $(seq 50); do
      printf "out $TUTTI_RANK$long"; printf "err $TUTTI_RANK" >&2; echo $i; echo " $i" >&2; done')";
  const Outcome apart = run(job), together = run(job + " 2>&1 | cat");
  for (int rank = 0; rank < 4; ++rank) {
    const auto check = [&](const std::string& text, const std::string& stream, int padding) {
      const std::string start = fmt::format("[{0}] {1} {0}", rank, stream);
      int seen = 0;
      for (const std::string& line : lines_of(text)) {
        if (line.starts_with(start))
          REQUIRE(line == fmt::format("{}{:{}}{}", start, "", padding, ++seen));
      }
      CHECK(seen == 50);
    };
    for (const std::string& text : {apart.out, together.out}) check(text, "out", 5000);
    for (const std::string& text : {apart.err, together.out}) check(text, "err", 1);
  }
}

TEST_CASE("a last line needs no newline") {
  CHECK(run("tutti-run -n 1 printf 'a\\nb'").out == "a\nb");
  CHECK(sorted_lines(run("tutti-run -n 2 --tag printf end").out) == Lines{"[0] end", "[1] end"});
}

TEST_CASE("an endless line passes in bounded memory") {
  // The rank prints how much the peak memory of the agent and the launcher grows, in KiB, over 100
  // MB of output. AddressSanitizer's quarantine is off, since it would keep freed memory.
  const Outcome outcome = run(R"(ASAN_OPTIONS=quarantine_size_mb=0 tutti-run -n 1 sh -c '
      peak() { launcher=$(cut -d" " -f4 /proc/$PPID/stat)
               awk "/VmHWM/ {sum += \$2} END {print sum}" /proc/$PPID/status /proc/$launcher/status; }
      before=$(peak); head -c 100000000 /dev/zero; echo $(($(peak) - before)) >&2' | wc -c)");
  CHECK(outcome.out == "100000000\n");
  CHECK(std::stoi(outcome.err) < 80'000);
}

TEST_CASE("on a terminal, ranks write to one too, and a prompt shows") {
  const Folder folder;
  folder.write("rank",
               "test -t 1 -a -t 2 && [ \"$(stty size <&2)\" = '30 99' ] && printf 'name? '; until "
               "[ -e go ]; do sleep 0.01; done; echo ok");
  Script job(folder, "exec script -qec 'stty rows 30 cols 99; tutti-run -n 1 sh rank' /dev/null");
  await("the prompt", [&] { return job.out() == "name? "; });
  folder.write("go", "");
  CHECK(job.finish().out == "name? ok\r\n");
}

TEST_CASE("a progress bar and an unfinished line show in a file while the rank runs") {
  const Folder folder;
  Script job(folder,
             R"(exec tutti-run -n 2 --tag sh -c 'after() { until [ -e $1 ]; do sleep 0.01; done; }
      [ $RANK = 1 ] && { after 1; echo line; after 3; echo other; exit; }
      printf "\rstep 1\rstep 2"; after 2; printf dots..; after 4; echo .')");
  std::string expected;
  int stage = 0;
  for (const char* more :
       {"\r[0] step 1\r[0] step 2", "\n[1] line\n", "[0] dots..", "\n[1] other\n"}) {
    expected += more;
    await(expected, [&] { return job.out() == expected; });
    folder.write(std::to_string(++stage), "");
  }
  CHECK(job.finish().out == expected + "[0] .\n");
}

TEST_CASE("a line that stdio's buffer cuts in two stays whole") {
  const Folder folder;
  folder.write("block", "first\n" + std::string(4090, 'x'));
  Script job(folder, R"(exec tutti-run -n 1 sh -c 'cat block; sleep 0.4; echo slept >&2
      until [ -e go ]; do sleep 0.01; done; echo' 2>&1)");
  CHECK(job.await_lines(2)[1] == "slept");
  folder.write("go", "");
  CHECK(job.finish().out == "first\nslept\n" + std::string(4090, 'x') + "\n");
}

TEST_CASE("a failure is reported, and ends the ranks, while nobody reads stdout") {
  const Folder folder;
  const Script job(folder, R"(mkfifo pipe; exec tutti-run -n 2 --grace 0 sh -c '
      [ $RANK = 0 ] && { echo $$ >pid; yes | head -c 500000; touch full; exec yes; }
      until [ -e full ]; do sleep 0.01; done
      sleep 0.1; echo dying >&2; exit 3' 2>&1 1<>pipe)");
  CHECK(job.await_lines(2) == Lines{"dying", "tutti-run: rank 1 exited with status 3"});
  await_deaths(folder.read("pid"));
}

TEST_CASE("stdin goes to rank 0") {
  CHECK(run("echo hello | tutti-run -n 3 --tag cat").out == "[0] hello\n");
  CHECK(run("tutti-run -n 2 sh -c 'cat; echo a' <&- 2>&-").out == "a\na\n");
}

TEST_CASE("the first failure gives the status, and the others get the grace period") {
  const Outcome outcome = run(R"(tutti-run -n 3 --grace 600 sh -c '
      if [ $TUTTI_RANK = 1 ]; then echo $$ >next; mv next pid; echo dying >&2; kill -KILL $$; fi
      until [ -e pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.01; done; echo noticed; exit 4')");
  CHECK(outcome.status == 128 + SIGKILL);
  CHECK(outcome.err == "dying\ntutti-run: rank 1 was killed by signal 9 (Killed)\n");
  CHECK(outcome.out == "noticed\nnoticed\n");
}

TEST_CASE("after the grace period, ranks are terminated and then killed") {
  const Outcome outcome = run(R"(tutti-run -n 2 --grace 0.1 sh -c '
      if [ $TUTTI_RANK = 1 ]; then until [ -e ready ]; do sleep 0.01; done; exit 3; fi
      trap "echo terminated" TERM; touch ready; while :; do :; done')");
  CHECK(outcome.status == 3);
  CHECK(outcome.err == "tutti-run: rank 1 exited with status 3\n");
  CHECK(outcome.out == "terminated\n");
}

TEST_CASE("signals are passed on") {
  const Folder folder;
  Script job(folder, R"(exec tutti-run -n 2 --grace 600 sh -c 'trap "echo usr1" USR1
      trap "echo int; exit 7" INT; echo $$; while :; do :; done')");
  const pid_t rank = std::stoi(job.await_lines(2)[0]);
  job.kill(SIGTSTP);
  await("the job to stop", [&] { return state_of(job.pid()) == 'T' && state_of(rank) == 'T'; });
  job.kill(SIGCONT);
  job.kill(SIGUSR1);
  CHECK(job.await_lines(4)[3] == "usr1");
  job.kill(SIGINT);
  const Outcome outcome = job.finish();
  CHECK(outcome.status == 7);
  CHECK_THAT(outcome.out, Catch::EndsWith("int\nint\n"));
}

TEST_CASE("no descendant is left, however the job ends") {
  const Folder folder;
  Script job(folder, fmt::format("exec tutti-run -n 3 --grace 0 {}", rank_with_children));
  const std::string line = job.await_lines(3)[0];
  int status = 128 + SIGKILL;
  SECTION("the launcher is terminated") {
    job.kill(SIGTERM);
    status = 128 + SIGTERM;
  }
  SECTION("the launcher's whole group is killed") { kill(-job.pid(), SIGKILL); }
  SECTION("a rank is killed") { kill(std::stoi(line.substr(line.find(' '))), SIGKILL); }
  CHECK(job.finish().status == status);
  await_deaths(job.out());
}

TEST_CASE("the launcher clears up after an agent that is killed") {
  const Folder folder;
  Script job(folder, "exec tutti-run -n 2 sh -c 'sleep 600 & echo $PPID $$ $!; wait'");
  kill(std::stoi(job.await_lines(2)[0]), SIGKILL);
  CHECK_THAT(job.finish().err, Contains("its agent was killed"));
  await_deaths(job.out());
}

TEST_CASE("a job that succeeds ends its daemons, and spares the launcher's earlier children") {
  const Folder folder;
  const Outcome outcome = run_script(
      folder,
      "exec tutti-run -n 2 sh -c 'setsid sleep 600 & echo $!' > >(sort >next; mv next pids)");
  CHECK(outcome.status == 0);
  await("sort to end", [&] { return !folder.read("pids").empty(); });
  await_deaths(folder.read("pids"));
}

TEST_CASE("a launcher that is killed at a random moment leaves nothing") {
  const Folder folder;
  std::mt19937 random(7);
  for (int round = 0; round < 20; ++round) {
    // Every process of the job inherits the lock, which is free once the last has gone.
    Script job(folder, fmt::format("exec 9>lock; flock 9; echo; exec tutti-run -n 8 {}",
                                   rank_with_children));
    job.await_lines(1);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 60'000));
    job.kill(SIGKILL);
    CHECK(job.finish().status == 128 + SIGKILL);
    REQUIRE(run_script(folder, "flock -w 30 lock true").status == 0);
  }
}

TEST_CASE("a write error on stdout ends the job") {
  const Outcome closed = run("set -o pipefail; tutti-run -n 2 yes | head -n 1");
  CHECK(closed.status == 128 + SIGPIPE);
  CHECK(closed.out + closed.err == "y\n");
  const Outcome full = run("tutti-run -n 2 yes >/dev/full");
  CHECK(full.status == 1);
  CHECK_THAT(full.err, Contains("No space left"));
}

TEST_CASE("a signal ends a job whose stdout nobody reads") {
  const Folder folder;
  Script job(folder, R"(mkfifo pipe; exec tutti-run -n 2 --grace 0 sh -c '
      head -c 200000 /dev/zero; echo; echo $$ >>pids; exec sleep 600' 1<>pipe)");
  await("the ranks", [&] { return lines_of(folder.read("pids")).size() == 2; });
  job.kill(SIGTERM);
  CHECK(job.finish().status == 128 + SIGTERM);
  await_deaths(folder.read("pids"));
}

TEST_CASE("256 ranks run under a limit of 1024 descriptors") {
  const Outcome outcome =
      run("ulimit -n 1024; tutti-run -n 256 printenv TUTTI_RANK | sort -u | wc -l");
  CHECK(outcome.out + outcome.err == "256\n");
  CHECK(run("ulimit -Sn 64; tutti-run -n 40 sh -c 'ulimit -n' | uniq").out == "64\n");
  CHECK_THAT(run("ulimit -n 64; tutti-run -n 40 sleep 600").err, Contains("ulimit -n"));
}
