// The GPU yardstick on tutti, with its default settings.
#include <tutti/tutti.h>

#include "library.hpp"

namespace yardstick {
namespace {

void require(tutti_status status) {
  if (status != TUTTI_OK) fail(tutti_last_error());
}

class Tutti final : public Library {
 public:
  explicit Tutti(const Job& job) : job_(job) {
    require(tutti_comm_init_all(nullptr, job.size, comms_.data()));
  }

  void allreduce(int rank, size_t count) override {
    const Rank& own = job_.ranks[rank];
    const tutti_options options{
        .struct_size = sizeof options, .stream = own.stream, .memory = TUTTI_MEMORY_CUDA};
    require(tutti_allreduce(comms_[rank], own.in, own.out, count, TUTTI_FLOAT32, TUTTI_SUM,
                            &options, nullptr));
  }

  void check_status(int rank) override { require(tutti_comm_status(comms_[rank])); }

 private:
  const Job& job_;
  std::array<tutti_comm*, max_ranks> comms_{};
};

}  // namespace

std::unique_ptr<Library> make_library(const Job& job) { return std::make_unique<Tutti>(job); }

}  // namespace yardstick
