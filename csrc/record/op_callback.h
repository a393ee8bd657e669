/// The RecordFunction callback, through which torch reports each op and each custom Function.
#pragma once

#include <ATen/record_function.h>

namespace gradwalk::trace {

/// Installs the callback on the calling thread. See Note [Following threads].
at::CallbackHandle add_op_callback();
/// Returns the callback's handle on the calling thread, whether that is the thread's own or the
/// engine's copy. The handle is invalid if the thread has no callback.
at::CallbackHandle callback_handle();
/// Returns whether the calling thread is inside an operator, where nothing is recorded.
bool is_inside_op();

}  // namespace gradwalk::trace
