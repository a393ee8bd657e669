#include "tensor_lookup.h"

#include "../core/node_type.h"

namespace gradwalk::trace {

Id TensorLookup::value_of(const TensorImpl* tensor) {
  if (const auto found = found_.find(tensor); found != found_.end()) return found->second;
  const TensorState* known = tables_.tensors.find(tensor);
  if (!known && !catch_up_.was_recorded(tensor)) return kNoId;
  TensorState state = known ? *known : catch_up_.first_sight(tensor);
  catch_up_.update(state, tensor);
  return found_[tensor] = state.value;
}

Id TensorLookup::value_of(const Edge& edge) {
  const Node& node = *edge.function;
  if (type_of(node).kind == Kind::Accumulator)
    return value_of(internals::accumulated_leaf(node).unsafeGetTensorImpl());
  const Tape& tape = tables_.tape;
  const Id op = tables_.nodes.op_of(tape, id_of(node));
  // The outputs of a compiled region cannot be told from its node.
  if (op == kNoId || tape.ops[op].kind == OpKind::Region) return kNoId;
  return std::min(tape.ops[op].first_value + edge.input_nr, tape.end_value(op) - 1);
}

bool TensorLookup::made_after_trace(const Node& node) const {
  // An accumulator has no edges, and the largest sequence number whenever it is made.
  return !node.next_edges().empty() && tables_.nodes.made_after_trace(id_of(node));
}

bool TensorLookup::add_output(const TensorImpl* tensor, const Edge& root, std::vector<Id>& values) {
  const bool changed_since = root.is_valid() && made_after_trace(*root.function);
  if (const Id value = tensor && !changed_since ? value_of(tensor) : kNoId; value != kNoId) {
    values.push_back(value);
    return true;
  }
  bool is_whole = !tensor && !changed_since;
  std::vector<const Edge*> stack{&root};
  ska::flat_hash_set<const Node*> seen;
  while (!stack.empty()) {
    const Edge& edge = *stack.back();
    stack.pop_back();
    if (!edge.is_valid()) continue;
    if (made_after_trace(*edge.function)) {
      if (!seen.insert(edge.function.get()).second) continue;
      for (const Edge& next : edge.function->next_edges()) stack.push_back(&next);
    } else if (const Id value = value_of(edge); value != kNoId) {
      values.push_back(value);
    } else {
      is_whole = false;
    }
  }
  return is_whole;
}

}  // namespace gradwalk::trace
