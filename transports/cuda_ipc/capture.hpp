// Events, and what tutti adds to a graph beside its kernels. The nodes are added to the graph
// itself, as NCCL adds its own.
#pragma once

#include "transports/cuda_ipc/driver_api.hpp"

namespace tutti::cuda {

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(CUcontext context) : context_(context) {
    const ContextScope scope(context_);
    TUTTI_CUDA(cuEventCreate, &handle, CU_EVENT_DISABLE_TIMING);
  }
  CudaEvent(const CudaEvent&) = delete;
  ~CudaEvent() override {
    const ContextScope scope(context_);
    api().cuEventDestroy(handle);
  }

  void record(Stream stream) override {
    const ContextScope scope(context_);
    TUTTI_CUDA(cuEventRecord, handle, handle_of(stream));
  }
  void block(Stream stream) override {
    const ContextScope scope(context_);
    TUTTI_CUDA(cuStreamWaitEvent, handle_of(stream), handle, CU_EVENT_WAIT_DEFAULT);
  }
  bool has_passed() override {
    const ContextScope scope(context_);
    return api().cuEventQuery(handle) != CUDA_ERROR_NOT_READY;
  }

  CUevent handle = nullptr;

 private:
  CUcontext context_;
};

class CudaCapture final : public Capture {
 public:
  CudaCapture(CUcontext context, Stream stream, std::shared_ptr<void> kept) : context_(context) {
    const ContextScope scope(context_);
    graph_ = capture_of(handle_of(stream)).graph;
    keep_with(graph_, std::move(kept));
  }

  void begin_collective(Stream stream, Event& event) override {
    const ContextScope scope(context_);
    if (previous_.empty()) {
      TUTTI_CUDA(cuGraphAddEventWaitNode, &previous_.emplace_back(), graph_, nullptr, 0,
                 static_cast<CudaEvent&>(event).handle);
    }
    if (capture_of(handle_of(stream)).tips == previous_) return;
    TUTTI_CUDA(cuStreamUpdateCaptureDependencies, handle_of(stream), previous_.data(),
               previous_.size(), CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
  }

  // One node records the event, and is moved behind each new collective.
  void end_collective(Stream stream, Event& event) override {
    const ContextScope scope(context_);
    const std::vector<CUgraphNode> tips = capture_of(handle_of(stream)).tips;
    if (record_ == nullptr) {
      TUTTI_CUDA(cuGraphAddEventRecordNode, &record_, graph_, nullptr, 0,
                 static_cast<CudaEvent&>(event).handle);
    } else {
      // A graph that allocates memory keeps its edges. They are then only redundant.
      for (CUgraphNode node : previous_)
        api().cuGraphRemoveDependencies(graph_, &node, &record_, 1);
    }
    for (CUgraphNode node : tips) TUTTI_CUDA(cuGraphAddDependencies, graph_, &node, &record_, 1);
    previous_ = tips;
  }

  void end_transfers(Stream stream, Event& event) override {
    const ContextScope scope(context_);
    if (after_transfers_ == nullptr) {
      TUTTI_CUDA(cuGraphAddEventRecordNode, &after_transfers_, graph_, nullptr, 0,
                 static_cast<CudaEvent&>(event).handle);
    }
    for (CUgraphNode node : capture_of(handle_of(stream)).tips)
      TUTTI_CUDA(cuGraphAddDependencies, graph_, &node, &after_transfers_, 1);
  }

  // CUDA may run branches in any order, so the kernel depends on the node. It has no other edge,
  // and so has long been run if the graph begins with other work.
  void notify_before(Stream stream, void (*function)(void*), void* context) override {
    const ContextScope scope(context_);
    const CUDA_HOST_NODE_PARAMS parameters{function, context};
    CUgraphNode node = nullptr;
    TUTTI_CUDA(cuGraphAddHostNode, &node, graph_, nullptr, 0, &parameters);
    TUTTI_CUDA(cuStreamUpdateCaptureDependencies, handle_of(stream), &node, 1,
               CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
  }

 private:
  CUcontext context_;
  CUgraph graph_ = nullptr;
  std::vector<CUgraphNode> previous_;  // What the next collective runs after.
  CUgraphNode after_transfers_ = nullptr;
  CUgraphNode record_ = nullptr;
};

}  // namespace tutti::cuda
