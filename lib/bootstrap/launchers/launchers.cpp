// The launchers that tutti knows, and what their variables say.
#include "lib/bootstrap/launchers/launch.hpp"
#include "lib/bootstrap/launchers/slurm.hpp"
#include "lib/bootstrap/launchers/variables.hpp"

namespace tutti {
namespace {

// Adds the way to rank 0 that two variables give.
Launch with_address(Launch launch, const char* host_name, const char* port_name) {
  const std::string host = variable(host_name);
  const std::string port = variable(port_name);
  if (host.empty() || port.empty()) {
    launch.lack = fmt::format("{} is not set", host.empty() ? host_name : port_name);
    return launch;
  }
  launch.address = parse_host_and_port(host.starts_with('[') ? host + ":" + port
                                                             : fmt::format("[{}]:{}", host, port));
  launch.lack =
      fmt::format("{}={} and {}={} are no host and port", host_name, host, port_name, port);
  return launch;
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

Launch read_mlx_ring(const Settings& /*settings*/, InitDeadline& /*deadline*/) {
  const std::vector<HostAndPort> ranks = read_mlx_hostfile(variable("MLX_HOSTFILE"));
  Launch launch{"MLX_RANK and MLX_HOSTFILE", whole_variable("MLX_RANK", 0, max_ranks - 1)};
  if (ranks.empty()) return launch;
  launch.size = static_cast<int>(ranks.size());
  launch.address = ranks.front();
  return launch;
}

Launch read_mlx_nccl(const Settings& /*settings*/, InitDeadline& /*deadline*/) {
  return with_address(placed_by("MLX_RANK and MLX_WORLD_SIZE", "MLX_RANK", "MLX_WORLD_SIZE"),
                      "NCCL_HOST_IP", "NCCL_PORT");
}

// The size comes from a variable if it can, so that a job which needs no store never loads PMIx.
Launch read_pmix(const Settings& settings, InitDeadline& deadline) {
  Launch launch;
  if (variable("PMIX_NAMESPACE").starts_with("slurm.pmix.")) {
    launch = read_srun(settings, deadline);
    if (launch.size == 1 || gives_way(settings) || !pmix_is_installed()) return launch;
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

// A launcher that runs inside another inherits the outer one's variables, so each is known by a
// size that it shares with PMI.
Launch read_pmi(const Settings& settings, InitDeadline& deadline) {
  const std::string size = variable("PMI_SIZE");
  const bool is_flux = variable("FLUX_JOB_SIZE") == size;
  const bool is_hydra = !is_flux && !variable("MPI_LOCALNRANKS").empty();
  if (!is_flux && !is_hydra && variable("SLURM_STEP_NUM_TASKS") == size) {
    Launch launch = read_srun(settings, deadline);
    if (!settings.secret.empty() || variable("PMI_FD").empty()) return launch;
    launch.share_secret = [socket = count_variable("PMI_FD"), rank = launch.rank, &deadline] {
      return share_secret_through_slurm(socket, rank, deadline);
    };
    return launch;
  }
  Launch launch = placed_by(is_flux ? "Flux" : "mpiexec", "PMI_RANK", "PMI_SIZE");
  launch.one_host =
      is_flux ? variable("FLUX_JOB_NNODES") == "1" : variable("MPI_LOCALNRANKS") == size;
  launch.lack = "PMI_FD is not set";
  if (variable("PMI_FD").empty()) return launch;
  const int socket = whole_variable("PMI_FD", 0, INT32_MAX);
  launch.store = is_hydra ? open_pmi_names(socket, deadline) : open_pmi_values(socket, deadline);
  return launch;
}

struct Launcher {
  std::vector<const char*> signs;  // The variables that it always sets.
  Launch (*read)(const Settings& settings, InitDeadline& deadline);
};

}  // namespace

Launch placed_by(const char* launcher, const char* rank, const char* size) {
  return {launcher, whole_variable(rank, 0, max_ranks - 1), whole_variable(size, 1, max_ranks)};
}

std::optional<Launch> ask_launcher(const Settings& settings, InitDeadline& deadline) {
  // Among equally near launchers the first wins. That is right for the usual nestings where /proc
  // is hidden, and for mpiexec, which carries outer variables to other hosts together with its own.
  std::vector<Launcher> launchers{
      {{"TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"}, read_torchrun},
      {{"MLX_RANK", "MLX_HOSTFILE"}, read_mlx_ring},
      {{"MLX_RANK", "MLX_WORLD_SIZE"}, read_mlx_nccl},
      {{"PMIX_NAMESPACE", "PMIX_RANK"}, read_pmix},
      {{"PMI_RANK", "PMI_SIZE"}, read_pmi},
      {{"RANK", "WORLD_SIZE"}, read_plain},
      // A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is only one process.
      {{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}, read_srun},
  };
  std::erase_if(launchers, [](const Launcher& launcher) {
    return std::ranges::any_of(launcher.signs, &std::string::empty, variable);
  });
  const auto distance = [](const Launcher& launcher) { return ancestors_with(launcher.signs); };
  if (const std::optional<int> prompt = generations_to_slurm_prompt()) {
    std::erase_if(launchers,
                  [&](const Launcher& launcher) { return distance(launcher) > *prompt; });
  }
  if (launchers.empty()) return std::nullopt;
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
           {"MLX_RANK", "0", "set MLX_HOSTFILE or MLX_WORLD_SIZE"},
           {"MLX_WORLD_SIZE", "1", "set MLX_RANK"},
           {"MLX_JACCL_COORDINATOR", "", "use another backend of mlx.launch"},
           {"FLUX_JOB_SIZE", "1", "leave Flux's PMI server on"},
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
  launch = with_address(std::move(launch), "MASTER_ADDR", "MASTER_PORT");
  const int on_this_host = count_variable("LOCAL_WORLD_SIZE");
  launch.shows_other_hosts =
      on_this_host > 0 ? on_this_host < launch.size : !variable("KUBERNETES_SERVICE_HOST").empty();
  if (launch.address && variable("TORCHELASTIC_USE_AGENT_STORE") == "True") {
    launch.store = open_torch_store(*launch.address, variable("TORCHELASTIC_RUN_ID"), deadline);
  }
  return launch;
}

}  // namespace tutti
