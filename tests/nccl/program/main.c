/* A program for NCCL, which knows nothing of tutti. It is built against NVIDIA's header and
 * library, and fails if that library is the one that runs.
 *
 * Usage: nccl_program host|cuda ARRANGEMENT
 *
 *   parent  three processes, whose id comes from their parent, which is no rank
 *   rank    three processes, whose id comes from rank 2; their buffers are registered
 *   all     one thread, with ncclCommInitAll
 *   group   one thread, with ncclCommInitRank in a group; its buffers are registered
 */
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "calls.h"
#include "check.h"
#include "numbers.h"

static void check_queries(const Rank* me) {
  int rank = -1, size = -1, ordinal = -1;
  NCCL(ncclCommUserRank(me->comm, &rank));
  NCCL(ncclCommCount(me->comm, &size));
  NCCL(ncclCommCuDevice(me->comm, &ordinal));
  CHECK(rank == me->rank && size == RANKS, "rank %d of %d", rank, size);
  CHECK(!has_driver() || ordinal == me->device.ordinal, "rank %d on device %d", rank, ordinal);
}

static void drive(Rank* ranks, int count, int registered) {
  void* handles[RANKS] = {NULL};
  for (int index = 0; index < count; ++index) {
    Rank* me = &ranks[index];
    check_queries(me);
    select_device(&me->device);
    if (registered) {
      NCCL(ncclMemAlloc((void**)&me->arena, ARENA_BYTES));
      NCCL(ncclCommRegister(me->comm, me->arena, ARENA_BYTES, &handles[index]));
    } else {
      me->arena = allocate(&me->device, ARENA_BYTES);
    }
  }
  printf("%d calls gave the right results\n", check_all_calls(ranks, count));
  check_which_library_is_mapped();
  for (int index = 0; index < count; ++index) {
    if (registered) NCCL(ncclCommDeregister(ranks[index].comm, handles[index]));
    NCCL(ncclCommDestroy(ranks[index].comm));
    if (registered) NCCL(ncclMemFree(ranks[index].arena));
  }
}

static void run_in_one_thread(int in_group) {
  Rank ranks[RANKS];
  ncclComm_t comms[RANKS];
  int ordinals[RANKS];
  for (int rank = 0; rank < RANKS; ++rank) {
    ranks[rank] = (Rank){.rank = rank, .device = open_device(RANKS - rank)};
    ordinals[rank] = ranks[rank].device.ordinal;
  }
  if (in_group) {
    ncclUniqueId id;
    NCCL(ncclGetUniqueId(&id));
    NCCL(ncclGroupStart());
    for (int rank = 0; rank < RANKS; ++rank) {
      select_device(&ranks[rank].device);
      NCCL(ncclCommInitRank(&comms[rank], RANKS, id, rank));
    }
    NCCL(ncclGroupEnd());
  } else {
    NCCL(ncclCommInitAll(comms, RANKS, has_driver() ? ordinals : NULL));
  }
  for (int rank = 0; rank < RANKS; ++rank) ranks[rank].comm = comms[rank];
  drive(ranks, RANKS, in_group);
}

/* Rank 2 writes the id to the pipe once for each other rank. */
static void pass_id(ncclUniqueId* id, int rank, const int pipe_ends[2]) {
  if (rank != 2) {
    CHECK(read(pipe_ends[0], id, sizeof *id) == sizeof *id, "no id came");
    return;
  }
  NCCL(ncclGetUniqueId(id));
  for (int copy = 1; copy < RANKS; ++copy) {
    CHECK(write(pipe_ends[1], id, sizeof *id) == sizeof *id, "the pipe failed");
  }
}

static void run_in_processes(int id_from_rank) {
  ncclUniqueId id;
  int pipe_ends[2];
  CHECK(pipe(pipe_ends) == 0, "no pipe");
  if (!id_from_rank) NCCL(ncclGetUniqueId(&id));
  for (int rank = 0; rank < RANKS; ++rank) {
    const pid_t child = fork();
    CHECK(child >= 0, "no fork");
    if (child > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    Rank me = {.rank = rank, .device = open_device(rank)};
    if (id_from_rank) pass_id(&id, rank, pipe_ends);
    NCCL(ncclCommInitRank(&me.comm, RANKS, id, rank));
    drive(&me, 1, id_from_rank);
    exit(EXIT_SUCCESS);
  }
  for (int status = 0; wait(&status) > 0;) CHECK(status == 0, "a rank's status is %#x", status);
}

int main(int argc, char** argv) {
  CHECK(argc == 3, "usage: %s host|cuda parent|rank|all|group", argv[0]);
  check_which_library_is_mapped();
  if (strcmp(argv[1], "cuda") == 0) load_driver();
  const int by_rank = strcmp(argv[2], "rank") == 0, in_group = strcmp(argv[2], "group") == 0;
  if (by_rank || strcmp(argv[2], "parent") == 0) {
    run_in_processes(by_rank);
  } else {
    CHECK(in_group || strcmp(argv[2], "all") == 0, "%s is no arrangement", argv[2]);
    run_in_one_thread(in_group);
  }
  return EXIT_SUCCESS;
}
