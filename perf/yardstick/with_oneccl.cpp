// The harness over oneCCL. MPI only passes on the address of oneCCL's key-value store.
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <oneapi/ccl.hpp>

#include "harness.hpp"

using yardstick::Element;

struct OneCcl {
  static constexpr auto type =
      yardstick::is_bfloat16 ? ccl::datatype::bfloat16 : ccl::datatype::float32;
  int rank, size;
  ccl::communicator comm;
  bool supports(yardstick::Kind) { return true; }
  Element* allocate(size_t count) { return yardstick::plain_memory(count); }
  void allreduce(const Element* in, Element* out, size_t n) {
    ccl::allreduce(in, out, n, type, ccl::reduction::sum, comm).wait();
  }
  void allgather(const Element* in, Element* out, size_t n) {
    ccl::allgather(in, out, n, type, comm).wait();
  }
  void reduce_scatter(const Element* in, Element* out, size_t n) {
    ccl::reduce_scatter(in, out, n, type, ccl::reduction::sum, comm).wait();
  }
  void broadcast(Element* data, size_t n, int root) {
    ccl::broadcast(data, n, type, root, comm).wait();
  }
  void alltoall(const Element* in, Element* out, size_t n) {
    ccl::alltoall(in, out, n, type, comm).wait();
  }
  void barrier() { ccl::barrier(comm).wait(); }
};

int main(int argc, char** argv) {
  ccl::init();  // It sets variables that MPI_Init reads.
  MPI_Init(&argc, &argv);
  std::atexit([] { MPI_Finalize(); });
  int rank = 0, size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);

  ccl::shared_ptr_class<ccl::kvs> store;
  ccl::kvs::address_type address{};
  if (rank == 0) {
    store = ccl::create_main_kvs();
    address = store->get_address();
  }
  MPI_Bcast(address.data(), address.size(), MPI_BYTE, 0, MPI_COMM_WORLD);
  if (rank != 0) store = ccl::create_kvs(address);

  OneCcl library{rank, size, ccl::create_communicator(size, rank, store)};
  if (yardstick::run(library, argc, argv) != 0) MPI_Abort(MPI_COMM_WORLD, 1);
}
