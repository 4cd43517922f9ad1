// tutti-run on several hosts: its host lists, and jobs over a real sshd in network namespaces.
#include "tests/support/hosts.hpp"

#include <fmt/core.h>
#include <sched.h>
#include <sys/mount.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <list>

#include "tests/tools/program.hpp"

using namespace tutti::testing;
using Catch::Contains;
using Lines = std::vector<std::string>;

namespace {

// Runs a job whose "hosts" are all this one, and prints each rank's host in the order of the ranks.
Outcome place(const std::string& options, const std::string& file = "") {
  const Folder folder;
  folder.write("file", file);
  folder.write("stand-in", R"(echo "$1" >>connections; HOST=$1 exec sh -c "$2")");
  return run_script(folder,
                    fmt::format(R"(set -o pipefail; HOST=here tutti-run --ssh 'sh stand-in' \
      --bind none --address 127.0.0.1 {} sh -c 'echo $TUTTI_RANK $HOST$EXTRA' |
      sort -n | cut -d' ' -f2 | xargs && touch connections && sort connections | uniq -d)",
                                options));
}

// Hosts 1 and 2 run sshd, and are known to ssh by aliases alone. The launcher runs on host 0.
class Cluster {
 public:
  Cluster() {
    const Outcome keys =
        run_script(folder, "for k in host user; do ssh-keygen -qt ed25519 -N '' -f $k; done");
    REQUIRE(keys.status == 0);
    folder.write("sshd_config",
                 fmt::format("HostKey {0}host\nAuthorizedKeysFile {0}user.pub\n"
                             "StrictModes no\nPidFile none\nUsePAM yes\nSetEnv HOME={0}\n",
                             folder.path()));
    folder.write(".bashrc", "printf 'a startup file\\nthat prints'");
    folder.write("ssh_config",
                 fmt::format("IdentityFile {}user\nUserKnownHostsFile /dev/null\n"
                             "StrictHostKeyChecking no\nLogLevel ERROR\nBatchMode yes\n"
                             "IdentityAgent none\nKexAlgorithms curve25519-sha256\n"
                             "Host one\nHostName {}\nHost two\nHostName {}\n"
                             "Host two-v6\nHostName {}\n",
                             folder.path(), Hosts::ipv4(1), Hosts::ipv4(2), Hosts::ipv6(2)));
    for (const int host : {1, 2}) {
      // sshd needs /run/sshd, and gets a /run of its own.
      servers_.emplace_back(
          folder, "mkdir /run/sshd; exec /usr/sbin/sshd -D -e -f sshd_config 2>&1", [&] {
            hosts.enter(host);
            if (unshare(CLONE_NEWNS) != 0 || mount("", "/", "", MS_REC | MS_PRIVATE, "") != 0 ||
                mount("run", "/run", "tmpfs", 0, "mode=755") != 0) {
              std::abort();
            }
          });
    }
    for (const Script& server : servers_)
      REQUIRE_THAT(server.await_lines(2)[1], Contains("listening"));
  }

  Script start(const std::string& arguments, const std::string& before = "") const {
    return {folder, before + " exec tutti-run --ssh 'ssh -F ssh_config' " + arguments,
            [&] { hosts.enter(0); }};
  }

  const Folder folder;
  const Hosts hosts{3};

 private:
  std::list<Script> servers_;
};

}  // namespace

TEST_CASE("ranks fill the hosts' slots in order, over one connection for each host") {
  const auto [options, file, expected] = GENERATE(table<std::string, std::string, std::string>({
      {"--hosts a:2,b", "", "a a b"},
      {"--hosts 'a, b:2 ,A,'", "", "a b b a"},
      {"--hosts a:2,b:2 -n 3", "", "a a b"},
      {"--hosts a:2,b -n 7", "", "a a b a a b a"},
      {"--hosts LocalHost,me@a,127.0.0.1", "", "here me@a here"},
      {"--hosts '[2001:db8::1]:2,2001:db8::2'", "", "2001:db8::1 2001:db8::1 2001:db8::2"},
      {"--hostfile file", "a slots=2 max_slots=4\nidle slots=0\nb max-slots=2\n", "a a b b"},
      {"--hostfile file -n 5", "a slots=1 max_slots=1\nb slots=2", "a b b b b"},
      {"--hostfile file", "a:2 user=me\nb\nb\n", "me@a me@a b b"},
      {"--hostfile file", "\xef\xbb\xbf# rack\r\n\r\n a\tSlots = 2 # fast\rb : 1\r\n", "a a b"},
      {"--hostfile file", "[2001:db8::1]:1", "2001:db8::1"},
      {"--hostfile file", R"([{"ssh": "a", "ips": ["192.0.2.1"]}, {"ssh": "b"}])", "a b"},
      {"--hostfile file", R"({"envs": ["EXTRA=+"], "hosts": [{"ssh": "a", "rdma": [null]}]})",
       "a+"},
  }));
  const Outcome outcome = place(options, file);
  CAPTURE(options, file);
  CHECK(outcome.out + outcome.err == expected + "\n");
}

