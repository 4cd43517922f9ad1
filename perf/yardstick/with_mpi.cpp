// The harness over any MPI library. YARDSTICK_OWN_MEMORY takes the buffers from MPI_Alloc_mem.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include "harness.hpp"

struct Mpi {
  int rank = 0, size = 0;
  bool supports(yardstick::Kind) { return true; }
  float* allocate(size_t count) {
    if (!std::getenv("YARDSTICK_OWN_MEMORY")) return yardstick::plain_memory(count);
    float* memory = nullptr;
    MPI_Alloc_mem(count * sizeof(float), MPI_INFO_NULL, static_cast<void*>(&memory));
    return memory;
  }
  void allreduce(const float* in, float* out, size_t n) {
    MPI_Allreduce(in == out ? MPI_IN_PLACE : in, out, n, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  void allgather(const float* in, float* out, size_t n) {
    MPI_Allgather(in, n, MPI_FLOAT, out, n, MPI_FLOAT, MPI_COMM_WORLD);
  }
  void reduce_scatter(const float* in, float* out, size_t n) {
    MPI_Reduce_scatter_block(in, out, n, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  void broadcast(float* data, size_t n, int root) {
    MPI_Bcast(data, n, MPI_FLOAT, root, MPI_COMM_WORLD);
  }
  void alltoall(const float* in, float* out, size_t n) {
    MPI_Alltoall(in, n, MPI_FLOAT, out, n, MPI_FLOAT, MPI_COMM_WORLD);
  }
  void barrier() { MPI_Barrier(MPI_COMM_WORLD); }
};

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  Mpi mpi;
  MPI_Comm_rank(MPI_COMM_WORLD, &mpi.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &mpi.size);
  if (yardstick::run(mpi, argc, argv) != 0) MPI_Abort(MPI_COMM_WORLD, 1);
  MPI_Finalize();
}
