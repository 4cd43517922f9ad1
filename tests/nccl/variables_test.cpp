// NCCL's environment variables and its file of them, seen through what they change.
#include <linux/tcp.h>
#include <unistd.h>

#include "tests/nccl/ranks.hpp"
#include "tests/tools/program.hpp"
#include "tests/transports/own_sockets.hpp"

namespace tutti::testing {
namespace {

// The output of a rank that makes two communicators of its own.
std::string log_of(const Settings& variables) {
  Job job(nccl_job(1, variables), with_comm(Place::host, [](Rank& me, Buffers&, ncclComm_t comm) {
            RANK_NCCL(ncclCommDestroy(init_rank(me, "second")));
            RANK_NCCL(ncclCommDestroy(comm));
          }));
  job.finish();
  return job.output(0);
}

// Whether the data of a large call between two processes goes through TCP.
bool uses_tcp(const Settings& variables, const char* net_name = nullptr) {
  Job job(nccl_job(2, variables), [&](Rank& me) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.netName = net_name;
    ncclComm_t comm = nullptr;
    RANK_NCCL(ncclCommInitRankConfig(&comm, 2, shared_id(me), me.rank, &config));
    Buffers buffers(Place::host, 0);
    int32_t* data = buffers.make(many, 1);
    RANK_NCCL(buffers.sum(data, many, comm));
    RANK_CHECK(buffers.holds(data, many, 2));
    uint64_t received = 0;
    for (const int socket : tcp_connections()) {
      tcp_info info{};
      socklen_t length = sizeof info;
      getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &length);
      received += info.tcpi_bytes_received;
    }
    me.signal("tcp", received >= many ? "yes" : "no");
    me.meet("counted");
    RANK_NCCL(ncclCommDestroy(comm));
  });
  job.finish();
  return job.await("tcp") == "yes";
}

TEST_CASE("NCCL_SOCKET_IFNAME chooses interfaces, unless TUTTI_INTERFACE does") {
  CHECK(log_of({{"NCCL_SOCKET_IFNAME", "=lo"}}).empty());
  CHECK(log_of({{"NCCL_SOCKET_IFNAME", "absent,lo"}}).empty());
  CHECK(log_of({{"NCCL_SOCKET_IFNAME", "absent"}, {"TUTTI_INTERFACE", "lo"}}).empty());
  run(nccl_job(1, {{"NCCL_SOCKET_IFNAME", "absent"}}), [](Rank&) {
    ncclUniqueId id;
    RANK_NCCL_GIVES(ncclGetUniqueId(&id), ncclInvalidArgument, "absent");
  });
}

TEST_CASE("NCCL_SHM_DISABLE and NCCL_P2P_DISABLE together leave the network") {
  const Settings neither{{"NCCL_SHM_DISABLE", "1"}, {"NCCL_P2P_DISABLE", "1"}};
  const auto with = [&](Settings more) {
    more.insert(neither.begin(), neither.end());
    return more;
  };
  CHECK(!uses_tcp({}));
  CHECK(
      !uses_tcp({{"NCCL_P2P_DISABLE", "1"}, {"NCCL_IB_DISABLE", "1"}, {"NCCL_SHM_DISABLE", "0"}}));
  CHECK(uses_tcp(with({{"NCCL_IB_DISABLE", "1"}})));
  CHECK(uses_tcp(with({{"NCCL_NET", "Socket"}})));
  CHECK(uses_tcp(neither, "Socket"));
  CHECK(!uses_tcp(with({{"TUTTI_TRANSPORTS", "shm,tcp"}})));
}

TEST_CASE("NCCL_ALGO pins the order of sums, so ranks must agree on it") {
  const auto [algorithm, setting] = GENERATE(table<std::string, std::string>(
      {{"Tree", "reproducible"}, {"allreduce:tree", "reproducible"}, {"RING", "algorithm"}}));
  CAPTURE(algorithm);
  run(nccl_job(2), [&](Rank& me) {
    if (me.rank == 1) setenv("NCCL_ALGO", algorithm.c_str(), 1);
    ncclComm_t comm = nullptr;
    RANK_NCCL_GIVES(ncclCommInitRank(&comm, 2, shared_id(me), me.rank), ncclInvalidUsage, setting);
    me.meet("told");
  });
}

TEST_CASE("NCCL_COMM_BLOCKING overrides a config") {
  for (const int blocking : {0, 1}) {
    run(nccl_job(1, {{"NCCL_COMM_BLOCKING", std::to_string(blocking)}}), [&](Rank& me) {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 1 - blocking;
      ncclComm_t comm = nullptr;
      RANK_NCCL_GIVES(ncclCommInitRankConfig(&comm, 1, shared_id(me), 0, &config),
                      blocking ? ncclSuccess : ncclInProgress);
      RANK_NCCL(final_state(comm));
      RANK_NCCL(ncclCommDestroy(comm));
    });
  }
}

