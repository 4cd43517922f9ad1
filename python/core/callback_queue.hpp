// Carries the library's callbacks to a Python thread. The library calls back on its own threads,
// which must not block, so they can neither take the GIL nor run a user's code.
#pragma once

#include <cstdint>

#include "python/core/calls.hpp"

namespace tutti::python {

// A tutti_callback whose context is a token of Python's choosing.
void enqueue_completion(void* token, tutti_status status, const char* text);
inline void* as_context(uintptr_t token) { return reinterpret_cast<void*>(token); }

// Waits for the next completion, and returns its token.
uintptr_t next_completion();

}  // namespace tutti::python
