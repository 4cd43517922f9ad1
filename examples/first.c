/* A first program: every rank brings a number, and every rank gets the sum.
 *
 *   cc first.c -ltutti -o first && tutti-run -n 2 ./first */
#include <stdio.h>
#include <stdlib.h>
#include <tutti/tutti.h>

static void check(tutti_status status) {
  if (status == TUTTI_OK) return;
  fprintf(stderr, "%s\n", tutti_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  tutti_comm* comm = NULL;
  check(tutti_comm_init(NULL, &comm)); /* the launcher says who we are and where to meet */
  const int rank = tutti_comm_rank(comm);

  const int32_t mine = rank + 1;
  int32_t sum = 0;
  check(tutti_allreduce(comm, &mine, &sum, 1, TUTTI_INT32, TUTTI_SUM, NULL, NULL));
  printf("rank %d of %d: the sum is %d\n", rank, tutti_comm_size(comm), sum);

  check(tutti_comm_destroy(comm));
  return EXIT_SUCCESS;
}
