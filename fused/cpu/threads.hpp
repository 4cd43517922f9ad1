// The OpenMP threads on which oneDNN multiplies, and the loops around it run.
#pragma once

#include <tutti/tutti.hpp>

// From <omp.h>, which each compiler keeps where only it can find it.
extern "C" int omp_get_max_threads();
extern "C" void omp_set_num_threads(int threads);

namespace tutti::fused {

// This thread's CPUs, divided by the ranks that may run on any of them. All ranks must call this.
// OpenMP's threads spin while they wait, so more threads make a product many times slower.
int cpus_per_rank(const Comm& comm);

// Limits the calling thread's OpenMP threads until the end of the scope.
class ThreadLimit {
 public:
  explicit ThreadLimit(int most) { omp_set_num_threads(std::min(most, callers_)); }
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;
  ~ThreadLimit() { omp_set_num_threads(callers_); }

 private:
  int callers_ = omp_get_max_threads();
};

// Calls `visit` with the index of each line.
template <class Visit>
void for_lines(size_t count, size_t length, const Visit& visit) {
  constexpr size_t elements_worth_waking_threads = 1 << 16;
  if (count * length < elements_worth_waking_threads) {
    for (size_t line = 0; line < count; ++line) visit(line);
    return;
  }
#pragma omp parallel for
  for (size_t line = 0; line < count; ++line) visit(line);
}

}  // namespace tutti::fused
