// One timing loop for every library. An adapter supplies blocking float32 collectives;
// this file checks their results and times them.
//
// Each argument is a case of the form NAME:BYTES. Rank 0 prints "placed NAME BYTES MICROSECONDS"
// for each, or "misplaced ..." if the cores never had the wanted placement (see placement.hpp).
// BYTES is the size of the larger buffer, as in nccl-tests.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "placement.hpp"

namespace yardstick {

enum class Kind {
  allreduce,
  allreduce_out,
  allgather,
  reduce_scatter,
  broadcast,
  alltoall,
  barrier
};

inline Kind kind_named(const std::string& name) {
  const char* names[] = {"allreduce", "allreduce_out", "allgather", "reduce_scatter",
                         "broadcast", "alltoall",      "barrier"};
  for (int i = 0; i < 7; ++i)
    if (name == names[i]) return static_cast<Kind>(i);
  std::fprintf(stderr, "unknown collective %s\n", name.c_str());
  std::exit(2);
}

inline float* plain_memory(size_t count) {
  return static_cast<float*>(std::aligned_alloc(4096, (count * sizeof(float) / 4096 + 1) * 4096));
}

template <class Library>
class Benchmark {
 public:
  Benchmark(Library& library, Kind kind, size_t bytes, float* in, float* out)
      : lib_(library), kind_(kind), in_(in), out_(out) {
    count_ = std::max<size_t>(bytes / sizeof(float), 1);
    block_ = std::max<size_t>(count_ / lib_.size, 1);
    if (kind == Kind::allgather || kind == Kind::reduce_scatter || kind == Kind::alltoall)
      count_ = block_ * lib_.size;
  }

  bool gives_right_result(int salt) {
    for (size_t i = 0; i < count_; ++i) in_[i] = out_[i] = value(lib_.rank, i, salt);
    call(0);
    const size_t results = kind_ == Kind::barrier          ? 0
                           : kind_ == Kind::reduce_scatter ? block_
                                                           : count_;
    for (size_t i = 0; i < results; ++i)
      if (out_[i] != expected(i, salt)) return false;
    return true;
  }

  // The median over batches of the slowest rank's time for one call, and whether the cores had
  // the wanted placement.
  std::pair<double, bool> microseconds(Placement& placement) {
    constexpr double batch_us = 15e3, budget_us = 1e6;
    long calls = 1;
    double us = batch(calls);
    while (us < batch_us) us = batch(calls *= us < batch_us / 8 ? 8 : 2);
    const size_t wanted = std::clamp(static_cast<int>(budget_us / us) | 1, 3, 7);
    const auto deadline = Clock::now() + std::chrono::seconds(4);
    std::vector<double> placed, all;
    while (placed.size() < wanted && all.size() < 2 * wanted) {
      const bool before = placement.is_wanted(deadline);
      all.push_back(batch(calls) / calls);
      if (placement.is_wanted() && before) placed.push_back(all.back());
    }
    std::vector<double>& times = placed.empty() ? all : placed;
    std::sort(times.begin(), times.end());
    return {times[times.size() / 2], !placed.empty()};
  }

 private:
  static float value(int rank, size_t i, int salt) {
    return static_cast<float>((i * 7 + rank * 13 + salt) % 251);
  }

  float expected(size_t i, int salt) const {
    if (kind_ == Kind::broadcast) return value(0, i, salt);
    if (kind_ == Kind::allgather) return value(i / block_, i % block_, salt);
    if (kind_ == Kind::alltoall) return value(i / block_, lib_.rank * block_ + i % block_, salt);
    const size_t at = kind_ == Kind::reduce_scatter ? lib_.rank * block_ + i : i;
    float sum = 0;
    for (int rank = 0; rank < lib_.size; ++rank) sum += value(rank, at, salt);
    return sum;
  }

  // The root of a broadcast rotates, so that calls cannot run ahead of each other.
  void call(long iteration) {
    switch (kind_) {
      case Kind::allreduce:
        return lib_.allreduce(out_, out_, count_);
      case Kind::allreduce_out:
        return lib_.allreduce(in_, out_, count_);
      case Kind::allgather:
        return lib_.allgather(in_, out_, block_);
      case Kind::reduce_scatter:
        return lib_.reduce_scatter(in_, out_, block_);
      case Kind::broadcast:
        return lib_.broadcast(out_, count_, iteration % lib_.size);
      case Kind::alltoall:
        return lib_.alltoall(in_, out_, block_);
      case Kind::barrier:
        return lib_.barrier();
    }
  }

  // A real caller has just written its input, so no other core holds a copy of it. One store in
  // each cache line has that effect. The calls that work in place rewrite their input themselves.
  void dirty_input(long iteration) {
    if (kind_ == Kind::allreduce || kind_ == Kind::broadcast || kind_ == Kind::barrier) return;
    const size_t inputs = kind_ == Kind::allgather ? block_ : count_;
    for (size_t i = 0; i < inputs; i += 16) in_[i] = static_cast<float>(iteration & 255);
  }

  double batch(long calls) {
    lib_.barrier();
    const auto start = Clock::now();
    for (long iteration = 0; iteration < calls; ++iteration) {
      dirty_input(iteration);
      call(iteration);
    }
    float mine = std::chrono::duration<float, std::micro>(Clock::now() - start).count();
    std::vector<float> all(lib_.size);
    lib_.allgather(&mine, all.data(), 1);
    return *std::max_element(all.begin(), all.end());
  }

  Library& lib_;
  Kind kind_;
  float *in_, *out_;
  size_t count_, block_;
};

template <class Library>
int run(Library& library, int argc, char** argv) {
  std::vector<std::pair<std::string, size_t>> cases;
  size_t largest = library.size * sizeof(float);
  for (int i = 1; i < argc; ++i) {
    const std::string argument = argv[i];
    const size_t colon = argument.find(':');
    cases.emplace_back(argument.substr(0, colon), std::stoull(argument.substr(colon + 1)));
    largest = std::max(largest, cases.back().second);
  }
  float* in = library.allocate(largest / sizeof(float));
  float* out = library.allocate(largest / sizeof(float));
  Placement placement(library.rank, library.size);
  for (const auto& [name, bytes] : cases) {
    if (!library.supports(kind_named(name))) continue;
    Benchmark<Library> benchmark(library, kind_named(name), bytes, in, out);
    const bool right_before = benchmark.gives_right_result(1);
    const auto [us, placed] = benchmark.microseconds(placement);
    if (!benchmark.gives_right_result(2) || !right_before) {
      std::printf("wrong %s %zu on rank %d\n", name.c_str(), bytes, library.rank);
      return 1;
    }
    if (library.rank == 0)
      std::printf("%s %s %zu %.4f\n", placed ? "placed" : "misplaced", name.c_str(), bytes, us);
    std::fflush(stdout);
  }
  library.barrier();
  return 0;
}

}  // namespace yardstick
