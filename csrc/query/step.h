/// The unit that every search over a tape works on.
#pragma once

#include "../core/names.h"
#include "../tape/sites.h"
#include "../tape/tape.h"

namespace gradwalk::trace {

/// One value flows into a later one. The searches meet the steps from the end of the tape to its
/// start, so all that follows `to` is known when a step is met.
struct TapeLink {
  Id from;
  Id to;
  Id op_number;  ///< of the op that made `to`
  const Op& op;
  bool is_read;  ///< the op read `from`; else both are values of one tensor
  bool is_cut;   ///< no edge of the graph follows this step
  bool carries_gradient;
};

/// Whether the gradient is lost on the way from a value that an op read to one that it made; or,
/// for a value that had no gradient to lose, whether it would have been.
inline bool is_cut(const Tape& tape, Id from, Role role, Id to) {
  const Value &in = tape.values[from], &out = tape.values[to];
  const Op& op = tape.ops[out.op];
  if (role == Role::Captured) return in.grad;
  if (op.kind == OpKind::Store || op.kind == OpKind::Refresh)
    return in.grad && (role == Role::Foreign || !out.grad);
  if (op.context == Context::Function && op.kind != OpKind::Result) return false;
  if (role == Role::Foreign) return true;
  if (op.kind == OpKind::Detach || op.kind == OpKind::Escape || op.kind == OpKind::Collective)
    return true;
  if (in.grad) return !out.grad || op.grad_off || op.context == Context::DeadCheckpoint;
  return !in.discrete && (out.discrete || (op.grad_off && !tape.ops[in.op].grad_off));
}

/// The same, for the step from a tensor's previous value to `to`.
inline bool is_cut_in_place(const Tape& tape, Id to) {
  const Value& out = tape.values[to];
  return tape.ops[out.op].kind == OpKind::Enable || (tape.values[out.previous].grad && !out.grad);
}

/// "add_" is "add".
inline std::string_view plain(std::string_view name) {
  return name.substr(0, name.find_last_not_of('_') + 1);
}

inline bool has_zero_derivative(const Tape& tape, const Op& op) {
  return op.zeroes ||
         (op.kind == OpKind::Compute && op.context != Context::Function &&
          one_of(plain(tape.names[op.name]), {"sign", "sgn", "round", "floor", "ceil", "trunc"}));
}

}  // namespace gradwalk::trace
