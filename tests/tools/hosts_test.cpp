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
Outcome place(const std::string& options, const std::string& file = "",
              const std::string& variables = "") {
  const Folder folder;
  folder.write("file", file);
  folder.write("stand-in", R"sh([ $1 = -p ] && port=:$2 && shift 2; echo "$1$port" >>connections
      exec env -i HOST="$1$port" sh -c "$2")sh");
  return run_script(folder,
                    fmt::format(R"(set -o pipefail; HOST=here {} tutti-run --ssh 'sh stand-in' \
      --bind none --address 127.0.0.1 {} sh -c 'echo $TUTTI_RANK $HOST$EXTRA' |
      sort -n | cut -d' ' -f2 | xargs && touch connections && sort connections | uniq -d)",
                                variables, options));
}

constexpr const char* three_and_two = "a slots=3\nb slots=2\n";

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
      // Open MPI 4.1 or MPICH 4.0 places these ranks in the same way.
      {"-host a -H b:2", "", "a b b"},
      {"-hostfile file --map-by node", three_and_two, "a b a b a"},
      {"-machinefile file -map-by node -rank-by slot -np 4", three_and_two, "a a b b"},
      {"-hostfile file --rank-by node -c 4", three_and_two, "a b a a"},
      {"-hostfile file -N 2 -np 3", three_and_two, "a a b"},
      {"-hostfile=file --map-by ppr:1:node", three_and_two, "a b"},
      {"-hostfile file --host b,a:2", three_and_two, "b a a"},
      {"-f file -ppn 1 -n4", three_and_two, "a b a b"},
      {"-f file -pernode", "a\na\nb\nb\n", "a b"},
      {"-H localhost,a -nolocal", "", "a"},
      {"-f file", "/* one\n two */ a cpu=2 slots-max=4 // b\nb port=2202 user-name=me",
       "a a me@b:2202"},
      {"-f file", "rank 0=a slot=0:1\nrank 1=b slot=2\n", "a b"},
      {"-f file", "a:\nb\nc\n^b\n", "a c"},
      {"-f file", "a 2\nb 1\n", "a a b"},
      {"-f file", "a 2 all.q@a UNDEFINED\nb 1 all.q@b 0,1:0,2\n", "a a b"},
      {"-f file", "a\u00a0slots=2\u200b\n\ufeffb\x1a", "a a b"},
      {"-f file",
       std::string("\xff\xfe"
                   "a\0:\0"
                   "2\0\r\0\n\0",
                   12),
       "a a"},
      {"-f file", std::string("\xfe\xff\0a\0\n\0b", 8), "a b"},
      {"-f file", "// rack\n[{\"ssh\": \"a\"}]", "a"},
  }));
  const Outcome outcome = place(options, file);
  CAPTURE(options, file);
  CHECK(outcome.out + outcome.err == expected + "\n");
}

TEST_CASE("words of a hostfile that mean nothing here are named") {
  const Outcome outcome = place("-f file", "a:2 binding=user:0,1\nb slots=1 spare\n");
  CHECK(outcome.out == "a a b\n");
  CHECK(outcome.err == "tutti-run: file: ignoring \"binding=\", \"spare\"\n");
}

TEST_CASE("variables reach another host only if they are asked for") {
  const auto [options, expected] = GENERATE(table<std::string, std::string>({
      {"", "a"},
      {"-x EXTRA", "a+"},
      {"-x 'EXT*'", "a+"},
      {"-genvlist PATH,EXTRA", "a+"},
      {"-genvall", "a+"},
      {"-genvall -genv EXTRA -1", "a-1"},
      {"-env EXTRA=b=c", "ab=c"},
  }));
  const Outcome outcome = place("-H a " + options, "", "EXTRA=+");
  CAPTURE(options);
  CHECK(outcome.out + outcome.err == expected + "\n");
}

