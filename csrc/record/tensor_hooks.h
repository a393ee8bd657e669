/// Reports what a Tensor does without an operator: .data, requires_grad, and ways out of torch.
#pragma once

namespace gradwalk::trace {

/// Both need the GIL, and may be called twice.
void install_tensor_hooks();
void remove_tensor_hooks();

}  // namespace gradwalk::trace