TEST_CASE("a bad list of hosts is refused, and the error says where") {
  const auto [options, file, text] = GENERATE(table<std::string, std::string, std::string>({
      {"--hosts=-oBatchMode", "", "\"-oBatchMode\" is not a host"},
      {"--hosts me@-v", "", "is not a host"},
      {"--hosts 'a;b'", "", "is not a host"},
      {"--hosts a:x", "", "\"x\" is not a number of ranks"},
      {"--hosts a:1000000,b:1000000", "", "limit"},
      {"--hostfile missing", "", "missing: No such file"},
      {"--hostfile file", "# none\n", "no host"},
      {"--hostfile file", "a\n\nb slots=-1\n", "file: line 3: \"-1\""},
      {"--hostfile file", "a 4\n", "line 1: \"4\" is none of slots=N"},
      {"--hostfile file", "a:2 slots=3\n", "twice"},
      {"--hostfile file", "a user=-v\n", "is not a host"},
      {"--hostfile file -n 3", "a max_slots=2\n", "max_slots"},
      {"--hostfile file", "[\n{\"ssh\": \"a\"}\n{}]", "line 3"},
      {"--hostfile file", R"([{"ssh": "a"}, ["192.0.2.1:5000"]])", "entry 2: expected"},
      {"--hostfile file", R"([{"ssh": "-v"}])", "is not a host"},
  }));
  const Outcome outcome = place(options, file);
  CAPTURE(options, file);
  CHECK(outcome.status == 2);
  CHECK_THAT(outcome.err, Contains(text));
}

TEST_CASE("an agent of another version is refused") {
  const Folder folder;
  folder.write("old", "echo 'tutti-run channel, version 0.0.1'; cat >/dev/null");
  const Outcome outcome = run_script(folder, "tutti-run --hosts a --ssh 'sh old' true");
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.err, Contains("a runs tutti-run 0.0.1"));
}

TEST_CASE("with no terminal, a host that ssh never reaches ends the job") {
  const Folder folder;
  folder.write("stuck", "exec sleep 600");
  const Outcome outcome =
      run_script(folder, "setsid -w tutti-run --hosts a --silence 2 --ssh 'sh stuck' true");
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.err, Contains("cannot start") && Contains("on a: it was silent"));
}

TEST_CASE("an ssh that closes its connection and stays is ended") {
  const Folder folder;
  folder.write("stuck", "exec sleep 600 >&-");
  const Outcome outcome = run_script(folder, "tutti-run --hosts a --ssh 'sh stuck' true");
  CHECK_THAT(outcome.err, Contains("on a: ssh was killed by signal 9"));
}

TEST_CASE("over ssh, arguments, variables, the directory and stdin arrive unchanged") {
  if (!Hosts::available()) return;
  const Cluster cluster;
  const std::string odd = "a  b\n'\"$(false)`*\\ \xff;#~";
  cluster.folder.write("odd", odd);
  std::filesystem::create_directory(cluster.folder.path(odd));
  const Outcome outcome =
      cluster
          .start(R"(--hosts one,two -x PASSED -x "GIVEN=$PASSED" --wdir "$PASSED" sh -c '
              printf "<%s>" "$@" "$PASSED" "$GIVEN" "$TUTTI_NAME" "$UNPASSED" >$(hostname)
              cat >input$TUTTI_RANK' sh "$PASSED" '' -n <numbers)",
                 R"(seq 100000 >numbers; PASSED=$(<odd); export PASSED TUTTI_NAME=job UNPASSED=1;)")
          .finish();
  CHECK_THAT(outcome.out + outcome.err, Catch::Equals(""));
  CHECK(outcome.status == 0);
  for (const char* file : {"/host1", "/host2"}) {
    CHECK(cluster.folder.read(odd + file) == fmt::format("<{0}><><-n><{0}><{0}><job><>", odd));
  }
  CHECK((cluster.folder.read(odd + "/input0") == cluster.folder.read("numbers")));
  CHECK(cluster.folder.read(odd + "/input1").empty());
}

