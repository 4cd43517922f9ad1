// The stand-in's own rules. The other GPU tests prove little if it forgives what CUDA does not.
#include <sys/mman.h>

#include <atomic>
#include <catch2/catch.hpp>
#include <cstdlib>
#include <thread>

#include "tests/cuda/on_gpu.hpp"
#include "transports/cuda_ipc/entry_points.hpp"
#include "transports/cuda_ipc/launch.hpp"

namespace tutti::testing::of_stand_in {
namespace {

using cuda::api;
using Count = std::atomic<int>;

void run_in_modes(const char* modes, const std::function<void(OnGpu&)>& body) {
  run({.size = 1, .init = false}, [&](Rank&) {
    if (!has_stand_in()) return;
    setenv("STAND_IN_MODES", modes, 1);
    OnGpu gpu(0, 1 << 20);
    body(gpu);
  });
}

void nap() { std::this_thread::sleep_for(std::chrono::milliseconds(10)); }
void nap_until(const std::function<bool()>& holds) {
  while (!holds()) nap();
}
void count_up(void* count) { ++*static_cast<Count*>(count); }

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

template <class T>
T& make_pinned() {
  void* memory = nullptr;
  RANK_CUDA(cuMemHostAlloc(&memory, sizeof(T), CU_MEMHOSTALLOC_DEVICEMAP));
  return *new (memory) T{};
}

CUevent make_event() {
  CUevent event = nullptr;
  RANK_CUDA(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  return event;
}

CUfunction load_kernel(const char* name) {
  static constexpr uint32_t fatbin = 0xba55ed50;
  static auto& modules = *new std::vector<CUmodule>;
  CUfunction kernel = nullptr;
  RANK_CUDA(cuModuleLoadData(&modules.emplace_back(), &fatbin));
  RANK_CUDA(cuModuleGetFunction(&kernel, modules.back(), name));
  if (api().cuFuncLoad != nullptr) RANK_CUDA(api().cuFuncLoad(kernel));
  return kernel;
}

void launch_kernel(CUfunction kernel, CUstream stream, auto argument, int blocks, int threads) {
  void* arguments[] = {&argument};
  RANK_CUDA(cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, nullptr));
}

void follow(CUstream follower, CUstream leader) {
  CUevent event = make_event();
  RANK_CUDA(cuEventRecord(event, leader));
  RANK_CUDA(cuStreamWaitEvent(follower, event, 0));
}

CUgraphExec instantiate(CUgraph graph) {
  CUgraphExec instance = nullptr;
  RANK_CUDA(cuGraphInstantiate(&instance, graph, 0));
  return instance;
}

CUgraphNode add_counter(CUgraph graph, Count& count) {
  const CUDA_HOST_NODE_PARAMS parameters{count_up, &count};
  CUgraphNode node = nullptr;
  RANK_CUDA(cuGraphAddHostNode(&node, graph, nullptr, 0, &parameters));
  return node;
}

// Returns a word of pooled memory on the current device, and gives its pool.
CUdeviceptr make_pooled(const OnGpu& gpu, int ordinal, CUmemoryPool& pool) {
  const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal}};
  CUdeviceptr word = 0;
  RANK_CUDA(cuMemPoolCreate(&pool, &properties));
  RANK_CUDA(cuMemAllocFromPoolAsync(&word, sizeof(uint64_t), pool, gpu.stream));
  RANK_CUDA(cuMemsetD32Async(word, 0, 2, gpu.stream));
  gpu.synchronize();
  return word;
}

constexpr CUmemAccessDesc access_of_first{{CU_MEM_LOCATION_TYPE_DEVICE, 0},
                                          CU_MEM_ACCESS_FLAGS_PROT_READWRITE};

