#include "calls.h"

#include <string.h>

#include "check.h"
#include "numbers.h"

/* The reductions come first. In a RING each rank sends to the next, and in an EXCHANGE to all. */
typedef enum {
  ALL_REDUCE,
  REDUCE,
  REDUCE_SCATTER,
  BROADCAST,
  ALL_GATHER,
  GATHER,
  SCATTER,
  ALL_TO_ALL,
  RING,
  EXCHANGE,
  KINDS
} Kind;

typedef struct {
  Kind kind;
  ncclDataType_t type;
  ncclRedOp_t op;
  int premultiplied;
  ncclScalarResidence_t residence;
  int in_place;
  int root;
  size_t count;
  int number;
  int run; /* Each run of a call has other inputs, and another scalar on the device. */
} Call;

/* Offsets in an arena, whose first element is the scalar. Guard bytes lie around the buffers. */
typedef struct {
  size_t block, in, out, end;
} Layout;

static Layout layout_of(const Call* call, int rank) {
  const size_t block = call->count * size_of(call->type), guard = 64;
  const size_t first = guard, second = first + RANKS * block + guard;
  Layout layout = {block, first, call->in_place ? first : second, second + RANKS * block + guard};
  if (!call->in_place) return layout;
  if (call->kind == ALL_GATHER || call->kind == GATHER) layout.in += rank * block;
  if (call->kind == REDUCE_SCATTER || call->kind == SCATTER) layout.out += rank * block;
  return layout;
}

static int input_blocks(const Call* call) {
  const Kind kind = call->kind;
  return kind == REDUCE_SCATTER || kind == SCATTER || kind == ALL_TO_ALL || kind == EXCHANGE ? RANKS
                                                                                             : 1;
}

static int output_blocks(const Call* call, int rank) {
  const Kind kind = call->kind;
  if ((kind == REDUCE || kind == GATHER) && rank != call->root) return 0;
  return kind == ALL_GATHER || kind == GATHER || kind == ALL_TO_ALL || kind == EXCHANGE ? RANKS : 1;
}

static uint64_t input(const Call* call, int rank, size_t index) {
  const uint64_t seed = ((uint64_t)call->number * 4 + call->run) * RANKS + rank;
  return seeded_element(call->type, call->op, seed << 32 | index);
}

static uint64_t scalar(const Call* call, int rank) {
  Call source = *call;
  if (call->residence == ncclScalarHostImmediate) source.run = 0;
  return input(&source, rank, UINT32_MAX);
}

static uint64_t reduction(const Call* call, size_t index) {
  uint64_t inputs[RANKS], scalars[RANKS];
  for (int rank = 0; rank < RANKS; ++rank) {
    inputs[rank] = input(call, rank, index);
    if (call->premultiplied) scalars[rank] = scalar(call, rank);
  }
  return reduce_elements(call->type, call->op, inputs, call->premultiplied ? scalars : NULL);
}

static uint64_t output(const Call* call, int rank, size_t index) {
  const size_t own = rank * call->count, within = index % call->count;
  const int block = (int)(index / call->count);
  switch (call->kind) {
    case ALL_REDUCE:
    case REDUCE:
      return reduction(call, index);
    case REDUCE_SCATTER:
      return reduction(call, own + index);
    case BROADCAST:
      return input(call, call->root, index);
    case ALL_GATHER:
    case GATHER:
      return input(call, block, within);
    case SCATTER:
      return input(call, call->root, own + index);
    case RING:
      return input(call, (rank + RANKS - 1) % RANKS, index);
    default:
      return input(call, block, own + within);
  }
}

/* Writes what the rank's arena holds before the call, or after it. Elements are little-endian. */
static void draw_arena(char* image, const Call* call, int rank, int after) {
  const Layout layout = layout_of(call, rank);
  const size_t size = size_of(call->type);
  uint64_t element = scalar(call, rank);
  memset(image, 0x5a, layout.end);
  memcpy(image, &element, size);
  for (size_t index = 0; index < input_blocks(call) * call->count; ++index) {
    element = input(call, rank, index);
    memcpy(image + layout.in + index * size, &element, size);
  }
  for (size_t index = 0; after && index < output_blocks(call, rank) * call->count; ++index) {
    element = output(call, rank, index);
    memcpy(image + layout.out + index * size, &element, size);
  }
}

static void send_and_receive(const Call* call, const Rank* me, const char* in, char* out) {
  const size_t block = layout_of(call, me->rank).block;
  const int is_ring = call->kind == RING;
  NCCL(ncclGroupStart());
  for (int step = 1; step <= (is_ring ? 1 : RANKS); ++step) {
    const int from = (me->rank + RANKS - step) % RANKS, to = (me->rank + step) % RANKS;
    NCCL(ncclRecv(out + (is_ring ? 0 : from * block), call->count, call->type, from, me->comm,
                  me->device.stream));
    NCCL(ncclSend(in + (is_ring ? 0 : to * block), call->count, call->type, to, me->comm,
                  me->device.stream));
  }
  NCCL(ncclGroupEnd());
}

