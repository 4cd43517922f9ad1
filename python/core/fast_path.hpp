// The fast path for plain arrays: contiguous NumPy arrays and CPU tensors, of no subclass. For a
// small call, reading an array in Python costs ten times the communication. Whatever is not plain,
// or is wrong in any way, gets None from these functions and takes the general path, through
// Python.
#pragma once

#include "python/core/communicator.hpp"

namespace tutti::python {

void bind_fast_path(nb::module_& module, nb::class_<Communicator>& communicator);

}  // namespace tutti::python
