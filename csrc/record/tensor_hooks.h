/// Reports what a Tensor does without an operator: .data, requires_grad, and ways out of torch.
#pragma once

#include <c10/core/TensorImpl.h>
#include <pybind11/pybind11.h>

namespace gradwalk::trace {

/// These two install and remove the hooks on torch.Tensor. Both need the GIL, and may be called
/// twice.
void install_tensor_hooks();
void remove_tensor_hooks();

/// Sets the function to call with each plain tensor whose .grad a traced thread reads and finds to
/// be None. It is called only while the hooks are installed. Pass None to remove it.
void listen_to_empty_grads(pybind11::object listener);

/// Is told when a tensor's requires_grad is turned off, on any thread, with or without a trace.
struct FreezeListener {
  virtual void note_frozen(const c10::TensorImpl* tensor) = 0;
  virtual ~FreezeListener() = default;
};

/// These two add and remove a listener. Both need the GIL. Removing one twice is harmless.
void add_freeze_listener(FreezeListener* listener);
void remove_freeze_listener(FreezeListener* listener);

}  // namespace gradwalk::trace
