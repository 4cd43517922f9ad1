/* The C ABI of tutti, a collective communication runtime. docs/reference/c-api.md is the reference.
 *
 * Ranks are int, tags are uint64_t, and counts are in elements. Any thread may make any call,
 * except that destroying or releasing an object must race with no other use of it. */
#ifndef TUTTI_TUTTI_H
#define TUTTI_TUTTI_H

#include <stddef.h>
#include <stdint.h>

#define TUTTI_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
/* A C caller may pass any int as an enumeration, which C++ allows only with a fixed type. */
#define TUTTI_ENUM_BASE : int
#else
#define TUTTI_ENUM_BASE
#endif

/* NOLINTBEGIN(modernize-use-using, modernize-redundant-void-arg): this header is C. */

typedef enum tutti_status TUTTI_ENUM_BASE {
  TUTTI_OK = 0,
  TUTTI_INVALID_ARGUMENT = 1, /* the call was refused and never made */
  TUTTI_UNSUPPORTED = 2,      /* likewise */
  TUTTI_MISMATCH = 3,         /* ranks disagree about a call or a setting */
  TUTTI_PEER_LOST = 4,        /* a rank died, left or went silent */
  TUTTI_TIMEOUT = 5,          /* a live rank did not arrive */
  TUTTI_ABORTED = 6,
  TUTTI_SYSTEM_ERROR = 7,
} tutti_status;

typedef enum tutti_dtype TUTTI_ENUM_BASE {
  TUTTI_BOOL = 0,
  TUTTI_INT8 = 1,
  TUTTI_INT16 = 2,
  TUTTI_INT32 = 3,
  TUTTI_INT64 = 4,
  TUTTI_UINT8 = 5,
  TUTTI_UINT16 = 6,
  TUTTI_UINT32 = 7,
  TUTTI_UINT64 = 8,
  TUTTI_FLOAT16 = 9,
  TUTTI_FLOAT32 = 10,
  TUTTI_FLOAT64 = 11,
  TUTTI_BFLOAT16 = 12,
  TUTTI_FLOAT8_E4M3 = 13, /* the OCP formats, saturating */
  TUTTI_FLOAT8_E5M2 = 14,
  TUTTI_COMPLEX64 = 15,
  TUTTI_COMPLEX128 = 16,
} tutti_dtype;

typedef enum tutti_op TUTTI_ENUM_BASE {
  TUTTI_SUM = 0,
  TUTTI_PROD = 1,
  TUTTI_MIN = 2,
  TUTTI_MAX = 3,
  TUTTI_AVG = 4,
  TUTTI_BAND = 5,
  TUTTI_BOR = 6,
  TUTTI_BXOR = 7,
} tutti_op;

typedef enum tutti_memory TUTTI_ENUM_BASE {
  TUTTI_MEMORY_HOST = 0,
  TUTTI_MEMORY_CUDA = 1,
} tutti_memory;

typedef enum tutti_log_level TUTTI_ENUM_BASE {
  TUTTI_LOG_ERROR = 1,
  TUTTI_LOG_WARN = 2,
  TUTTI_LOG_INFO = 3,
  TUTTI_LOG_DEBUG = 4,
} tutti_log_level;

typedef struct tutti_config tutti_config;
typedef struct tutti_comm tutti_comm;
typedef struct tutti_work tutti_work;
typedef struct tutti_batch tutti_batch;

#define TUTTI_LABEL_MAX 255      /* bytes in a label, without the final zero */
#define TUTTI_TICKET_SIZE 1024   /* bytes that hold any ticket, with the final zero */
#define TUTTI_UNIQUE_ID_SIZE 128 /* the same for a unique id */
/* The flags of tutti_options. */
#define TUTTI_USE_FACTOR 1u
/* A send or receive on host memory times out only in tutti_work_wait or in destroy. */
#define TUTTI_TIMEOUT_FROM_WAIT 2u
/* A send or receive on CUDA memory waits for its peer in its kernel, as NCCL's do. */
#define TUTTI_WAIT_IN_KERNEL 4u

/* The options of one operation. Set struct_size to sizeof(tutti_options); zeros are defaults. */
typedef struct tutti_options {
  size_t struct_size;
  double timeout;      /* seconds or INFINITY, in place of the `timeout` setting */
  const char* label;   /* must agree between the ranks, and errors quote it; it is copied */
  tutti_batch* batch;  /* add the operation to this batch instead of starting it */
  void* stream;        /* the cudaStream_t, for CUDA memory */
  tutti_memory memory; /* where the buffers lie */
  uint32_t flags;
  double factor;   /* with TUTTI_USE_FACTOR, multiplies this rank's floats before a sum or mean */
  int32_t* active; /* CUDA memory, in which a collective writes 1 for each rank that took part */
  /* In place of `factor`: one element of the call's type, which may be an integer. The call copies
   * it from host memory, and reads it from CUDA memory in stream order. */
  const void* scalar;
  tutti_memory scalar_memory;
  uint32_t reserved; /* 0; it leaves no padding for a later field to lie in */
} tutti_options;

