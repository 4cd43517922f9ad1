// Init on hosts with awkward names, addresses, firewalls and sandboxes.
#include <fmt/format.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <fstream>
#include <thread>

#include "tests/bootstrap/checks.hpp"
#include "tests/support/hosts.hpp"
#include "tests/tools/program.hpp"

namespace tutti::testing {
namespace {

void keep_mounts_private() {
  RANK_CHECK(unshare(CLONE_NEWNS) == 0 && mount("", "/", "", MS_REC | MS_PRIVATE, "") == 0);
}

// Ranks are placed on the hosts round-robin. Each host's DNS server never answers.
class Network {
 public:
  explicit Network(int count, int links = 1) : hosts(count, links), count_(count) {
    folder_.write("resolv.conf", "nameserver 192.0.2.200\noptions timeout:30 attempts:5\n");
    for (int host = 0; host < count; ++host) {
      hosts.run(host, "ip neighbour add 192.0.2.200 lladdr 02:00:00:00:ff:ff dev eth0");
      set_names(host, "");
    }
  }

  void set_names(int host, const std::string& lines) const {
    folder_.write(fmt::format("hosts{}", host), lines);
  }

  // The file is never empty meanwhile, which would send a lookup to the DNS server.
  void overwrite_names(int host, const std::string& lines) const {
    std::fstream(folder_.path(fmt::format("hosts{}", host))) << lines;
  }

  void enter(const Rank& me) const {
    hosts.enter(me.rank % count_);
    keep_mounts_private();
    const auto cover = [&](const std::string& file, const char* target) {
      RANK_CHECK(mount(folder_.path(file).c_str(), target, "", MS_BIND, "") == 0);
    };
    cover(fmt::format("hosts{}", me.rank % count_), "/etc/hosts");
    cover("resolv.conf", "/etc/resolv.conf");
  }

  // A single DNS query would outlast the timeout.
  JobOptions job(int size, const std::string& address, Settings settings = {}) const {
    settings.insert({{"address", address}, {"timeout", "20"}});
    return {.size = size, .settings = settings, .before_init = [this](Rank& me) { enter(me); }};
  }

  // The local ends of a host's TCP listeners.
  std::vector<std::string> listeners(int host) const {
    return lines_of(hosts.run(host, "ss -Hltn | awk '{print $4}'"));
  }

  Hosts hosts;

