/// Defines the link between two values, which is the unit that the searches over a tape work on.
#pragma once

#include "../core/names.h"
#include "../tape/sites.h"
#include "../tape/tape.h"

namespace gradwalk::trace {

/// The flow of one value into a later one. The searches meet the links from the end of the tape to
/// its start, so all that follows `to` is known when a link is met.
struct TapeLink {
  Id from;
  Id to;
  Id op_number;  ///< of the op that made `to`
  const Op& op;
  bool is_read;  ///< the op read `from`; else both are values of one tensor
  bool is_cut;   ///< no edge of the graph follows this link
  bool carries_gradient;
};

/// Returns whether the gradient is lost on the way from a value that an op read to one that it
/// made. For a value that had no gradient to lose, it returns whether one would have been lost.
inline bool is_cut(const Tape& tape, Id from, ReadRole role, Id to) {
  const Value &in = tape.values[from], &out = tape.values[to];
  const Op& op = tape.ops[out.op];
  if (role == ReadRole::Captured) return in.grad;
  if (op.kind == OpKind::Store || op.kind == OpKind::Refresh)
    return in.grad && (role == ReadRole::Foreign || !out.grad);
  if (op.context == Context::Function && op.kind != OpKind::Result) return false;
  if (role == ReadRole::Foreign) return true;
  if (op.kind == OpKind::Detach || op.kind == OpKind::Escape || op.kind == OpKind::Collective)
    return true;
  if (in.grad) return !out.grad || op.grad_off || op.context == Context::DeadCheckpoint;
  return !in.discrete && (out.discrete || (op.grad_off && !tape.ops[in.op].grad_off));
}

/// Returns whether the link from a tensor's previous value to `to` is a cut.
inline bool is_cut_in_place(const Tape& tape, Id to) {
  const Value& out = tape.values[to];
  return tape.ops[out.op].kind == OpKind::Enable || (tape.values[out.previous].grad && !out.grad);
}

/// Returns an op's name without trailing underscores, so that "add_" becomes "add".
inline std::string_view plain(std::string_view name) {
  return name.substr(0, name.find_last_not_of('_') + 1);
}

/// Returns whether the op's derivative is zero, as that of sign() or round() is.
inline bool has_zero_derivative(const Tape& tape, const Op& op) {
  return op.zeroes ||
         (op.kind == OpKind::Compute && op.context != Context::Function &&
          one_of(plain(tape.names[op.name]), {"sign", "sgn", "round", "floor", "ceil", "trunc"}));
}

}  // namespace gradwalk::trace