TEST_CASE("the stand-in runs a graph's branches side by side, and joins them") {
  run_in_modes("", [](OnGpu& gpu) {
    CUstream side = gpu.new_stream();
    Count arrived = 0, joined = 0;
    const auto meet = [&] {
      ++arrived;
      nap_until([&] { return arrived >= 2 * (joined + 1); });
    };
    CUgraph graph = nullptr;
    RANK_CUDA(cuStreamBeginCapture(gpu.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    follow(side, gpu.stream);
    RANK_CUDA(stand_in::enqueue(gpu.stream, meet));
    RANK_CUDA(stand_in::enqueue(side, meet));
    follow(gpu.stream, side);
    RANK_CUDA(stand_in::enqueue(gpu.stream, [&] { RANK_CHECK(arrived == 2 * ++joined); }));
    RANK_CUDA(cuStreamEndCapture(gpu.stream, &graph));
    RANK_CHECK(arrived == 0);

    // Only the order of an instance's launches keeps these apart.
    CUgraphExec instance = instantiate(graph);
    for (CUstream stream : {gpu.stream, side, gpu.stream})
      RANK_CUDA(cuGraphLaunch(instance, stream));
    gpu.synchronize();
    RANK_CHECK(joined == 3);
  });
}

TEST_CASE("the stand-in binds a graph's events at its launch, and keeps its objects till the end") {
  run_in_modes("", [](OnGpu& gpu) {
    CUevent event = make_event();
    Count ran = 0, dropped = 0;
    CUgraph graph = nullptr;
    CUuserObject object = nullptr;
    RANK_CUDA(cuGraphCreate(&graph, 0));
    CUgraphNode wait = nullptr, record = nullptr, host = add_counter(graph, ran);
    RANK_CUDA(cuGraphAddEventWaitNode(&wait, graph, nullptr, 0, event));
    RANK_CUDA(cuGraphAddEventRecordNode(&record, graph, &host, 1, event));
    RANK_CHECK(api().cuGraphRemoveDependencies(graph, &wait, &host, 1) == CUDA_ERROR_INVALID_VALUE);
    RANK_CUDA(api().cuGraphAddDependencies(graph, &wait, &host, 1));
    RANK_CHECK(api().cuGraphAddDependencies(graph, &wait, &host, 1) == CUDA_ERROR_INVALID_VALUE);
    RANK_CUDA(
        cuUserObjectCreate(&object, &dropped, count_up, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    RANK_CUDA(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    CUgraphExec instance = instantiate(graph);

    CUstream side = gpu.new_stream();
    const Gate gate(side);
    RANK_CUDA(cuEventRecord(event, side));
    RANK_CUDA(cuGraphLaunch(instance, gpu.stream));
    RANK_CUDA(cuGraphDestroy(graph));
    RANK_CUDA(cuGraphExecDestroy(instance));
    nap();
    RANK_CHECK(ran == 0 && dropped == 0 && cuEventQuery(event) == CUDA_ERROR_NOT_READY);
    gate.open();
    RANK_CUDA(cuEventSynchronize(event));
    RANK_CHECK(ran == 1);
    nap_until([&] { return dropped == 1; });
  });
}

TEST_CASE("the stand-in ends a capture whose rules are broken") {
  run_in_modes("", [](OnGpu& gpu) {
    const auto ends = [&](CUresult end, const std::function<CUresult()>& act, CUresult result) {
      CUgraph graph = nullptr;
      RANK_CUDA(cuStreamBeginCapture(gpu.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
      return act() == result && cuStreamEndCapture(gpu.stream, &graph) == end;
    };
    const auto invalidates = [&](const std::function<CUresult()>& act, CUresult result) {
      return ends(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, act, result);
    };
    CUstream side = gpu.new_stream();
    CUevent event = make_event();
    unsigned flags = 0;
    const auto query_in = [&](CUstreamCaptureMode mode) {
      return [=] {
        CUresult result = CUDA_SUCCESS;
        std::jthread([&, own = mode]() mutable {
          RANK_CUDA(cuThreadExchangeStreamCaptureMode(&own));
          result = cuStreamQuery(side);
        }).join();
        return result;
      };
    };
    const auto fork = [&] {
      follow(side, gpu.stream);
      return stand_in::enqueue(side, [] {});
    };

    constexpr CUresult unsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    RANK_CHECK(invalidates([&] { return cuStreamGetFlags(gpu.stream, &flags); }, unsupported));
    RANK_CHECK(invalidates(query_in(CU_STREAM_CAPTURE_MODE_GLOBAL), unsupported));
    RANK_CHECK(ends(CUDA_SUCCESS, query_in(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), CUDA_SUCCESS));
    RANK_CHECK(ends(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, fork, CUDA_SUCCESS));
    RANK_CUDA(cuEventRecord(event, side));
    RANK_CHECK(invalidates([&] { return cuStreamWaitEvent(gpu.stream, event, 0); },
                           CUDA_ERROR_STREAM_CAPTURE_ISOLATION));
    RANK_CHECK(ends(
        CUDA_SUCCESS, [&] { return cuEventRecord(event, gpu.stream); }, CUDA_SUCCESS));
    RANK_CHECK(cuEventQuery(event) == CUDA_ERROR_CAPTURED_EVENT);
    RANK_CHECK(cuStreamWaitEvent(side, event, 0) == CUDA_ERROR_CAPTURED_EVENT);
  });
}

TEST_CASE("the stand-in starts a block only when a place is free") {
  run_in_modes("", [](OnGpu& gpu) {
    constexpr size_t places = stand_in::multiprocessors * stand_in::blocks_per_multiprocessor;
    constexpr size_t filling = places / cuda::max_transfer_blocks;
    // A transfer with no route spins until the stop.
    struct Words {
      uint32_t stop;
      cuda::TransferGate gate;
      std::array<cuda::TransferCell, filling + 1> cells;
    };
    auto& words = make_pinned<Words>();
    CUfunction kernel = load_kernel("tutti_transfers");
    for (size_t index = 0; index <= filling; ++index) {
      const cuda::TransferLaunch launch{address_of(&words.stop), address_of(&words.gate),
                                        address_of(&words.cells[index]), 1};
      launch_kernel(kernel, gpu.new_stream(), launch, cuda::max_transfer_blocks,
                    cuda::block_threads);
      nap_until([&] { return STAND_IN(launches)() == index + 1; });
      if (index == filling) break;
      nap_until([&] {
        return STAND_IN(long_spins)() == index + 1 &&
               STAND_IN(peak_resident_blocks)(0) == (index + 1) * cuda::max_transfer_blocks;
      });
    }
    nap();
    RANK_CHECK(STAND_IN(long_spins)() == filling);
    std::atomic_ref(words.stop) = 1;
    RANK_CUDA(cuCtxSynchronize());
    RANK_CHECK(STAND_IN(peak_resident_blocks)(0) == places);
    for (const cuda::TransferCell& cell : words.cells) {
      for (const uint32_t outcome : cell.outcomes) RANK_CHECK(outcome == cell.given_up);
    }
  });
}

TEST_CASE("the stand-in lets a device reach another's pool only as its modes say") {
  constexpr uint64_t value = 7;
  // `read_back` is empty if the probe is to fault.
  const auto try_mapping = [](const char* modes, bool grants, std::optional<uint64_t> read_back) {
    run_in_modes(modes, [&](OnGpu& gpu) {
      CUmemoryPool pool = nullptr;
      const OnGpu owner(1, 1 << 20);
      const CUdeviceptr word = make_pooled(owner, 1, pool);
      CUipcMemHandle handle{};
      RANK_CHECK(cuIpcGetMemHandle(&handle, word) == CUDA_ERROR_INVALID_VALUE);
      RANK_CUDA(cuCtxSetCurrent(gpu.context));
      cuCtxEnablePeerAccess(owner.context, 0);
      if (grants) {
        RANK_CHECK(cuMemPoolSetAccess(pool, &access_of_first, 1) ==
                   (read_back ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_UNSUPPORTED));
      }
      auto& answers = make_pinned<std::array<uint64_t, 2>>();
      launch_kernel(load_kernel("tutti_try_mapping"), gpu.stream,
                    cuda::ProbeLaunch{word, word, value, address_of(&answers)}, 1, 1);
      RANK_CHECK(cuStreamSynchronize(gpu.stream) ==
                 (read_back ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS));
      RANK_CHECK(answers[1] == read_back.value_or(0));
    });
  };
  try_mapping("", true, value);
  try_mapping("", false, std::nullopt);
  try_mapping("no_peer_access", true, std::nullopt);
  try_mapping("lost_writes", true, 0);
  try_mapping("wrong_reads,old_driver", true, ~uint64_t{0});
}

TEST_CASE("the stand-in's mode `waits` holds up all but pooled allocations") {
  run_in_modes("waits", [](OnGpu& gpu) {
    const OnGpu other(1, 1 << 20);
    RANK_CUDA(cuCtxSetCurrent(gpu.context));
    const Gate gate(gpu.new_stream());
    CUmemoryPool pool = nullptr;
    RANK_CUDA(cuMemFreeAsync(make_pooled(gpu, 0, pool), gpu.stream));
    gpu.synchronize();

    Count returned = 0;
    std::jthread allocator([&] {
      const OnGpu same(0, 1 << 20);
      ++returned;
    });
    std::jthread pinner([&] {
      RANK_CUDA(cuCtxSetCurrent(other.context));
      make_pinned<int>();
      ++returned;
    });
    nap();
    RANK_CHECK(returned == 0);
    gate.open();
  });
}

TEST_CASE("the stand-in can be an old driver, with late host functions and unordered RDMA") {
  for (const bool is_awkward : {false, true}) {
    run_in_modes(is_awkward ? "old_driver,late_host_nodes,unordered_rdma" : "", [&](OnGpu& gpu) {
      RANK_CHECK((api().cuFuncLoad == nullptr) == is_awkward);
      CUdevice device = 0;
      int ordering = 0;
      RANK_CUDA(cuCtxGetDevice(&device));
      RANK_CUDA(cuDeviceGetAttribute(&ordering, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING,
                                     device));
      RANK_CHECK((ordering == CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE) == is_awkward);

      Count ran = 0;
      const auto start = std::chrono::steady_clock::now();
      RANK_CUDA(cuLaunchHostFunc(gpu.stream, count_up, &ran));
      gpu.synchronize();
      const auto taken = std::chrono::steady_clock::now() - start;
      RANK_CHECK(ran == 1 && (!is_awkward || taken >= std::chrono::milliseconds(20)));
    });
  }
}

TEST_CASE("the stand-in's dma-buf begins with the allocation's first byte") {
  run_in_modes("", [](OnGpu& gpu) {
    constexpr auto type = CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    const CUdeviceptr start = address_of(gpu.pool.data());
    const size_t bytes = gpu.pool.size();
    int number = -1;
    RANK_CHECK(cuMemGetHandleForAddressRange(&number, start, 8, type, 0) ==
               CUDA_ERROR_INVALID_VALUE);
    RANK_CUDA(cuMemGetHandleForAddressRange(&number, start, bytes, type, 0));
    const Descriptor file(number, "cuMemGetHandleForAddressRange");
    RANK_CUDA(cuMemsetD32Async(start, 7, 1, gpu.stream));
    gpu.synchronize();
    const void* mapped = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.get(), 0);
    RANK_CHECK(mapped != MAP_FAILED && *static_cast<const uint32_t*>(mapped) == 7);
  });
}

}  // namespace
}  // namespace tutti::testing::of_stand_in