/* A key-value store of the caller's, through which ranks meet. Each key is written once. Values
 * that earlier inits have left in the store do no harm. */
typedef struct tutti_store {
  size_t struct_size;
  void* context;
  tutti_status (*set)(void* context, const char* key, const void* value, size_t size);
  /* Copies at most `capacity` bytes, and gives the value's whole size. For a key that is not there
   * yet it returns TUTTI_TIMEOUT, best at once: every rank may ask for such a key. */
  tutti_status (*get)(void* context, const char* key, void* value, size_t capacity, size_t* size);
} tutti_store;

/* Inside any of these three, a call that would block is refused with TUTTI_INVALID_ARGUMENT. */

/* Runs once, on any thread, with no lock held. It may post and release, but must not block.
 * After a failure, tutti_last_error_rank gives the blamed rank inside it. */
typedef void (*tutti_callback)(void* context, tutti_status status, const char* text);
/* Asked about every 100 ms by a sleeping caller. Non-zero ends the wait with TUTTI_ABORTED. */
typedef int (*tutti_interrupt_callback)(void* context);
typedef void (*tutti_log_callback)(void* context, tutti_log_level level, const char* text);

/* The library */

TUTTI_API const char* tutti_version(void);
/* The text of the last failure returned to this thread. */
TUTTI_API const char* tutti_last_error(void);
/* The rank that this failure blames: it was lost, was late, aborted or met the error. Or -1. */
TUTTI_API int tutti_last_error_rank(void);
/* 1 if the call was never started, because the communicator had failed before. */
TUTTI_API int tutti_last_error_is_earlier(void);
/* For a library built on this one, whose failures are then read through the three above. */
TUTTI_API tutti_status tutti_set_last_failure(const char* text, int rank, int is_earlier);
/* The same as tutti_set_last_failure(text, -1, 0). */
TUTTI_API tutti_status tutti_set_last_error(const char* text);
/* Sends the process's messages to `callback` instead of stderr; NULL restores stderr. */
TUTTI_API tutti_status tutti_set_log_callback(tutti_log_callback callback, void* context);
/* Part `index` of `count` items in `parts` parts: sizes differ by at most one, larger first. */
TUTTI_API tutti_status tutti_partition(size_t count, int parts, int index, size_t* begin,
                                       size_t* end);

/* Configs. Wherever a config is read, it may be NULL. */

TUTTI_API tutti_status tutti_config_create(tutti_config** config);
TUTTI_API tutti_status tutti_config_set(tutti_config* config, const char* key, const char* value);
/* As tutti_comm_setting, for the value that the config, a variable or the default would give. */
TUTTI_API tutti_status tutti_config_setting(const tutti_config* config, const char* key,
                                            char* value, size_t capacity);
/* The struct is copied. Its functions are called only inside tutti_comm_init, on that thread. */
TUTTI_API tutti_status tutti_config_set_store(tutti_config* config, const tutti_store* store);
TUTTI_API tutti_status tutti_config_set_interrupt(tutti_config* config,
                                                  tutti_interrupt_callback callback, void* context);
TUTTI_API tutti_status tutti_config_destroy(tutti_config* config);
/* Called in rank 0's process: opens a free port, and writes the value of the `ticket` setting for
 * one tutti_comm_init of all the ranks. */
TUTTI_API tutti_status tutti_ticket_create(const tutti_config* config, char* ticket,
                                           size_t capacity);

/* As a ticket, but short, and called in any process, which must live until the init has ended. */
TUTTI_API tutti_status tutti_unique_id_create(const tutti_config* config, char* id,
                                              size_t capacity);

/* Communicators */

TUTTI_API tutti_status tutti_comm_init(const tutti_config* config, tutti_comm** comm);
/* Threads as ranks: fills comms[0] to comms[size - 1]. */
TUTTI_API tutti_status tutti_comm_init_all(const tutti_config* config, int size,
                                           tutti_comm** comms);
/* Collective. Ranks of one color form a part, ordered by key; a negative color gives NULL. */
TUTTI_API tutti_status tutti_comm_split(tutti_comm* comm, int color, int key,
                                        const tutti_config* config, tutti_comm** part);
