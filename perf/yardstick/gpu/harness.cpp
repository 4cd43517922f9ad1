// One timing loop for allreduce on CUDA memory, with threads as ranks. Rank r uses device r modulo
// the number of devices.
//
// Usage: PROGRAM RANKS plain|graph BYTES...
// Prints "device NAME", and for each size "cell BYTES" and the microseconds of a call in each
// round. `graph` captures a run of calls and replays it, which leaves out the host's cost of a
// launch.
#include <algorithm>
#include <barrier>
#include <charconv>
#include <functional>
#include <string_view>
#include <thread>
#include <vector>

#include "library.hpp"

namespace yardstick {
namespace {

constexpr int rounds = 11;
constexpr size_t period = 251;

// Sums of these are exact in any order.
float value(int rank, size_t index, int salt) {
  return float((index * 7 + size_t(rank) * 13 + salt) % period);
}

CUdeviceptr address_of(const void* memory) { return reinterpret_cast<CUdeviceptr>(memory); }

class Runner {
 public:
  Runner(const Job& job, Library& library, std::barrier<>& together, int rank, size_t most)
      : job_(job), library_(library), together_(together), rank_(rank), own_(job.ranks[rank]) {
    check(cuCtxSetCurrent(own_.context));
    check(cuMemHostAlloc(reinterpret_cast<void**>(&host_), most * sizeof(float), 0));
    check(cuEventCreate(&begin_, CU_EVENT_DEFAULT));
    check(cuEventCreate(&end_, CU_EVENT_DEFAULT));
    together_.arrive_and_wait();
    library_.join(rank_);
    drain();
  }

  // The results are checked before the timing, and after it by the very batch that was timed.
  std::vector<double> measure(size_t count, bool in_graph) {
    library_.prepare(rank_, count);
    verify(count, 1, [&] { library_.allreduce(rank_, count); });
    const int calls = count > (1 << 20) ? 10 : 100;
    std::function<void()> batch = [&] {
      for (int call = 0; call < calls; ++call) library_.allreduce(rank_, count);
    };
    if (in_graph) batch = capture(batch);
    std::vector<double> microseconds(rounds);
    for (double& round : microseconds) round = time(batch) / calls;
    verify(count, 2, batch);
    return microseconds;
  }

 private:
  void drain() {
    check(cuStreamSynchronize(own_.stream));
    library_.check_status(rank_);
    together_.arrive_and_wait();
  }

  std::function<void()> capture(const std::function<void()>& batch) const {
    CUgraph graph = nullptr;
    CUgraphExec replay = nullptr;
    check(cuStreamBeginCapture(own_.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    batch();
    check(cuStreamEndCapture(own_.stream, &graph));
    check(cuGraphInstantiate(&replay, graph, 0));
    check(cuGraphUpload(replay, own_.stream));
    return [this, replay] { check(cuGraphLaunch(replay, own_.stream)); };
  }

  double time(const std::function<void()>& batch) {
    drain();
    batch();  // This one brings the ranks into step.
    check(cuEventRecord(begin_, own_.stream));
    batch();
    check(cuEventRecord(end_, own_.stream));
    drain();
    float milliseconds = 0;
    check(cuEventElapsedTime(&milliseconds, begin_, end_));
    return milliseconds * 1e3;
  }

  void verify(size_t count, int salt, const std::function<void()>& work) {
    std::array<float, period> input{}, expected{};
    for (size_t i = 0; i < period; ++i) {
      input[i] = value(rank_, i, salt);
      for (int peer = 0; peer < job_.size; ++peer) {
        if (library_.sums() || peer == rank_) expected[i] += value(peer, i, salt);
      }
    }
    for (size_t i = 0; i < count; ++i) host_[i] = input[i % period];
    check(cuMemcpyHtoDAsync(address_of(own_.in), host_, count * sizeof(float), own_.stream));
    drain();
    work();
    drain();
    check(cuMemcpyDtoHAsync(host_, address_of(own_.out), count * sizeof(float), own_.stream));
    drain();
    for (size_t i = 0; i < count; ++i) {
      if (host_[i] != expected[i % period]) fail("a wrong result");
    }
    together_.arrive_and_wait();
  }

  const Job& job_;
  Library& library_;
  std::barrier<>& together_;
  const int rank_;
  const Rank& own_;
  float* host_ = nullptr;
  CUevent begin_ = nullptr, end_ = nullptr;
};

Job make_job(int size, size_t most) {
  int devices = 0;
  std::array<char, 256> name{};
  check(cuInit(0));
  check(cuDeviceGetCount(&devices));
  Job job{.size = size, .ranks_on_gpu = (size + devices - 1) / devices};
  // Rank 0 comes last, so that the name and the count are its device's.
  for (int rank = size; rank-- > 0;) {
    Rank& its = job.ranks[rank];
    CUdevice device = 0;
    check(cuDeviceGet(&device, rank % devices));
    check(cuDeviceGetName(name.data(), name.size() - 1, device));
    check(cuDeviceGetAttribute(&job.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                               device));
    check(cuDevicePrimaryCtxRetain(&its.context, device));
    check(cuCtxSetCurrent(its.context));
    check(cuStreamCreate(&its.stream, CU_STREAM_NON_BLOCKING));
    for (float** buffer : {&its.in, &its.out}) {
      CUdeviceptr memory = 0;
      check(cuMemAlloc(&memory, most * sizeof(float)));
      *buffer = reinterpret_cast<float*>(memory);
    }
  }
  std::printf("device %d x %s\n", std::min(devices, size), name.data());
  return job;
}

// 0 if the text is anything but a number.
size_t number_in(std::string_view text) {
  size_t number = 0;
  return std::from_chars(text.begin(), text.end(), number).ptr == text.end() ? number : 0;
}

void print_cell(size_t count, const std::vector<double>& microseconds) {
  std::printf("cell %zu", count * sizeof(float));
  for (const double round : microseconds) std::printf(" %.3f", round);
  std::printf("\n");
  std::fflush(stdout);
}

[[noreturn]] void run(const std::vector<std::string_view>& words) {
  if (words.size() < 3 || (words[1] != "plain" && words[1] != "graph"))
    fail("the arguments are RANKS plain|graph BYTES...");
  const size_t size = number_in(words[0]);
  if (size != 2 && size != 4 && size != 8) fail("RANKS is 2, 4 or 8");
  std::vector<size_t> counts;
  for (size_t i = 2; i < words.size(); ++i) {
    const size_t bytes = number_in(words[i]);
    if (bytes == 0 || bytes % sizeof(float) != 0) fail("BYTES is a positive multiple of 4");
    counts.push_back(bytes / sizeof(float));
  }

  // Ranks that share a GPU spin for each other. So no launch may wait to load its kernel, and no
  // two streams may share a queue of the hardware's.
  setenv("CUDA_MODULE_LOADING", "EAGER", 0);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  const size_t most = std::ranges::max(counts);
  const Job job = make_job(int(size), most);
  const std::unique_ptr<Library> library = make_library(job);
  std::barrier together(job.size);
  std::vector<std::thread> threads;
  for (int rank = 0; rank < job.size; ++rank) {
    threads.emplace_back([&, rank] {
      Runner runner(job, *library, together, rank, most);
      for (const size_t count : counts) {
        const std::vector<double> microseconds = runner.measure(count, words[1] == "graph");
        if (rank == 0) print_cell(count, microseconds);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::_Exit(0);
}

}  // namespace
}  // namespace yardstick

int main(int argc, char** argv) { yardstick::run({argv + 1, argv + argc}); }
