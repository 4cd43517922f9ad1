#include "python/core/store.hpp"

#include <algorithm>

namespace tutti::python {

template <class Function>
tutti_status PythonStore::call_with_gil(Function&& function) {
  const nb::gil_scoped_acquire gil;
  // A signal handler's exception may be pending, and Python cannot be called while one is set.
  const nb::error_scope pending;
  try {
    return function();
  } catch (const std::exception&) {
    if (!error_) error_ = std::current_exception();
    return TUTTI_SYSTEM_ERROR;
  }
}

tutti_status PythonStore::set(void* context, const char* key, const void* value, size_t size) {
  auto& self = *static_cast<PythonStore*>(context);
  return self.call_with_gil([&] {
    self.store_.attr("set")(key, nb::bytes(value, size));
    return TUTTI_OK;
  });
}

tutti_status PythonStore::get(void* context, const char* key, void* value, size_t capacity,
                              size_t* size) {
  auto& self = *static_cast<PythonStore*>(context);
  return self.call_with_gil([&] {
    // Store.get blocks until the key is set, and Ctrl-C cannot end that wait.
    nb::list keys;
    keys.append(key);
    if (!nb::cast<bool>(self.store_.attr("check")(keys))) return TUTTI_TIMEOUT;
    const auto bytes = nb::cast<nb::bytes>(self.store_.attr("get")(key));
    *size = bytes.size();
    std::copy_n(bytes.c_str(), std::min(capacity, *size), static_cast<char*>(value));
    return TUTTI_OK;
  });
}

tutti_store PythonStore::callbacks() {
  return {.struct_size = sizeof(tutti_store), .context = this, .set = set, .get = get};
}

void PythonStore::raise_if_failed() const {
  if (error_) std::rethrow_exception(error_);
}

}  // namespace tutti::python