/* Called only by `ranks`, which form a part in that order. It sends messages with `tag`. */
TUTTI_API tutti_status tutti_comm_create_group(tutti_comm* comm, const int* ranks, int count,
                                               uint64_t tag, const tutti_config* config,
                                               tutti_comm** part);
/* Collective among the ranks that are left, also after a failure. They keep their order. */
TUTTI_API tutti_status tutti_comm_shrink(tutti_comm* comm, const tutti_config* config,
                                         tutti_comm** part);
/* Called only by `ranks`, which form a part in that order, also after a failure. It neither waits
 * for the other ranks nor disturbs them. */
TUTTI_API tutti_status tutti_comm_shrink_to(tutti_comm* comm, const int* ranks, int count,
                                            const tutti_config* config, tutti_comm** part);
/* Collective. Takes in the processes that wait to replace lost ranks, and writes 1 for each such
 * rank. A replacement's first call of it returns at once, with what the others were told. */
TUTTI_API tutti_status tutti_comm_admit(tutti_comm* comm, int32_t* admitted);
/* Writes a value of the `ticket` setting that leads a replacement to this rank. */
TUTTI_API tutti_status tutti_comm_ticket(tutti_comm* comm, char* ticket, size_t capacity);
TUTTI_API int tutti_comm_rank(const tutti_comm* comm);
TUTTI_API int tutti_comm_size(const tutti_comm* comm);
/* Writes a setting's value as text: "0" or "1" for a flag, and "" for one that is not set. */
TUTTI_API tutti_status tutti_comm_setting(tutti_comm* comm, const char* key, char* value,
                                          size_t capacity);
/* Writes 1 if all the ranks reach each other through shared memory. They get the same answer. */
TUTTI_API tutti_status tutti_comm_shares_memory(tutti_comm* comm, int* shares);
/* The communicator's failure, or TUTTI_OK. It waits for no operation, but just after a failure it
 * blocks until the peers have been told, for 5 s at most. */
TUTTI_API tutti_status tutti_comm_status(tutti_comm* comm);
/* Writes 1 for each rank that took part in the last collective. */
TUTTI_API tutti_status tutti_comm_active(tutti_comm* comm, int32_t* mask);
/* Fails the communicator on every rank, with TUTTI_ABORTED and `reason`. */
TUTTI_API tutti_status tutti_comm_abort(tutti_comm* comm, const char* reason);
/* Calls back when the communicator is aborted or fails, or at once if it has. */
TUTTI_API tutti_status tutti_comm_on_abort(tutti_comm* comm, tutti_callback callback,
                                           void* context);
/* Finishes posted work, waits for peers to take what was sent, and frees the communicator whatever
 * it returns, unless it is refused in a callback. It returns a failure that nobody has seen. */
TUTTI_API tutti_status tutti_comm_destroy(tutti_comm* comm);

/* Memory. These calls are local. */

/* Host memory that ranks on this host read where it lies. */
TUTTI_API tutti_status tutti_mem_alloc(size_t bytes, void** memory);
TUTTI_API tutti_status tutti_mem_free(void* memory);
/* A promise that a buffer stays mapped until it is deregistered. */
TUTTI_API tutti_status tutti_mem_register(void* memory, size_t bytes, tutti_memory kind);
TUTTI_API tutti_status tutti_mem_deregister(void* memory);

/* Work handles. Once the work is done, the first three return its status. */

/* Advances the work as far as it can without waiting for a peer. Just after a failure it blocks as
 * tutti_comm_status does. */

TUTTI_API tutti_status tutti_work_test(tutti_work* work, int* done);
TUTTI_API tutti_status tutti_work_wait(tutti_work* work);
/* After `seconds`, returns TUTTI_OK and not done, and leaves the work running. */
TUTTI_API tutti_status tutti_work_wait_for(tutti_work* work, double seconds, int* done);
/* Calls back when the work is done, or at once if it is. */
TUTTI_API tutti_status tutti_work_on_done(tutti_work* work, tutti_callback callback, void* context);
/* Once the work is done: 1 for each rank that took part in it. */
TUTTI_API tutti_status tutti_work_active(tutti_work* work, int32_t* mask);
/* Neither cancels nor waits. */
TUTTI_API tutti_status tutti_work_release(tutti_work* work);

/* Batches: several operations under one handle. An operation joins through options->batch, with
 * work == NULL. No operation of a batch may touch a buffer that another one writes. */

TUTTI_API tutti_status tutti_batch_create(tutti_comm* comm, tutti_batch** batch);
/* Starts the operations, and leaves the batch empty for the next ones. */
TUTTI_API tutti_status tutti_batch_post(tutti_batch* batch, tutti_work** work);
TUTTI_API tutti_status tutti_batch_destroy(tutti_batch* batch);

