// The operations of the C ABI as methods of Communicator, with their options and batches.
#pragma once

#include "python/core/communicator.hpp"

namespace tutti::python {

void bind_operations(nb::module_& module, nb::class_<Communicator>& communicator);

}  // namespace tutti::python
