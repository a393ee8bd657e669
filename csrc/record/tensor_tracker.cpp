#include "tensor_tracker.h"

namespace gradwalk::trace {

TensorState& TensorTracker::current(RecordedThread& thread, const TensorImpl* tensor) {
  Id& unread_call = thread.functions.unread_call;
  TensorState* state = tables_.tensors.find(tensor);
  // Asking the engine costs more than the rest, and the answer matters only outside a Function.
  const bool in_backward = (!state || state->call != kNoId) && thread.in_backward();
  const CatchUp catch_up(tables_, thread.writer, {true, in_backward, unread_call});
  if (!state) {
    const TensorState first = catch_up.first_sight(tensor);
    state = &(tables_.tensors.add(tensor) = first);
    // If it was evicted, this may be the copy that was saved for backward, so the memory is shared.
    if (tables_.aliases.note_tensor(tensor, first.value) && first.was_read)
      tables_.aliases.note_tensor(tensor, first.value);
  }
  if (state->call != kNoId && state->call == unread_call) unread_call = kNoId;
  catch_up.update(*state, tensor);
  state->was_read = true;
  return *state;
}

Read TensorTracker::read(RecordedThread& thread, const TensorImpl* tensor) {
  const TensorState& state = current(thread, tensor);
  const bool is_captured = thread.functions.captures(state.value, state.call);
  return {is_captured ? ReadRole::Captured : ReadRole::Data, state.value};
}

void TensorTracker::append(RecordedThread& thread, const Op& op, c10::ArrayRef<Read> reads,
                           c10::ArrayRef<Output> outputs) {
  const Tape& tape = tables_.tape;
  const Id first = tape.values.size();
  const Id number = thread.writer.push(op, reads);
  if (op.kind == OpKind::Escape)
    thread.writer.push_value(first_value(passes_gradient(tape, op, reads, nullptr)));

  for (const auto& [tensor, access] : outputs) {
    TensorState* state = tables_.tensors.find(tensor);
    if (!state) state = &tables_.tensors.add(tensor);
    const bool in_place = access != Access::Reads && state->value != kNoId;
    const bool inside_function = op.context != Context::Plain && op.kind != OpKind::Detach;
    const bool keeps_grad =
        in_place && tape.values[state->value].grad && (tensor->requires_grad() || inside_function);
    Value value = next_value(in_place ? state->value : kNoId,
                             keeps_grad || passes_gradient(tape, op, reads, tensor), tensor);
    value.continues = access == Access::Updates;
    if (access == Access::Reads && op.context == Context::Plain &&
        internals::view_root(tensor) == tensor) {
      value.port = Evictor::port_for(tables_, op, tensor);
    }
    *state = {thread.writer.push_value(value), state->content, thread.functions.innermost(),
              tensor->requires_grad(), false};
    note_for_backward(op, number, {tensor, access});
  }
  // This comes last, since a write adds an op, and the values of this one must lie side by side.
  for (size_t i = 0; i < outputs.size(); ++i) note_output(thread, op, outputs[i], first + i);
}

/// Notes what may make a later backward pass raise.
void TensorTracker::note_for_backward(const Op& op, Id number, const Output& output) {
  const auto& [tensor, access] = output;
  const Node* grad_fn = internals::stored_grad_fn(tensor);
  if (grad_fn && grad_fn->sequence_nr() == UINT64_MAX && op.kind == OpKind::Compute)
    tables_.tape.raising_nodes.push_back({reinterpret_cast<uintptr_t>(grad_fn), number});
  if (access != Access::Reads && op.kind != OpKind::Lift && op.kind != OpKind::Detach)
    note_write(number, tensor);
}

void TensorTracker::note_write(Id number, const TensorImpl* tensor) {
  const TensorImpl* root = internals::view_root(tensor);
  tables_.tape.writes.push_back({internals::version_counter_of(tensor), number,
                                 internals::version_of(tensor), root != tensor,
                                 root->requires_grad() && !internals::stored_grad_fn(root)});
}

/// Notes what an op did to the memory of one output, for the other tensors that share it.
void TensorTracker::note_output(RecordedThread& thread, const Op& op, const Output& output,
                                Id value) {
  const auto& [tensor, access] = output;
  if (!storage_of(tensor)) return;
  if (tables_.aliases.note_tensor(tensor, value)) {
    tables_.tensors.find(tensor)->content = value;
    if (tables_.tape.values[value].port != kNoId) evictor_.queue(tables_, tensor, value);
    return;
  }
  const bool writes = access == Access::Updates || access == Access::Overwrites;
  if (writes && op.kind != OpKind::Detach && op.kind != OpKind::Lift)
    tables_.aliases.note_write(thread.writer, op, tensor, value, access == Access::Overwrites);
  tables_.tensors.find(tensor)->content = tables_.aliases.find(tensor)->content;
}

void TensorTracker::note_requires_grad(RecordedThread& thread, const TensorImpl* tensor, Id site) {
  TensorState* state = tables_.tensors.find(tensor);
  if (!state || state->requires_grad == tensor->requires_grad()) return;
  const Op op = thread.writer.new_op(state->requires_grad ? OpKind::Freeze : OpKind::Enable, site);
  CatchUp(tables_, thread.writer, {}).advance(*state, tensor, op, {}, !state->requires_grad);
}

void TensorTracker::note_swap(RecordedThread& thread, const TensorImpl* old,
                              const TensorImpl* fresh, Id site, Id module) {
  Tape& tape = tables_.tape;
  const Id old_value = current(thread, old).value, fresh_value = current(thread, fresh).value;
  const auto last_swap = [&](Id value) {
    while (value != kNoId && tape.maker(value).kind != OpKind::Swap)
      value = tape.values[value].previous;
    return value;
  };
  const Id came_in = last_swap(old_value), went_out = last_swap(fresh_value);
  const bool restores = went_out != kNoId && came_in == went_out + 1 &&
                        tape.values[came_in].op == tape.values[went_out].op &&
                        !tape.swap_at(tape.values[came_in].op).restores;
  const TapeWriter& writer = thread.writer;
  tape.swaps.push_back({writer.push(writer.new_op(OpKind::Swap, site), {}), module, restores});
  for (const auto& [tensor, value] : {std::pair(old, old_value), std::pair(fresh, fresh_value)}) {
    tables_.tensors.find(tensor)->value =
        writer.push_value(next_value(value, tape.values[value].grad, tensor));
  }
}

std::optional<TensorState> TensorTracker::release(const TensorImpl* tensor) {
  const TensorState* found = tables_.tensors.find(tensor);
  const auto state = found ? std::optional(*found) : std::nullopt;
  tables_.tensors.erase(tensor);
  return state;
}

void TensorTracker::adopt(const TensorImpl* tensor, TensorState state) {
  if (knows(tensor)) return;
  const StorageState* memory = tables_.aliases.find(tensor);
  state.content = memory ? memory->content : kNoId;
  state.requires_grad = tensor->requires_grad();
  tables_.tensors.add(tensor) = state;
}

void TensorTracker::forget(const TensorImpl* tensor) {
  tables_.tensors.erase(tensor);
  tables_.aliases.forget(storage_of(tensor));
}

}  // namespace gradwalk::trace
