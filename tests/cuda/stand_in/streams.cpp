// Streams, each with a thread, and all the stream operations except kernel launches.
#include <algorithm>
#include <cfenv>
#include <cstring>
#include <thread>
#include <utility>

#include "tests/cuda/stand_in/state.hpp"

struct CUevent_st {
  CUstream stream = nullptr;
  uint64_t position = 0;
};

namespace tutti::stand_in {
namespace {

// With this much work pending, the caller blocks. The real driver's limit is about a thousand.
constexpr uint64_t queue_depth = 256;

thread_local CUstream running = nullptr;

void run_stream(CUstream stream) {
  std::fesetenv(FE_DFL_ENV);
  running = stream;
  std::unique_lock lock(stream->mutex);
  while (true) {
    stream->changed.wait(lock, [&] { return !stream->queue.empty() || stream->destroyed; });
    if (stream->queue.empty()) return;
    const std::function<void()> work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    try {
      if (stream->context->sticky_error == CUDA_SUCCESS) work();
    } catch (const DriverError& error) {
      stream->context->sticky_error = error.result;
    }
    lock.lock();
    ++stream->done;
    stream->changed.notify_all();
  }
}

CUevent_st end_of(CUstream stream) {
  const std::lock_guard lock(stream->mutex);
  return {stream, stream->enqueued};
}

void await(const CUevent_st& event) {
  if (event.stream == nullptr) return;
  std::unique_lock lock(event.stream->mutex);
  event.stream->changed.wait(lock, [&] { return event.stream->done >= event.position; });
}

std::vector<CUstream> streams_of(const CUctx_st& context) {
  const std::lock_guard lock(state().mutex);
  std::vector<CUstream> streams = state().streams;
  std::erase_if(streams, [&](CUstream stream) { return stream->context != &context; });
  return streams;
}

void check_sticky_error(const CUstream_st& stream) {
  require(stream.context->sticky_error == CUDA_SUCCESS, stream.context->sticky_error);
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
  require(allocation && bytes <= allocation->start + allocation->size - address,
          CUDA_ERROR_INVALID_VALUE);
}

}  // namespace

CUstream_st& running_stream() {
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

void submit(CUstream handle, std::function<void()> work) {
  CUstream_st& stream = stream_for(handle);
  require(&current() == stream.context, CUDA_ERROR_INVALID_HANDLE);
  require(!stream.capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  std::vector<CUevent_st> before;
  for (CUstream other : stream.blocking ? streams_of(current()) : std::vector<CUstream>()) {
    const bool is_tied = (&stream == current().legacy) != (other == current().legacy);
    if (other->blocking && is_tied) before.push_back(end_of(other));
  }
  std::unique_lock lock(stream.mutex);
  if (!std::exchange(stream.has_thread, true)) std::thread(run_stream, &stream).detach();
  stream.changed.wait(lock, [&] { return stream.enqueued - stream.done < queue_depth; });
  stream.queue.emplace_back([before = std::move(before), work = std::move(work)] {
    std::ranges::for_each(before, await);
    work();
  });
  ++stream.enqueued;
  stream.changed.notify_all();
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
  return call("enqueue", [&] { submit(stream, std::move(work)); });
}

void synchronize(CUctx_st& context) {
  for (CUstream stream : streams_of(context)) await(end_of(stream));
}

void pause_work(uint64_t pauses) {
  check_sticky_error(running_stream());
  if (pauses < 16) return std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::microseconds(std::min<uint64_t>(pauses, 200)));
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
  return call("cuStreamGetId", [&] { *streamId = stream_for(hStream).id; });
}

CUresult cuStreamQuery(CUstream hStream) {
  return call("cuStreamQuery", [&] {
    CUstream_st& stream = stream_for(hStream);
    const std::lock_guard lock(stream.mutex);
    check_sticky_error(stream);
    require(stream.done == stream.enqueued, CUDA_ERROR_NOT_READY);
  });
}

CUresult cuStreamSynchronize(CUstream hStream) {
  return call("cuStreamSynchronize", [&] {
    CUstream_st& stream = stream_for(hStream);
    await(end_of(&stream));
    check_sticky_error(stream);
  });
}

// A capture records nothing here: work that comes during one is refused.
CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode /*mode*/) {
  return call("cuStreamBeginCapture", [&] { stream_for(hStream).capturing = true; });
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  return call("cuStreamEndCapture", [&] {
    require(stream_for(hStream).capturing.exchange(false), CUDA_ERROR_ILLEGAL_STATE);
    *phGraph = nullptr;
  });
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  return call("cuStreamIsCapturing", [&] {
    const CUstream_st& stream = stream_for(hStream);
    // The legacy stream is unusable while a blocking stream of its context is being captured.
    for (CUstream other : streams_of(*stream.context)) {
      require(&stream != stream.context->legacy || !other->blocking || !other->capturing,
              CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
    *captureStatus =
        stream.capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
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

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void* srcHost, size_t ByteCount,
                           CUstream hStream) {
  return call("cuMemcpyHtoDAsync", [&] {
    check_range(dstDevice, ByteCount);
    const auto* from = static_cast<const std::byte*>(srcHost);
    submit(hStream, [=, staged = std::vector(from, from + ByteCount)] {
      std::ranges::copy(staged, translate(dstDevice, ByteCount));
    });
  });
}

// This call blocks, as the real one does for pageable memory.
CUresult cuMemcpyDtoHAsync(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
  const CUresult result = call("cuMemcpyDtoHAsync", [&] {
    check_range(srcDevice, ByteCount);
    submit(hStream, [=] { std::memcpy(dstHost, translate(srcDevice, ByteCount), ByteCount); });
  });
  return result == CUDA_SUCCESS ? cuStreamSynchronize(hStream) : result;
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  return call("cuMemsetD8Async", [&] {
    check_range(dstDevice, N);
    submit(hStream, [=] { std::memset(translate(dstDevice, N), uc, N); });
  });
}

CUresult cuEventCreate(CUevent* phEvent, unsigned /*Flags*/) {
  return call("cuEventCreate", [&] {
    current();
    *phEvent = new CUevent_st;
  });
}

CUresult cuEventDestroy(CUevent hEvent) {
  return call("cuEventDestroy", [&] { delete hEvent; });
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  return call("cuEventRecord", [&] {
    submit(hStream, [] {});
    *hEvent = end_of(&stream_for(hStream));
  });
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned /*Flags*/) {
  return call("cuStreamWaitEvent", [&] { submit(hStream, [event = *hEvent] { await(event); }); });
}
