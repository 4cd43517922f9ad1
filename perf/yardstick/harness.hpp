// One timing loop for every library. An adapter supplies blocking collectives on Element;
// this file checks their results and times them.
//
// Each argument is a case of the form NAME:BYTES. Rank 0 prints "placed NAME BYTES MICROSECONDS
// GROWTH" for each, or "misplaced ..." if the cores never had the wanted placement (placement.hpp).
// BYTES is the size of the larger buffer, as in nccl-tests. GROWTH is the most that any rank's
// resident memory has grown since the program started, less its two buffers, in bytes.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "element.hpp"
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

inline Element* plain_memory(size_t count) {
  return static_cast<Element*>(
      std::aligned_alloc(4096, (count * sizeof(Element) / 4096 + 1) * 4096));
}

// getrusage would not do, since its peak includes the launcher's from before the exec.
inline double peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  double kibibytes = 0;
  for (std::string word; status >> word;)
    if (word == "VmHWM:") status >> kibibytes;
  return 1024 * kibibytes;
}

inline const double resident_bytes_at_start = peak_resident_bytes();

template <class Library>
float largest_of_all_ranks(Library& library, float value) {
  using Carrier = std::array<Element, is_bfloat16 ? 2 : 1>;
  auto mine = std::bit_cast<Carrier>(value);
  std::vector<Carrier> all(library.size);
  library.allgather(mine.data(), all.front().data(), mine.size());
  for (const Carrier& theirs : all) value = std::max(value, std::bit_cast<float>(theirs));
  return value;
}

template <class Library>
class Benchmark {
 public:
  Benchmark(Library& library, Kind kind, size_t bytes, Element* in, Element* out)
      : lib_(library), kind_(kind), in_(in), out_(out) {
    count_ = std::max<size_t>(bytes / sizeof(Element), 1);
    block_ = std::max<size_t>(count_ / lib_.size, 1);
    if (kind == Kind::allgather || kind == Kind::reduce_scatter || kind == Kind::alltoall)
      count_ = block_ * lib_.size;
  }

  bool gives_right_result(int salt) {
    fill(in_, pattern(lib_.rank, lib_.rank + 1, 0, salt));
    std::copy_n(in_, count_, out_);
    call(0);
    const size_t own_block = lib_.rank * block_;
    switch (kind_) {
      case Kind::allreduce:
      case Kind::allreduce_out:
        return matches(out_, count_, pattern(0, lib_.size, 0, salt));
      case Kind::reduce_scatter:
        return matches(out_, block_, pattern(0, lib_.size, own_block, salt));
      case Kind::broadcast:
        return matches(out_, count_, pattern(0, 1, 0, salt));
      case Kind::allgather:
      case Kind::alltoall:
        for (int rank = 0; rank < lib_.size; ++rank) {
          const size_t start = kind_ == Kind::alltoall ? own_block : 0;
          if (!matches(out_ + rank * block_, block_, pattern(rank, rank + 1, start, salt)))
            return false;
        }
        break;
      case Kind::barrier:
        break;
    }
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
  // Each rank's input repeats after a prime number of elements.
  static constexpr size_t period = 251;
  using Pattern = std::array<Element, period>;

  // One period of the sum of the inputs of ranks [first, end), from element `start` on. The inputs
  // are integers so small that any order of additions is exact: bfloat16 has all up to 256.
  Pattern pattern(int first, int end, size_t start, int salt) const {
    const size_t range = is_bfloat16 ? 256 / lib_.size + 1 : period;
    Pattern sums{};
    for (size_t i = 0; i < period; ++i) {
      size_t sum = 0;
      for (int rank = first; rank < end; ++rank)
        sum += ((start + i) * 7 + static_cast<size_t>(rank) * 13 + salt) % period % range;
      sums[i] = Element(static_cast<float>(sum));
    }
    return sums;
  }

  void fill(Element* data, const Pattern& pattern) const {
    for (size_t at = 0; at < count_; at += period)
      std::copy_n(pattern.data(), std::min(period, count_ - at), data + at);
  }

  static bool matches(const Element* data, size_t count, const Pattern& pattern) {
    for (size_t at = 0; at < count; at += period)
      if (std::memcmp(data + at, pattern.data(), std::min(period, count - at) * sizeof(Element)) !=
          0)
        return false;
    return true;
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
    const auto mark = Element(static_cast<float>(iteration & 255));
    for (size_t i = 0; i < inputs; i += 64 / sizeof(Element)) in_[i] = mark;
  }

  double batch(long calls) {
    lib_.barrier();
    const auto start = Clock::now();
    for (long iteration = 0; iteration < calls; ++iteration) {
      dirty_input(iteration);
      call(iteration);
    }
    const std::chrono::duration<float, std::micro> mine = Clock::now() - start;
    return largest_of_all_ranks(lib_, mine.count());
  }

  Library& lib_;
  Kind kind_;
  Element *in_, *out_;
  size_t count_, block_;
};

template <class Library>
int run(Library& library, int argc, char** argv) {
  std::vector<std::pair<std::string, size_t>> cases;
  size_t largest = library.size * sizeof(Element);
  for (int i = 1; i < argc; ++i) {
    const std::string argument = argv[i];
    const size_t colon = argument.find(':');
    cases.emplace_back(argument.substr(0, colon), std::stoull(argument.substr(colon + 1)));
    largest = std::max(largest, cases.back().second);
  }
  Element* in = library.allocate(largest / sizeof(Element));
  Element* out = library.allocate(largest / sizeof(Element));
  Placement placement(library.rank, library.size);
  double buffers_used = 0;
  for (const auto& [name, bytes] : cases) {
    if (!library.supports(kind_named(name))) continue;
    Benchmark<Library> benchmark(library, kind_named(name), bytes, in, out);
    const bool right_before = benchmark.gives_right_result(1);
    const auto [us, placed] = benchmark.microseconds(placement);
    if (!benchmark.gives_right_result(2) || !right_before) {
      std::printf("wrong %s %zu on rank %d\n", name.c_str(), bytes, library.rank);
      return 1;
    }
    buffers_used = std::max(buffers_used, 2 * static_cast<double>(bytes));
    const double own_growth = peak_resident_bytes() - resident_bytes_at_start - buffers_used;
    const float growth = largest_of_all_ranks(library, static_cast<float>(own_growth));
    if (library.rank == 0)
      std::printf("%s %s %zu %.4f %.0f\n", placed ? "placed" : "misplaced", name.c_str(), bytes, us,
                  growth);
    std::fflush(stdout);
  }
  library.barrier();
  return 0;
}

}  // namespace yardstick
