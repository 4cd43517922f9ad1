#include "lib/bootstrap/launchers/slurm.hpp"

#include <filesystem>

#include "lib/bootstrap/ancestors.hpp"
#include "lib/bootstrap/launchers/variables.hpp"

namespace tutti {
namespace {

constexpr size_t max_slurm_nodes = 4096;

// Removes from `text` its first item and the comma after it. A comma in brackets ends no item.
std::string_view take_item(std::string_view& text) {
  size_t end = 0;
  while (end < text.size() && text[end] != ',') {
    end = text[end] == '[' ? std::min(text.find(']', end), text.size()) : end + 1;
  }
  const std::string_view item = text.substr(0, end);
  text.remove_prefix(std::min(end + 1, text.size()));
  return item;
}

// For "7,09-11", gives 7, 09, 10 and 11.
std::vector<std::string> numbers_in(std::string_view ranges, size_t most) {
  std::vector<std::string> numbers;
  const auto number = [](std::string_view text) {
    return int64_t{parse_integer("a number in SLURM_STEP_NODELIST", text, 0, INT32_MAX)};
  };
  while (!ranges.empty()) {
    const std::string_view range = take_item(ranges);
    const std::string_view first = range.substr(0, range.find('-'));
    const int64_t last = number(range.substr(range.find('-') + 1));
    for (int64_t next = number(first); next <= last && numbers.size() < most; ++next) {
      numbers.push_back(fmt::format("{:0{}}", next, first.size()));
    }
  }
  return numbers;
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

// The name of a program without its folder, its version, and the dash of a login shell.
std::string plain_name(const std::string& program) {
  std::string name = std::filesystem::path(program).filename();
  name.erase(name.find_last_not_of("0123456789.") + 1);
  return name.substr(name.starts_with('-') ? 1 : 0);
}

bool reads_a_terminal(const std::string& process) {
  std::error_code ignored;
  const auto input = std::filesystem::read_symlink("/proc/" + process + "/fd/0", ignored);
  return input.parent_path() == "/dev/pts";
}

}  // namespace

std::vector<std::string> slurm_nodes(std::string_view list, size_t most) {
  std::vector<std::string> nodes;
  while (!list.empty() && nodes.size() < most) {
    std::vector<std::string> names{""};
    for (std::string_view rest = take_item(list); !rest.empty();) {
      const size_t open = std::min(rest.find('['), rest.size());
      const size_t close = std::min(rest.find(']', open), rest.size());
      const auto numbers = open < close ? numbers_in(rest.substr(open + 1, close - open - 1), most)
                                        : std::vector<std::string>{""};
      for (const std::string& start : std::exchange(names, {})) {
        for (size_t i = 0; i < numbers.size() && nodes.size() + names.size() < most; ++i) {
          names.push_back(fmt::format("{}{}{}", start, rest.substr(0, open), numbers[i]));
        }
      }
      rest.remove_prefix(std::min(close + 1, rest.size()));
    }
    std::ranges::remove_copy(names, std::back_inserter(nodes), "");
  }
  return nodes;
}

Launch read_srun(const Settings& settings, InitDeadline& /*deadline*/) {
  Launch launch = placed_by("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  launch.one_host = variable("SLURM_STEP_NUM_NODES") == "1";
  launch.job_name = variable("SLURM_JOB_ID") + "." + variable("SLURM_STEP_ID");
  launch.lack = "SLURM_STEP_NODELIST is not set";
  // Task 0 is on the first node, unless the user has placed the tasks. No variable then says where.
  const bool placed_by_user = variable("SLURM_DISTRIBUTION").starts_with("arbitrary") ||
                              !variable("SLURM_HOSTFILE").empty() ||
                              !variable("SLURM_ARBITRARY_NODELIST").empty();
  const std::vector<std::string> nodes =
      slurm_nodes(variable("SLURM_STEP_NODELIST"), placed_by_user ? max_slurm_nodes : 1);
  if (nodes.empty()) return launch;
  const std::vector<uint16_t> ports = slurm_ports(settings, launch.job_name);
  launch.address = {launch.one_host ? "localhost" : nodes.front(), ports.front()};
  launch.spare_hosts.assign(nodes.begin() + 1, nodes.end());
  launch.spare_ports.assign(ports.begin() + 1, ports.end());
  return launch;
}

bool is_prompt(std::span<const std::string> command) {
  constexpr std::array interpreters{"sh",  "bash", "dash", "ksh",    "zsh",
                                    "csh", "tcsh", "fish", "python", "ipython"};
  if (command.size() > 1 && plain_name(command[1]) == "ipython") command = command.subspan(1);
  if (command.empty() || std::ranges::count(interpreters, plain_name(command[0])) == 0)
    return false;
  for (size_t i = 1; i < command.size(); ++i) {
    const std::string& word = command[i];
    if (!word.starts_with('-') || word.starts_with("-c") || word.starts_with("-m")) return false;
    if (word == "--rcfile" || word == "--init-file") ++i;
  }
  return true;
}

// Any step that is started at the prompt inherits SLURM_PTY_PORT, but not the shell as an ancestor.
std::optional<int> generations_to_slurm_prompt() {
  if (variable("SLURM_PTY_PORT").empty() || variable("SLURM_STEP_NUM_TASKS") == "1") return {};
  const std::vector<std::string> processes = lineage();
  const int in_task = ancestors_with(std::array{"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"});
  for (int up = std::min<int>(in_task, processes.size()) - 1; up >= 0; --up) {
    if (is_prompt(strings_of(processes[up], "cmdline")) && reads_a_terminal(processes[up])) {
      return up;
    }
  }
  return std::nullopt;
}

}  // namespace tutti
