#include "perf/job.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <fstream>
#include <future>
#include <map>
#include <memory>
#include <utility>

#include "perf/gpu.hpp"

namespace tutti::perf {
namespace {

using Config = std::unique_ptr<tutti_config, decltype(&tutti_config_destroy)>;

Config make_config(const std::map<std::string, std::string>& settings) {
  tutti_config* config = nullptr;
  check(tutti_config_create(&config));
  Config owner(config, tutti_config_destroy);
  for (const auto& [key, value] : settings) {
    check(tutti_config_set(config, key.c_str(), value.c_str()));
  }
  return owner;
}

// Makes a collective call that blocks, for each of a process's ranks.
void call_in_threads(size_t ranks, const std::function<tutti_status(int)>& call) {
  std::vector<std::future<void>> threads;
  threads.reserve(ranks);
  for (size_t i = 0; i < ranks; ++i) {
    threads.push_back(std::async(std::launch::async, [&, i] { check(call(i)); }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

template <typename Record>
std::vector<Record> gather_records(tutti_comm* comm, const std::vector<Record>& own) {
  std::vector<Record> all(own.size() * tutti_comm_size(comm));
  check(tutti_allgather(comm, own.data(), all.data(), own.size() * sizeof(Record), TUTTI_UINT8,
                        nullptr, nullptr));
  return all;
}

int64_t least_of_all(tutti_comm* comm, int64_t own) {
  return std::ranges::min(gather_records(comm, std::vector{own}));
}

Place::Text to_text(const std::string& string) {
  Place::Text text{};
  string.copy(text.data(), text.size() - 1);
  return text;
}

// Nearly every command line for nccl-tests has -g 1, its default. A driver that is broken, or that
// only some hosts lack, stays an error: a check of the cluster must not pass on host memory.
void choose_memory(tutti_comm* comm, Flags& flags) {
  if (flags.gpus != 1 || flags.replays > 0) return;
  if (least_of_all(comm, !has_gpu_driver()) == 0) return;
  flags.gpus = 0;
  flags.notices.emplace_back(
      "-g 1 cannot apply, since no rank finds the NVIDIA driver: the figures are for host memory");
}

// Each rank has an input and an output in host memory, also with a GPU.
void drop_sizes_beyond_memory(tutti_comm* comm, Flags& flags, int ranks_on_host) {
  const int64_t available = read_memory_field("/proc/meminfo", "MemAvailable:");
  const double buffers = 2. * ranks_on_host * flags.operations_per_iteration;
  const size_t most =
      least_of_all(comm, available > 0 ? int64_t(0.9 * available / buffers) : INT64_MAX);
  if (flags.sizes.front() > most) {
    throw std::runtime_error(fmt::format("-b {}: the hosts' free memory holds sizes up to {} bytes",
                                         flags.sizes.front(), most));
  }
  if (std::erase_if(flags.sizes, [&](size_t size) { return size > most; }) == 0) return;
  flags.max_bytes = flags.sizes.back();
  flags.notices.push_back(
      fmt::format("-e is lowered to {} bytes, to fit the hosts' free memory", flags.max_bytes));
}

}  // namespace

int64_t read_memory_field(const char* path, const std::string& name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(name)) return std::stoll(line.substr(name.size())) * 1024;
  }
  return 0;
}

void Job::join(Flags& flags) {
  check(tutti_comm_init(nullptr, &worlds_.emplace_back()));
  choose_memory(worlds_[0], flags);
  find_places(flags);
  if (flags.ranks_in_process() > 1) start_ranks(flags.ranks_in_process());
  // -T goes to a split, so that it does not limit the wait for ranks that start late.
  if (smallest_group() < std::ssize(places_) || flags.timeout > 0) split(flags.timeout);
}

void Job::find_places(Flags& flags) {
  tutti_comm* const comm = worlds_[0];
  const int process = tutti_comm_rank(comm), each = flags.ranks_in_process();
  Place::Text host{};
  gethostname(host.data(), host.size() - 1);
  const std::vector hosts = gather_records(comm, std::vector{host});
  const int before = each * std::count(hosts.begin(), hosts.begin() + process, host);
  drop_sizes_beyond_memory(comm, flags, each * std::ranges::count(hosts, host));

  std::vector<Place> own;
  for (int i = 0; i < each; ++i) {
    GpuInfo info{before + i, "host", "CPU"};
    if (flags.gpus > 0) {
      info = describe_gpu(flags.first_gpu ? *flags.first_gpu + i : (before + i) % count_gpus());
    }
    own.push_back({flags.group_of_process(process), getpid(), info.ordinal, host, to_text(info.bus),
                   to_text(info.name)});
  }
  places_ = gather_records(comm, own);
}

// Replaces the communicator of processes with one that has `count` ranks in each process.
void Job::start_ranks(int count) {
  const int process = tutti_comm_rank(worlds_[0]), processes = tutti_comm_size(worlds_[0]);
  std::array<char, TUTTI_TICKET_SIZE> ticket{};
  if (processes > 1) {
    if (process == 0) check(tutti_ticket_create(nullptr, ticket.data(), ticket.size()));
    check(tutti_broadcast(worlds_[0], &ticket, &ticket, ticket.size(), TUTTI_UINT8, 0, nullptr,
                          nullptr));
  }
  check(leave());
  worlds_.resize(count);
  if (processes == 1) return check(tutti_comm_init_all(nullptr, count, worlds_.data()));
  call_in_threads(count, [&](int i) {
    const Config config = make_config({{"rank", std::to_string(process * count + i)},
                                       {"size", std::to_string(processes * count)},
                                       {"ticket", ticket.data()}});
    return tutti_comm_init(config.get(), &worlds_[i]);
  });
}

void Job::split(int timeout) {
  const Config config =
      timeout > 0 ? make_config({{"timeout", std::to_string(timeout)}}) : make_config({});
  groups_.resize(worlds_.size());
  call_in_threads(worlds_.size(), [&](int i) {
    const int rank = tutti_comm_rank(worlds_[i]);
    return tutti_comm_split(worlds_[i], places_[rank].group, rank, config.get(), &groups_[i]);
  });
}

int Job::smallest_group() const {
  std::map<int, int> sizes;
  for (const Place& place : places_) ++sizes[place.group];
  return std::ranges::min_element(sizes, {}, [](const auto& entry) { return entry.second; })
      ->second;
}

void Job::abort(const char* reason) const {
  for (const auto* comms : {&groups_, &worlds_}) {
    for (tutti_comm* comm : *comms) {
      if (comm != nullptr) tutti_comm_abort(comm, reason);
    }
  }
}

tutti_status Job::leave() {
  tutti_status status = TUTTI_OK;
  for (auto* comms : {&groups_, &worlds_}) {
    for (tutti_comm* comm : std::exchange(*comms, {})) {
      if (comm == nullptr) continue;
      if (const tutti_status its = tutti_comm_destroy(comm); its != TUTTI_OK) status = its;
    }
  }
  return status;
}

}  // namespace tutti::perf
