// cuGetProcAddress, and the functions whose signature depends on the version that is asked for.
#include <fmt/core.h>

#include "tests/cuda/stand_in/state.hpp"
#include "transports/cuda_ipc/entry_points.hpp"

namespace tutti::stand_in::old_signatures {

// These hide the functions of <cuda.h>, which from CUDA 13 on take data for each edge.
constexpr auto cuStreamGetCaptureInfo = get_capture_info;
constexpr auto cuStreamUpdateCaptureDependencies = update_capture_dependencies;
constexpr auto cuGraphAddDependencies = add_dependencies;
constexpr auto cuGraphRemoveDependencies = remove_dependencies;

struct Offer {
  std::string_view name;
  int version;
  void* address;
};

// The conversion to the version's own type lets the compiler check each signature.
std::vector<Offer> offers() {
#define TUTTI_OFFER(name, version) \
  {#name, version, reinterpret_cast<void*>(PFN_##name##_v##version{name})},
  return {TUTTI_CUDA_FUNCTIONS(TUTTI_OFFER)};
#undef TUTTI_OFFER
}

}  // namespace tutti::stand_in::old_signatures

using namespace tutti::stand_in;

CUresult cuGetProcAddress(const char* symbol, void** pfn, int cudaVersion, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* symbolStatus) {
  *pfn = nullptr;
  if (cudaVersion > (modes().old_driver ? 12020 : CUDA_VERSION)) return CUDA_ERROR_INVALID_VALUE;
  if (flags > CU_GET_PROC_ADDRESS_LEGACY_STREAM) return CUDA_ERROR_NOT_SUPPORTED;
  CUdriverProcAddressQueryResult status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (const old_signatures::Offer& offer : old_signatures::offers()) {
    if (offer.name != symbol) continue;
    if (cudaVersion > offer.version) {
      undefined_behaviour(fmt::format("{} may have another signature in version {} than in {}",
                                      symbol, cudaVersion, offer.version));
    }
    if (cudaVersion == offer.version) *pfn = offer.address;
    status = *pfn ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
  }
  if (symbolStatus != nullptr) *symbolStatus = status;
  return CUDA_SUCCESS;
}

// A program that calls through <cuda.h> gets the signatures of the toolkit.
#if CUDA_VERSION >= 13000

CUresult cuStreamGetCaptureInfo(CUstream hStream, CUstreamCaptureStatus* captureStatus_out,
                                cuuint64_t* id_out, CUgraph* graph_out,
                                const CUgraphNode** dependencies_out,
                                const CUgraphEdgeData** edgeData_out, size_t* numDependencies_out) {
  if (edgeData_out != nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  return get_capture_info(hStream, captureStatus_out, id_out, graph_out, dependencies_out,
                          numDependencies_out);
}

CUresult cuStreamUpdateCaptureDependencies(CUstream hStream, CUgraphNode* dependencies,
                                           const CUgraphEdgeData* dependencyData,
                                           size_t numDependencies, unsigned flags) {
  if (dependencyData != nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  return update_capture_dependencies(hStream, dependencies, numDependencies, flags);
}

CUresult cuGraphAddDependencies(CUgraph hGraph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* edgeData, size_t numDependencies) {
  if (edgeData != nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  return add_dependencies(hGraph, from, to, numDependencies);
}

CUresult cuGraphRemoveDependencies(CUgraph hGraph, const CUgraphNode* from, const CUgraphNode* to,
                                   const CUgraphEdgeData* edgeData, size_t numDependencies) {
  if (edgeData != nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  return remove_dependencies(hGraph, from, to, numDependencies);
}

#endif
