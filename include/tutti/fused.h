/* A matrix product fused with the reduce-scatter that follows it. Link with -ltutti_fused -ltutti.
 * docs/guide/fused.md is the reference. Failures are read with tutti_last_error. */
#ifndef TUTTI_FUSED_H
#define TUTTI_FUSED_H

#include <tutti/tutti.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using): this header is C. */

typedef enum tutti_fused_mode TUTTI_ENUM_BASE {
  TUTTI_FUSED_AUTO = 0,
  TUTTI_FUSED_HOST = 1,   /* one tile travels while the next is computed */
  TUTTI_FUSED_DIRECT = 2, /* owners read the product where it lies; without shared memory, HOST */
} tutti_fused_mode;

typedef enum tutti_bias_place TUTTI_ENUM_BASE {
  TUTTI_BIAS_AFTER_SUM = 0,      /* added once, as a linear layer needs */
  TUTTI_BIAS_BEFORE_SCALING = 1, /* added to each rank's product */
} tutti_bias_place;

typedef struct tutti_fused tutti_fused;
typedef struct tutti_weights tutti_weights;

/* One call. Set struct_size to sizeof(tutti_matmul); zeros are defaults, except for the types.
 * Matrices are stored by rows. A leading dimension is the number of elements from the start of one
 * stored row to the next, and 0 stands for the row's length. */
typedef struct tutti_matmul {
  size_t struct_size;
  size_t m, k, n; /* each rank has its own k */
  const void* a;  /* m x k */
  size_t lda;
  const void* b; /* k x n, or n x k if b_transposed is set */
  size_t ldb;
  const tutti_weights* weights; /* in place of b */
  void* out;                    /* this rank's part of the m rows, by tutti_partition */
  size_t ldout;
  const void* bias;          /* n, or NULL */
  const float* row_scale;    /* m, or NULL; for int8 */
  const float* column_scale; /* n, or NULL; for int8 */
  tutti_dtype dtype;         /* of a and b: float32, float16, bfloat16 or int8 */
  tutti_dtype out_dtype;     /* float32, float16 or bfloat16 */
  tutti_dtype bias_dtype;    /* one of those three, or int32 */
  tutti_bias_place bias_place;
  tutti_fused_mode mode;
  int b_transposed;
  size_t tiles; /* into how many each rank's rows are cut */
} tutti_matmul;

/* Collective. Splits a communicator of its own from `comm`, with `config`, which may be NULL. The
 * result may outlive `comm`, and fails if `comm` fails or is aborted. */
TUTTI_API tutti_status tutti_fused_create(tutti_comm* comm, const tutti_config* config,
                                          tutti_fused** fused);
/* Its failure, as tutti_comm_status gives one. The failure of a call on CUDA memory shows here. */
TUTTI_API tutti_status tutti_fused_status(tutti_fused* fused);
/* Finishes the calls that are on streams, and frees it, as tutti_comm_destroy does. */
TUTTI_API tutti_status tutti_fused_destroy(tutti_fused* fused);

/* Local. Converts and packs a copy of b, for any number of calls. Of `matmul` it reads only k, n,
 * dtype, b, ldb and b_transposed, and of `options` only the memory and the stream. */
TUTTI_API tutti_status tutti_weights_create(const tutti_matmul* matmul,
                                            const tutti_options* options, tutti_weights** weights);
TUTTI_API tutti_status tutti_weights_destroy(tutti_weights* weights);

/* Collective. Gives this rank its rows of the sum of all ranks' a times b. It blocks until that is
 * done, or for CUDA memory until it is on the stream. `options` may be NULL. */
TUTTI_API tutti_status tutti_matmul_reduce_scatter(tutti_fused* fused, const tutti_matmul* matmul,
                                                   const tutti_options* options);

/* NOLINTEND(modernize-use-using) */

#ifdef __cplusplus
}
#endif

#endif
