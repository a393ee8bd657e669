/// What a trace knows of the tensors that are alive. TensorTracker writes it; queries only read it.
#pragma once

#include "alias_tracker.h"
#include "function_stack.h"

namespace gradwalk::trace {

/// A tensor as the trace last saw it.
struct TensorState {
  Id value = kNoId;
  Id content = kNoId;  ///< of its memory, when it took this value
  Id call = kNoId;     ///< the FunctionCall that it was made in, until it is read outside that
  bool requires_grad = false;
  bool was_read = false;
};

/// The tape of one trace, with the tables that link live tensors and nodes to it.
struct TensorTables {
  Tape tape;
  NodeIndex nodes;
  WeakTable<TensorImpl, TensorState> tensors;
  AliasTracker aliases;
  FunctionCalls calls;

  /// Returns the op that made the tensor's grad_fn, or kNoId.
  Id op_of_grad_fn(const TensorImpl* tensor) const {
    const Node* grad_fn = internals::stored_grad_fn(tensor);
    return grad_fn ? nodes.op_of(tape, id_of(*grad_fn)) : kNoId;
  }
};

}  // namespace gradwalk::trace
