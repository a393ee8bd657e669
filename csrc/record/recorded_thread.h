/// The state that one trace keeps for each thread that it records.
#pragma once

#include <c10/core/InferenceMode.h>

#include "kernel_launch.h"
#include "tensor_tables.h"

namespace gradwalk::trace {

/// One thread's tape writer, open Function calls and kernel launch.
struct RecordedThread {
  /// Opens a span for the calling thread.
  RecordedThread(TensorTables& tables, int outer_backward)
      : writer(tables.tape, tables.nodes,
               tables.nodes.open_span(
                   {at::RecordFunction::currentThreadId(), at::sequence_number::peek()})),
        functions(tables.calls),
        outer_backward(outer_backward) {}

  TapeWriter writer;
  FunctionStack functions;
  KernelLaunch launch;
  /// The backward pass that the thread was in when recording began, or -1. That one is not traced.
  int outer_backward;

  /// Returns whether the thread is in a backward pass that began under the trace.
  bool in_backward() const { return internals::running_backward() != outer_backward; }

  /// Returns a new op that torch is about to run, marked with the modes that it runs in.
  Op begin_op(OpKind kind, uint32_t name, Id site) const {
    Op op = writer.new_op(kind, site, name);
    op.inference = c10::InferenceMode::is_enabled();
    op.engine = in_backward();
    op.grad_off = !c10::GradMode::is_enabled();
    functions.apply_to(op);
    return op;
  }
};

}  // namespace gradwalk::trace
