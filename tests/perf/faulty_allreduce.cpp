// allreduce_perf with an injected fault: on the last rank, one bit of each result is flipped.
#include <tutti/tutti.h>

#include "perf/driver.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap chooses these names.
extern "C" decltype(tutti_allreduce) __real_tutti_allreduce;

extern "C" tutti_status __wrap_tutti_allreduce(tutti_comm* comm, const void* in, void* out,
                                               size_t count, tutti_dtype dtype, tutti_op op,
                                               const tutti_options* options, tutti_work** work) {
  // The host cannot flip a bit in GPU memory, so there the fault is to skip the last element.
  if (options != nullptr && options->memory == TUTTI_MEMORY_CUDA) {
    return __real_tutti_allreduce(comm, in, out, count - 1, dtype, op, options, work);
  }
  const tutti_status status =
      __real_tutti_allreduce(comm, in, out, count, dtype, op, options, work);
  // The driver combines its times and error counts in calls of one element, which stay correct.
  if (count > 1 && tutti_comm_rank(comm) == tutti_comm_size(comm) - 1) {
    static_cast<unsigned char*>(out)[count - 1] ^= 1;
  }
  return status;
}
// NOLINTEND(bugprone-reserved-identifier)

int main(int argc, char** argv) { return tutti::perf::run("allreduce", argc, argv); }
