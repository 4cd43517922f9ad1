// Init with no settings under the real launchers. Launchers listen on every address, so each runs
// in the test's own network namespaces.
#include <fmt/core.h>

#include <catch2/catch.hpp>

#include "tests/support/hosts.hpp"
#include "tests/tools/program.hpp"

namespace tutti::testing {
namespace {

using Catch::Contains;
using Lines = std::vector<std::string>;

// What `member` prints in a job of `size` ranks that adds up `times` times.
Lines sums(int size, int times = 1) {
  Lines lines;
  for (int rank = 0; rank < size; ++rank) {
    lines.insert(lines.end(), times, fmt::format("{}/{}={}", rank, size, size * (size - 1) / 2));
  }
  std::ranges::sort(lines);
  return lines;
}

bool can_run(const std::string& program) {
  if (run_script(Folder(), "PATH=$PATH:/usr/sbin; command -v " + program).status == 0) {
    return Hosts::available();
  }
  fmt::print("Skipped, because {} is not on the PATH\n", program);
  return false;
}

// Scripts run on the first host, and `./hop HOST COMMAND` runs a command on the second, as ssh
// would.
class TwoHosts {
 public:
  TwoHosts() {
    folder_.write("hop", fmt::format("#!/bin/bash\nwhile [[ $1 = -* ]]; do shift; done\nshift\n"
                                     "exec nsenter -t {} -n -u bash -c \"$*\"\n",
                                     second_.pid()));
    second_.await_lines(1);
  }

  Outcome run(const std::string& commands) const {
    // The launchers' libraries leak, and Open MPI may not run as root unless told to.
    constexpr const char* preamble =
        "chmod +x hop; set -e; export TMPDIR=$PWD PATH=$PATH:/usr/sbin TUTTI_TIMEOUT=40 "
        "ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=ignore_noninstrumented_modules=1 "
        "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 "
        "OMPI_MCA_rmaps_base_oversubscribe=1\n";
    return Script(folder_, preamble + commands, [&] { hosts_.enter(0); }).finish();
  }

  void expect(const std::string& commands, const Lines& lines) const {
    const Outcome outcome = run(commands);
    INFO(commands << "\n" << outcome.err);
    CHECK(sorted_lines(outcome.out) == lines);
    CHECK(outcome.status == 0);
  }

  // Wraps `commands` so that they run in a one-node Slurm cluster. Their shell is the init process
  // of a PID namespace, so the daemons end with it.
  std::string in_slurm(const std::string& commands) const {
    folder_.write("cgroup.conf", "CgroupPlugin=cgroup/v1\n");
    folder_.write("slurm.conf", fmt::format(R"(
ClusterName=test
SlurmctldHost=host0({0})
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={1}
SlurmdSpoolDir={1}
TmpFS={1}
SlurmctldPidFile={1}/slurmctld.pid
SlurmdPidFile={1}/slurmd.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MailProg=/bin/true
MpiParams=ports=30000-30099
SlurmdParameters=config_overrides
NodeName=host0 NodeAddr={0} CPUs=8
PartitionName=all Nodes=ALL Default=YES
)",
                                            Hosts::ipv4(0), folder_.path()));
    folder_.write("slurm.sh",
                  "slurmctld -D -c &>slurmctld.log & slurmd -D &>slurmd.log &\n"
                  "until sinfo -h -o %T | grep -qx idle; do sleep 0.1; done\n" +
                      commands);
    return "SLURM_CONF=$PWD/slurm.conf exec unshare -pf --kill-child --mount-proc bash -e slurm.sh";
  }

