// Finds and loads transport modules. One is named either by a path, or by a name that stands for
// NAME.so in the folder `tutti` beside libtutti.
#pragma once

#include <tutti/module.hpp>

#include "transports/cuda_ipc/gpu.hpp"

namespace tutti {

bool is_module_path(std::string_view transport);
// The name under which ranks compare a transport: a path loses its folder and its extension.
std::string transport_name(std::string_view transport);
std::vector<std::string> installed_modules();

// A module stays loaded for good. Throws TUTTI_UNSUPPORTED if a name is not installed or needs a
// library that this host lacks, and TUTTI_INVALID_ARGUMENT if the file is no module for this tutti.
const ModuleEntry& load_module(std::string_view transport);

// This module makes no links, and is loaded only for CUDA memory.
inline constexpr std::string_view cuda_module = "cuda_ipc";
// Throws TUTTI_UNSUPPORTED, and says whether it is the module, the driver or a device that is
// missing.
cuda::Driver& load_cuda();

}  // namespace tutti
