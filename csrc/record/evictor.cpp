#include "evictor.h"

namespace gradwalk::trace {

uint32_t Evictor::port_for(const TensorTables& tables, const Op& op, const TensorImpl* tensor) {
  const Node* grad_fn = internals::stored_grad_fn(tensor);
  return grad_fn ? tables.nodes.port_of(op, id_of(*grad_fn), internals::output_nr(tensor)) : kNoId;
}

Id Evictor::recall(const TensorTables& tables, const TensorImpl* tensor) {
  const Tape& tape = tables.tape;
  const Id op = storage_of(tensor) ? tables.op_of_grad_fn(tensor) : kNoId;
  const uint32_t port = op == kNoId ? kNoId : port_for(tables, tape.ops[op], tensor);
  if (port == kNoId) return kNoId;
  for (Id value = tape.ops[op].first_value; value < tape.end_value(op); ++value) {
    if (tape.values[value].port == port) return value;
  }
  return kNoId;
}

void Evictor::queue(TensorTables& tables, const TensorImpl* tensor, Id value) {
  const Tape& tape = tables.tape;
  const Candidate old =
      std::exchange(waiting_[count_++ % waiting_.size()], {tensor, storage_of(tensor), value});
  if (!old.tensor) return;
  const TensorState* state = tables.tensors.last_at(old.tensor);
  if (!state || state->value != old.value || !tables.aliases.only_holds(old.storage, old.value))
    return;

  // The elements of a foreach op are recorded as separate ops, but share one node, which then leads
  // only to the last of them.
  const Value& made = tape.values[old.value];
  if (made.op == tape.values[value].op) return;
  const Op &maker = tape.ops[made.op], &next = tape.ops[made.op + 1];
  if (next.span == maker.span && next.sequence <= maker.sequence + (made.port >> 8)) return;

  tables.tensors.erase(old.tensor);
  tables.aliases.forget(old.storage);
}

}  // namespace gradwalk::trace
