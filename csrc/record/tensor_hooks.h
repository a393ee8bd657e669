/// Reports what a Tensor does without an operator: .data, requires_grad, and ways out of torch.
#pragma once

#include <pybind11/pybind11.h>

namespace gradwalk::trace {

/// Both need the GIL, and may be called twice.
void install_tensor_hooks();
void remove_tensor_hooks();

/// While the hooks are in place, it is called with each plain tensor whose .grad a traced thread
/// reads, and finds to be None. None for no listener.
void listen_to_empty_grads(pybind11::object listener);

}  // namespace gradwalk::trace
