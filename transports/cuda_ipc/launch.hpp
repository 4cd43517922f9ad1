// What the host and the kernel agree on: the arguments of a launch, and the memory in which ranks
// signal each other. docs/internals/gpu.md explains the protocol.
//
// The ranks of one host form a circle, and are numbered within it. Each has an area of device
// memory that the others map: a State, then two halves of staging with a slot for each rank.
// Meetings cut a call into phases. In a phase a rank writes one half, and reads what its peers
// wrote into their other half before the last meeting.
#pragma once

#include <tutti/tutti.h>

#include <cstdint>

namespace tutti::cuda {

// As a kernel sees it. Host code must never follow one.
using Address = uint64_t;

inline constexpr int max_circle = 8;
inline constexpr int block_threads = 512;
inline constexpr uint32_t pack_bytes = 16;
inline constexpr uint64_t state_bytes = 4096;

// Slot r of a half is for rank r alone. The owner's own slot is for everybody.
enum Audience : uint8_t { one, all };

// What a rank tells one peer at a meeting.
struct Note {
  uint64_t signature;
  uint64_t count;   // In a call whose counts only the two ends know: the elements for this peer.
  Address lent[2];  // By Audience: where the peer finds the data, or 0 if it is in the slot.
};

// Written by one peer, which is at most one meeting ahead.
struct alignas(128) Inbox {
  Note notes[2];  // By the parity of the meeting.
  uint32_t meetings;
  uint32_t withdrawn;  // The peer has failed, and its buffers may have changed.
};

// The counters are here and not in a launch, so that a launch can be replayed.
struct State {
  Inbox inboxes[max_circle];
  alignas(16) Address lent[max_circle][2];  // From each peer's last note.
  uint32_t met[max_circle];
  uint32_t phase;
  uint32_t arrived;  // Blocks of this launch.
  uint32_t failed;
};
static_assert(sizeof(State) <= state_bytes);

enum class Verdict : uint32_t { met, aborted, withdrawn, other_count, other_call };

// A rank's words in pinned host memory. A ticket numbers a communicator's calls on the device.
struct alignas(64) Seat {
  // Written by its kernels.
  uint64_t reached;   // The ticket of the last signal.
  uint64_t finished;  // The ticket of the last call that has ended, well or badly.
  uint64_t staged;    // The last leg whose data is in host memory.
  uint64_t failed;    // The first ticket that failed, or 0. The next three come before it.
  uint64_t found_count;
  uint32_t culprit;
  Verdict verdict;
  // Written by its host.
  alignas(64) uint64_t delivered;  // The last leg whose result is in host memory.
  uint32_t aborted;
  // Written by the peers' kernels, if streams wait in place of kernels: copies of Inbox::meetings.
  alignas(64) uint32_t bells[max_circle];
};

// Copies one source, or combines several in the order S(0, n) of docs/reference/numbers.md.
struct Move {
  Address own = 0;  // This rank's source.
  Address to = 0;   // May be 0.
  uint32_t bytes = 0;
  uint8_t sources = 0;      // A mask of ranks.
  Audience audience = one;  // Which of a peer's slots is the source.
  int8_t slot = -1;         // Of this rank's staging, if that is a destination.
  bool combines = false;
  bool scales = false;  // This rank's source is multiplied by the factor.
  bool divides = false;
};

struct Meeting {
  uint8_t peers = 0;  // A mask of ranks.
  uint64_t sent[max_circle] = {};
  uint64_t expected[max_circle] = {};
  Address lent[max_circle][2] = {};
};

inline constexpr int max_moves = 2 * max_circle + 1;

// All blocks share the first `shared_moves`. The block that is last to finish them does the rest
// alone: it signals, awaits, makes the other moves, and reports. So one block at most ever spins,
// and nothing depends on how many are resident.
struct Launch {
  Address areas[max_circle] = {};
  Address seats = 0;  // The circle's, side by side.
  uint64_t half_bytes = 0;
  uint64_t slot_bytes = 0;
  uint8_t rank = 0;

  uint64_t ticket = 0;
  uint64_t signature = 0;
  tutti_dtype dtype = TUTTI_UINT8;
  tutti_op op = TUTTI_SUM;
  int32_t divisor = 1;
  double factor = 1;

  uint8_t shared_moves = 0;
  uint8_t all_moves = 0;
  bool signals = false;
  bool rings = false;  // The signal also goes to the peers' bells.
  bool awaits = false;
  bool doubts = false;  // The host may have let the stream go on without its data.
  Address report_to = 0;
  uint64_t report = 0;
  Meeting meeting;
  Move moves[max_moves];
};
static_assert(sizeof(Launch) <= 4096, "the limit of a kernel's parameters before CUDA 12.1");

}  // namespace tutti::cuda
