/// Reports what a Tensor does without an operator: .data, requires_grad, and ways out of torch.
#pragma once

#include <c10/core/TensorImpl.h>
#include <pybind11/pybind11.h>

namespace gradwalk::trace {

/// Both need the GIL, and may be called twice.
void install_tensor_hooks();
void remove_tensor_hooks();

/// While the hooks are in place, it is called with each plain tensor whose .grad a traced thread
/// reads, and finds to be None. None for no listener.
void listen_to_empty_grads(pybind11::object listener);

/// Hears when a tensor's requires_grad is turned off, on any thread and with or without a trace.
struct FreezeListener {
  virtual void note_frozen(const c10::TensorImpl* tensor) = 0;
  virtual ~FreezeListener() = default;
};

/// Both need the GIL. The second may be called twice.
void add_freeze_listener(FreezeListener* listener);
void remove_freeze_listener(FreezeListener* listener);

}  // namespace gradwalk::trace
