// What the host and the kernels agree on: the arguments of a launch, a rank's state on the device,
// and its control block in pinned memory. docs/internals/gpu.md explains the protocol.
#pragma once

#include <tutti/tutti.h>

#include "transports/cuda_ipc/link.hpp"

namespace tutti::cuda {

inline constexpr int block_threads = 512;
inline constexpr int max_terms = 512;  // In one step's reduction.

// One rank's block in a call whose blocks differ in size.
struct UnevenBlock {
  Address in;
  Address out;
  uint64_t in_count;
  uint64_t out_count;
};

// What the 64 bits of a factor hold: a double, an element of the call's type, or its address.
enum class FactorForm : uint8_t { none, real, element, address };

// A call as its caller made it. None of this depends on the peers.
struct Arguments {
  uint64_t call[3] = {};  // A tutti::Call, which the kernel only copies to its log.
  uint64_t hash = 0;
  double timeout = 0;
  uint64_t factor = 0;
  Address in = 0;
  Address out = 0;
  uint64_t count = 0;
  Address mask = 0;  // tutti_options::active.
  uint32_t ranks = 1;
  uint32_t element_size = 1;
  int32_t spared_block = -1;  // The output block that a failure leaves alone.
  tutti_dtype dtype = TUTTI_UINT8;
  tutti_op op = TUTTI_SUM;
  FactorForm factor_form = FactorForm::none;
  bool many_in = false;  // The input has a block for each rank.
  bool many_out = false;
  bool is_uneven = false;
  bool is_pairwise = false;
};

// How a call is run. The tiles are dealt to the channels in turn.
struct Schedule {
  Geometry geometry;
  uint64_t tiles = 0;  // These four are those of a tutti::Tiling.
  uint64_t slice = 0;
  uint64_t tile_stride = 0;
  uint64_t block_stride = 0;
  Address scratch = 0;  // Each channel has as much as one of its queues.
  // For each block, room for `max_ports` ports, in case a group has too many for shared memory.
  Address ports = 0;
  uint32_t max_ports = 0;
  uint32_t partial_size = 1;
  int32_t divisor = 1;
  bool lends_output = false;
  bool lends_input = false;
  bool drains = false;  // Some link is proxied, or may lend.
};

// Bytes that lie in a launch's arguments if they fit, and else in pinned memory.
template <uint32_t Capacity>
struct Attachment {
  Address elsewhere = 0;
  uint32_t bytes = 0;
  alignas(8) char here[Capacity];
};

struct Launch {
  Address state = 0;
  Address control = 0;
  uint64_t ticket = 0;  // Counts the calls that are not captured, from 1. Else it is 0.
  // If not 0, the launch is *served*: it has no schedule, shows this number to the proxy, and
  // carries out the proxy's orders.
  uint32_t request = 0;
  bool has_handle = false;
  // A call is several launches if processes take turns on the GPU. All but the last then *yield*
  // where they would wait: they end, and the stream waits for Control::go.
  bool takes_turns = false;
  bool resumes = false;
  bool may_yield = false;
  Arguments arguments;
  Schedule schedule;
  Attachment<8 * sizeof(UnevenBlock)> blocks;
  Attachment<1536> program;
};
static_assert(sizeof(Launch) <= 4096, "the limit of a kernel's parameters before CUDA 12.1");

// How far a block has come. It runs its channels one after another.
struct Cursor {
  uint32_t order;  // The order that it belongs to, or 0.
  uint32_t channel;
  uint64_t iteration;
  uint32_t group;
};

// At the start of a rank's pool. Only the last block of a launch writes the first two parts.
struct State {
  struct alignas(pack_bytes) Calls {
    uint64_t count;
    uint64_t chain;  // A hash of all the calls.
    uint64_t latest_hash;
    uint32_t runs;  // Of equal calls.
    uint32_t orders;
  } calls;
  uint32_t failed;
  uint32_t has_yielded;

