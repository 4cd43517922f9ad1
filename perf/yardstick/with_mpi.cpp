// The harness over any MPI library. YARDSTICK_OWN_MEMORY takes the buffers from MPI_Alloc_mem.
// A bfloat16 sum is a user operator, or with YARDSTICK_OWN_TYPE the library's MPI_SUM on its own
// type.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include "harness.hpp"

using yardstick::Element;

#if !defined(YARDSTICK_MPI_BFLOAT16) && defined(MPIX_BFLOAT16)
#define YARDSTICK_MPI_BFLOAT16 MPIX_BFLOAT16
#endif

struct Mpi {
  int rank = 0, size = 0;
  MPI_Datatype type = MPI_FLOAT;
  MPI_Op sum = MPI_SUM;

  void use_bfloat16() {
#ifdef YARDSTICK_MPI_BFLOAT16
    if (std::getenv("YARDSTICK_OWN_TYPE")) {
      type = YARDSTICK_MPI_BFLOAT16;
      return;
    }
#endif
    type = MPI_UINT16_T;
    const auto add = [](void* from, void* to, int* count, MPI_Datatype*) {
      yardstick::sum_bfloat16(to, to, from, *count);
    };
    MPI_Op_create(add, /*commute=*/1, &sum);
  }

  bool supports(yardstick::Kind) { return true; }
  Element* allocate(size_t count) {
    if (!std::getenv("YARDSTICK_OWN_MEMORY")) return yardstick::plain_memory(count);
    Element* memory = nullptr;
    MPI_Alloc_mem(count * sizeof(Element), MPI_INFO_NULL, static_cast<void*>(&memory));
    return memory;
  }
  void allreduce(const Element* in, Element* out, size_t n) {
    MPI_Allreduce(in == out ? MPI_IN_PLACE : in, out, n, type, sum, MPI_COMM_WORLD);
  }
  void allgather(const Element* in, Element* out, size_t n) {
    MPI_Allgather(in, n, type, out, n, type, MPI_COMM_WORLD);
  }
  void reduce_scatter(const Element* in, Element* out, size_t n) {
    MPI_Reduce_scatter_block(in, out, n, type, sum, MPI_COMM_WORLD);
  }
  void broadcast(Element* data, size_t n, int root) {
    MPI_Bcast(data, n, type, root, MPI_COMM_WORLD);
  }
  void alltoall(const Element* in, Element* out, size_t n) {
    MPI_Alltoall(in, n, type, out, n, type, MPI_COMM_WORLD);
  }
  void barrier() { MPI_Barrier(MPI_COMM_WORLD); }
};

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  Mpi mpi;
  if (yardstick::is_bfloat16) mpi.use_bfloat16();
  MPI_Comm_rank(MPI_COMM_WORLD, &mpi.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &mpi.size);
  if (yardstick::run(mpi, argc, argv) != 0) MPI_Abort(MPI_COMM_WORLD, 1);
  MPI_Finalize();
}
