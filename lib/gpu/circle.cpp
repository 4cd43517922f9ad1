#include "lib/gpu/circle.hpp"

#include <random>

#include "lib/modules/loader.hpp"
#include "lib/os/log.hpp"

namespace tutti::device {
namespace {

constexpr std::string_view setup_label = "before the first call on CUDA memory";

uint64_t random_nonce() {
  std::random_device source;
  return uint64_t{source()} << 32 | source();
}

// Process ids repeat between containers.
struct ProcessNonce {
  uint64_t value = random_nonce();
};

// An area may be freed only once no peer has it mapped, and nobody waits for a peer to leave. A
// rank lets go of the board last, so the board's end is the sign.
class Leftovers {
 public:
  void add(cuda::Gpu& gpu, Address area, int board) {
    const std::lock_guard lock(mutex_);
    areas_.push_back({&gpu, area, board});
    std::erase_if(areas_, [](const Area& left) {
      if (board_exists(left.board)) return false;
      left.gpu->free(left.address);
      return true;
    });
  }

 private:
  struct Area {
    cuda::Gpu* gpu;
    Address address;
    int board;
  };

  std::mutex mutex_;
  std::vector<Area> areas_;
};

// Empty unless circles are worth trying, which every rank finds alike.
std::vector<Circle::Fellow> ranks_on_this_host(const Roster& roster) {
  std::map<uint64_t, std::vector<Circle::Fellow>> hosts;
  for (int rank = 0; rank < roster.size(); ++rank) hosts[roster.card(rank).host].push_back({rank});
  const std::vector<Circle::Fellow>& here = hosts[roster.card(roster.rank).host];
  const bool even =
      std::ranges::all_of(hosts, [&](auto& host) { return host.second.size() == here.size(); });
  if (!even || here.size() == 1 || here.size() > cuda::max_circle) return {};
  return here;
}

}  // namespace

struct Circle::Badge {
  uint64_t buffer_bytes;
  uint64_t ready = 0;
  uint64_t process = 0;
  cuda::Identity gpu;
  Address area = 0;
  cuda::IpcHandle handle{};
  int64_t board_number = -1;
  uint64_t board_nonce = 0;
};

Circle::Circle(Communicator& comm, cuda::Gpu& gpu)
    : gpu_(gpu),
      fellows_(ranks_on_this_host(comm.control().roster())),
      buffer_bytes_(comm.control().settings.cuda_buffer) {
  const Settings& settings = comm.control().settings;
  const auto attempt = [&](const auto& step) {
    try {
      step();
      return true;
    } catch (const Failure& failure) {
      warn_once(settings.verbosity,
                fmt::format("CUDA memory goes through the host, since ranks cannot map each "
                            "other's: {}",
                            failure.what()));
      return false;
    }
  };
  const auto all_ready = [](std::span<const Badge> badges) {
    return std::ranges::all_of(badges, &Badge::ready);
  };
  try {
    Badge mine{buffer_bytes_};
    if (!fellows_.empty() && std::ranges::count(settings.transports, cuda_module) > 0) {
      blank_.rank = std::ranges::find(fellows_, comm.rank(), &Fellow::rank) - fellows_.begin();
      attempt([&] { mine = prepare(settings, index() == 0); });
    }
    const std::vector<Badge> badges = exchange(comm, mine);
    buffer_bytes_ = std::ranges::min(badges, {}, &Badge::buffer_bytes).buffer_bytes;
    if (all_ready(badges)) {
      mine.ready = attempt([&] { connect(badges); }) ? 1 : 0;
      if (all_ready(exchange(comm, mine))) return;
    }
    leave();
    stay_alone(comm.rank());
  } catch (const std::exception&) {
    leave();
    throw;
  }
}

std::vector<Circle::Badge> Circle::exchange(Communicator& comm, Badge mine) {
  std::vector<Badge> badges(comm.size(), mine);
  if (comm.size() == 1) return badges;
  comm.run({.call = {.collective = Collective::allgather,
                     .count = sizeof mine,
                     .detail = mix(0, setup_label)},
            .in = reinterpret_cast<std::byte*>(&mine),
            .out = reinterpret_cast<std::byte*>(badges.data()),
            .timeout = comm.timeout(),
            .label = setup_label});
  return badges;
}

Circle::Badge Circle::prepare(const Settings& settings, bool leads) {
  const size_t bytes = cuda::state_bytes + settings.cuda_buffer;
  Badge badge{settings.cuda_buffer, 1, per_process<ProcessNonce>().value, gpu_.identity()};
  badge.area = blank_.areas[index()] = gpu_.allocate(bytes, cuda::state_bytes);
  // Threads need no handle, and a process that finds none says so.
  badge.handle = gpu_.export_memory(badge.area, bytes).value_or(cuda::Export()).handle;
  if (leads) {
    badge.board_nonce = random_nonce();
    board_ = create_board(badge.board_nonce, board_number_);
    if (!board_) throw system_failure("make a System V segment");
    badge.board_number = board_number_;
  }
  return badge;
}

void Circle::connect(std::span<const Badge> badges) {
  const Badge& leader = badges[fellows_[0].rank];
  const Badge& mine = badges[fellows_[index()].rank];
  if (!board_) board_ = attach_board(static_cast<int>(leader.board_number), leader.board_nonce);
  if (!board_) {
    throw Failure(TUTTI_UNSUPPORTED, "they share no user, or no namespace for System V segments");
  }
  board_number_ = static_cast<int>(leader.board_number);
  blank_.seats = gpu_.pin(board_->seats.data(), sizeof board_->seats);
  blank_.half_bytes = buffer_bytes_ / 2;
  blank_.slot_bytes = blank_.half_bytes / size() / 128 * 128;

  for (int peer = 0; peer < size(); ++peer) {
    Fellow& fellow = fellows_[peer];
    const Badge& its = badges[fellow.rank];
    fellow.same_process = its.process == mine.process;
    fellow.same_gpu = its.gpu.uuid == mine.gpu.uuid;
    if (fellow.same_process) gpu_.reach(its.gpu.ordinal);
    blank_.areas[peer] = fellow.same_process ? its.area : gpu_.open(its.handle);
    takes_turns_ |= std::ranges::any_of(fellows_, [&](const Fellow& other) {
      return badges[other.rank].process != its.process &&
             badges[other.rank].gpu.uuid == its.gpu.uuid;
    });
  }
}

void Circle::stay_alone(int rank) {
  fellows_ = {{rank}};
  takes_turns_ = false;
  board_ = {new (gpu_.allocate_pinned(sizeof(Board))) Board(), FreePinned{&gpu_}};
  blank_.areas[0] = gpu_.allocate(cuda::state_bytes, cuda::state_bytes);
  blank_.seats = address_of(board_->seats.data());
}

void Circle::leave() {
  for (int peer = 0; peer < size(); ++peer) {
    if (!fellows_[peer].same_process && blank_.areas[peer] != 0) gpu_.close(blank_.areas[peer]);
  }
  if (size() > 1 && blank_.seats != 0) gpu_.unpin(board_->seats.data());
  board_.reset();
  const Address area = blank_.areas[index()];
  if (area != 0) per_process<Leftovers>().add(gpu_, area, board_number_);
  blank_ = {};
  board_number_ = -1;
}

// A rank that has its GPU to itself leaves room there for the caller's other streams. The links to
// its peers are slower than its memory, so that costs nothing.
uint32_t Circle::max_blocks() const {
  const bool shared = std::ranges::count(fellows_, true, &Fellow::same_gpu) > 1;
  const int multiprocessors = gpu_.identity().multiprocessors;
  return shared ? 2 * multiprocessors : std::max(1, multiprocessors / 2);
}

void Circle::release() {
  word(seat().aborted) = 1;
  for (int peer = 0; peer < size(); ++peer) word(seat().bells[peer]) = bells_expected_[peer];
}

}  // namespace tutti::device
