// Turns the launcher's processes into ranks: how many each process has, their GPUs and their
// groups.
#pragma once

#include <array>
#include <span>
#include <stdexcept>

#include "perf/flags.hpp"

namespace tutti::perf {

inline void check(tutti_status status) {
  if (status != TUTTI_OK) throw std::runtime_error(tutti_last_error());
}

// Reads a field of a file such as /proc/meminfo, in bytes. Gives 0 if there is no such field.
int64_t read_memory_field(const char* path, const std::string& name);

// Where a rank runs. The ranks gather these records, so the texts have fixed sizes.
struct Place {
  using Text = std::array<char, 128>;
  int group, pid;
  int device;  // the GPU's ordinal; with host memory, the rank's number on its host
  Text host, bus, name;
};

class Job {
 public:
  // Collective. Lowers the sizes and the GPUs in `flags` to what all hosts have.
  void join(Flags& flags);
  // Any thread may call this.
  void abort(const char* reason) const;
  // Destroys the communicators, and returns a failure that no call has returned.
  tutti_status leave();

  // One for each rank of the job.
  const std::vector<Place>& places() const { return places_; }
  int smallest_group() const;

  // These two have a communicator for each rank of this process. The operation runs in the rank's
  // group, and the barriers and the statistics span all groups.
  std::span<tutti_comm* const> worlds() const { return worlds_; }
  std::span<tutti_comm* const> groups() const { return groups_.empty() ? worlds_ : groups_; }

 private:
  void find_places(Flags& flags);
  void start_ranks(int count);
  void split(int timeout);

  std::vector<Place> places_;
  std::vector<tutti_comm*> worlds_, groups_;
};

}  // namespace tutti::perf
