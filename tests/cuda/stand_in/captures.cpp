// Stream capture, and the calls that it forbids.
#include <algorithm>
#include <set>
#include <utility>

#include "tests/cuda/stand_in/graph.hpp"

namespace tutti::stand_in {
namespace {

thread_local CUstreamCaptureMode thread_capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
auto& open_captures = *new std::vector<std::shared_ptr<Capture>>;

// The capture of a blocking stream, which makes the legacy stream of its context unusable.
Capture* implicit_capture(const CUstream_st& stream) {
  if (&stream != stream.context->legacy) return nullptr;
  for (const std::shared_ptr<Capture>& capture : open_captures) {
    for (CUstream other : capture->streams) {
      if (other->blocking && other->context == stream.context) return capture.get();
    }
  }
  return nullptr;
}

CUstreamCaptureStatus capture_status(const CUstream_st& stream) {
  require(implicit_capture(stream) == nullptr, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!stream.capture) return CU_STREAM_CAPTURE_STATUS_NONE;
  return stream.capture->is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                        : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

void refuse_if(const std::function<bool(const Capture&)>& conflicts) {
  const std::lock_guard lock(graph_mutex());
  bool is_refused = false;
  for (const std::shared_ptr<Capture>& capture : open_captures) {
    if (conflicts(*capture)) is_refused = capture->is_invalidated = true;
  }
  require(!is_refused, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

// Whether the first stream has waited for the work of all the others.
bool is_joined(const Capture& capture) {
  std::set<CUgraphNode> reached;
  std::vector<CUgraphNode> next = capture.graph->cut_loose;
  std::ranges::copy(capture.streams.front()->tips, std::back_inserter(next));
  while (!next.empty()) {
    CUgraphNode node = next.back();
    next.pop_back();
    if (reached.insert(node).second)
      std::ranges::copy(node->dependencies, std::back_inserter(next));
  }
  return std::ranges::all_of(capture.streams, [&](CUstream stream) {
    return std::ranges::all_of(stream->tips,
                               [&](CUgraphNode tip) { return reached.contains(tip); });
  });
}

CUresult verdict_on(const Capture& capture) {
  if (capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
      capture.thread != std::this_thread::get_id()) {
    return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  }
  if (capture.is_invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  return is_joined(capture) ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
}

}  // namespace

void invalidate(Capture& capture, CUresult error) {
  capture.is_invalidated = true;
  throw DriverError{error};
}

Capture* usable_capture(CUstream_st& stream) {
  if (Capture* other = implicit_capture(stream)) {
    invalidate(*other, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  require(!stream.capture || !stream.capture->is_invalidated,
          CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  return stream.capture.get();
}

void add_tips(CUstream_st& stream, std::span<const CUgraphNode> nodes) {
  for (CUgraphNode node : nodes) {
    if (std::ranges::count(stream.tips, node) == 0) stream.tips.push_back(node);
  }
}

bool is_capturing(CUstream_st& stream) {
  const std::lock_guard lock(graph_mutex());
  return usable_capture(stream) != nullptr;
}

bool capture_work(CUstream_st& stream, std::function<void()>& work) {
  const std::lock_guard lock(graph_mutex());
  const Capture* capture = usable_capture(stream);
  if (capture == nullptr) return false;
  stream.tips = {add_node(capture->graph, stream.tips, {stream.context, std::move(work)})};
  return true;
}

void refuse_capture(CUstream_st& stream) {
  const std::lock_guard lock(graph_mutex());
  if (Capture* capture = usable_capture(stream)) {
    invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
}

void refuse_capture(const CUctx_st& context) {
  refuse_if([&](const Capture& capture) {
    return std::ranges::count(capture.streams, &context, &CUstream_st::context) > 0;
  });
}

void unsafe_call() {
  if (thread_capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  refuse_if([](const Capture& capture) {
    if (capture.thread == std::this_thread::get_id()) {
      return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    }
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           thread_capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

}  // namespace tutti::stand_in

using namespace tutti::stand_in;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call("cuThreadExchangeStreamCaptureMode", [&] { std::swap(thread_capture_mode, *mode); });
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
  return call("cuStreamBeginCapture", [&] {
    static uint64_t captures = 0;
    CUstream_st& stream = stream_for(hStream);
    require(&stream != stream.context->legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    const std::lock_guard lock(graph_mutex());
    require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE);
    // The first id is 0, which <cuda.h> does not rule out.
    stream.capture = open_captures.emplace_back(std::make_shared<Capture>(
        Capture{captures++, mode, std::this_thread::get_id(), make_graph(), {&stream}}));
    stream.capture->graph->is_in_capture = true;
  });
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  return call("cuStreamEndCapture", [&] {
    *phGraph = nullptr;
    CUstream_st& stream = stream_for(hStream);
    const std::lock_guard lock(graph_mutex());
    const std::shared_ptr<Capture> capture = stream.capture;
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    if (capture->streams.front() != &stream) {
      invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    }
    const CUresult verdict = verdict_on(*capture);
    for (CUstream member : std::exchange(capture->streams, {})) {
      member->capture = nullptr;
      member->tips.clear();
    }
    std::erase(open_captures, capture);
    capture->graph->is_in_capture = false;
    if (verdict != CUDA_SUCCESS) destroy_graph(capture->graph);
    require(verdict == CUDA_SUCCESS, verdict);
    *phGraph = capture->graph;
  });
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  return call("cuStreamIsCapturing", [&] {
    const CUstream_st& stream = stream_for(hStream);
    const std::lock_guard lock(graph_mutex());
    *captureStatus = capture_status(stream);
  });
}

namespace tutti::stand_in {

CUresult get_capture_info(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                          CUgraph* graph, const CUgraphNode** tips, size_t* count) {
  return call("cuStreamGetCaptureInfo", [&] {
    const CUstream_st& stream = stream_for(handle);
    const std::lock_guard lock(graph_mutex());
    *status = capture_status(stream);
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    if (id != nullptr) *id = stream.capture->id;
    if (graph != nullptr) *graph = stream.capture->graph;
    if (tips != nullptr) *tips = stream.tips.data();
    if (count != nullptr) *count = stream.tips.size();
  });
}

CUresult update_capture_dependencies(CUstream handle, CUgraphNode* nodes, size_t count,
                                     unsigned flags) {
  return call("cuStreamUpdateCaptureDependencies", [&] {
    require(flags <= CU_STREAM_SET_CAPTURE_DEPENDENCIES, CUDA_ERROR_INVALID_VALUE);
    CUstream_st& stream = stream_for(handle);
    const std::lock_guard lock(graph_mutex());
    const Capture* capture = usable_capture(stream);
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    require_nodes(capture->graph, {nodes, count});
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES) {
      std::ranges::copy(stream.tips, std::back_inserter(capture->graph->cut_loose));
      stream.tips.clear();
    }
    add_tips(stream, {nodes, count});
  });
}

}  // namespace tutti::stand_in
