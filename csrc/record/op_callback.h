/// The RecordFunction callback, through which torch reports each op and each custom Function.
#pragma once

#include <ATen/record_function.h>

namespace gradwalk::trace {

/// For the calling thread; see Note [Following threads].
at::CallbackHandle add_op_callback();
bool is_op_callback(const at::RecordFunctionCallback& callback);
/// Whether the calling thread is inside an operator. What an operator does is its own business.
bool is_inside_op();

}  // namespace gradwalk::trace
