// The instances of graphs, and their launches. Only the edges order the nodes of a launch.
#include <algorithm>
#include <random>
#include <utility>

#include "tests/cuda/stand_in/graph.hpp"

// An instance is a copy, which later changes to its graph do not reach.
struct CUgraphExec_st {
  struct Node {
    tutti::stand_in::Action action;
    size_t dependencies = 0;
    std::vector<size_t> dependents;
  };

  std::vector<Node> nodes;
  std::vector<size_t> roots;
  std::vector<std::shared_ptr<CUuserObject_st>> objects;
  std::shared_ptr<tutti::stand_in::Mark> latest_end;
};

namespace tutti::stand_in {
namespace {

auto& live_instances = *new std::map<CUgraphExec, std::shared_ptr<CUgraphExec_st>>;

std::shared_ptr<CUgraphExec_st> instance_for(CUgraphExec handle) {
  const auto found = live_instances.find(handle);
  if (found == live_instances.end()) {
    undefined_behaviour("an instance of a graph is used that does not exist");
  }
  return found->second;
}

bool has_cycle(const CUgraphExec_st& instance) {
  std::vector<size_t> order = instance.roots, met(instance.nodes.size());
  for (size_t at = 0; at < order.size(); ++at) {
    for (const size_t next : instance.nodes[order[at]].dependents) {
      if (++met[next] == instance.nodes[next].dependencies) order.push_back(next);
    }
  }
  return order.size() < instance.nodes.size();
}

// One launch of an instance. It keeps the instance, and so the user objects, until it has ended.
class Replay : public std::enable_shared_from_this<Replay> {
 public:
  // Needs graph_mutex(). The waits are bound before the records, so a graph that waits for an event
  // and also records it waits for the record before its own.
  Replay(std::shared_ptr<CUgraphExec_st> instance, CUcontext context)
      : instance_(std::move(instance)),
        end_(std::make_shared<Mark>(context)),
        marks_(instance_->nodes.size()),
        met_(marks_.size()),
        left_(marks_.size()) {
    for (size_t index = 0; index < marks_.size(); ++index) {
      const Action& action = instance_->nodes[index].action;
      const Event* event = (action.awaited ? action.awaited : action.recorded).get();
      if (event != nullptr && event->is_destroyed) {
        undefined_behaviour("a graph is launched whose event has been destroyed");
      }
      if (!action.awaited) continue;
      require(!event->capture, CUDA_ERROR_CAPTURED_EVENT);
      marks_[index] = event->mark;
    }
    for (size_t index = 0; index < marks_.size(); ++index) {
      if (Event* event = instance_->nodes[index].action.recorded.get()) {
        event->mark = marks_[index] = std::make_shared<Mark>(context);
        event->capture = nullptr;
      }
    }
    previous_end_ = std::exchange(instance_->latest_end, end_);
  }

  void run() {
    if (previous_end_) previous_end_->await();
    if (marks_.empty()) end_->pass();
    run_from(instance_->roots);
    end_->await();
  }

 private:
  // This thread follows one of the nodes that are ready, and each of the others gets a new thread.
  void run_from(std::vector<size_t> ready) {
    std::minstd_rand random(next_seed());
    while (!ready.empty()) {
      std::ranges::shuffle(ready, random);
      for (const size_t other : std::span(ready).subspan(1)) {
        std::thread([self = shared_from_this(), other] { self->run_from({other}); }).detach();
      }
      const size_t own = ready.front();
      perform(instance_->nodes[own].action, marks_[own].get());
      ready.clear();
      for (const size_t next : instance_->nodes[own].dependents) {
        if (++met_[next] == instance_->nodes[next].dependencies) ready.push_back(next);
      }
      if (--left_ == 0) end_->pass();
    }
  }

  void perform(const Action& action, Mark* mark) const {
    if (action.work) run_on(action.context ? *action.context : *end_->context, action.work);
    if (action.awaited && mark != nullptr) mark->await();
    if (action.recorded) mark->pass();
  }

  std::shared_ptr<CUgraphExec_st> instance_;
  std::shared_ptr<Mark> previous_end_;
  std::shared_ptr<Mark> end_;
  std::vector<std::shared_ptr<Mark>> marks_;  // What each node waits for, or records.
  std::vector<std::atomic<size_t>> met_;      // How many of each node's dependencies have ended.
  std::atomic<size_t> left_;
};

}  // namespace
}  // namespace tutti::stand_in

using namespace tutti::stand_in;

// <cuda.h> makes this cuGraphInstantiateWithFlags.
CUresult cuGraphInstantiate(CUgraphExec* phGraphExec, CUgraph hGraph, unsigned long long flags) {
  return call("cuGraphInstantiate", [&] {
    current();
    require(hGraph != nullptr, CUDA_ERROR_INVALID_VALUE);
    require(flags <= CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH, CUDA_ERROR_NOT_SUPPORTED);
    const std::lock_guard lock(graph_mutex());
    require_nodes(hGraph, {});
    const auto instance = std::make_shared<CUgraphExec_st>();
    std::map<CUgraphNode, size_t> indices;
    for (const auto& [handle, node] : hGraph->nodes) {
      indices[handle] = instance->nodes.size();
      instance->nodes.push_back({node->action, node->dependencies.size()});
    }
    for (const auto& [node, index] : indices) {
      if (node->dependencies.empty()) instance->roots.push_back(index);
      for (CUgraphNode before : node->dependencies) {
        instance->nodes[indices.at(before)].dependents.push_back(index);
      }
    }
    require(!has_cycle(*instance), CUDA_ERROR_INVALID_VALUE);
    instance->objects = hGraph->objects;
    *phGraphExec = instance.get();
    live_instances[*phGraphExec] = instance;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) {
  return call("cuGraphExecDestroy", [&] {
    const std::lock_guard lock(graph_mutex());
    live_instances.erase(instance_for(hGraphExec).get());
  });
}

CUresult cuGraphUpload(CUgraphExec hGraphExec, CUstream hStream) {
  return call("cuGraphUpload", [&] {
    refuse_capture(current_stream(hStream));
    const std::lock_guard lock(graph_mutex());
    instance_for(hGraphExec);
  });
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
  return call("cuGraphLaunch", [&] {
    CUstream_st& stream = current_stream(hStream);
    refuse_capture(stream);
    std::unique_lock lock(graph_mutex());
    const auto replay = std::make_shared<Replay>(instance_for(hGraphExec), stream.context);
    lock.unlock();
    push(stream, [replay] { replay->run(); });
  });
}
