// Streams, each with a thread, and their operations on memory and on the host.
#include <algorithm>
#include <cfenv>
#include <cstring>
#include <thread>
#include <utility>

#include "tests/cuda/stand_in/state.hpp"

namespace tutti::stand_in {
namespace {

// With this much work pending, the caller blocks. The real driver's limit is about a thousand.
constexpr uint64_t queue_depth = 256;

thread_local CUcontext running = nullptr;

struct StreamPosition {
  CUstream stream;
  uint64_t enqueued;
};

void run_stream(CUstream stream) {
  std::fesetenv(FE_DFL_ENV);
  std::unique_lock lock(stream->mutex);
  while (true) {
    stream->changed.wait(lock, [&] { return !stream->queue.empty() || stream->destroyed; });
    if (stream->queue.empty()) return;
    std::function<void()> task = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    ++stream->done;
    stream->changed.notify_all();
  }
}

StreamPosition end_of(CUstream stream) {
  const std::lock_guard lock(stream->mutex);
  return {stream, stream->enqueued};
}

void await(const StreamPosition& position) {
  CUstream_st& stream = *position.stream;
  std::unique_lock lock(stream.mutex);
  stream.changed.wait(lock, [&] { return stream.done >= position.enqueued; });
}

std::vector<CUstream> streams_of(const CUctx_st& context) {
  const std::lock_guard lock(state().mutex);
  std::vector<CUstream> streams = state().streams;
  std::erase_if(streams, [&](CUstream stream) { return stream->context != &context; });
  return streams;
}

// Yields the CPU, for longer as `pauses` grows. Throws the context's sticky error, if any.
void pause_work(uint64_t pauses) {
  check_sticky_error(running_context());
  if (pauses < 16) return std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::microseconds(std::min<uint64_t>(pauses, 200)));
}

CUstream_st& uncaptured_stream(CUstream handle) {
  CUstream_st& stream = stream_for(handle);
  refuse_capture(stream);
  return stream;
}

// Stream memory operations take a word of device or pinned memory.
std::atomic_ref<uint32_t> word_at(CUdeviceptr address) {
  return std::atomic_ref(*reinterpret_cast<uint32_t*>(translate(address, sizeof(uint32_t))));
}

void check_word(CUdeviceptr address) {
  require(address % sizeof(uint32_t) == 0 && allocation_at(address), CUDA_ERROR_INVALID_VALUE);
}

void check_range(CUdeviceptr address, size_t bytes) {
  const std::shared_ptr<Allocation> allocation = allocation_at(address);
  require(allocation && allocation->holds(address, bytes), CUDA_ERROR_INVALID_VALUE);
}

}  // namespace

void run_on(CUctx_st& context, const std::function<void()>& work) {
  CUcontext outer = std::exchange(running, &context);
  try {
    if (context.sticky_error == CUDA_SUCCESS) work();
  } catch (const DriverError& error) {
    context.sticky_error = error.result;
  }
  running = outer;
}

// Host functions run one at a time, as <cuda.h> allows.
std::function<void()> host_work(CUhostFn function, void* argument) {
  return [=] {
    static std::mutex& turn = *new std::mutex;
    if (modes().late_host_nodes) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    const std::lock_guard lock(turn);
    run_callback(function, argument);
  };
}

CUctx_st& running_context() {
  if (running == nullptr) undefined_behaviour("host code accesses device memory");
  return *running;
}

CUstream make_stream(CUcontext context, bool blocking) {
  const std::lock_guard lock(state().mutex);
  return state().streams.emplace_back(
      new CUstream_st{context, state().streams.size() + 1, blocking});
}

CUstream_st& stream_for(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) return *current().legacy;
  if (handle == CU_STREAM_PER_THREAD) {
    thread_local std::array<CUstream, devices> own{};
    CUstream& stream = own[current().device];
    return *(stream = stream != nullptr ? stream : make_stream(&current(), true));
  }
  const std::lock_guard lock(state().mutex);
  if (std::ranges::count(state().streams, handle) == 0 || handle->destroyed) {
    undefined_behaviour("a stream is used that does not exist");
  }
  return *handle;
}

CUstream_st& current_stream(CUstream handle) {
  CUstream_st& stream = stream_for(handle);
  require(&current() == stream.context, CUDA_ERROR_INVALID_HANDLE);
  return stream;
}

void push(CUstream_st& stream, std::function<void()> task) {
  const CUctx_st& context = *stream.context;
  std::vector<StreamPosition> before;
  for (CUstream other : stream.blocking ? streams_of(context) : std::vector<CUstream>()) {
    const bool is_tied = (&stream == context.legacy) != (other == context.legacy);
    if (other->blocking && is_tied) before.push_back(end_of(other));
  }
  std::unique_lock lock(stream.mutex);
  if (!std::exchange(stream.has_thread, true)) std::thread(run_stream, &stream).detach();
  stream.changed.wait(lock, [&] { return stream.enqueued - stream.done < queue_depth; });
  stream.queue.emplace_back([before = std::move(before), task = std::move(task)] {
    std::ranges::for_each(before, await);
    task();
  });
  ++stream.enqueued;
  stream.changed.notify_all();
}

