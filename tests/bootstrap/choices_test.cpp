// What init concludes from names, lists and variables, as tables.
#include <fmt/format.h>

#include <catch2/catch.hpp>
#include <sstream>

#include "lib/bootstrap/interface_choice.hpp"
#include "lib/bootstrap/launchers/job_ids.hpp"
#include "lib/bootstrap/launchers/slurm.hpp"
#include "tests/support/job.hpp"
#include "tests/tools/program.hpp"

namespace tutti {
namespace {

std::vector<std::string> words_in(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

Interface interface_with(const char* name, const char* addresses, bool is_unlikely = false) {
  Interface interface { .name = name, .is_unlikely = is_unlikely };
  for (const std::string& text : words_in(addresses)) {
    interface.addresses.push_back(Address::parse_numeric(text, 0).value());
  }
  return interface;
}

const Host example_host{.name = "node",
                        .interfaces = {interface_with("lo", "127.0.0.1 ::1"),
                                       interface_with("docker0", "172.17.0.1", true),
                                       interface_with("eth1", "192.0.2.1 2001:db8::1"),
                                       interface_with("eth10", "198.51.100.1 198.51.100.129"),
                                       interface_with("ib0", "203.0.113.1")}};

// Each interface with its number of addresses, and a + if they share the load.
std::string chosen_by(const std::string& setting) {
  const Config config{.values = {{"interface", setting}}};
  const auto [interfaces, shares_load] =
      choose_interfaces(example_host, Settings().overridden_by(&config).interfaces);
  std::string text;
  for (const Interface& one : interfaces)
    text += fmt::format("{}:{} ", one.name, one.addresses.size());
  return text + (shares_load ? "+" : "-");
}

TEST_CASE("the setting interface takes NCCL's forms, globs and subnets") {
  for (const auto& [setting, chosen] : std::map<std::string, std::string>{
           {"eth", "eth1:2 eth10:2 +"},
           {"eth1", "eth1:2 +"},
           {"ib, ETH1*, missing", "ib0:1 eth1:2 eth10:2 +"},
           {"=eth,ib,eth10", "eth10:2 +"},
           {"^docker0,lo", "eth1:2 eth10:2 ib0:1 -"},
           {" ^ docker , ^lo\r\n", "eth1:2 eth10:2 ib0:1 -"},
           {"^lo,eth1", "ib0:1 docker0:1 -"},
           {"^=lo,eth1,ib", "eth10:2 ib0:1 docker0:1 -"},
           {"eth,^eth10", "eth1:2 +"},
           {"198.51.100.128/25", "eth10:1 +"},
           {"2001:db8::/32,203.0.113.1", "eth1:1 ib0:1 +"},
           {"^lo,172.16.0.0/12,192.0.2.0/24,198.51.100.0/25", "eth10:1 ib0:1 -"},
       }) {
    CAPTURE(setting);
    CHECK(chosen_by(setting) == chosen);
  }
  for (const auto& [setting, phrase] : std::map<std::string, std::string>{
           {"=eth", "are lo, docker0, eth1, eth10, ib0"},
           {"^*", "the interfaces of host node"},
           {"10.0.0.0/8", "the interfaces of host node"},
           {"10.0.0/8", "no subnet"},
           {"10.0.0.0/33", "from 0 to 32"},
       }) {
    CHECK_THROWS_WITH(chosen_by(setting), Catch::Contains(phrase));
  }
}

TEST_CASE("a host offers an address of each interface before a second one, and bridges last") {
  std::string text;
  for (const Address& address : example_host.outside_addresses()) text += address.text() + " ";
  CHECK(text ==
        "192.0.2.1:0 198.51.100.1:0 203.0.113.1:0 [2001:db8::1]:0 198.51.100.129:0 172.17.0.1:0 ");
}

TEST_CASE("Slurm's node lists are expanded, up to a limit") {
  CHECK(slurm_nodes("r[1-2]-n[7,09-10]x,login3", 9) ==
        words_in("r1-n7x r1-n09x r1-n10x r2-n7x r2-n09x r2-n10x login3"));
  CHECK(slurm_nodes("a,n[8-2000000000][0-2000000000]", 3) == words_in("a n80 n81"));
  CHECK(slurm_nodes(",", 3).empty());
  CHECK_THROWS_WITH(slurm_nodes("n[a-b]", 3), Catch::Contains("SLURM_STEP_NODELIST"));
}

TEST_CASE("a shell or Python is a prompt only if it has nothing to run") {
  for (const char* command : {"/bin/bash", "-zsh", "bash -l -i", "bash --rcfile mine", "python3.11",
                              "/usr/bin/python3 /usr/bin/ipython3"}) {
    CHECK(is_prompt(words_in(command)));
  }
  for (const char* command : {"", "./train", "bash job.sh", "bash -lc train", "python -u train.py",
                              "python -mtrain", "python ipython train.py"}) {
    CHECK_FALSE(is_prompt(words_in(command)));
  }
}

struct TwoRanks {
  const char* story;
  bool apart;
  std::string common, zero, one;  // The variables of both ranks, of rank 0, and of rank 1.
  int size = 2;
  bool one_host = false;
};

std::vector<std::string> ids_under(const TwoRanks& ranks, int rank) {
  clearenv();
  for (const std::string& word :
       words_in(ranks.common + " " + (rank == 0 ? ranks.zero : ranks.one))) {
    std::string value = word.substr(word.find('=') + 1);
    std::ranges::replace(value, '+', ' ');
    setenv(word.substr(0, word.find('=')).c_str(), value.c_str(), 1);
  }
  const char* root = std::getenv("MASTER_ADDR");
  return job_ids_of({.rank = rank, .size = ranks.size, .address = {{root ? root : "node", 5000}}},
                    Settings::resolve(nullptr), {.key = ranks.one_host ? 1U : 1U + rank});
}

TEST_CASE("a launcher's id keeps ranks apart only if it covers their whole job") {
  const testing::Folder folder;
  folder.write("two", "a\r\nb\r\n");
  folder.write("one", "a\na\n");
  const std::string job1 = "SLURM_JOB_ID=1", job2 = "SLURM_JOB_ID=2";
  const std::string step0 = "SLURM_STEP_ID=0 SLURM_PROCID=0",
                    step1 = "SLURM_STEP_ID=1 SLURM_PROCID=";
  const std::vector<TwoRanks> table{
      {"two runs of torchrun", true, "", "TORCHELASTIC_RUN_ID=a", "TORCHELASTIC_RUN_ID=b RANK=1"},
      {"one run", false, "TORCHELASTIC_RUN_ID=a", "RANK=0", "RANK=1"},
      {"the user's secret decides", false, "TUTTI_SECRET=s", job1, job2},
      {"two steps", true, job1, step0, step1 + "1"},
      {"a step for each node", false, job1, step0, step1 + "0"},
      {"two batch jobs", true, "SLURM_NNODES=2 SLURM_NTASKS=2", job1, job2},
      {"two with 4 ranks a node", true, "SLURM_NNODES=2 LOCAL_WORLD_SIZE=4", job1, job2, 8},
      {"two on one node", true, "SLURM_NNODES=1 SLURM_NTASKS=1 MASTER_ADDR=localhost", job1, job2,
       2, true},
      {"a batch job for each node", false, "SLURM_NNODES=1 SLURM_NTASKS=2", job1, job2},
      {"the same, packed on one", false, "SLURM_NNODES=1 LOCAL_WORLD_SIZE=4", job1, job2, 8, true},
      {"two halves of a job", false, "SLURM_NNODES=2 SLURM_NTASKS=8", job1, job2, 16},
      {"a rank that came by ssh", false, "", job1 + " SLURM_NTASKS=2", ""},
      {"two mpiruns", true, "", "PMIX_NAMESPACE=a PMIX_RANK=0", "PMIX_NAMESPACE=b PMIX_RANK=1"},
      {"an mpirun for each node", false, "PMIX_RANK=0", "PMIX_NAMESPACE=a", "PMIX_NAMESPACE=b"},
      {"two jobs of Flux", true, "", "FLUX_JOB_ID=a", "FLUX_JOB_ID=b FLUX_TASK_RANK=1"},
      {"two of PBS", true, "PBS_NODEFILE=" + folder.path("two"), "PBS_JOBID=1", "PBS_JOBID=2"},
      {"PBS, one for each node", false, "PBS_NODEFILE=" + folder.path("one"), "PBS_JOBID=1",
       "PBS_JOBID=2"},
      {"two of LSF", true, "LSB_MCPU_HOSTS=a+1+b+1", "LSB_JOBID=1", "LSB_JOBID=2"},
      {"LSF, one for each node", false, "LSB_MCPU_HOSTS=a+2", "LSB_JOBID=1", "LSB_JOBID=2"},
      {"two of Grid Engine", true, "SGE_ROOT=/sge NHOSTS=2 NSLOTS=2", "JOB_ID=1", "JOB_ID=2"},
      {"somebody else's JOB_ID", false, "", "JOB_ID=1", "JOB_ID=2"},
  };
  testing::run({.size = 1, .init = false}, [&](testing::Rank&) {
    for (const TwoRanks& ranks : table) {
      RANK_CHECK(are_of_different_jobs(ids_under(ranks, 0), ids_under(ranks, 1)) == ranks.apart,
                 "{}", ranks.story);
    }
  });
}

}  // namespace
}  // namespace tutti
