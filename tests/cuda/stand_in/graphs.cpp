// The nodes and edges of graphs, and the objects that graphs keep alive.
#include <algorithm>
#include <set>

#include "tests/cuda/stand_in/graph.hpp"

struct CUuserObject_st : std::enable_shared_from_this<CUuserObject_st> {
  ~CUuserObject_st() { std::thread(tutti::stand_in::run_callback, destroy, pointer).detach(); }

  void* pointer = nullptr;
  CUhostFn destroy = nullptr;
  unsigned callers_references = 0;
  std::shared_ptr<CUuserObject_st> held_by_caller;
};

namespace tutti::stand_in {
namespace {

auto& live_graphs = *new std::set<CUgraph>;

CUresult add_node_for_caller(std::string_view function, CUgraphNode* node, CUgraph graph,
                             std::span<const CUgraphNode> dependencies,
                             const std::function<Action()>& action) {
  return call(function, [&] {
    const std::lock_guard lock(graph_mutex());
    *node = add_node(graph, dependencies, action());
  });
}

}  // namespace

std::mutex& graph_mutex() {
  static std::mutex& one = *new std::mutex;
  return one;
}

CUgraph make_graph() { return *live_graphs.insert(new CUgraph_st).first; }

void destroy_graph(CUgraph graph) {
  live_graphs.erase(graph);
  delete graph;
}

void require_nodes(CUgraph graph, std::span<const CUgraphNode> nodes) {
  if (!live_graphs.contains(graph)) undefined_behaviour("a graph is used that does not exist");
  for (CUgraphNode node : nodes) require(graph->nodes.contains(node), CUDA_ERROR_INVALID_VALUE);
}

CUgraphNode add_node(CUgraph graph, std::span<const CUgraphNode> dependencies, Action action) {
  require_nodes(graph, dependencies);
  for (CUgraphNode node : dependencies) {
    require(std::ranges::count(dependencies, node) == 1, CUDA_ERROR_INVALID_VALUE);
  }
  auto node = std::make_unique<CUgraphNode_st>(
      CUgraphNode_st{std::move(action), {dependencies.begin(), dependencies.end()}});
  CUgraphNode handle = node.get();
  graph->nodes[handle] = std::move(node);
  return handle;
}

CUresult add_dependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                          size_t count) {
  return call("cuGraphAddDependencies", [&] {
    const std::lock_guard lock(graph_mutex());
    require_nodes(graph, {from, count});
    require_nodes(graph, {to, count});
    for (size_t edge = 0; edge < count; ++edge) {
      require(from[edge] != to[edge] && std::ranges::count(to[edge]->dependencies, from[edge]) == 0,
              CUDA_ERROR_INVALID_VALUE);
      to[edge]->dependencies.push_back(from[edge]);
    }
  });
}

CUresult remove_dependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                             size_t count) {
  return call("cuGraphRemoveDependencies", [&] {
    const std::lock_guard lock(graph_mutex());
    require_nodes(graph, {from, count});
    require_nodes(graph, {to, count});
    for (size_t edge = 0; edge < count; ++edge) {
      require(std::erase(to[edge]->dependencies, from[edge]) == 1, CUDA_ERROR_INVALID_VALUE);
      graph->cut_loose.push_back(from[edge]);
    }
  });
}

}  // namespace tutti::stand_in

using namespace tutti::stand_in;

CUresult cuGraphCreate(CUgraph* phGraph, unsigned flags) {
  return call("cuGraphCreate", [&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE);
    const std::lock_guard lock(graph_mutex());
    *phGraph = make_graph();
  });
}

CUresult cuGraphDestroy(CUgraph hGraph) {
  return call("cuGraphDestroy", [&] {
    require(hGraph != nullptr, CUDA_ERROR_INVALID_VALUE);
    const std::lock_guard lock(graph_mutex());
    require_nodes(hGraph, {});
    require(!hGraph->is_in_capture, CUDA_ERROR_ILLEGAL_STATE);
    destroy_graph(hGraph);
  });
}

CUresult cuGraphAddHostNode(CUgraphNode* phGraphNode, CUgraph hGraph,
                            const CUgraphNode* dependencies, size_t numDependencies,
                            const CUDA_HOST_NODE_PARAMS* nodeParams) {
  return add_node_for_caller(
      "cuGraphAddHostNode", phGraphNode, hGraph, {dependencies, numDependencies},
      [&] { return Action{.work = host_work(nodeParams->fn, nodeParams->userData)}; });
}

CUresult cuGraphAddEventWaitNode(CUgraphNode* phGraphNode, CUgraph hGraph,
                                 const CUgraphNode* dependencies, size_t numDependencies,
                                 CUevent event) {
  return add_node_for_caller("cuGraphAddEventWaitNode", phGraphNode, hGraph,
                             {dependencies, numDependencies},
                             [&] { return Action{.awaited = event_for(event)}; });
}

CUresult cuGraphAddEventRecordNode(CUgraphNode* phGraphNode, CUgraph hGraph,
                                   const CUgraphNode* dependencies, size_t numDependencies,
                                   CUevent event) {
  return add_node_for_caller("cuGraphAddEventRecordNode", phGraphNode, hGraph,
                             {dependencies, numDependencies},
                             [&] { return Action{.recorded = event_for(event)}; });
}

CUresult cuUserObjectCreate(CUuserObject* object_out, void* ptr, CUhostFn destroy,
                            unsigned initialRefcount, unsigned flags) {
  return call("cuUserObjectCreate", [&] {
    require(destroy != nullptr && initialRefcount > 0 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
            CUDA_ERROR_INVALID_VALUE);
    const auto object = std::make_shared<CUuserObject_st>();
    object->pointer = ptr;
    object->destroy = destroy;
    object->callers_references = initialRefcount;
    object->held_by_caller = object;
    *object_out = object.get();
  });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count,
                                 unsigned flags) {
  return call("cuGraphRetainUserObject", [&] {
    require(count > 0 && flags <= CU_GRAPH_USER_OBJECT_MOVE, CUDA_ERROR_INVALID_VALUE);
    const std::lock_guard lock(graph_mutex());
    require_nodes(graph, {});
    graph->objects.push_back(object->shared_from_this());
    if (flags != CU_GRAPH_USER_OBJECT_MOVE) return;
    if (count > object->callers_references) {
      undefined_behaviour("a reference to a user object is moved that the caller does not own");
    }
    object->callers_references -= count;
    if (object->callers_references == 0) object->held_by_caller = nullptr;
  });
}
