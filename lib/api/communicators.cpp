// The life of a communicator, from init to destroy.

#include "lib/api/handles.hpp"
#include "lib/bootstrap/bootstrap.hpp"
#include "lib/bootstrap/contacts.hpp"

#include "lib/communicator/split.hpp"

using namespace tutti;

namespace {

std::span<const int> members_of(const int* ranks, int count) {
  if (count < 1) refuse("count is {}, but a group has at least one rank", count);
  return {&required(ranks, "ranks"), size_t(count)};
}

}  // namespace

tutti_status tutti_comm_init(const tutti_config* config, tutti_comm** comm) {
  return guarded([&] {
    required(comm, "comm") = nullptr;
    refuse_in_callback();
    *comm = handle_of(Communicator::join(config));
  });
}

tutti_status tutti_comm_init_all(const tutti_config* config, int size, tutti_comm** comms) {
  return guarded([&] {
    if (size < 1 || size > max_ranks)
      refuse("size is {}, but must be from 1 to {}", size, max_ranks);
    std::fill_n(&required(comms, "comms"), size, nullptr);
    const Settings settings = Settings::resolve(config);
    const std::shared_ptr<Service> service = shared_in_process<Service>(settings.cpus);
    const auto controls = join_threads(settings, size, *service);
    try {
      for (int rank = 0; rank < size; ++rank)
        comms[rank] = handle_of(Communicator::create(service, controls[rank]));
    } catch (const std::exception&) {
      for (int rank = 0; rank < size; ++rank)
        tutti_comm_destroy(std::exchange(comms[rank], nullptr));
      throw;
    }
  });
}

tutti_status tutti_comm_split(tutti_comm* comm, int color, int key, const tutti_config* config,
                              tutti_comm** part) {
  return guarded([&] {
    required(part, "part") = nullptr;
    refuse_in_callback();
    *part = handle_of(split(communicator_of(comm), color, key, config));
  });
}

tutti_status tutti_comm_create_group(tutti_comm* comm, const int* ranks, int count, uint64_t tag,
                                     const tutti_config* config, tutti_comm** part) {
  return guarded([&] {
    required(part, "part") = nullptr;
    refuse_in_callback();
    const std::span members = members_of(ranks, count);
    *part = handle_of(create_group(communicator_of(comm), members, tag, config));
  });
}

tutti_status tutti_comm_shrink(tutti_comm* comm, const tutti_config* config, tutti_comm** part) {
  return guarded([&] {
    required(part, "part") = nullptr;
    refuse_in_callback();
    *part = handle_of(shrink(communicator_of(comm), config));
  });
}

tutti_status tutti_comm_shrink_to(tutti_comm* comm, const int* ranks, int count,
                                  const tutti_config* config, tutti_comm** part) {
  return guarded([&] {
    required(part, "part") = nullptr;
    refuse_in_callback();
    const std::span members = members_of(ranks, count);
    *part = handle_of(shrink_to(communicator_of(comm), members, config));
  });
}

tutti_status tutti_comm_admit(tutti_comm* comm, int32_t* admitted) {
  return guarded([&] {
    Communicator& communicator = communicator_of(comm);
    std::fill_n(&required(admitted, "admitted"), communicator.size(), 0);
    const std::vector<int> ranks = communicator.admit_replacements();
    for (const int rank : ranks) admitted[rank] = 1;
    if (!ranks.empty()) save_contacts(communicator.control());
  });
}

int tutti_comm_rank(const tutti_comm* comm) {
  return comm == nullptr ? -1 : reinterpret_cast<const Communicator*>(comm)->rank();
}

int tutti_comm_size(const tutti_comm* comm) {
  return comm == nullptr ? -1 : reinterpret_cast<const Communicator*>(comm)->size();
}

tutti_status tutti_comm_setting(tutti_comm* comm, const char* key, char* value, size_t capacity) {
  return guarded([&] {
    const Settings& settings = communicator_of(comm).control().settings;
    write_value(settings.text_of(&required(key, "key")), value, capacity);
  });
}

tutti_status tutti_comm_shares_memory(tutti_comm* comm, int* shares) {
  return guarded([&] {
    const Cluster cluster = communicator_of(comm).control().roster().cluster();
    const bool one_host = std::ranges::max(cluster.sites, {}, &Site::host).host == 0;
    required(shares, "shares") = one_host && cluster.shared_memory;
  });
}

tutti_status tutti_comm_status(tutti_comm* comm) {
  return guarded([&] { communicator_of(comm).check(); });
}

tutti_status tutti_comm_active(tutti_comm* comm, int32_t* mask) {
  return guarded([&] { communicator_of(comm).write_active(nullptr, &required(mask, "mask")); });
}

tutti_status tutti_comm_abort(tutti_comm* comm, const char* reason) {
  return guarded([&] { communicator_of(comm).abort(reason ? reason : "no reason was given"); });
}

tutti_status tutti_comm_on_abort(tutti_comm* comm, tutti_callback callback, void* context) {
  return guarded([&] {
    required(callback, "callback");
    communicator_of(comm).refuse_if_inherited();
    communicator_of(comm).control().failure.subscribe(
        [=](const Failure& failure) { call_back(callback, context, &failure); });
  });
}

tutti_status tutti_comm_destroy(tutti_comm* comm) {
  return comm == nullptr ? TUTTI_OK : guarded([&] { communicator_of(comm).destroy(); });
}
