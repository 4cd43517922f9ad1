/* A user of libtutti_fused: each of two ranks gets one row of a sum of products. */
#include <stdio.h>
#include <tutti/fused.h>

int main(void) {
  const float a[2] = {3, 5}, b = 21;
  float row = 0;
  const tutti_matmul matmul = {.struct_size = sizeof matmul,
                               .m = 2,
                               .k = 1,
                               .n = 1,
                               .a = a,
                               .b = &b,
                               .out = &row,
                               .dtype = TUTTI_FLOAT32,
                               .out_dtype = TUTTI_FLOAT32};
  tutti_comm* comm = NULL;
  tutti_fused* fused = NULL;
  if (tutti_comm_init(NULL, &comm) != TUTTI_OK ||
      tutti_fused_create(comm, NULL, &fused) != TUTTI_OK ||
      tutti_matmul_reduce_scatter(fused, &matmul, NULL) != TUTTI_OK) {
    fprintf(stderr, "%s\n", tutti_last_error());
    return 1;
  }
  printf("rank %d has %g\n", tutti_comm_rank(comm), row);
  return tutti_fused_destroy(fused) != TUTTI_OK || tutti_comm_destroy(comm) != TUTTI_OK;
}