  uint32_t yields;
  uint32_t exits;     // The blocks of this launch that have ended, and how.
  uint32_t arrivals;  // The blocks that have carried out the current order.
  Cursor cursors[max_channels];
};

// What the proxy tells a served launch to do next.
struct Order {
  enum class Kind : uint8_t {
    run,
    clear,    // Fill the memory with zeros.
    succeed,  // End the call. The memory is the mask, or 0 if all ranks took part.
    fail,     // End it with its outputs poisoned. The memory is the mask.
  };

  Kind kind = Kind::run;
  uint64_t signature = 0;  // 0 for the kernel's own.
  Schedule schedule;
  Address memory = 0;  // For `run`, the program.
  uint64_t bytes = 0;
};

// A run of equal calls. No fence orders its words, so `check` shows whether they have all come.
struct LoggedRun {
  uint64_t first;
  uint64_t chain;
  uint64_t call[3];
  uint64_t check;  // The sum of the other words and of the run's number, modulo 2^16, from 1.
};
inline constexpr uint32_t logged_runs = 256;
inline constexpr int runs_shift = 48;

// A block that has waited for some time says so, and says so again and again.
struct alignas(32) BlockStatus {
  // With `ready`, the block has found that it could go on just as it gave up.
  enum Reason : uint8_t { none, ready, order, peer, other_call, other_count };

  uint64_t wait;  // From the top: a hash of its call and cursor (32 bits), the peer (24), and the
                  // reason (8).
  uint64_t beats;
  uint64_t sent_count;  // These two are for `other_count`.
  uint64_t expected_count;
};

struct Control {
  // The kernel writes these.
  // Counts the beginnings and ends of calls. The number of runs is above `runs_shift`.
  uint64_t progress;
  uint64_t succeeded;  // The last ticket that has ended well.
  uint64_t failed;     // The last that has ended badly. None ends well after such a one.
  uint64_t request;    // Launch::request, above the low half of the call's number.
  uint64_t timeout;    // That of the call that waits, as a double.
  uint32_t orders_done;
  uint32_t yields;
  BlockStatus blocks[max_channels];
  LoggedRun log[logged_runs];

  // The host writes these, and a kernel that yields clears `go`.
  alignas(64) uint32_t stop;  // The communicator has failed, or is gone.
  uint32_t go;
  uint32_t orders;
  uint32_t cancelled;  // The number of an order that is to end at its next wait.
  Order order;
};

// The kernel of a send or a receive streams its chunks through one queue. Chunk k lies in slot
// k % transfer_slots. A word holds the route's nonce plus k, so no word needs clearing first.
inline constexpr uint32_t transfer_slots = 16;
inline constexpr uint32_t max_transfer_blocks = 8;
inline constexpr uint32_t max_transfers = 128;  // In one launch.

struct TransferWords {
  uint64_t filled[transfer_slots];
  uint64_t emptied[transfer_slots];
};

struct Route {
  Address queue = 0;  // TransferWords, and then the slots.
  uint64_t nonce = 0;
  uint32_t slot_bytes = 0;
};

// One send or receive, in pinned memory.
struct TransferCell {
  enum Stage : uint32_t { unrouted, routed, refused };
  enum Outcome : uint32_t { running, done, given_up };

  Address data;
  uint64_t bytes;
  uint32_t sends;
  uint32_t stage;  // Written by the host, after `route`.
  Route route;
  uint32_t outcomes[max_transfer_blocks];  // Written by the kernel's blocks.
};

// The stream sets `reached` and waits for `go`, so the kernel starts only once it has work.
struct TransferGate {
  uint32_t reached;
  uint32_t go;
};

struct TransferLaunch {
  Address stop = 0;
  Address gate = 0;
  Address cells = 0;
  uint32_t count = 0;
};

// Tries a mapping of a peer's pool with real bytes. The kernel reads the peer's stamp, writes
// `value` to the peer and reads that back, and stores both words in pinned memory.
struct ProbeLaunch {
  Address stamp = 0;
  Address word = 0;
  uint64_t value = 0;
  Address answers = 0;
};

}  // namespace tutti::cuda
