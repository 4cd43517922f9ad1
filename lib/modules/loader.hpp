// Finds and loads transport modules. One is named either by a path, or by a name that stands for
// NAME.so in the folder `tutti` beside libtutti.
#pragma once

#include <tutti/module.hpp>

namespace tutti {

bool is_module_path(std::string_view transport);
// The name under which ranks compare a transport: a path loses its folder and its extension.
std::string transport_name(std::string_view transport);
std::vector<std::string> installed_modules();

// A module stays loaded for good. Throws TUTTI_UNSUPPORTED if a name is not installed or needs a
// library that this host lacks, and TUTTI_INVALID_ARGUMENT if the file is no module for this tutti.
const ModuleEntry& load_module(std::string_view transport);

}  // namespace tutti
