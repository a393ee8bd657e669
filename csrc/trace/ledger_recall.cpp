/// How the ledger lets go of tensors, and knows them when it meets them again.
#include <ATen/SequenceNumber.h>

#include <algorithm>

#include "ledger.h"

namespace gradwalk::trace {

// Note [Forgetting]
// The graph keeps most activations alive until backward, and table entries for them all would be
// most of a trace. But a result that has a grad_fn, and its memory to itself, can be found again by
// that node. So unless it is changed or aliased soon, its entries go.

uint32_t Ledger::port_of(const TensorImpl* tensor, Id op) const {
  const Node* grad_fn = internals::stored_grad_fn(tensor);
  if (!grad_fn || grad_fn->thread_id() != thread_id_) return kNoId;
  const uint64_t step = grad_fn->sequence_nr() - first_sequence_ - tape.ops[op].sequence;
  const uint32_t output_nr = internals::output_nr(tensor);
  return step < (1 << 24) && output_nr < 255 ? step << 8 | output_nr : kNoId;
}

void Ledger::forget_later(const TensorImpl* tensor, Id value) {
  const Id op = tape.values[value].op;
  if ((tape.values[value].port = port_of(tensor, op)) == kNoId) return;
  const Recent old =
      std::exchange(recent_[recent_count_++ % recent_.size()], {tensor, storage_of(tensor), value});
  if (!old.tensor) return;
  const Held* held = tensors_.last_at(old.tensor);
  const Memory* memory = memories_.last_at(old.storage);
  if (!held || held->value != old.value || !memory || memory->content != old.value ||
      memory->shared)
    return;
  // The elements of a foreach op share one node, which then names only the last of them.
  const Value& made = tape.values[old.value];
  if (made.op == op ||
      tape.ops[made.op + 1].sequence <= tape.ops[made.op].sequence + (made.port >> 8))
    return;
  tensors_.erase(old.tensor);
  memories_.erase(old.storage);
}

Id Ledger::forgotten_value(const TensorImpl* tensor) const {
  const Node* grad_fn = internals::stored_grad_fn(tensor);
  const Id op = grad_fn ? op_of(grad_fn->sequence_nr(), grad_fn->thread_id()) : kNoId;
  const uint32_t port = op == kNoId ? kNoId : port_of(tensor, op);
  if (port == kNoId) return kNoId;
  for (Id value = tape.ops[op].first_value; value < tape.end_value(op); ++value) {
    if (tape.values[value].port == port) return value;
  }
  return kNoId;
}

bool Ledger::recall(Held& held, const TensorImpl* tensor) {
  const auto* storage = storage_of(tensor);
  const Id value = storage ? forgotten_value(tensor) : kNoId;
  if (value == kNoId) return false;
  held = {value, value, kNoId, true, true};
  Memory* memory = memories_.find(storage);
  if (!memory) memory = &(memories_.add(storage) = {value, 0, tensor});
  memory->shared = true;  // this may be the copy of it that was saved for backward
  return true;
}

Id Ledger::release(const TensorImpl* tensor) {
  const Id value = tensors_.find(tensor) ? current(tensor) : kNoId;
  tensors_.erase(tensor);
  return value;
}

void Ledger::adopt(const TensorImpl* tensor, Id value) {
  if (value == kNoId || tensors_.find(tensor)) return;
  const auto* storage = storage_of(tensor);
  const Memory* memory = storage ? memories_.find(storage) : nullptr;
  tensors_.add(tensor) = {value, memory ? memory->content : kNoId, kNoId, tensor->requires_grad(),
                          true};
}

void Ledger::forget(const TensorImpl* tensor) {
  tensors_.erase(tensor);
  memories_.erase(storage_of(tensor));
}

/// Note [Pins outlive the block]
/// torch.utils.swap_tensors, which Module.to() may use, refuses a tensor that has a weak reference.
/// So a closed trace lets go of leaves, and knows them by their address together with their memory.
void Ledger::close() {
  const bool here = at::RecordFunction::currentThreadId() == thread_id_;
  const uint64_t recorded = tape.ops.empty() ? 0 : tape.ops.back().sequence + 1;
  while (!open_calls_.empty()) leave_function(open_calls_.back().key);
  tensors_.sweep([&](const TensorImpl* tensor, Held& held) {
    if (!here) return false;  // its own thread may be freeing it
    if (held.requires_grad != tensor->requires_grad()) catch_up(held, tensor);
    const auto* storage = storage_of(tensor);
    if (!storage || internals::stored_grad_fn(tensor) || internals::view_root(tensor) != tensor)
      return false;
    parked_.emplace(tensor, Parked{StoragePin(storage), held});
    return true;
  });
  memories_.sweep();
  end_sequence_ = here ? at::sequence_number::peek() : first_sequence_ + recorded;
}

Id Ledger::look_up(const TensorImpl* tensor) {
  Held* held = tensors_.find(tensor);
  if (const auto found = parked_.find(tensor); !held && found != parked_.end()) {
    const bool same = found->second.storage.holds(storage_of(tensor)) &&
                      !internals::stored_grad_fn(tensor) && internals::view_root(tensor) == tensor;
    if (same) held = &found->second.held;
  }
  if (!held && (call_that_made(tensor) != kNoId || forgotten_value(tensor) != kNoId))
    held = &meet(tensor);
  if (!held) return kNoId;
  catch_up(*held, tensor);
  return held->value;
}

bool Ledger::lost_sight_of(const TensorImpl* tensor) const {
  const auto found = parked_.find(tensor);
  return found != parked_.end() && !found->second.storage.holds(storage_of(tensor));
}

bool Ledger::made_later(const Node& node) const {
  return node.thread_id() == thread_id_ && node.sequence_nr() >= end_sequence_ &&
         !node.next_edges().empty();
}

Id Ledger::op_of(uint64_t sequence_nr, uint64_t thread_id) const {
  if (thread_id != thread_id_ || sequence_nr < first_sequence_ || sequence_nr >= end_sequence_)
    return kNoId;
  const auto before = [](uint64_t sequence, const Op& op) { return sequence < op.sequence; };
  const auto after =
      std::upper_bound(tape.ops.begin(), tape.ops.end(), sequence_nr - first_sequence_, before);
  return after - tape.ops.begin() - 1;
}

}  // namespace gradwalk::trace
