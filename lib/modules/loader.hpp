// Finds a transport by its name: a built-in one, or a module. A module is named by a path, or by a
// name that stands for NAME.so in the folder `tutti` beside libtutti.
#pragma once

#include <tutti/module.hpp>

#include "transports/cuda_ipc/gpu.hpp"

namespace tutti {

inline constexpr std::string_view shm_name = "shm";
inline constexpr std::string_view tcp_name = "tcp";

bool is_module_path(std::string_view transport);
// The name under which ranks compare a transport: a path loses its folder and its extension.
std::string transport_name(std::string_view transport);
// The transports that tutti knows of, and any others that are installed.
std::vector<std::string> transport_names();

// These two load nothing.
bool is_installed(std::string_view transport);
// Throws TUTTI_UNSUPPORTED if this host plainly lacks the transport's hardware.
void require_hardware(std::string_view transport);

// A module stays loaded for good. Throws TUTTI_UNSUPPORTED if a name is not installed or needs a
// library that this host lacks, and TUTTI_INVALID_ARGUMENT if the file is no module for this tutti.
const ModuleEntry& load_transport(std::string_view transport);

// This module makes no links, and is loaded only for CUDA memory.
inline constexpr std::string_view cuda_module = "cuda_ipc";
// Throws TUTTI_UNSUPPORTED, and says whether it is the module, the driver or a device that is
// missing.
cuda::Driver& load_cuda();

}  // namespace tutti