TEST_CASE("the hosts of an allocation share the ranks, or a line says why not") {
  const std::string slurm = "SLURM_JOB_NODELIST=a,b SLURM_TASKS_PER_NODE='8(x2)' ";
  const auto [variables, options, file, expected, warning] =
      GENERATE_COPY(table<std::string, std::string, std::string, std::string, std::string>({
          {slurm, "-n 4", "", "a a b b", ""},
          {slurm, "-n 3 --map-by slot", "", "a a a", ""},
          {slurm, "-H localhost:2", "", "here here", ""},
          {slurm + "SLURMD_NODENAME=a", "-N 1", "", "here b", ""},
          {"SLURM_JOB_NODELIST='r[1-2]n[09-10],x[3,5]' SLURM_TASKS_PER_NODE='2,1(x4),2'", "", "",
           "r1n09 r1n09 r1n10 r2n09 r2n10 x3 x5 x5", ""},
          {slurm + "SLURM_STEP_NUM_TASKS=2 SLURM_PTY_PORT=1", "-n 2", "", "a b", ""},
          {slurm + "SLURM_STEP_NUM_TASKS=2", "-n 2", "", "here here", "another launcher"},
          {"SLURM_JOB_NODELIST='n[1-999999999]'", "-n 1", "", "here", "more than 1048576 nodes"},
          {"PBS_NODEFILE=file EXTRA=+", "", "a\na\nb\n", "a+ a+ b+", ""},
          {"PBS_NODEFILE=file", "", "a.example\na.example\n", "here here", ""},
          {"PBS_NODEFILE=missing", "-n 1", "", "here", "PBS_NODEFILE: missing: No such file"},
          {"LSB_MCPU_HOSTS='a 1 b 2 '", "", "", "a b b", ""},
          {"PE_HOSTFILE=file", "-n 4", "a 1 q@a <NULL>\nb 1 q@b <NULL>\n", "a a b b", ""},
      }));
  const Outcome outcome = place(options, file, variables);
  CAPTURE(variables, options);
  CHECK(outcome.out == expected + "\n");
  CHECK(outcome.err.empty() == warning.empty());
  CHECK_THAT(outcome.err, Contains(warning));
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
      {"--hostfile file", "/*\n*/\na slot=4\n", "line 3: \"slot=4\" is none of slots=N"},
      {"--hostfile file", "a port=0\n", "is not a port"},
      {"--hostfile file", "+n0\n", "relative"},
      {"--hostfile /dev/zero", "", "too large"},
      {"--hostfile file -H c", three_and_two, "--host names c"},
      {"--hostfile file -N 1 -n 3", three_and_two, "more than the hosts' 2 slots"},
      {"--hosts 'a b'", "", "comma"},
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

TEST_CASE("each rank gets torchrun's variables") {
  const Folder folder;
  folder.write("stand-in", R"(exec env -i sh -c "$2")");
  const Outcome outcome = run_script(folder, R"(OMP_NUM_THREADS=5 tutti-run --ssh 'sh stand-in' \
      -H a,localhost,a --address ::1 sh -c 'echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE \
      $GROUP_RANK/$GROUP_WORLD_SIZE $MASTER_ADDR $OMP_NUM_THREADS')");
  CHECK(sorted_lines(outcome.out + outcome.err) ==
        Lines{"0/3 0/2 0/2 ::1 5", "1/3 0/1 1/2 ::1 5", "2/3 1/2 0/2 ::1 5"});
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
  // Rank 0 also shows that the port is held on its host, and no secret is on a command line.
  cluster.folder.write("rank", R"(echo ${TUTTI_ADDRESS%:*}; [ $TUTTI_RANK = 0 ] || exit 0
      printenv TUTTI_SECRET TOKEN | grep -lsaFf - /proc/[0-9]*/cmdline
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
    const Outcome outcome =
        cluster.start(options + " -x TOKEN=$RANDOM$RANDOM$RANDOM sh rank").finish();
    CAPTURE(options);
    CHECK(lines_of(outcome.out + outcome.err) == Lines(2, address));
  }
}

TEST_CASE("in an allocation of Slurm, srun starts the agent and carries any bytes") {
  if (!Hosts::available()) return;
  const Folder folder;
  const Hosts hosts(2);
  folder.write("cgroup.conf", "CgroupPlugin=cgroup/v1\n");
  folder.write(
      "slurm.conf",
      fmt::format("ClusterName=run\nSlurmUser=root\nAuthType=auth/none\nCredType=cred/none\n"
                  "SlurmctldHost=host1({0})\nNodeName=host1 NodeAddr={0} CPUs=2\n"
                  "PartitionName=all Nodes=ALL Default=YES\nMailProg=/bin/true\n"
                  "SlurmdParameters=config_overrides\nProctrackType=proctrack/pgid\n"
                  "StateSaveLocation={1}\nSlurmdSpoolDir={1}\n"
                  "SlurmctldPidFile={1}/controller\nSlurmdPidFile={1}/node\n",
                  Hosts::ipv4(1), folder.path()));
  const std::string setup = "export SLURM_CONF=$PWD/slurm.conf PATH=$PATH:/usr/sbin\n";
  // The daemons end with the first process of their PID namespace.
  const Script daemons(folder, setup + R"(exec unshare -pf --kill-child --mount-proc sh -c '
      slurmctld -D -c & until [ -s controller ]; do sleep 0.05; done; slurmd -D')",
                       [&] { hosts.enter(1); });
  const Outcome outcome = Script(folder, setup + R"(head -c 1000000 /dev/urandom >bytes
      until sinfo -h -o %T 2>/dev/null | grep -qx idle; do sleep 0.1; done
      salloc -Q -n 2 tutti-run sh -c 'cat; hostname >>hosts' <bytes | cmp - bytes && cat hosts)",
                                 [&] { hosts.enter(0); })
                              .finish();
  CAPTURE(outcome.err);
  CHECK(outcome.out == "host1\nhost1\n");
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
