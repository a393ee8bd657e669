/// The RecordFunction callback, through which torch reports each op and each custom Function.
#pragma once

#include <ATen/record_function.h>

namespace gradwalk::trace {

/// For the calling thread; see Note [Following threads].
at::CallbackHandle add_op_callback();
/// Its handle on the calling thread, be it the thread's own or the engine's copy.
at::CallbackHandle callback_handle();
/// Whether the calling thread is inside an operator. What an operator does is its own business.
bool is_inside_op();

}  // namespace gradwalk::trace