 private:
  int count_;
  Folder folder_;
};

JobOptions without_init(JobOptions options) {
  options.init = false;
  return options;
}

const std::string root = Hosts::ipv4(0) + ":5000";

TEST_CASE("a host's own name may map to 127.0.1.1 or to nothing, while DNS is broken") {
  if (!Hosts::available()) return;
  const Network network(2);
  const bool mapped = GENERATE(true, false);
  network.set_names(0, mapped ? "127.0.1.1 host0\n" : "");
  network.set_names(1, Hosts::ipv4(0) + " host0\n" + (mapped ? "127.0.1.1 host1\n" : ""));
  run(network.job(4, "host0:5000"), check_job);
}

TEST_CASE("a name that cannot be resolved is quoted at the timeout") {
  if (!Hosts::available()) return;
  const Network network(1);
  run(without_init(
          network.job(1, "nowhere:5000", {{"rank", "1"}, {"size", "2"}, {"timeout", "0.3"}})),
      [](Rank& me) {
        RANK_FAILS(me.init(), TUTTI_TIMEOUT, "\"nowhere\" cannot be resolved");
        _exit(0);  // The DNS query is still running on its own thread.
      });
}

TEST_CASE("a name is looked up again while init waits, even if it seems to be this host's") {
  if (!Hosts::available()) return;
  const Network network(2);
  const std::string name = GENERATE("master", "host1.elsewhere");
  network.set_names(1, Hosts::ipv4(1) + " " + name + "\n");
  run(without_init(network.job(2, name + ":5000")), [&](Rank& me) {
    if (me.rank == 0) {
      me.await("waiting");
      network.overwrite_names(1, Hosts::ipv4(0) + " " + name + "\n");
    }
    const std::jthread later([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      me.signal("waiting");
    });
    RANK_OK(me.init());
    check_job(me);
  });
}

TEST_CASE("with MASTER_ADDR=localhost, rank 0 listens beyond loopback only for other hosts") {
  if (!Hosts::available()) return;
  const Network network(2);
  const auto launch = [](Rank& me, Settings variables) {
    variables.insert({{"RANK", std::to_string(me.rank)},
                      {"WORLD_SIZE", "2"},
                      {"MASTER_ADDR", me.rank == 0 ? "localhost" : Hosts::ipv4(0)},
                      {"MASTER_PORT", "5000"}});
    launch_with(me, variables);
  };
  const std::pair<std::string, std::string> kubernetes("KUBERNETES_SERVICE_HOST", "cluster");
  for (const Settings& sign : {Settings{kubernetes}, Settings{{"LOCAL_WORLD_SIZE", "1"}}}) {
    run(without_init(network.job(2, "")), [&](Rank& me) {
      launch(me, sign);
      RANK_OK(me.init());
      check_job(me);
    });
  }
  for (const Settings& none : {Settings{}, Settings{kubernetes, {"LOCAL_WORLD_SIZE", "2"}}}) {
    const Job job(without_init(network.job(1, "")), [&](Rank& me) {
      launch(me, none);
      me.init();
    });
    await("rank 0's listener", [&] { return !network.listeners(0).empty(); });
    CHECK(network.listeners(0) == std::vector<std::string>{"127.0.0.1:5000"});
  }
}

TEST_CASE("an address that every host has misleads nobody") {
  if (!Hosts::available()) return;
  const Network network(3, 2);
  // Each host's first interface becomes a docker0 bridge with the same address. The second
  // interface joins the hosts.
  for (int host = 0; host < 3; ++host) {
    network.hosts.cut(host);
    network.hosts.run(
        host,
        "ip address flush dev eth0 && ip link set eth0 down && "
        "ip link set eth0 name docker0 up && ip address add 172.17.0.1/16 dev docker0");
  }
  run(network.job(6, Hosts::ipv4(0, 1) + ":5000"), check_job);
}

// Rank 0 makes a ticket, or a unique id, which has room for few addresses.
void take_ticket(Rank& me, bool is_unique_id, const Settings& settings = {}) {
  if (me.rank == 0) {
    std::array<char, TUTTI_TICKET_SIZE> ticket{};
    const auto create = is_unique_id ? tutti_unique_id_create : tutti_ticket_create;
    RANK_OK(create(make_config(settings).get(), ticket.data(), ticket.size()));
    RANK_CHECK(!is_unique_id || ticket[TUTTI_UNIQUE_ID_SIZE - 1] == '\0', "{}", ticket.data());
    me.signal("ticket", ticket.data());
  }
  me.settings["ticket"] = me.await("ticket");
}

TEST_CASE("a ticket or a unique id works although some of its addresses are unreachable") {
  if (!Hosts::available()) return;
  const Network network(3, 2);
  for (int host = 0; host < 3; ++host) network.hosts.cut(host);
  for (const bool is_unique_id : {false, true}) {
    run(without_init(network.job(4, "")), [&](Rank& me) {
      take_ticket(me, is_unique_id);
      RANK_OK(me.init());
      check_job(me);
    });
  }
}

TEST_CASE("many container bridges do not hide the link between the hosts") {
  if (!Hosts::available()) return;
  const Network network(2);
  // The host's address moves to a device that is listed after the bridges.
  network.hosts.run(0, R"(
    for i in $(seq 60); do
      echo "link add br$i up type bridge"; echo "address add 10.$i.0.1/16 dev br$i"
    done | ip -batch - && ip address flush dev eth0 &&
    ip link add late link eth0 up type macvlan && ip address add 192.0.2.1/24 dev late)");
  const std::string interface = GENERATE("", "^lo,docker");
  for (const bool is_unique_id : {false, true}) {
    run(without_init(network.job(2, "", {{"interface", interface}})), [&](Rank& me) {
      take_ticket(me, is_unique_id, {{"interface", interface}});
      RANK_OK(me.init());
      check_job(me);
    });
  }
}

TEST_CASE("hosts may have only IPv6") {
  if (!Hosts::available()) return;
  const Network network(3);
  for (int host = 0; host < 3; ++host) network.hosts.run(host, "ip -4 address flush dev eth0");
  run(network.job(4, "[" + Hosts::ipv6(0) + "]:5000"), check_job);
  run(without_init(network.job(2, "")), [](Rank& me) {
    take_ticket(me, true);
    RANK_OK(me.init());
    check_job(me);
  });

  JobOptions plain = network.job(2, "");
  plain.before_init = [&](Rank& me) {
    network.enter(me);
    launch_with(me, {{"RANK", std::to_string(me.rank)},
                     {"WORLD_SIZE", "2"},
                     {"MASTER_ADDR", Hosts::ipv6(0)},
                     {"MASTER_PORT", "5000"}});
  };
  run(plain, check_job);
}

TEST_CASE("with no path to rank 0, the error lists the addresses tried") {
  if (!Hosts::available()) return;
  const Network network(2);
  network.set_names(1, Hosts::ipv4(0) + " root\n" + Hosts::ipv6(0) + " root\n");
  network.hosts.cut(0);
  run(without_init(network.job(2, "root:5000", {{"timeout", "1.5"}})), [](Rank& me) {
    if (me.rank == 0) return RANK_FAILS(me.init(), TUTTI_TIMEOUT, "rank 1");
    RANK_FAILS(me.init(), TUTTI_TIMEOUT, "rank 0", root, Hosts::ipv6(0));
  });
}

// Drops the TCP packets that a host sends, unless their destination is one of `ports`. Replies have
// one of `ports` as their source, and pass too.
void allow_only(const Hosts& hosts, int host, const std::string& ports) {
  hosts.run(host,
            fmt::format("for ip in 'ip -4' 'ip -6'; do $ip route add blackhole default table 9 "
                        "&& $ip rule add pref 1 dport {0} lookup main "
                        "&& $ip rule add pref 2 sport {0} lookup main "
                        "&& $ip rule add pref 3 ipproto tcp lookup 9 || exit; done",
                        ports));
}

TEST_CASE("behind a firewall that leaves 8 ports, the setting ports suffices") {
  if (!Hosts::available()) return;
  const Network network(2);
  for (int host = 0; host < 2; ++host) allow_only(network.hosts, host, "5000-5007");
  run(network.job(16, root, {{"ports", "5000-5007"}}), check_job);
  run(without_init(network.job(2, root, {{"silence", "0.5"}})), [](Rank& me) {
    RANK_FAILS(me.init(), TUTTI_PEER_LOST, "cannot reach rank 0", "tried " + Hosts::ipv4(0));
  });
  run(without_init(network.job(6, root, {{"ports", "5000-5001"}})),
      [](Rank& me) { RANK_FAILS(me.init(), TUTTI_SYSTEM_ERROR, "2 ports", "busy"); });
}

TEST_CASE("the setting interface decides where ranks listen") {
  if (!Hosts::available()) return;
  const Network network(2, 2);
  Job job(network.job(2, root, {{"interface", "ETH1"}}), [](Rank& me) {
    check_job(me);
    me.signal("up");
    me.await("seen");
  });
  job.await("up", 2);
  for (int host = 0; host < 2; ++host) {
    REQUIRE(network.listeners(host).size() == 1);
    CHECK_THAT(network.listeners(host)[0], Catch::StartsWith(Hosts::ipv4(host, 1)));
  }
  job.signal("seen");
  job.finish();
  run(without_init(network.job(2, root, {{"interface", "ib*"}})),
      [](Rank& me) { RANK_FAILS(me.init(), TUTTI_INVALID_ARGUMENT, "ib*", "eth0, eth1"); });
}

TEST_CASE("a job on one host listens on no outside address, and a group of one on none") {
  if (!Hosts::available()) return;
  const Network network(1);
  const int size = GENERATE(1, 3);
  Job job(network.job(size, "host0:5000"), [](Rank& me) {
    me.signal("up");
    me.await("seen");
  });
  job.await("up", size);
  const std::vector<std::string> listeners = network.listeners(0);
  CHECK(std::ssize(listeners) == (size == 1 ? 0 : size));
  for (const std::string& address : listeners) CHECK_THAT(address, Catch::StartsWith("127.0.0.1:"));
  job.signal("seen");
  job.finish();
}

TEST_CASE("Slurm's variables lead to the first node of several, and past a busy port") {
  if (!Hosts::available()) return;
  const Network network(2);
  network.set_names(1, Hosts::ipv4(0) + " rack01-node7\n");
  // The first job's only port is the second job's first.
  const auto launch = [&](Rank& me, const std::string& step, const std::string& ports) {
    launch_with(me, {{"SLURM_PROCID", std::to_string(me.rank)},
                     {"SLURM_STEP_NUM_TASKS", "2"},
                     {"SLURM_STEP_NUM_NODES", "2"},
                     {"SLURM_JOB_ID", "77"},
                     {"SLURM_STEP_ID", step},
                     {"SLURM_STEP_RESV_PORTS", ports},
                     {"SLURM_STEP_NODELIST", "rack[01-02]-node[7,9-12],login3"}});
    if (step == "0" && me.rank == 1) me.await("go");
    RANK_OK(me.init());
    check_job(me);
  };
  Job first(without_init(network.job(2, "")), [&](Rank& me) { launch(me, "0", "6000"); });
  await("the first job's listener", [&] { return !network.listeners(0).empty(); });
  run(without_init(network.job(2, "")), [&](Rank& me) { launch(me, "1", "6000-6001"); });
  first.signal("go");
  first.finish();
}

TEST_CASE("with Slurm's arbitrary distribution, task 0 may be on any node") {
  if (!Hosts::available()) return;
  const Network network(3);
  for (const int host : {1, 2}) {
    network.set_names(host, fmt::format("{} node1\n{} node2\n{} node3\n", Hosts::ipv4(1),
                                        Hosts::ipv4(2), Hosts::ipv4(0)));
  }
  run(without_init(network.job(3, "")), [](Rank& me) {
    launch_with(me, {{"SLURM_PROCID", std::to_string(me.rank)},
                     {"SLURM_STEP_NUM_TASKS", "3"},
                     {"SLURM_DISTRIBUTION", "arbitrary"},
                     {"SLURM_STEP_NODELIST", "node[1-3]"}});
    RANK_OK(me.init());
    check_job(me);
  });
}

// Returns how many of the ranks' links go through shared memory.
size_t count_shared_links(JobOptions options) {
  options.settings["log"] = "info";
  Job job(options, [](Rank& me) { check_group(me.comm, me.rank, me.size, 100'000); });
  job.finish();
  size_t count = 0;
  for (int rank = 0; rank < options.size; ++rank) {
    for (const std::string& line : lines_of(job.output(rank)))
      count += contains(line, "through shm");
  }
  return count / 2;
}

TEST_CASE("host names decide nothing: equal ones on two hosts, or different ones on one") {
  if (!Hosts::available()) return;
  const Network network(2);
  JobOptions options = network.job(4, root);
  options.before_init = [&](Rank& me) {
    network.enter(me);
    const std::string name = me.rank < 2 ? "twin" : "other";
    RANK_CHECK(sethostname(name.data(), name.size()) == 0);
  };
  CHECK(count_shared_links(options) == 2);
}

TEST_CASE("shared memory needs no /dev/shm and no /tmp") {
  if (!Hosts::available()) return;
  CHECK(count_shared_links({.size = 3, .before_init = [](Rank&) {
                              keep_mounts_private();
                              for (const char* folder : {"/dev/shm", "/tmp"}) {
                                RANK_CHECK(mount("none", folder, "tmpfs", MS_RDONLY, "size=4k") ==
                                           0);
                              }
                            }}) == 3);
}

// Fails a system call with EPERM, or only its uses with that first argument.
void deny(uint32_t call, std::optional<uint32_t> argument) {
  std::array<sock_filter, 6> filter{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, argument.value_or(0), 0, uint8_t(argument ? 1 : 0)),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{filter.size(), filter.data()};
  RANK_CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
             prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

TEST_CASE("a sandbox may deny what is only an optimisation, on any of the ranks") {
  if (!Hosts::available()) return;
  using Denial = std::pair<uint32_t, std::optional<uint32_t>>;
  std::vector<Denial> denials{{SYS_memfd_create, {}}, {SYS_process_vm_readv, {}},
                              {SYS_socket, AF_UNIX},  {SYS_socket, AF_NETLINK},
                              {SYS_socket, AF_INET6}, {SYS_sched_setaffinity, {}}};
  // A sanitizer cannot start a thread without this one.
  if (!sanitized) denials.emplace_back(SYS_sched_getaffinity, std::nullopt);
  const Network network(2);
  for (const Denial& denial : denials) {
    for (const int first : {0, 2}) {
      CAPTURE(denial.first, denial.second.value_or(0), first);
      JobOptions options = network.job(4, root, {{"single_copy", "1"}});
      options.before_init = [&](Rank& me) {
        network.enter(me);
        if (me.rank >= first) deny(denial.first, denial.second);
      };
      Job job(options, [](Rank& me) { check_group(me.comm, me.rank, me.size, 100'000); });
      job.finish();
      for (int rank = 0; rank < 4; ++rank) CHECK(lines_of(job.output(rank)).size() <= 1);
    }
  }
}

}  // namespace
}  // namespace tutti::testing
