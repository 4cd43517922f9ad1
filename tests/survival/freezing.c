/* A job for tutti-run --restart whose last rank stops for good, or leaves early:
 *
 *     freezing wait|finish|leave
 *
 * With `wait` the others stay until that rank is back. With `leave` it destroys its communicator,
 * and goes on working until the others have finished without it. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti/tutti.h>
#include <unistd.h>

static void check(tutti_status status) {
  if (status == TUTTI_OK) return;
  fprintf(stderr, "%s\n", tutti_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  tutti_comm* comm = NULL;
  check(tutti_comm_init(NULL, &comm));
  const int rank = tutti_comm_rank(comm), last = tutti_comm_size(comm) - 1;
  const char* rejoin = getenv("TUTTI_REJOIN");
  int32_t admitted[8] = {0};
  if (argc != 2 || last >= 8 || rejoin == NULL) return 2;

  if (strcmp(rejoin, "0") == 0) {
    check(tutti_barrier(comm, NULL, NULL));
    if (rank == last && strcmp(argv[1], "leave") == 0) {
      check(tutti_comm_destroy(comm));
      while (access("finished", F_OK) != 0) usleep(10000);
      sleep(1);
      puts("left, and finished");
      return 0;
    }
    if (rank == last) raise(SIGSTOP);
  }
  do {
    check(tutti_comm_admit(comm, admitted));
    usleep(10000);
  } while (strcmp(argv[1], "wait") == 0 && !admitted[last]);
  check(tutti_comm_destroy(comm));
  printf("rank %d finished\n", rank);
  return fopen("finished", "w") == NULL;
}
