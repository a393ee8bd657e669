#include "operators.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "../arithmetic.h"

namespace gradwalk::trace {
namespace {

/// Classifies an operator by its namespace, name and schema.
OpKind kind_of(std::string_view space, std::string_view name, const c10::FunctionSchema& schema) {
  if (space == "c10d") return OpKind::Collective;
  if (space != "aten") return OpKind::Compute;
  if (one_of(name, {"detach", "detach_", "detach_copy"})) return OpKind::Detach;
  if (one_of(name, {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"})) {
    return OpKind::Escape;
  }
  if (starts_with(name, "empty") || starts_with(name, "new_empty")) return OpKind::Blank;
  if (one_of(name, {"lift_fresh", "lift_fresh_copy"})) return OpKind::Lift;
  const bool is_view =
      !schema.is_mutable() && !schema.returns().empty() && schema.returns()[0].alias_info();
  const bool rearranges = is_view || rearrangement_of(name) != Rearrangement::None;
  return rearranges && !schema.is_mutable() ? OpKind::Rearrange : OpKind::Compute;
}

/// Returns what the operator called `name` does with the argument at `position`.
Access access_to(const c10::Argument& argument, size_t position, std::string_view name,
                 OpKind kind) {
  if (kind == OpKind::Collective) {  // their schemas do not say what they write
    if (position > 0 || one_of(name, {"send", "barrier", "monitored_barrier_"}))
      return Access::Reads;
    const bool updates = starts_with(name, "allreduce") || one_of(name, {"reduce_", "broadcast_"});
    return updates ? Access::Updates : Access::Overwrites;
  }
  // flatten_parameters() moves an RNN's weights into one buffer, and computes nothing from them.
  if (name == "_cudnn_rnn_flatten_weight") return Access::ShapeOnly;
  // A sparse tensor's indices do not depend on its values.
  if (one_of(name, {"_indices", "indices", "crow_indices", "col_indices"}))
    return Access::ShapeOnly;
  if (name == "lift_fresh") return Access::Updates;  // returns its argument, which is new
  if (argument.alias_info() && argument.alias_info()->isWrite()) {
    if (name == "set_") return Access::Rebinds;
    const bool overwrites = argument.is_out() || one_of(name, {"copy_", "fill_", "zero_", "normal_",
                                                               "uniform_", "random_", "bernoulli_",
                                                               "_foreach_copy_", "_foreach_zero_"});
    return overwrites ? Access::Overwrites : Access::Updates;
  }
  const bool like = name.size() > 5 && name.substr(name.size() - 5) == "_like";
  if (position == 0 && (like || starts_with(name, "new_"))) return Access::ShapeOnly;
  const bool as =
      one_of(name, {"type_as", "expand_as", "view_as", "reshape_as", "resize_as_", "to"});
  return position == 1 && as ? Access::ShapeOnly : Access::Reads;
}

}  // namespace

uint32_t Operators::name_number(const std::string& name, Tape& tape) {
  const auto [entry, is_new] = name_numbers_.emplace(name, tape.names.size());
  if (is_new) tape.names.push_back(name);
  TORCH_CHECK(entry->second < kMaxNames, "a trace has met too many kinds of op");
  return entry->second;
}

Operator* Operators::find(const at::RecordFunction& record, Tape& tape) {
  // An operator's name lives in its schema, so the address tells overloads apart. The text is
  // checked as well, since a library of operators can be unloaded.
  const char* address = record.name();
  const auto found = by_address_.find(address);
  if (found != by_address_.end() && found->second->qualified_name == address) return found->second;

  const auto schema = record.operator_schema();
  if (!schema) return nullptr;
  const std::string_view qualified = address;
  const size_t colons = qualified.find("::");
  const auto space = qualified.substr(0, colons);
  const auto name = colons == qualified.npos ? qualified : qualified.substr(colons + 2);

  Operator& op = operators_.emplace_back();
  op.qualified_name = qualified;
  op.name = name_number(std::string(space == "aten" || space == "c10d" ? name : qualified), tape);
  op.kind = kind_of(space, name, *schema);
  op.by_element = starts_with(name, "_foreach_") || starts_with(name, "_fused_") ||
                  starts_with(name, "atleast_") || one_of(name, {"broadcast_tensors", "meshgrid"});
  op.checks_updates = op.kind == OpKind::Compute && !moves_by_index(name);
  op.checks_reads = (op.kind == OpKind::Compute && name != "embedding") || is_cast(name) ||
                    op.kind == OpKind::Escape || rearrangement_of(name) == Rearrangement::Join;
  op.keeps_finite = space == "aten" && arithmetic_of(name) != Arithmetic::Other;
  op.divides = one_of(name, {"div", "div_"});
  // What these are given is still being written by a collective.
  if (one_of(name, {"wait_tensor", "_wrap_tensor_autograd"}))
    op.checks_reads = op.checks_updates = false;
  if (name.find("add") != name.npos) op.beta = schema->argumentIndexWithName("beta").value_or(-1);
  op.epsilon = schema->argumentIndexWithName("eps").value_or(-1);
  const auto handle = c10::Dispatcher::singleton().findSchema(schema->operator_name());
  op.is_random = handle && handle->hasTag(at::Tag::nondeterministic_seeded);
  for (const c10::Argument& argument : schema->arguments()) {
    op.arguments.push_back(access_to(argument, op.arguments.size(), name, op.kind));
  }
  return by_address_[address] = &op;
}

}  // namespace gradwalk::trace