TEST_CASE("over ssh, rank 0's address is one that the other hosts reach") {
  if (!Hosts::available()) return;
  const Cluster cluster;
  cluster.folder.write("mlx", R"([{"ssh": "one", "ips": ["2001:db8::2"]}, {"ssh": "two"}])");
  // Rank 0 also shows that the port is held on its host, and the secret is on no command line.
  cluster.folder.write("rank", R"(echo ${TUTTI_ADDRESS%:*}; [ $TUTTI_RANK = 0 ] || exit 0
      echo $TUTTI_SECRET | grep -lsaFf - /proc/[0-9]*/cmdline
      port=${TUTTI_ADDRESS##*:}; echo $port $port >/proc/sys/net/ipv4/ip_local_port_range
      refusal=$(tutti-run -n 1 true 2>&1); echo 32768 60999 >/proc/sys/net/ipv4/ip_local_port_range
      case $refusal in *"cannot reserve a port"*) ;; *) echo the port is free; esac)");
  for (const auto& [options, address] : std::vector<std::pair<std::string, std::string>>{
           {"--hosts one,two", Hosts::ipv4(1)},
           {"--hosts root@two,localhost", Hosts::ipv4(2)},
           {"--hosts localhost,one", Hosts::ipv4(0)},
           {"--hosts host0,two-v6", "[" + Hosts::ipv6(0) + "]"},
           {"--hosts one:2", "127.0.0.1"},
           {"--hostfile mlx", "[" + Hosts::ipv6(1) + "]"}}) {
    const Outcome outcome = cluster.start(options + " sh rank").finish();
    CAPTURE(options);
    CHECK(lines_of(outcome.out + outcome.err) == Lines(2, address));
  }
}

TEST_CASE("over ssh, a failure names its host") {
  if (!Hosts::available()) return;
  const Cluster cluster;
  const auto expect = [&](const std::string& arguments, int status, const std::string& text) {
    const Outcome outcome = cluster.start("--grace 0 " + arguments).finish();
    CHECK(outcome.status == status);
    CHECK_THAT(outcome.err, Contains(text));
  };
  expect("--hosts one,two sh -c '[ $TUTTI_RANK = 1 ] && exit 5; sleep 600'", 5,
         "tutti-run: rank 1 on two exited with status 5\n");
  expect("--hosts two:2 no-such-program", 127, "two: cannot run 'no-such-program'");
  expect("--hosts one --remote-path \"/no/it's not\" true", 127,
         "cannot start /no/it's not on one");
  expect(fmt::format("--hosts one,{} true", Hosts::ipv4(0)), 255, "ssh exited with status 255");
}

TEST_CASE("over ssh, the ranks end with the launcher or the connection") {
  if (!Hosts::available()) return;
  const Cluster cluster;
  const auto start = [&](const std::string& options) {
    return cluster.start(options +
                         " --hosts one,two sh -c 'setsid sleep 600 & echo $PPID $$ $!; wait'");
  };

  Script interrupted = start("");
  interrupted.await_lines(2);
  kill(-interrupted.pid(), SIGINT);  // A terminal signals the whole process group, ssh included.
  CHECK_THAT(interrupted.finish().err, Contains("was killed by signal 2"));
  await_deaths(interrupted.out());

  Script killed = start("");
  killed.await_lines(2);
  killed.kill(SIGKILL);
  await_deaths(killed.out());

  Script cut_off = start("--silence 3 --grace 0");
  cut_off.await_lines(2);
  cluster.hosts.cut(2);
  const Outcome outcome = cut_off.finish();
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.err, Contains("lost two: it was silent for 3 s"));
  await_deaths(outcome.out);
  // The process of sshd that served the connection stays until it learns that ssh has gone.
  cluster.hosts.mend(2);
  await("sshd to hang up",
        [&] { return cluster.hosts.run(2, "ss -Htn state established").empty(); });
}