TEST_CASE("with NCCL_COMM_ID, each rank may make the id for itself") {
  const ReservedPort port;
  run(nccl_job(3, {{"NCCL_COMM_ID", port.address()}}), [](Rank& me) {
    ncclUniqueId id;
    ncclComm_t comm = nullptr;
    RANK_NCCL(ncclGetUniqueId(&id));
    RANK_NCCL(ncclCommInitRank(&comm, 3, id, me.rank));
    Buffers buffers(Place::host, 0);
    check_members(me, buffers, comm, {0, 1, 2});
    RANK_NCCL(ncclCommDestroy(comm));
  });
}

TEST_CASE("a launcher's variables do not change a communicator") {
  const Settings launcher{{"TUTTI_RANK", "5"},
                          {"TUTTI_SIZE", "8"},
                          {"TUTTI_ADDRESS", "127.0.0.1:1"},
                          {"RANK", "5"},
                          {"WORLD_SIZE", "8"}};
  run(nccl_job(2, launcher),
      with_comm(Place::host, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        check_members(me, buffers, comm, {0, 1});
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("NCCL_DEBUG prints the version once, and at INFO the settings") {
  CHECK(log_of({}).empty());
  for (const char* level : {"VERSION", "warn"}) {
    const std::vector<std::string> lines = lines_of(log_of({{"NCCL_DEBUG", level}}));
    REQUIRE(lines.size() == 1);
    CHECK_THAT(lines[0], Catch::Contains("tutti") && Catch::Contains("2.27.3"));
  }
  const std::string log = log_of({{"NCCL_DEBUG", "INFO"},
                                  {"NCCL_IB_HCA", "mlx5_0,mlx5_1:2"},
                                  {"NCCL_IB_GID_INDEX", "3"},
                                  {"NCCL_IB_TC", "106"},
                                  {"NCCL_IB_SL", "4"},
                                  {"NCCL_IB_TIMEOUT", "22"},
                                  {"NCCL_IB_RETRY_CNT", "6"},
                                  {"NCCL_IB_PKEY", "1"},
                                  {"NCCL_IB_MQP_RETRY_CNT", "5"},
                                  {"NCCL_SOCKET_NTHREADS", "2"},
                                  {"NCCL_NSOCKS_PERTHREAD", "3"}});
  for (const char* setting :
       {"interface=lo", "verbs_devices=mlx5_0*:*,mlx5_1*:[2]", "verbs_gid=3",
        "verbs_traffic_class=106", "verbs_service_level=4", "verbs_timeout=22", "verbs_retries=6",
        "verbs_pkey=1", "verbs_connect_retries=5", "connections=6"}) {
    CHECK_THAT(log, Catch::Contains(setting));
  }
}

TEST_CASE("a value that is no number is ignored with a warning, and a bad number is refused") {
  for (const auto& [name, value] : Settings{{"NCCL_IB_TC", "high"}, {"NCCL_COMM_BLOCKING", "%n"}})
    CHECK_THAT(log_of({{name, value}}), Catch::Contains(name) && Catch::Contains(value));
  run(nccl_job(1, {{"NCCL_IB_SL", "9999"}}), [](Rank&) {
    ncclUniqueId id;
    RANK_NCCL_GIVES(ncclGetUniqueId(&id), ncclInvalidArgument, "NCCL_IB_SL", "9999");
  });
}

TEST_CASE("NCCL_DEBUG_FILE takes the log, and its name may have the host and the pid") {
  const Folder folder;
  Job job(nccl_job(1, {{"NCCL_DEBUG", "INFO"}, {"NCCL_DEBUG_FILE", folder.path("%h.%p.log")}}),
          with_comm(Place::host,
                    [](Rank&, Buffers&, ncclComm_t comm) { RANK_NCCL(ncclCommDestroy(comm)); }));
  job.finish();
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string_view name = host.data();
  CHECK_THAT(folder.read(fmt::format("{}.{}.log", name.substr(0, name.find('.')), job.pid(0))),
             Catch::Contains("2.27.3") && Catch::Contains("interface=lo"));
  CHECK(job.output(0).empty());
}

TEST_CASE("a file gives the variables that the environment lacks, however it was saved") {
  const std::string text = GENERATE(
      "NCCL_DEBUG=INFO\nNCCL_IB_TC=106\nNCCL_IB_SL=1\n",
      "\xef\xbb\xbfNCCL_DEBUG=INFO\r\n\r\n# NCCL_IB_TC=1\r\nNCCL_IB_SL=1\r\nNCCL_IB_TC=106\r\n",
      "#NCCL_DEBUG=WARN\n\n  NCCL_DEBUG = INFO \t\nno value\nNCCL_IB_SL=1\nNCCL_IB_TC=106",
      "NCCL_DEBUG=INFO  # for now\nNCCL_IB_TC=106\t# RoCE\n",
      "export NCCL_DEBUG=\"INFO\" # for now\n  export NCCL_IB_TC='106'\n");
  const bool in_home = GENERATE(false, true);
  CAPTURE(text, in_home);
  const Folder folder;
  folder.write(in_home ? ".nccl.conf" : "named", text);
  CHECK_THAT(
      log_of({{"HOME", folder.path()},
              {"NCCL_CONF_FILE", in_home ? "" : folder.path("named")},
              {"NCCL_IB_SL", "4"}}),
      Catch::Contains("verbs_traffic_class=106") && Catch::Contains("verbs_service_level=4"));
}

}  // namespace
}  // namespace tutti::testing
