// Open MPI's ABI, as far as MLX loads it. A predefined handle is the address of an exported object.
#include <array>
#include <cstdio>

#include "compat/mpi/calls.hpp"

namespace tutti::mpi {
namespace {

using UserFunction = void(void* in, void* accumulator, int* count, const Datatype** type);

// Two elements, with `low` below `high`, and their sum, as bits.
struct Sample {
  Datatype type;
  uint64_t low, high, sum;
};

// An operator on a later type fails each earlier sample. Those of bfloat16 are NaNs in float16.
constexpr std::array<Sample, 3> samples{{
    {{TUTTI_COMPLEX64}, 0x404000003f800000, 0x3f80000040000000, 0x4080000040400000},  // 1+3i, 2+i
    {{TUTTI_BFLOAT16}, 0x7c20, 0x7c40, 0x7cb0},  // 1.25 and 1.5, times 2^121
    {{TUTTI_FLOAT16}, 0xc080, 0x3e00, 0xba00},   // -2.25, 1.5
}};

// MLX brings its own operators for the types that MPI lacks. They are slow, and round a sum at
// every step. So each is recognised by its results, and tutti's own takes its place. Null for any
// other.
const Op* recognise(UserFunction* function) {
  for (const Sample& sample : samples) {
    const auto apply = [&](uint64_t in, uint64_t accumulator) {
      int count = 1;
      const Datatype* type = &sample.type;
      function(&in, &accumulator, &count, &type);
      return accumulator;
    };
    const uint64_t result = apply(sample.low, sample.high);
    if (result != apply(sample.high, sample.low)) continue;
    if (result == sample.sum) return new Op{TUTTI_SUM, sample.type.dtype};
    if (result == sample.low) return new Op{TUTTI_MIN, sample.type.dtype};
    if (result == sample.high) return new Op{TUTTI_MAX, sample.type.dtype};
  }
  return nullptr;
}

std::atomic<int> rank_queries = 0;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// NOLINTBEGIN(readability-redundant-declaration): a constant is exported only with `extern`.
extern const Op ompi_mpi_op_sum{TUTTI_SUM}, ompi_mpi_op_min{TUTTI_MIN}, ompi_mpi_op_max{TUTTI_MAX};
extern const Datatype ompi_mpi_c_bool{TUTTI_BOOL}, ompi_mpi_c_complex{TUTTI_COMPLEX64};
extern const Datatype ompi_mpi_float{TUTTI_FLOAT32}, ompi_mpi_double{TUTTI_FLOAT64};
extern const Datatype ompi_mpi_int8_t{TUTTI_INT8}, ompi_mpi_uint8_t{TUTTI_UINT8};
extern const Datatype ompi_mpi_int16_t{TUTTI_INT16}, ompi_mpi_uint16_t{TUTTI_UINT16};
extern const Datatype ompi_mpi_int32_t{TUTTI_INT32}, ompi_mpi_uint32_t{TUTTI_UINT32};
extern const Datatype ompi_mpi_int64_t{TUTTI_INT64}, ompi_mpi_uint64_t{TUTTI_UINT64};
// NOLINTEND(readability-redundant-declaration)

// How often MPI_Comm_rank has been called, which shows tutti.mlx whether a group is this library's.
int tutti_mpi_rank_queries() { return rank_queries; }

// MLX refuses a library whose text lacks the words "Open MPI".
int MPI_Get_library_version(char* text, int* length) {
  constexpr size_t capacity = 256;
  *length = std::snprintf(text, capacity, "tutti %s, with a part of the ABI of Open MPI",
                          tutti_version());
  return success;
}

int MPI_Init(int* /*argc*/, char*** /*argv*/) { return init(); }
int MPI_Finalize() { return success; }  // See leave_at_exit.

int MPI_Comm_rank(const void* comm, int* rank) {
  ++rank_queries;
  return comm_rank(comm, rank);
}
int MPI_Comm_size(const void* comm, int* size) { return comm_size(comm, size); }
int MPI_Comm_free(const void** comm) { return comm_free(comm); }

// MLX would use a null handle as it does any other, so a negative color is not offered.
int MPI_Comm_split(const void* comm, int color, int key, const void** part) {
  if (color < 0)
    end_job(fmt::format("MPI_Comm_split: the color is {}, but must be 0 or more", color));
  *part = &comm_of(comm).split(color, key);
  return success;
}

int MPI_Allreduce(const void* in, void* out, int count, const Datatype* type, const Op* op,
                  const void* comm) {
  return allreduce(in, out, count, type, op, comm);
}

int MPI_Allgather(const void* in, int in_count, const Datatype* in_type, void* out, int out_count,
                  const Datatype* out_type, const void* comm) {
  return allgather(in, in_count, in_type, out, out_count, out_type, comm);
}

int MPI_Send(const void* in, int count, const Datatype* type, int peer, int tag, const void* comm) {
  const std::shared_lock guard = Comm::begin_call("MPI_Send");
  send("MPI_Send", {in, count, type, peer, tag, comm}, nullptr, nullptr);
  return success;
}

// The message must have exactly this count and datatype, so the status would say nothing.
int MPI_Recv(void* out, int count, const Datatype* type, int peer, int tag, const void* comm,
             void* /*status*/) {
  constexpr int any_tag = -1;
  const std::shared_lock guard = Comm::begin_call("MPI_Recv");
  receive("MPI_Recv", {out, count, type, peer, tag == any_tag ? 0 : tag, comm}, nullptr, nullptr);
  return success;
}

// MLX makes float16 and then bfloat16, each of two bytes. If that order ever changed, `op_of` would
// refuse their operators.
int MPI_Type_contiguous(int count, const Datatype* element, const Datatype** type) {
  static constexpr std::array<Datatype, 2> halves{{{TUTTI_FLOAT16}, {TUTTI_BFLOAT16}}};
  static std::atomic<size_t> made = 0;
  const size_t index = made++;
  if (count != 2 || element != &ompi_mpi_uint8_t || index >= halves.size())
    end_job("MPI_Type_contiguous: only MLX's float16 and bfloat16 are supported");
  *type = &halves[index];
  return success;
}
int MPI_Type_commit(const Datatype** /*type*/) { return success; }

int MPI_Op_create(UserFunction* function, int /*commutes*/, const Op** op) {
  *op = recognise(function);
  return success;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace tutti::mpi
