// The fused product as a method of Communicator, and its weights.
#pragma once

#include "python/core/communicator.hpp"

namespace tutti::python {

void bind_fused(nb::module_& module, nb::class_<Communicator>& communicator);

}  // namespace tutti::python
