// Graphs, the captures that build them, and events, which tie both to streams. graph_mutex() guards
// all of these, and a stream's `capture` and `tips`.
#pragma once

#include <chrono>
#include <thread>

#include "tests/cuda/stand_in/state.hpp"

namespace tutti::stand_in {

// A point in the work of a context. It is passed even after a sticky error, so no wait hangs.
class Mark {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Mark(CUcontext its_context) : context(its_context) {}

  void pass() {
    const std::lock_guard lock(mutex_);
    time_ = Clock::now();
    passed_.notify_all();
  }
  void await() {
    std::unique_lock lock(mutex_);
    passed_.wait(lock, [&] { return time_.has_value(); });
  }
  // Empty until the mark is passed.
  std::optional<Clock::time_point> time() {
    const std::lock_guard lock(mutex_);
    return time_;
  }

  CUctx_st* const context;

 private:
  std::mutex mutex_;
  std::condition_variable passed_;
  std::optional<Clock::time_point> time_;
};

struct Capture {
  uint64_t id = 0;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread;
  CUgraph graph = nullptr;
  std::vector<CUstream> streams;  // The first began the capture. Empty once it has ended.
  bool is_invalidated = false;
};

// An event's latest record is either a mark, or some nodes of a capture.
struct Event {
  CUcontext context = nullptr;
  bool has_timing = false;
  bool is_destroyed = false;
  std::shared_ptr<Mark> mark;
  std::shared_ptr<Capture> capture;
  std::vector<CUgraphNode> tips;
};

// What a node does. One of the last three is set.
struct Action {
  CUcontext context = nullptr;  // Null for that of the stream into which the graph is launched.
  std::function<void()> work;
  std::shared_ptr<Event> awaited;
  std::shared_ptr<Event> recorded;
};

std::mutex& graph_mutex();

// The rest need that mutex to be held.

CUgraph make_graph();
void destroy_graph(CUgraph graph);
void require_nodes(CUgraph graph, std::span<const CUgraphNode> nodes);
CUgraphNode add_node(CUgraph graph, std::span<const CUgraphNode> dependencies, Action action);

std::shared_ptr<Event> event_for(CUevent handle);

// The stream's capture, or null. Throws if the capture is invalid. Also throws, and invalidates it,
// if this is the legacy stream and a blocking stream is being captured.
Capture* usable_capture(CUstream_st& stream);
[[noreturn]] void invalidate(Capture& capture, CUresult error);
void add_tips(CUstream_st& stream, std::span<const CUgraphNode> nodes);

}  // namespace tutti::stand_in

struct CUgraphNode_st {
  tutti::stand_in::Action action;
  std::vector<CUgraphNode> dependencies;
};

struct CUgraph_st {
  std::map<CUgraphNode, std::unique_ptr<CUgraphNode_st>> nodes;
  std::vector<std::shared_ptr<CUuserObject_st>> objects;
  bool is_in_capture = false;
  // The program has cut these loose itself, so they count as joined when the capture ends.
  std::vector<CUgraphNode> cut_loose;
};