static void post(const Call* call, const Rank* me) {
  const Layout layout = layout_of(call, me->rank);
  const ncclDataType_t type = call->type;
  const size_t count = call->count;
  const int root = call->root;
  ncclComm_t comm = me->comm;
  cudaStream_t stream = me->device.stream;
  char *in = me->arena + layout.in, *out = me->arena + layout.out;
  if (!call->in_place && me->rank != root) { /* A buffer that only the root uses may be null. */
    if (call->kind == REDUCE || call->kind == GATHER) out = NULL;
    if (call->kind == BROADCAST || call->kind == SCATTER) in = NULL;
  }

  ncclRedOp_t op = call->op;
  if (call->premultiplied) {
    static uint64_t immediate; /* The next rank overwrites it before the group ends. */
    immediate = scalar(call, me->rank);
    void* source = call->residence == ncclScalarDevice ? (void*)me->arena : &immediate;
    NCCL(ncclRedOpCreatePreMulSum(&op, source, type, call->residence, comm));
    immediate = 0;
  }
  switch (call->kind) {
    case ALL_REDUCE:
      NCCL(ncclAllReduce(in, out, count, type, op, comm, stream));
      break;
    case REDUCE:
      NCCL(ncclReduce(in, out, count, type, op, root, comm, stream));
      break;
    case REDUCE_SCATTER:
      NCCL(ncclReduceScatter(in, out, count, type, op, comm, stream));
      break;
    case BROADCAST:
      NCCL(call->in_place && me->rank != 1
               ? ncclBcast(out, count, type, root, comm, stream)
               : ncclBroadcast(in, out, count, type, root, comm, stream));
      break;
    case ALL_GATHER:
      NCCL(ncclAllGather(in, out, count, type, comm, stream));
      break;
    case GATHER:
      NCCL(ncclGather(in, out, count, type, root, comm, stream));
      break;
    case SCATTER:
      NCCL(ncclScatter(in, out, count, type, root, comm, stream));
      break;
    case ALL_TO_ALL:
      NCCL(ncclAlltoAll(in, out, count, type, comm, stream));
      break;
    default:
      send_and_receive(call, me, in, out);
  }
  if (call->premultiplied) NCCL(ncclRedOpDestroy(op, comm));
}

static void post_all(const Call* call, const Rank* ranks, int count) {
  if (count > 1) NCCL(ncclGroupStart());
  for (int index = 0; index < count; ++index) post(call, &ranks[index]);
  if (count > 1) NCCL(ncclGroupEnd());
}

static char expected[ARENA_BYTES], found[ARENA_BYTES];

static void fill(const Call* call, const Rank* me) {
  draw_arena(expected, call, me->rank, 0);
  upload(&me->device, me->arena, expected, layout_of(call, me->rank).end);
}

static void verify(const Call* call, const Rank* me) {
  const Layout layout = layout_of(call, me->rank);
  ncclResult_t state = ncclInProgress;
  download(&me->device, found, me->arena, layout.end);
  NCCL(ncclCommGetAsyncError(me->comm, &state));
  NCCL(state);
  draw_arena(expected, call, me->rank, 1);
  size_t same = 0;
  while (same < layout.end && found[same] == expected[same]) ++same;
  CHECK(
      same == layout.end,
      "rank %d, byte %zu, output at %zu: kind %d, type %d, op %d, premultiplied %d, residence %d, "
      "in place %d, root %d, count %zu, run %d",
      me->rank, same, layout.out, call->kind, call->type, call->op, call->premultiplied,
      call->residence, call->in_place, call->root, call->count, call->run);
}

/* Run 0 is a plain call, and runs 1 and 2 replay one capture. Every seventh call is replayed, which
 * reaches each kind, type and operator, and so is each premultiplied sum that is not in place. */
static void check_call(Call call, Rank* ranks, int count) {
  static const size_t counts[] = {1, 7, 333, 2051, 33};
  call.count = call.number % 23 == 0 ? 40001 : counts[call.number % 5];
  call.root = call.number % 11 % RANKS;
  const int replayed = call.number % 7 == 0 || (call.premultiplied && !call.in_place);
  for (call.run = 0; call.run < (has_driver() && replayed ? 3 : 1); ++call.run) {
    if (call.run == 1) {
      for (int index = 0; index < count; ++index) begin_capture(&ranks[index].device);
      post_all(&call, ranks, count);
      for (int index = 0; index < count; ++index) end_capture(&ranks[index].device);
    }
    for (int index = 0; index < count; ++index) fill(&call, &ranks[index]);
    if (call.run == 0) post_all(&call, ranks, count);
    for (int index = 0; call.run > 0 && index < count; ++index) launch_graph(&ranks[index].device);
    for (int index = 0; index < count; ++index) verify(&call, &ranks[index]);
  }
}

int check_all_calls(Rank* ranks, int count) {
  Call call = {0};
  for (call.kind = 0; call.kind < KINDS; ++call.kind) {
    /* After NCCL's operators comes a premultiplied sum for each residence of the scalar. */
    for (int op = 0; op < (call.kind <= REDUCE_SCATTER ? ncclNumOps + 2 : 1); ++op) {
      call.premultiplied = op >= ncclNumOps;
      call.op = call.premultiplied ? ncclSum : (ncclRedOp_t)op;
      call.residence = op == ncclNumOps ? ncclScalarDevice : ncclScalarHostImmediate;
      for (call.type = 0; call.type < ncclNumTypes; ++call.type) {
        for (call.in_place = 0; call.in_place <= (call.kind < ALL_TO_ALL); ++call.in_place) {
          check_call(call, ranks, count);
          ++call.number;
        }
      }
    }
  }
  return call.number;
}
