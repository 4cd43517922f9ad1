// The life of a communicator in NCCL's API, from its unique id to destroy.
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "compat/nccl/group.hpp"
#include "compat/nccl/log.hpp"
#include "compat/nccl/variables.hpp"

namespace tutti::nccl {
namespace {

static_assert(sizeof(ncclUniqueId) == TUTTI_UNIQUE_ID_SIZE);

// With NCCL_COMM_ID, an id is this and then rank 0's address.
constexpr std::string_view address_mark = "@";

// A program may exit once its own calls are done, while what it has sent is still in its memory.
// One that exits with an error must not wait for its peers.
void deliver_at_exit(int status, void* /*context*/) {
  if (status != EXIT_SUCCESS) return;
  guarded("exit", [] {
    std::vector<Task> tasks;
    for (Comm* comm : Comm::idle_ones())
      tasks.push_back({.function = "exit", .subject = comm, .body = [comm] { comm->close(); }});
    run_tasks(std::move(tasks));
  });
}

// Exit handlers run in reverse order, so this one must follow those of the driver and of tutti.
void open(Comm& comm, tutti_comm* made) {
  comm.open(made);
  static std::once_flag is_registered;
  std::call_once(is_registered, [] { on_exit(deliver_at_exit, nullptr); });
}

Config config_to_join(const ncclUniqueId& id, int rank, int size, const Options& options) {
  const std::string text(id.internal, strnlen(id.internal, sizeof id.internal));
  if (text.empty() || text.size() == sizeof id.internal)
    refuse("commId did not come from this library's ncclGetUniqueId; all ranks must run on tutti");
  Config config = Config::for_init(options);
  allow_abort(config);
  config.set("rank", std::to_string(rank));
  config.set("size", std::to_string(size));
  const bool is_address = text.starts_with(address_mark);
  config.set("ticket", is_address ? "" : text);
  config.set("address", is_address ? text.substr(address_mark.size()) : "");
  // Ranks that meet at an address would have to agree on their name.
  if (is_address) config.set("name", "");
  return config;
}

// An id's server runs until an init has used it.
void use_up(const Config& of_one_rank) {
  tutti_comm* alone = nullptr;
  abi().comm_init(of_one_rank.get(), &alone);
  abi().comm_destroy(alone);
}

ncclResult_t init_rank(const char* function, ncclComm_t* out, int size, int rank, int id_count,
                       const ncclUniqueId* ids, const ncclConfig_t* given) {
  return guarded_in_group(function, [&] {
    required(out, "comm") = nullptr;
    if (size < 1) refuse("nranks is {}, but must be at least 1", size);
    if (rank < 0 || rank >= size) refuse("rank is {}, but the ranks are 0 to {}", rank, size - 1);
    if (id_count < 1 || id_count > size)
      refuse("nId is {}, but must be from 1 to {}", id_count, size);
    const Options options(given);
    // tutti's bootstrap needs only one id.
    const Config config = config_to_join(required(ids, "commIds"), rank, size, options);
    std::optional<Config> spare;
    if (rank > 0 && rank < id_count) spare = config_to_join(ids[rank], 0, 1, options);
    Comm* const comm = &Comm::create(current_device().value_or(0), options.blocks.value_or(true));
    *out = comm;
    return submit({function, nullptr, comm, out, comm->blocks(), [=] {
                     if (spare) use_up(*spare);
                     tutti_comm* made = nullptr;
                     check(abi().comm_init(config.get(), &made));
                     open(*comm, made);
                   }});
  });
}

// `make` gets the parent's tutti_comm and a config, and returns the part's, or null.
ncclResult_t make_part(const char* function, Comm& parent, bool is_member, ncclComm_t* out,
                       const ncclConfig_t* given, const auto& make) {
  const Options options(given);
  const Config config = Config::for_part(options);
  const bool blocks = options.blocks.value_or(given != nullptr || parent.blocks());
  Comm* const part = is_member ? &Comm::create(parent.device(), blocks) : nullptr;
  *out = part;
  return submit({function, &parent, part, out, parent.blocks(), [=, &parent] {
                   const Comm::Use use(parent);
                   tutti_comm* const made = make(use.get(), config.get());
                   if (part != nullptr) open(*part, made);
                 }});
}

std::vector<int> all_ranks(const Comm& comm) {
  std::vector<int> ranks(comm.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

tutti_comm* shrink_to(tutti_comm* parent, const std::vector<int>& ranks,
                      const tutti_config* config) {
  tutti_comm* part = nullptr;
  check(abi().comm_shrink_to(parent, ranks.data(), int(ranks.size()), config, &part));
  return part;
}

ncclResult_t destroy(const char* function, Comm& comm) {
  return submit({.function = function, .subject = &comm, .body = [&comm] {
                   const std::unique_ptr<Comm, decltype([](Comm* one) { one->retire(); })> last(
                       &comm);
                   comm.close();
                 }});
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return guarded(__func__, [&] {
    required(id, "uniqueId") = {};
    const std::string address = variable("NCCL_COMM_ID");
    const Config config = Config::for_init(Options(nullptr));
    if (address.empty()) {
      const tutti_status status = abi().unique_id_create(config.get(), id->internal, sizeof *id);
      if (status != TUTTI_OK) throw Error(error_of(status).result, abi().last_error());
    } else if (address_mark.size() + address.size() >= sizeof *id ||
               abi().config_set(config.get(), "address", address.c_str()) != TUTTI_OK) {
      refuse("NCCL_COMM_ID is \"{}\", but must be host:port or [v6]:port, in 126 bytes", address);
    } else {
      fmt::format_to(id->internal, "{}{}", address_mark, address);
    }
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return init_rank(__func__, comm, size, rank, 1, &id, nullptr);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return init_rank(__func__, comm, size, rank, 1, &id, config);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  return init_rank(__func__, comm, size, rank, id_count, ids, config);
}

// This waits for no other process, so it need not be a task. With no list, ranks beyond the last
// GPU start again at the first, where NCCL would refuse them.
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* devices) {
  return guarded_in_group(__func__, [&] {
    if (size < 0) refuse("ndev is {}, but must be 0 or more", size);
    std::fill_n(&required(comms, "comms"), size, nullptr);
    if (size == 0) return;
    for (const int device : std::span(devices, devices != nullptr ? size : 0)) {
      if (device < 0 || (has_gpu() && device >= device_count()))
        refuse("devlist has {}, but this process has {} GPUs", device, device_count());
    }
    const Options options(nullptr);
    const Config config = Config::for_init(options);
    allow_abort(config);
    std::vector<tutti_comm*> made(size);
    check(abi().comm_init_all(config.get(), size, made.data()));
    for (int rank = 0; rank < size; ++rank) {
      const int device = devices != nullptr ? devices[rank]
                         : has_gpu()        ? rank % device_count()
                                            : rank;
      comms[rank] = &Comm::create(device, options.blocks.value_or(true));
      open(*comms[rank], made[rank]);
    }
  });
}

// A revoked communicator has failed in tutti, so a fresh one of the same ranks is split in its
// place.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part,
                           ncclConfig_t* config) {
  return guarded_in_group(__func__, [&, function = __func__] {
    required(part, "newcomm") = nullptr;
    Comm& parent = Comm::of(comm).ready();
    if (color < no_color)
      refuse("color is {}, but must be 0 or more, or NCCL_SPLIT_NOCOLOR", color);
    const auto split = [=, &parent](tutti_comm* whole, const tutti_config* settings) {
      const std::unique_ptr<tutti_comm, decltype(abi().comm_destroy)> fresh(
          parent.is_revoked() ? shrink_to(whole, all_ranks(parent), nullptr) : nullptr,
          abi().comm_destroy);
      tutti_comm* made = nullptr;
      check(abi().comm_split(fresh ? fresh.get() : whole, color, key, settings, &made));
      return made;
    };
    return make_part(function, parent, color != no_color, part, config, split);
  });
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* part,
                            ncclConfig_t* config, int flags) {
  return guarded_in_group(__func__, [&, function = __func__] {
    required(part, "newcomm") = nullptr;
    Comm& parent = Comm::of(comm).ready();
    if (count < 1) refuse("excludeRanksCount is {}, but must be at least 1", count);
    if ((flags & ~shrink_abort) != 0) refuse("shrinkFlags has unknown bits: {:#x}", flags);
    std::vector<int> ranks = all_ranks(parent);
    for (const int rank : std::span(&required(excluded, "excludeRanksList"), count)) {
      if (rank < 0 || rank >= parent.size())
        refuse("excludeRanksList has {}, but the ranks are 0 to {}", rank, parent.size() - 1);
      if (rank == parent.rank()) refuse("excludeRanksList has the calling rank, {}", rank);
      ranks[rank] = -1;
    }
    std::erase(ranks, -1);
    const auto shrink = [=, &parent](tutti_comm* whole, const tutti_config* settings) {
      if (flags == shrink_abort) parent.revoke();
      parent.set_shrunk();
      return shrink_to(whole, ranks, settings);
    };
    return make_part(function, parent, true, part, config, shrink);
  });
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  return guarded(__func__, [&] {
    if (flags != 0) refuse("revokeFlags is {}, but must be 0", flags);
    if (comm != nullptr) Comm::of(comm).revoke();
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return guarded_in_group(__func__, [&, function = __func__] {
    if (comm == nullptr) return ncclSuccess;
    Comm& ready = Comm::of(comm).ready();
    if (ready.is_revoked() && !ready.is_shrunk())
      throw Error(ncclInvalidUsage, "comm has been revoked");
    std::ignore = Comm::Use(ready);  // Refuses a second finalize.
    return submit(
        {.function = function, .subject = &ready, .blocks = ready.blocks(), .body = [&ready] {
           ready.close();
         }});
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return guarded_in_group(__func__, [&, function = __func__] {
    return comm == nullptr ? ncclSuccess : destroy(function, Comm::of(comm));
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return guarded_in_group(__func__, [&, function = __func__] {
    if (comm == nullptr) return ncclSuccess;
    Comm::of(comm).begin_abort();
    return destroy(function, *comm);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  return guarded(__func__, [&, function = __func__] {
    Comm& asked = Comm::of(comm);
    required(error, "asyncError");
    *error = guarded(function, [&] { return asked.async_result(); });
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return guarded(__func__, [&] { required(count, "count") = Comm::of(comm).ready().size(); });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return guarded(__func__, [&] { required(rank, "rank") = Comm::of(comm).ready().rank(); });
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return guarded(__func__, [&] { required(device, "device") = Comm::of(comm).device(); });
}

}  // namespace tutti::nccl
