/* A program of NCCL's, whose two ranks are processes. It declares what it calls, since the machine
 * need not have nccl.h. */
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
  char internal[128];
} ncclUniqueId;
enum { ncclSum = 0, ncclInt32 = 2 };

int ncclGetUniqueId(ncclUniqueId* id);
int ncclCommInitRank(void** comm, int size, ncclUniqueId id, int rank);
int ncclAllReduce(const void* in, void* out, size_t count, int type, int op, void* comm,
                  void* stream);
int ncclCommDestroy(void* comm);
const char* ncclGetLastError(void* comm);

static int fail(void) {
  fprintf(stderr, "%s\n", ncclGetLastError(NULL));
  return 1;
}

int main(void) {
  ncclUniqueId id;
  if (ncclGetUniqueId(&id)) return fail();
  const int rank = fork() == 0;
  void* comm = NULL;
  int sum = rank + 1, status = 0;
  if (ncclCommInitRank(&comm, 2, id, rank) ||
      ncclAllReduce(&sum, &sum, 1, ncclInt32, ncclSum, comm, NULL) || ncclCommDestroy(comm)) {
    return fail();
  }
  printf("rank %d: the sum is %d\n", rank, sum);
  return rank == 0 && (wait(&status) < 0 || status != 0);
}
