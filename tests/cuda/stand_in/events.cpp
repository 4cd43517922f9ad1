// Events, in streams and in captures.
#include "tests/cuda/stand_in/graph.hpp"

namespace tutti::stand_in {
namespace {

auto& live_events = *new std::map<CUevent, std::shared_ptr<Event>>;

// The latest record, or null if there is none. That of a capture means nothing to the host.
std::shared_ptr<Mark> mark_for_host(CUevent handle) {
  const std::lock_guard lock(graph_mutex());
  const std::shared_ptr<Event> event = event_for(handle);
  if (event->capture) invalidate(*event->capture, CUDA_ERROR_CAPTURED_EVENT);
  return event->mark;
}

// A stream that is in no capture joins that of the event.
void await_captured(CUstream_st& stream, const Event& event) {
  Capture& capture = *event.capture;
  if (capture.streams.empty()) {
    invalidate(stream.capture ? *stream.capture : capture, CUDA_ERROR_CAPTURED_EVENT);
  }
  require(!capture.is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  if (&stream == stream.context->legacy) invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!stream.capture) {
    stream.capture = event.capture;
    capture.streams.push_back(&stream);
  } else if (stream.capture != event.capture) {
    capture.is_invalidated = true;
    invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  add_tips(stream, event.tips);
}

}  // namespace

std::shared_ptr<Event> event_for(CUevent handle) {
  const auto found = live_events.find(handle);
  if (found == live_events.end()) undefined_behaviour("an event is used that does not exist");
  return found->second;
}

}  // namespace tutti::stand_in

using namespace tutti::stand_in;

CUresult cuEventCreate(CUevent* phEvent, unsigned Flags) {
  return call("cuEventCreate", [&] {
    const auto event =
        std::make_shared<Event>(Event{&current(), (Flags & CU_EVENT_DISABLE_TIMING) == 0});
    const std::lock_guard lock(graph_mutex());
    *phEvent = reinterpret_cast<CUevent>(event.get());
    live_events[*phEvent] = event;
  });
}

CUresult cuEventDestroy(CUevent hEvent) {
  return call("cuEventDestroy", [&] {
    const std::lock_guard lock(graph_mutex());
    event_for(hEvent)->is_destroyed = true;
    live_events.erase(hEvent);
  });
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  return call("cuEventRecord", [&] {
    CUstream_st& stream = current_stream(hStream);
    std::unique_lock lock(graph_mutex());
    const std::shared_ptr<Event> event = event_for(hEvent);
    require(event->context == stream.context, CUDA_ERROR_INVALID_HANDLE);
    if (usable_capture(stream) != nullptr) {
      event->capture = stream.capture;
      event->tips = stream.tips;
      return;
    }
    // The event shows the mark only once it is queued, so that no wait can get ahead of it.
    lock.unlock();
    const auto mark = std::make_shared<Mark>(stream.context);
    push(stream, [mark] { mark->pass(); });
    lock.lock();
    event->capture = nullptr;
    event->mark = mark;
  });
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
  return call("cuStreamWaitEvent", [&] {
    require(Flags == CU_EVENT_WAIT_DEFAULT, CUDA_ERROR_NOT_SUPPORTED);
    CUstream_st& stream = current_stream(hStream);
    std::unique_lock lock(graph_mutex());
    const std::shared_ptr<Event> event = event_for(hEvent);
    Capture* capture = usable_capture(stream);
    if (event->capture) return await_captured(stream, *event);
    const std::shared_ptr<Mark> mark = event->mark;
    if (!mark) return;
    if (capture != nullptr) invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    lock.unlock();
    push(stream, [mark] { mark->await(); });
  });
}

CUresult cuEventQuery(CUevent hEvent) {
  return call("cuEventQuery", [&] {
    const std::shared_ptr<Mark> mark = mark_for_host(hEvent);
    unsafe_call();
    if (!mark) return;
    const bool has_passed = mark->time().has_value();
    check_sticky_error(*mark->context);
    require(has_passed, CUDA_ERROR_NOT_READY);
  });
}

CUresult cuEventSynchronize(CUevent hEvent) {
  return call("cuEventSynchronize", [&] {
    const std::shared_ptr<Mark> mark = mark_for_host(hEvent);
    unsafe_call();
    if (!mark) return;
    mark->await();
    check_sticky_error(*mark->context);
  });
}

CUresult cuEventElapsedTime(float* pMilliseconds, CUevent hStart, CUevent hEnd) {
  return call("cuEventElapsedTime", [&] {
    const std::shared_ptr<Mark> start = mark_for_host(hStart), end = mark_for_host(hEnd);
    const std::lock_guard lock(graph_mutex());
    require(start && end && event_for(hStart)->has_timing && event_for(hEnd)->has_timing,
            CUDA_ERROR_INVALID_HANDLE);
    require(start->time() && end->time(), CUDA_ERROR_NOT_READY);
    *pMilliseconds =
        std::chrono::duration<float, std::milli>(*end->time() - *start->time()).count();
  });
}
