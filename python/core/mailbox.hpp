// Carries the library's callbacks to a Python thread. They run on the library's threads and must
// not block, so they can neither take the GIL nor run a user's code.
#pragma once

#include <cstdint>

#include "python/core/calls.hpp"

namespace tutti::python {

// A tutti_callback whose context is a token of Python's choosing.
void deliver(void* token, tutti_status status, const char* text);
inline void* as_context(uintptr_t token) { return reinterpret_cast<void*>(token); }

// Waits for the next delivery, and gives its token and its error or None.
nb::tuple next_delivery();

}  // namespace tutti::python