 private:
  Folder folder_;
  Hosts hosts_{2};
  Script second_{folder_, "echo up; exec sleep 1000", [this] { hosts_.enter(1); }};
};

const std::string mpirun = "mpirun.openmpi";
const std::string mpiexec = "mpiexec.mpich";

TEST_CASE("mpirun starts a job, which may init again") {
  if (!can_run(mpirun)) return;
  const TwoHosts hosts;
  hosts.expect(mpirun + " -n 3 member sum sum sum", sums(3, 3));
  hosts.expect(mpirun + " -n 1 member sum", sums(1));
  // Other launchers that speak PMIx have no variable for the size.
  hosts.expect(mpirun + " -n 2 env -u OMPI_COMM_WORLD_RANK -u OMPI_COMM_WORLD_SIZE member sum",
               sums(2));
}

TEST_CASE("under mpirun, ranks meet after each has had an init that timed out") {
  if (!can_run(mpirun)) return;
  TwoHosts().expect(mpirun + " -n 2 member late=PMIX_RANK=0 time-out sum", sums(2));
}

TEST_CASE("mpirun starts a job on two hosts, before or after MPI") {
  if (!can_run(mpirun)) return;
  const TwoHosts hosts;
  const std::string command = fmt::format(
      "{} --mca plm_rsh_agent $PWD/hop --mca rtc ^hwloc --mca pml ob1 --mca btl self,tcp "
      "-H {}:2,{}:2 member ",
      mpirun, Hosts::ipv4(0), Hosts::ipv4(1));
  hosts.expect(command + "sum sum mpi=libmpi.so.40 sum", sums(4, 3));
  hosts.expect(command + "mpi=libmpi.so.40 sum sum", sums(4, 2));
}

TEST_CASE("mpiexec starts a job, which may init again, on two hosts, and beside MPI") {
  if (!can_run(mpiexec)) return;
  const TwoHosts hosts;
  hosts.expect(mpiexec + " -n 3 member sum sum sum", sums(3, 3));
  hosts.expect(fmt::format("{0} -launcher ssh -launcher-exec $PWD/hop -localhost {1} "
                           "-hosts {1}:2,{2}:2 -n 4 member sum sum",
                           mpiexec, Hosts::ipv4(0), Hosts::ipv4(1)),
               sums(4, 2));
  hosts.expect(mpiexec + " -n 2 member sum mpi=libmpich.so.12 sum", sums(2, 2));
  hosts.expect(mpiexec + " -n 2 member mpi=libmpich.so.12 sum", sums(2));
}

// MPICH's server has the same key-value calls as Flux's.
TEST_CASE("under Flux's variables the ticket goes through PMI's key-value calls") {
  if (!can_run(mpiexec)) return;
  const TwoHosts hosts;
  const std::string flux = "FLUX_JOB_SIZE=2 " + mpiexec + " -n 2 member ";
  hosts.expect(flux + "sum sum mpi=libmpich.so.12 sum", sums(2, 3));
  hosts.expect(flux + "late=PMI_RANK=0 time-out sum", sums(2));
}

TEST_CASE("PMIx is the launcher's own library, and is not loaded for a job with an address") {
  if (!can_run(mpirun)) return;
  const TwoHosts hosts;
  const std::string job =
      "LD_LIBRARY_PATH=$PWD " + mpirun + " -n 2 env -u LD_LIBRARY_PATH member sum ";
  hosts.expect("cp $(ldconfig -p | awk '$1 == \"libpmix.so.2\" {print $NF; exit}') .\n" + job +
                   "'run=grep -q $PWD/libpmix /proc/$PPID/maps'",
               sums(2));
  hosts.expect("TUTTI_ADDRESS=localhost:5000 " + job + "'run=! grep libpmix /proc/$PPID/maps'",
               sums(2));
}

TEST_CASE("a rank may launch a job just like its own") {
  if (!can_run(mpiexec)) return;
  const std::string job = mpiexec + " -n 2 member sum";
  TwoHosts().expect(job + " 'run=[ $PMI_RANK = 1 ] || " + job + " </dev/null'", sums(2, 2));
}

TEST_CASE("under mpirun and mpiexec a rank that never calls init is named") {
  const auto [launcher, variable] =
      GENERATE(std::pair(mpirun, "PMIX_RANK"), std::pair(mpiexec, "PMI_RANK"));
  if (!can_run(launcher)) return;
  const TwoHosts hosts;
  for (const int absent : {0, 1}) {
    const Outcome outcome = hosts.run(
        fmt::format("TUTTI_TIMEOUT=2 {} -n 2 member absent={}={} sum", launcher, variable, absent));
    CHECK(outcome.status != 0);
    CHECK_THAT(outcome.out,
               Contains("init timed out") && Contains(fmt::format("waiting for rank {}", absent)));
  }
}

TEST_CASE("a launcher whose connection is out of reach is an error, unless an address is set") {
  if (!can_run(mpiexec)) return;
  const TwoHosts hosts;
  const std::string closed = mpiexec + " -n 2 bash -c 'exec {PMI_FD}>&-; member sum'";
  CHECK_THAT(hosts.run(closed).out, Contains("PMI_FD") && Contains("set address"));
  hosts.expect("TUTTI_ADDRESS=localhost:5000 " + closed, sums(2));
}

TEST_CASE("the innermost launcher wins, whichever it is") {
  if (!can_run(mpirun) || !can_run(mpiexec)) return;
  const TwoHosts hosts;
  hosts.expect(mpirun + " -n 1 " + mpiexec + " -n 3 member sum", sums(3));
  hosts.expect(mpiexec + " -n 1 " + mpirun + " -n 3 member sum", sums(3));
  hosts.expect("TORCHELASTIC_RUN_ID=outer RANK=0 WORLD_SIZE=1 " + mpiexec + " -n 2 member sum",
               sums(2));
  hosts.expect(mpiexec +
                   " -n 1 bash -c 'export WORLD_SIZE=2 MASTER_ADDR=host0 MASTER_PORT=5000; "
                   "RANK=0 member sum & RANK=1 member sum; wait'",
               sums(2));
}

TEST_CASE("srun starts a job with PMIx and without") {
  if (!can_run("slurmd")) return;
  const TwoHosts hosts;
  hosts.expect(hosts.in_slurm(R"(
    export TUTTI_LOG=debug
    srun -n 3 --mpi=pmix member sum sum 2>log; grep -q 'from srun with PMIx' log
    srun -n 3 --mpi=none member sum sum
    srun -n 3 --mpi=pmi2 member sum
    srun -n 3 --mpi=none --resv-ports=2 member sum
    srun -n 1 --mpi=pmix mpiexec.mpich -launcher fork -n 3 member sum)"),
               sums(3, 7));
}

TEST_CASE("srun's PMI server carries a secret, unless MPI or an earlier program has it") {
  if (!can_run("slurmd") || !can_run(mpiexec)) return;
  const TwoHosts hosts;
  hosts.expect(hosts.in_slurm(R"(
    srun -n 2 --mpi=pmi2 bash -c 'member sum sum; member sum'
    srun -n 2 --mpi=pmi2 member mpi=libmpich.so.12 sum
    srun -n 2 --mpi=pmi2 bash -c '[ $PMI_RANK = 0 ] || unset PMI_FD; exec member time-out')"),
               sums(2, 4));
}

TEST_CASE("a program typed in srun --pty is alone, but one that srun --pty starts is not") {
  if (!can_run("slurmd") || !can_run("script")) return;
  const TwoHosts hosts;
  Lines lines = sums(2, 2);
  lines.insert(lines.begin(), "0/1=0");
  hosts.expect(hosts.in_slurm(R"(
    mkfifo keys; exec 3<>keys
    echo 'member sum >>out; srun --overlap -n 2 member sum >>out </dev/null; exit' >&3
    script -qec 'srun -n 2 --mpi=pmix --pty bash --norc' /dev/null <&3 >&2
    script -qec 'srun -n 2 --pty bash -c "member sum >>out; true"' /dev/null <&3 >&2
    cat out)"),
               lines);
}

TEST_CASE("a batch script of Slurm is a group of one") {
  if (!can_run("slurmd")) return;
  const TwoHosts hosts;
  hosts.expect(hosts.in_slurm("sbatch -Q -n 4 -o out --wrap 'member sum' >/dev/null\n"
                              "until [ -s out ]; do sleep 0.1; done; cat out"),
               sums(1));
}

TEST_CASE("torchrun starts a job on two hosts, though its store holds the port", "[torch]") {
  if (!can_run("torchrun")) return;
  const std::string torchrun = fmt::format(
      "torchrun --nnodes 2 --nproc-per-node 2 --master-addr {} --no-python", Hosts::ipv4(0));
  TwoHosts().expect(fmt::format("./hop host1 {0} --node-rank 1 member sum sum >other &\n"
                                "{0} --node-rank 0 member sum sum; wait $!; cat other",
                                torchrun),
                    sums(4, 2));
}

// In the first attempt rank 1 fails while rank 0 waits, which leaves a stale ticket in the store.
// In the second attempt rank 0 starts last.
TEST_CASE("torchrun inside srun restarts a job whose first ticket is still in the store",
          "[torch]") {
  if (!can_run("torchrun") || !can_run("slurmd")) return;
  const TwoHosts hosts;
  hosts.expect(hosts.in_slurm(R"(
    srun -n 1 --mpi=pmix torchrun --master-addr 127.0.0.1 --master-port 5000 \
      --nproc-per-node 2 --max-restarts 1 --no-python bash -c '
      case $TORCHELASTIC_RESTART_COUNT$RANK in 01) sleep 1; exit 1;; 10) sleep 1;; esac
      exec member sum')"),
               sums(2));
}

}  // namespace
}  // namespace tutti::testing
