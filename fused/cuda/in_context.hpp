// Objects of a CUDA context that graphs may share. A graph drops its share on a thread that must
// not call CUDA, so such an object is destroyed later, with the next one of its context.
#pragma once

#include "fused/cuda/driver.hpp"

namespace tutti::fused::cuda {

void destroy_later(CUcontext context, std::shared_ptr<void> object);
// Waits for the whole device, if there is anything to destroy.
void destroy_dropped(CUcontext context);

template <class T>
class InContext {
 public:
  // The object's constructor is given the context, and then `arguments`.
  explicit InContext(CUcontext context, const auto&... arguments) : context_(context) {
    const ContextScope scope(context);
    auto object = std::make_shared<T>(context, arguments...);
    T* const address = object.get();
    shared_.reset(address, [context, object = std::move(object)](T*) mutable {
      destroy_later(context, std::move(object));
    });
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    shared_.reset();
    destroy_dropped(context_);
  }

  T* operator->() const { return shared_.get(); }
  [[nodiscard]] std::shared_ptr<void> share() const { return shared_; }

 private:
  CUcontext context_;
  std::shared_ptr<T> shared_;
};

}  // namespace tutti::fused::cuda
