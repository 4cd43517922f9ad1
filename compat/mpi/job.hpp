// This process's place in the job, and how the job ends. As under MPI's default error handler, any
// failure ends every rank: MLX ignores statuses, so it would go on with an array that is not valid.
#pragma once

#include <tutti/tutti.h>

#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

namespace tutti::mpi {

// Collective over `parent`, whose ranks become those of MPI_COMM_WORLD. `parent` is not kept.
tutti_status join_job(tutti_comm* parent);
// The communicator of the whole job that carries all sends and receives, or null before `join_job`.
tutti_comm* job_comm();

// Prints the cause, has the other ranks do the same, and exits with status 1.
[[noreturn]] void end_job(std::string_view cause);
// Ends the job if a call of tutti's has failed. `function` is the MPI function that made it.
void check(const char* function, tutti_status status);

// Ends the other ranks, for a process that is already exiting with a status of its own.
void abort_job(const std::string& cause);
// Tells the other ranks that this one's exit is no failure.
void announce_exit();

using Config = std::unique_ptr<tutti_config, decltype(&tutti_config_destroy)>;
Config config_of(std::initializer_list<std::pair<const char*, const char*>> settings);

}  // namespace tutti::mpi
