// A rank that computes makes no call that could show a death. So each rank keeps a receive from the
// next rank pending, on a communicator of its own, the monitor. The receive fails if that rank
// dies, and all the receives fail when a rank aborts the monitor, which is how a cause reaches
// every rank.
#include "compat/mpi/job.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <thread>

namespace tutti::mpi {
namespace {

constexpr const char* exit_label = "notice of exit";
constexpr uint64_t exit_tag = 0;
constexpr uint64_t exit_seen_tag = 1;

tutti_comm* whole_job = nullptr;
tutti_comm* monitor = nullptr;

// Only the first thread returns, so one cause is printed and one status is given.
void claim_exit() {
  static std::atomic_flag is_claimed;
  while (is_claimed.test_and_set()) pause();
}

int monitor_neighbor(int offset) {
  const int size = tutti_comm_size(monitor);
  return (tutti_comm_rank(monitor) + offset + size) % size;
}

void monitor_next_rank() {
  const int next = monitor_neighbor(1);
  const tutti_options forever{
      .struct_size = sizeof forever, .timeout = INFINITY, .label = exit_label};
  if (tutti_recv(monitor, nullptr, 0, TUTTI_UINT8, next, exit_tag, &forever, nullptr) != TUTTI_OK)
    end_job(tutti_last_error());
  tutti_send(monitor, nullptr, 0, TUTTI_UINT8, next, exit_seen_tag, nullptr, nullptr);
}

}  // namespace

Config config_of(std::initializer_list<std::pair<const char*, const char*>> settings) {
  tutti_config* config = nullptr;
  check("MPI_Init", tutti_config_create(&config));
  // The parent's interrupt callback may be Python's, which can raise only in a call from Python.
  const auto never = [](void* /*context*/) { return 0; };
  check("MPI_Init", tutti_config_set_interrupt(config, never, nullptr));
  for (const auto& [key, value] : settings) check("MPI_Init", tutti_config_set(config, key, value));
  return {config, tutti_config_destroy};
}

tutti_status join_job(tutti_comm* parent) {
  // A framework cannot be told that a sum lacks a rank, so nothing here survives a loss.
  const Config config = config_of({{"name", ""}, {"survive", "0"}});
  const Config quiet = config_of({{"name", ""}, {"survive", "0"}, {"log", "off"}});
  tutti_status status = tutti_comm_split(parent, 0, 0, quiet.get(), &monitor);
  if (status == TUTTI_OK) status = tutti_comm_split(parent, 0, 0, config.get(), &whole_job);
  if (status == TUTTI_OK && tutti_comm_size(monitor) > 1) std::thread(monitor_next_rank).detach();
  return status;
}

tutti_comm* job_comm() { return whole_job; }

void end_job(std::string_view cause) {
  claim_exit();
  std::string text(cause);
  // A rank that has ended the job aborted the monitor before it exited. Its cause is the true one,
  // where `cause` may only say that it is gone.
  if (monitor != nullptr && tutti_comm_status(monitor) == TUTTI_ABORTED) text = tutti_last_error();
  std::fflush(stdout);
  const std::string who =
      monitor != nullptr ? fmt::format("rank {}", tutti_comm_rank(monitor)) : "the process";
  std::fprintf(stderr, "tutti: %s ends: %s\n", who.c_str(), text.c_str());
  if (monitor != nullptr) tutti_comm_abort(monitor, text.c_str());
  _exit(EXIT_FAILURE);
}

void check(const char* function, tutti_status status) {
  if (status != TUTTI_OK) end_job(fmt::format("{}: {}", function, tutti_last_error()));
}

void abort_job(const std::string& cause) {
  claim_exit();
  tutti_comm_abort(monitor, cause.c_str());
}

void announce_exit() {
  if (tutti_comm_size(monitor) == 1) return;
  // The reply shows that the message has arrived. Both calls fail if that rank has exited first.
  const int previous = monitor_neighbor(-1);
  const tutti_options notice{.struct_size = sizeof notice, .label = exit_label};
  if (tutti_send(monitor, nullptr, 0, TUTTI_UINT8, previous, exit_tag, &notice, nullptr) ==
      TUTTI_OK)
    tutti_recv(monitor, nullptr, 0, TUTTI_UINT8, previous, exit_seen_tag, nullptr, nullptr);
}

}  // namespace tutti::mpi
