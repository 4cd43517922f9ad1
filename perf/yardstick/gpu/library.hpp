// What the GPU yardstick's timing loop needs of a library. Each with_* file is one library, and is
// linked with harness.cpp into a program of its own.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <memory>

namespace yardstick {

inline constexpr int max_ranks = 8;

// Other ranks may be waiting in a kernel, so nothing is cleaned up.
[[noreturn]] inline void fail(const char* text) {
  std::fprintf(stderr, "failed: %s\n", text);
  std::fflush(stdout);
  std::_Exit(1);
}

inline void check(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  cuGetErrorString(result, &text);
  fail(text != nullptr ? text : "an unknown CUDA error");
}

struct Rank {
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  float *in = nullptr, *out = nullptr;
};

struct Job {
  int size = 0;
  int ranks_on_gpu = 0;  // On the one that has the most.
  int multiprocessors = 0;
  std::array<Rank, max_ranks> ranks{};
};

// A rank's methods are called on its own thread, with its context current. All ranks have returned
// from `join` and from `prepare` before any makes another call.
class Library {
 public:
  virtual ~Library() = default;
  virtual void join(int /*rank*/) {}
  // Comes before the first call of each size.
  virtual void prepare(int /*rank*/, size_t /*count*/) {}
  // Puts a sum of float32 from `in` to `out` on the rank's stream.
  virtual void allreduce(int rank, size_t count) = 0;
  // Comes after the stream has drained, and reports what the calls could not.
  virtual void check_status(int /*rank*/) {}
  // If not, a rank's output is its own input.
  [[nodiscard]] virtual bool sums() const { return true; }
};

// The job outlives the library.
std::unique_ptr<Library> make_library(const Job& job);

}  // namespace yardstick
