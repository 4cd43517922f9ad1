// No collective: each rank copies its buffer, which is the least traffic that an allreduce can
// have.
#include "library.hpp"

namespace yardstick {
namespace {

class Copy final : public Library {
 public:
  explicit Copy(const Job& job) : job_(job) {}

  void allreduce(int rank, size_t count) override {
    const Rank& own = job_.ranks[rank];
    check(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(own.out),
                        reinterpret_cast<CUdeviceptr>(own.in), count * sizeof(float), own.stream));
  }

  [[nodiscard]] bool sums() const override { return false; }

 private:
  const Job& job_;
};

}  // namespace

std::unique_ptr<Library> make_library(const Job& job) { return std::make_unique<Copy>(job); }

}  // namespace yardstick
