// All else in this folder is libtutti_fused_cuda.so, which the first call on CUDA memory loads. So
// libtutti_fused needs neither the driver nor cuBLASLt.
#pragma once

#include "fused/backend.hpp"

namespace tutti::fused::cuda {

struct Module {
  // The two libraries share their classes, and so must be of one release.
  const char* version = TUTTI_RELEASE;
  std::unique_ptr<Backend> (*make_backend)(TileComm& tile_comm);
  std::unique_ptr<tutti_weights> (*make_weights)(const Matrix& b, const tutti_options& options);
};

// Throws TUTTI_UNSUPPORTED, with what is missing.
const Module& load_module();

}  // namespace tutti::fused::cuda

extern "C" [[gnu::visibility("default")]] const tutti::fused::cuda::Module tutti_fused_cuda;
