// The launchers that tutti knows, and what their variables say.
#include "lib/bootstrap/launchers/launch.hpp"
#include "lib/bootstrap/launchers/variables.hpp"

namespace tutti {
namespace {

Launch placed_by(const char* launcher, const char* rank, const char* size) {
  return {launcher, whole_variable(rank, 0, max_ranks - 1), whole_variable(size, 1, max_ranks)};
}

Launch read_plain(const Settings& /*settings*/, InitDeadline& deadline) {
  return with_master_address(placed_by("RANK and WORLD_SIZE", "RANK", "WORLD_SIZE"), deadline);
}

Launch read_torchrun(const Settings& /*settings*/, InitDeadline& deadline) {
  Launch launch = with_master_address(placed_by("torchrun", "RANK", "WORLD_SIZE"), deadline);
  launch.one_host = variable("LOCAL_WORLD_SIZE") == variable("WORLD_SIZE");
  if (launch.one_host && launch.address) launch.address->host = "localhost";
  return launch;
}

Launch read_mlx(const Settings& /*settings*/, InitDeadline& /*deadline*/) {
  const std::vector<HostAndPort> ranks = read_mlx_hostfile(variable("MLX_HOSTFILE"));
  return {.launcher = "MLX_RANK and MLX_HOSTFILE",
          .rank = whole_variable("MLX_RANK", 0, max_ranks - 1),
          .size = static_cast<int>(ranks.size()),
          .address = ranks.front()};
}

// For a list such as "rack[01-02]-node[7,9-12],login3", gives "rack01-node7".
std::string first_slurm_node(std::string_view list) {
  std::string name;
  while (!list.empty() && list.front() != ',') {
    const bool range = list.front() == '[';
    name += range ? list.substr(1, list.find_first_of(",-]") - 1) : list.substr(0, 1);
    list.remove_prefix(range ? std::min(list.find(']'), list.size() - 1) + 1 : 1);
  }
  return name;
}

// Slurm reserves ports only if it is asked to. Others are drawn from below the kernel's own range.
std::vector<uint16_t> slurm_ports(const Settings& settings, const std::string& step) {
  constexpr size_t most = 16;
  std::vector<int> ports = settings.ports;
  if (const std::string reserved = variable("SLURM_STEP_RESV_PORTS");
      ports.empty() && !reserved.empty()) {
    const Config config{.values = {{"ports", reserved}}};
    ports = settings.overridden_by(&config).ports;
  }
  if (ports.empty()) {
    for (int draw = 0; draw < 4; ++draw) ports.push_back(12000 + mix(draw, step) % 15000);
  }
  ports.resize(std::min(ports.size(), most));
  return {ports.begin(), ports.end()};
}

Launch read_srun(const Settings& settings, InitDeadline& /*deadline*/) {
  Launch launch = placed_by("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  launch.one_host = variable("SLURM_STEP_NUM_NODES") == "1";
  launch.job_name = variable("SLURM_JOB_ID") + "." + variable("SLURM_STEP_ID");
  launch.lack = "SLURM_STEP_NODELIST is not set";
  const std::string node = first_slurm_node(variable("SLURM_STEP_NODELIST"));
  if (node.empty()) return launch;
  const std::vector<uint16_t> ports = slurm_ports(settings, launch.job_name);
  launch.address = {launch.one_host ? "localhost" : node, ports.front()};
  launch.spare_ports.assign(ports.begin() + 1, ports.end());
  return launch;
}

// The size comes from a variable if it can, so that a job which needs no store never loads PMIx.
Launch read_pmix(const Settings& settings, InitDeadline& deadline) {
  Launch launch;
  if (variable("PMIX_NAMESPACE").starts_with("slurm.pmix.")) {
    launch = read_srun(settings, deadline);
    if (launch.size == 1 || !pmix_is_installed()) return launch;
    launch.launcher = "srun with PMIx";
  } else if (variable("OMPI_COMM_WORLD_RANK") == variable("PMIX_RANK")) {
    launch = placed_by("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
    launch.one_host = variable("OMPI_COMM_WORLD_LOCAL_SIZE") == variable("OMPI_COMM_WORLD_SIZE");
  } else {
    launch = {"PMIx", whole_variable("PMIX_RANK", 0, max_ranks - 1), ask_pmix_for_size(deadline)};
  }
  launch.store = open_pmix(deadline);
  return launch;
}

// Slurm's own PMI server takes one client for each rank, so it is left to the program's MPI.
Launch read_pmi(const Settings& settings, InitDeadline& deadline) {
  const std::string local_size = variable("MPI_LOCALNRANKS");
  if (local_size.empty() && variable("SLURM_STEP_NUM_TASKS") == variable("PMI_SIZE")) {
    return read_srun(settings, deadline);
  }
  Launch launch = placed_by("mpiexec", "PMI_RANK", "PMI_SIZE");
  launch.one_host = local_size == variable("PMI_SIZE");
  launch.lack = "PMI_FD is not set";
  if (!variable("PMI_FD").empty()) {
    launch.store = open_pmi(whole_variable("PMI_FD", 0, INT32_MAX), deadline);
  }
  return launch;
}

struct Launcher {
  std::vector<const char*> signs;  // The variables that it always sets.
  Launch (*read)(const Settings& settings, InitDeadline& deadline);
};

}  // namespace

std::optional<Launch> ask_launcher(const Settings& settings, InitDeadline& deadline) {
  // Among equally near launchers the first wins. That is right for the usual nestings where /proc
  // is hidden, and for mpiexec, which carries outer variables to other hosts together with its own.
  std::vector<Launcher> launchers{
      {{"TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"}, read_torchrun},
      {{"MLX_RANK", "MLX_HOSTFILE"}, read_mlx},
      {{"PMIX_NAMESPACE", "PMIX_RANK"}, read_pmix},
      {{"PMI_RANK", "PMI_SIZE"}, read_pmi},
      {{"RANK", "WORLD_SIZE"}, read_plain},
      // A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is only one process.
      {{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}, read_srun},
  };
  std::erase_if(launchers, [](const Launcher& launcher) {
    return std::ranges::any_of(launcher.signs, &std::string::empty, variable);
  });
  if (launchers.empty()) return std::nullopt;
  const auto distance = [](const Launcher& launcher) { return ancestors_with(launcher.signs); };
  return std::ranges::min_element(launchers, {}, distance)->read(settings, deadline);
}

void refuse_half_a_launcher() {
  struct Half {
    const char* name;
    std::string_view alone;  // Its value in a job of one.
    const char* advice;
  };
  for (const auto& [name, alone, advice] : std::to_array<Half>({
           {"WORLD_SIZE", "1", "set RANK"},
           {"RANK", "0", "set WORLD_SIZE"},
           {"MLX_RANK", "0", "set MLX_HOSTFILE"},
           {"MLX_HOSTFILE", "", "set MLX_RANK"},
           {"OMPI_COMM_WORLD_SIZE", "1", "pass on the PMIX_* variables"},
           {"PMI_PORT", "", "run mpiexec without -pmi-port"},
       })) {
    const std::string value = variable(name);
    if (value.empty() || value == alone) continue;
    refuse("{}={} shows a job with other ranks; {}, or set rank, size and address", name, value,
           advice);
  }
}

Launch with_master_address(Launch launch, InitDeadline& deadline) {
  const std::string host = variable("MASTER_ADDR");
  const std::string port = variable("MASTER_PORT");
  if (host.empty() || port.empty()) {
    launch.lack = host.empty() ? "MASTER_ADDR is not set" : "MASTER_PORT is not set";
    return launch;
  }
  launch.address = parse_host_and_port(host.starts_with('[') ? host + ":" + port
                                                             : fmt::format("[{}]:{}", host, port));
  launch.lack = fmt::format("MASTER_ADDR={} and MASTER_PORT={} are no host and port", host, port);
  if (launch.address && variable("TORCHELASTIC_USE_AGENT_STORE") == "True") {
    launch.store = open_torch_store(*launch.address, variable("TORCHELASTIC_RUN_ID"), deadline);
  }
  return launch;
}

}  // namespace tutti
