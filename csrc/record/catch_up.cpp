#include "catch_up.h"

#include <algorithm>

#include "../core/node_type.h"
#include "evictor.h"

namespace gradwalk::trace {

bool CatchUp::was_recorded(const TensorImpl* tensor) const {
  return call_that_made(tensor) != kNoId || Evictor::recall(tables_, tensor) != kNoId;
}

/// Returns the index of the FunctionCall that made the tensor's grad_fn, or kNoId.
Id CatchUp::call_that_made(const TensorImpl* tensor) const {
  const Id op = tables_.op_of_grad_fn(tensor);
  if (op == kNoId || tape_.ops[op].kind != OpKind::Call) return kNoId;
  const FunctionCalls& calls = tables_.calls;
  const auto is_earlier = [&](const FunctionCall& call) { return call.op < op; };
  return std::partition_point(calls.begin(), calls.end(), is_earlier) - calls.begin();
}

TensorState CatchUp::first_sight(const TensorImpl* tensor) const {
  if (const Id value = Evictor::recall(tables_, tensor); value != kNoId)
    return {value, value, kNoId, true, true};

  const StorageState* memory = tables_.aliases.find(tensor);
  const Node* grad_fn = internals::stored_grad_fn(tensor);
  const Id maker = tables_.op_of_grad_fn(tensor);
  const bool grad = tensor->requires_grad();
  TensorState state;
  state.call = call_that_made(tensor);
  // A wrapper such as a DTensor is made without any op, by the Function that has just returned.
  if (!grad && !memory && tensor->is_python_dispatch()) state.call = occasion_.unread_call;

  Reads reads;
  const bool memory_is_newer = memory && tape_.values[memory->content].op >= maker;
  if (maker != kNoId && state.call == kNoId && !memory_is_newer) {
    reads = sources_of_intermediate(maker, *grad_fn);
  } else if (memory) {
    reads.push_back({ReadRole::Data, memory->content});
  }
  OpKind kind = reads.empty() ? OpKind::Source : OpKind::Alias;
  if (grad_fn && maker == kNoId) {
    const bool is_ours = tables_.nodes.is_on_first_thread(id_of(*grad_fn));
    kind = is_ours ? OpKind::Untraced : OpKind::OtherThread;
  }
  advance(state, tensor, writer_.new_op(kind, kNoId), reads, grad);
  state.content = memory ? memory->content : state.value;
  return state;
}

/// Returns the values that an intermediate result of `op` was computed from, given its node. An
/// operator may save such a result for backward, and only the graph knows which of the operator's
/// arguments went into it.
Reads CatchUp::sources_of_intermediate(Id op, const Node& intermediate) const {
  Reads sources;
  c10::SmallVector<const Node*, 16> inside{&intermediate};
  for (size_t i = 0; i < std::min<size_t>(inside.size(), 64); ++i) {
    for (const Edge& edge : inside[i]->next_edges()) {
      const Node* node = edge.function.get();
      if (!node) continue;
      const Id maker = tables_.nodes.op_of(tables_.tape, id_of(*node));
      if (type_of(*node).kind == Kind::Accumulator) {
        const auto* leaf = internals::accumulated_leaf(*node).unsafeGetTensorImpl();
        if (const TensorState* state = tables_.tensors.find(leaf))
          sources.push_back({ReadRole::Data, state->value});
      } else if (maker == op) {
        if (std::find(inside.begin(), inside.end(), node) == inside.end()) inside.push_back(node);
      } else {
        for (const Read& read : tape_.reads_of(op)) {
          // The op that made such a value is not the one that made its node.
          const OpKind kind = tape_.maker(read.value()).kind;
          const bool may_be_it = kind == OpKind::Untraced || kind == OpKind::OtherThread ||
                                 kind == OpKind::Result || kind == OpKind::Replica ||
                                 kind == OpKind::Refresh || kind == OpKind::Alias;
          if (tape_.values[read.value()].op == maker || may_be_it) sources.push_back(read);
        }
      }
    }
  }
  return sources;
}

void CatchUp::advance(TensorState& state, const TensorImpl* tensor, Op op,
                      c10::ArrayRef<Read> reads, bool grad) const {
  writer_.push(op, reads);
  state.value = writer_.push_value(next_value(state.value, grad, tensor));
  state.requires_grad = tensor->requires_grad();
}

void CatchUp::update(TensorState& state, const TensorImpl* tensor) const {
  if (state.call != kNoId) leave_functions(state, tensor);
  see_writes(state, tensor);
  if (state.requires_grad != tensor->requires_grad()) see_requires_grad(state, tensor);
}

/// Appends an op for each Function that the tensor was made in and that has since returned.
void CatchUp::leave_functions(TensorState& state, const TensorImpl* tensor) const {
  const FunctionCalls& calls = tables_.calls;
  for (; state.call != kNoId && !calls[state.call].open; state.call = calls[state.call].parent) {
    const FunctionCall& call = calls[state.call];
    if (call.replicates) {
      leave_broadcast(state, tensor, call.op);
      continue;
    }
    const Op entry = tape_.ops[call.op];
    // Inside another Function nothing has a grad_fn to show; see Note [Values inside a Function].
    const bool is_outermost = entry.context == Context::Plain;
    const bool grad = is_outermost
                          ? tensor->requires_grad()
                          : tape_.values[entry.first_value].grad &&
                                (entry.context == Context::Function || !is_discrete(tensor));
    Op result = writer_.new_op(OpKind::Result, entry.site, entry.name);
    result.call = call.op;
    result.context = call.inside;

    // An output depends on every argument, since a kernel that no trace sees may have computed it.
    // A tensor that the Function only saved, and that backward now reads, does not.
    const bool is_output =
        grad ? !is_outermost || internals::stored_grad_fn(tensor) : !occasion_.in_backward;
    const ReadRole role = call.inside == Context::Function ? ReadRole::Data : ReadRole::Structure;
    advance(state, tensor, result, is_output ? Reads{{role, entry.first_value}} : Reads{}, grad);
  }
}

/// Links an output of nn.DataParallel's Broadcast to the one argument that it is a copy of.
/// Broadcast returns a copy of each argument for the first device, then for the second, and so on.
void CatchUp::leave_broadcast(TensorState& state, const TensorImpl* tensor, Id call_op) const {
  if (!internals::stored_grad_fn(tensor)) return;
  const auto arguments = tape_.reads_of(call_op);
  const Id original = arguments[internals::output_nr(tensor) % arguments.size()].value();
  const Op entry = tape_.ops[call_op];
  state.value = kNoId;
  advance(state, tensor, writer_.new_op(OpKind::Replica, entry.site, entry.name),
          {{ReadRole::Data, original}}, true);
}

/// Accounts for a grad_fn that a tensor has gained without an op, as from a C++ Function. Such a
/// Function announces nothing. Its forward shows as ops without grad whose result then has a node,
/// one that was made just before the first of them. One op is written for them all.
void CatchUp::leave_cpp_function(TensorState& state, const TensorImpl* tensor) const {
  const Id last = tape_.values[state.value].op;
  const Op last_op = tape_.ops[last];
  const uint64_t node = internals::stored_grad_fn(tensor)->sequence_nr();
  const bool is_function =
      last_op.span != kNoId && last_op.grad_off &&
      tables_.nodes.first_sequence(last_op.span) + last_op.sequence == node + 1;
  if (!is_function) {
    advance(state, tensor, writer_.new_op(OpKind::Refresh, last_op.site), {}, true);
    return;
  }
  Reads arguments;
  for (Id number = last; number != kNoId; --number) {
    const Op& op = tape_.ops[number];
    if (op.span != last_op.span) continue;
    if (op.sequence != last_op.sequence) break;
    for (const Read& read : tape_.reads_of(number)) {
      const Op& maker = tape_.maker(read.value());
      const bool is_inner =
          maker.span == op.span && maker.sequence == op.sequence && maker.grad_off;
      if (op.grad_off && !is_inner) arguments.push_back({ReadRole::Data, read.value()});
    }
  }
  state.value = kNoId;
  advance(state, tensor, writer_.new_op(OpKind::Compute, last_op.site, last_op.name), arguments,
          true);
  if (const StorageState* memory = tables_.aliases.find(tensor)) state.content = memory->content;
}

/// Appends a Refresh op if the tensor's memory has been written through another tensor.
void CatchUp::see_writes(TensorState& state, const TensorImpl* tensor) const {
  const StorageState* memory = tables_.aliases.find(tensor);
  if (!memory || memory->content == state.content) return;
  const bool same_history = memory->history == internals::view_root(tensor);
  const bool grad_inside_function =
      state.call != kNoId &&
      (tape_.values[state.value].grad || (same_history && tape_.values[memory->content].grad));
  const Op write = tape_.maker(memory->content);
  writer_.push(writer_.new_op(OpKind::Refresh, write.site, write.name),
               {{same_history ? ReadRole::Data : ReadRole::Foreign, memory->content}});
  Value value = next_value(state.value, tensor->requires_grad() || grad_inside_function, tensor);
  value.continues = state.value >= memory->overwritten;
  state.value = writer_.push_value(value);
  state.requires_grad = tensor->requires_grad();
  state.content = memory->content;
}

/// Appends an op for a change of requires_grad that no hook reported.
void CatchUp::see_requires_grad(TensorState& state, const TensorImpl* tensor) const {
  if (internals::stored_grad_fn(tensor)) return leave_cpp_function(state, tensor);
  // Constructors set the flag after their last op: nn.Parameter(h), requires_grad=True.
  const bool by_constructor = !state.was_read && occasion_.is_recording;
  const Id site = by_constructor ? tape_.maker(state.value).site : kNoId;
  const OpKind kind = state.requires_grad ? OpKind::Freeze : OpKind::Enable;
  advance(state, tensor, writer_.new_op(kind, site), {}, !state.requires_grad);
}

}  // namespace gradwalk::trace
