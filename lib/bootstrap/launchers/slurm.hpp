// What Slurm's variables say about a step.
#pragma once

#include "lib/bootstrap/launchers/launch.hpp"

namespace tutti {

// Rank 0 listens on its node, at a port that all ranks compute.
Launch read_srun(const Settings& settings, InitDeadline& deadline);

// The first `most` names in a list such as "rack[01-02]-node[7,9-12],login3".
std::vector<std::string> slurm_nodes(std::string_view list, size_t most);

// `srun --pty bash` gives a terminal to task 0 alone, so no other task runs what is typed there.
// Returns how many generations up that shell is, where 0 is this process.
std::optional<int> generations_to_slurm_prompt();
// Whether a command line starts a shell or Python with nothing to run but what is typed.
bool is_prompt(std::span<const std::string> command);

}  // namespace tutti
