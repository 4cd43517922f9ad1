// Lets the library use a torch.distributed Store as its tutti_store.
#pragma once

#include <exception>

#include "python/core/calls.hpp"

namespace tutti::python {

// The library calls the store without the GIL, and only during tutti_comm_init.
class PythonStore {
 public:
  explicit PythonStore(nb::object store) : store_(std::move(store)) {}

  // The result points to this object.
  tutti_store callbacks();
  // Raises the store's exception, if it had one. That tells more than the library's own failure.
  void raise_if_failed() const;

 private:
  static tutti_status set(void* context, const char* key, const void* value, size_t size);
  static tutti_status get(void* context, const char* key, void* value, size_t capacity,
                          size_t* size);
  template <class Function>
  tutti_status call_with_gil(Function&& function);

  nb::object store_;
  std::exception_ptr error_;
};

}  // namespace tutti::python