void submit(CUstream handle, std::function<void()> work) {
  CUstream_st& stream = current_stream(handle);
  if (capture_work(stream, work)) return;
  push(stream, [context = stream.context, work = std::move(work)] { run_on(*context, work); });
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
  return call("enqueue", [&] { submit(stream, std::move(work)); });
}

void synchronize(CUctx_st& context) {
  for (CUstream stream : streams_of(context)) await(end_of(stream));
}

void may_wait_for(CUctx_st& context) {
  if (modes().waits) synchronize(context);
}

}  // namespace tutti::stand_in

using namespace tutti::stand_in;

CUresult cuStreamCreate(CUstream* phStream, unsigned Flags) {
  return call("cuStreamCreate", [&] {
    require(Flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE);
    *phStream = make_stream(&current(), Flags == CU_STREAM_DEFAULT);
  });
}

CUresult cuStreamDestroy(CUstream hStream) {
  return call("cuStreamDestroy", [&] {
    CUstream_st& stream = stream_for(hStream);
    const std::lock_guard lock(stream.mutex);
    stream.destroyed = true;
    stream.changed.notify_all();
  });
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext* pctx) {
  return call("cuStreamGetCtx", [&] { *pctx = stream_for(hStream).context; });
}

CUresult cuStreamGetId(CUstream hStream, unsigned long long* streamId) {
  return call("cuStreamGetId", [&] { *streamId = uncaptured_stream(hStream).id; });
}

CUresult cuStreamGetFlags(CUstream hStream, unsigned* flags) {
  return call("cuStreamGetFlags", [&] {
    *flags = uncaptured_stream(hStream).blocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING;
  });
}

CUresult cuStreamQuery(CUstream hStream) {
  return call("cuStreamQuery", [&] {
    CUstream_st& stream = uncaptured_stream(hStream);
    unsafe_call();
    const std::lock_guard lock(stream.mutex);
    check_sticky_error(*stream.context);
    require(stream.done == stream.enqueued, CUDA_ERROR_NOT_READY);
  });
}

CUresult cuStreamSynchronize(CUstream hStream) {
  return call("cuStreamSynchronize", [&] {
    CUstream_st& stream = uncaptured_stream(hStream);
    unsafe_call();
    await(end_of(&stream));
    check_sticky_error(*stream.context);
  });
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void* userData) {
  return call("cuLaunchHostFunc", [&] { submit(hStream, host_work(fn, userData)); });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr addr, cuuint32_t value, unsigned flags) {
  return call("cuStreamWaitValue32", [&] {
    require(flags == CU_STREAM_WAIT_VALUE_GEQ, CUDA_ERROR_NOT_SUPPORTED);
    check_word(addr);
    submit(stream, [=] {
      for (uint64_t pauses = 0; static_cast<int32_t>(word_at(addr) - value) < 0;) {
        pause_work(pauses++);
      }
    });
  });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr addr, cuuint32_t value, unsigned flags) {
  return call("cuStreamWriteValue32", [&] {
    require(flags == CU_STREAM_WRITE_VALUE_DEFAULT, CUDA_ERROR_NOT_SUPPORTED);
    check_word(addr);
    submit(stream, [=] { word_at(addr) = value; });
  });
}

// Pageable memory is refused, since the real driver would then block the caller.
CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream) {
  return call("cuMemcpyAsync", [&] {
    check_range(dst, ByteCount);
    check_range(src, ByteCount);
    submit(hStream,
           [=] { std::memcpy(translate(dst, ByteCount), translate(src, ByteCount), ByteCount); });
  });
}

// A graph reads the source anew in each launch.
CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void* srcHost, size_t ByteCount,
                           CUstream hStream) {
  return call("cuMemcpyHtoDAsync", [&] {
    check_range(dstDevice, ByteCount);
    const auto* from = static_cast<const std::byte*>(srcHost);
    if (is_capturing(stream_for(hStream))) {
      return submit(hStream,
                    [=] { std::memcpy(translate(dstDevice, ByteCount), from, ByteCount); });
    }
    submit(hStream, [=, staged = std::vector(from, from + ByteCount)] {
      std::ranges::copy(staged, translate(dstDevice, ByteCount));
    });
  });
}

// Outside a capture this call blocks, as the real one does for pageable memory.
CUresult cuMemcpyDtoHAsync(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
  return call("cuMemcpyDtoHAsync", [&] {
    check_range(srcDevice, ByteCount);
    submit(hStream, [=] { std::memcpy(dstHost, translate(srcDevice, ByteCount), ByteCount); });
    CUstream_st& stream = stream_for(hStream);
    if (is_capturing(stream)) return;
    await(end_of(&stream));
    check_sticky_error(*stream.context);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  return call("cuMemsetD8Async", [&] {
    check_range(dstDevice, N);
    submit(hStream, [=] { std::memset(translate(dstDevice, N), uc, N); });
  });
}

CUresult cuMemsetD32Async(CUdeviceptr dstDevice, unsigned ui, size_t N, CUstream hStream) {
  return call("cuMemsetD32Async", [&] {
    check_word(dstDevice);
    check_range(dstDevice, N * sizeof ui);
    submit(hStream, [=] {
      std::fill_n(reinterpret_cast<unsigned*>(translate(dstDevice, N * sizeof ui)), N, ui);
    });
  });
}