/* Operations. `options` may be NULL. With work == NULL a call blocks until it is done; otherwise it
 * returns at once, and the operation advances without any further call. */

TUTTI_API tutti_status tutti_allreduce(tutti_comm* comm, const void* in, void* out, size_t count,
                                       tutti_dtype dtype, tutti_op op, const tutti_options* options,
                                       tutti_work** work);
TUTTI_API tutti_status tutti_reduce(tutti_comm* comm, const void* in, void* out, size_t count,
                                    tutti_dtype dtype, tutti_op op, int root,
                                    const tutti_options* options, tutti_work** work);
TUTTI_API tutti_status tutti_broadcast(tutti_comm* comm, const void* in, void* out, size_t count,
                                       tutti_dtype dtype, int root, const tutti_options* options,
                                       tutti_work** work);
TUTTI_API tutti_status tutti_barrier(tutti_comm* comm, const tutti_options* options,
                                     tutti_work** work);

/* In these five, `count` is one rank's block. */

TUTTI_API tutti_status tutti_reduce_scatter(tutti_comm* comm, const void* in, void* out,
                                            size_t count, tutti_dtype dtype, tutti_op op,
                                            const tutti_options* options, tutti_work** work);
TUTTI_API tutti_status tutti_allgather(tutti_comm* comm, const void* in, void* out, size_t count,
                                       tutti_dtype dtype, const tutti_options* options,
                                       tutti_work** work);
TUTTI_API tutti_status tutti_alltoall(tutti_comm* comm, const void* in, void* out, size_t count,
                                      tutti_dtype dtype, const tutti_options* options,
                                      tutti_work** work);
TUTTI_API tutti_status tutti_gather(tutti_comm* comm, const void* in, void* out, size_t count,
                                    tutti_dtype dtype, int root, const tutti_options* options,
                                    tutti_work** work);
TUTTI_API tutti_status tutti_scatter(tutti_comm* comm, const void* in, void* out, size_t count,
                                     tutti_dtype dtype, int root, const tutti_options* options,
                                     tutti_work** work);

/* The uneven forms take a pointer and a count for each rank. The arrays are copied. Those of
 * gatherv and scatterv are read only on the root. */

TUTTI_API tutti_status tutti_reduce_scatterv(tutti_comm* comm, const void* const* ins,
                                             const size_t* in_counts, void* out, size_t out_count,
                                             tutti_dtype dtype, tutti_op op,
                                             const tutti_options* options, tutti_work** work);
TUTTI_API tutti_status tutti_allgatherv(tutti_comm* comm, const void* in, size_t in_count,
                                        void* const* outs, const size_t* out_counts,
                                        tutti_dtype dtype, const tutti_options* options,
                                        tutti_work** work);
TUTTI_API tutti_status tutti_alltoallv(tutti_comm* comm, const void* const* ins,
                                       const size_t* in_counts, void* const* outs,
                                       const size_t* out_counts, tutti_dtype dtype,
                                       const tutti_options* options, tutti_work** work);
TUTTI_API tutti_status tutti_gatherv(tutti_comm* comm, const void* in, size_t in_count,
                                     void* const* outs, const size_t* out_counts, tutti_dtype dtype,
                                     int root, const tutti_options* options, tutti_work** work);
TUTTI_API tutti_status tutti_scatterv(tutti_comm* comm, const void* const* ins,
                                      const size_t* in_counts, void* out, size_t out_count,
                                      tutti_dtype dtype, int root, const tutti_options* options,
                                      tutti_work** work);

/* Point-to-point. Messages with one tag between one pair keep their order. */

TUTTI_API tutti_status tutti_send(tutti_comm* comm, const void* in, size_t count, tutti_dtype dtype,
                                  int peer, uint64_t tag, const tutti_options* options,
                                  tutti_work** work);
TUTTI_API tutti_status tutti_recv(tutti_comm* comm, void* out, size_t count, tutti_dtype dtype,
                                  int peer, uint64_t tag, const tutti_options* options,
                                  tutti_work** work);
/* Waits for the next message from `peer` with `tag` that no receive has claimed, gives its count
 * and type, and leaves it there. */
TUTTI_API tutti_status tutti_probe(tutti_comm* comm, size_t* count, tutti_dtype* dtype, int peer,
                                   uint64_t tag, const tutti_options* options, tutti_work** work);

/* NOLINTEND(modernize-use-using, modernize-redundant-void-arg) */

#ifdef __cplusplus
}
#endif

#endif
