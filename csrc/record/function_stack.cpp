#include "function_stack.h"

#include <algorithm>

namespace gradwalk::trace {
namespace {

/// Returns whether gradients follow the ops inside this kind of Function. They do in a checkpoint,
/// and in torch's own pass-through Functions, which hand each gradient back to one argument.
bool can_be_followed(FunctionRole role) {
  return role == FunctionRole::Reentrant || role == FunctionRole::DdpSink ||
         role == FunctionRole::BackwardHook || role == FunctionRole::FsdpHook;
}

}  // namespace

void FunctionStack::enter(const TapeWriter& writer, const void* key, Op op,
                          c10::ArrayRef<Read> arguments, FunctionRole role) {
  const auto has_grad = [&](const Read& read) {
    return read.role() == ReadRole::Data && writer.tape().values[read.value()].grad;
  };
  const bool grad_on = !op.grad_off && op.context != Context::DeadCheckpoint;
  const bool live = grad_on && std::any_of(arguments.begin(), arguments.end(), has_grad);
  Context inside = Context::Function;
  if (!grad_on) {
    inside = op.context;
  } else if (op.context != Context::Function && can_be_followed(role)) {
    inside = live ? Context::Checkpoint : Context::DeadCheckpoint;
  }

  const bool replicates = role == FunctionRole::Replicate && live && op.context == Context::Plain;
  Reads reads;
  std::vector<Id> values;
  for (const Read& read : arguments) {
    // Being copied for a replica is no use of a parameter.
    reads.push_back(replicates ? Read(ReadRole::Structure, read.value()) : read);
    values.push_back(read.value());
  }
  std::sort(values.begin(), values.end());
  calls_->push_back({writer.push(op, reads), innermost(), inside, replicates, true});
  writer.push_value(first_value(live));
  open_.push_back({key, static_cast<Id>(calls_->size() - 1), std::move(values), !op.grad_off, 0});
}

void FunctionStack::leave(const void* key) {
  const auto found = std::find_if(open_.begin(), open_.end(),
                                  [&](const OpenCall& open) { return open.key == key; });
  if (found == open_.end()) return;
  (*calls_)[found->call].open = false;
  unread_call = found->call;
  open_.erase(found);
}

void FunctionStack::leave_all() {
  while (!open_.empty()) leave(open_.back().key);
}

void FunctionStack::count_no_grad_block(int change) {
  if (!open_.empty()) open_.back().no_grad_blocks += change;
}

void FunctionStack::apply_to(Op& op) const {
  if (open_.empty()) return;
  const OpenCall& open = open_.back();
  const FunctionCall& call = (*calls_)[open.call];
  op.call = call.op;
  op.context = call.inside;
  // A checkpoint opens one no_grad block of its own, which its recomputation leaves out.
  const bool in_users_block = open.no_grad_blocks > 1 || op.inference;
  op.grad_off = !open.grad_was_on || (call.inside == Context::Checkpoint && in_users_block);
}

bool FunctionStack::captures(Id value, Id made_in_call) const {
  if (open_.empty()) return false;
  const OpenCall& open = open_.back();
  return (*calls_)[open.call].inside == Context::Function && made_in_call != open.call &&
         !std::binary_search(open.arguments.begin(), open.arguments.end(), value);
}

bool passes_gradient(const Tape& tape, const Op& op, c10::ArrayRef<Read> reads,
                     const TensorImpl* output) {
  if (op.context == Context::Plain || op.context == Context::DeadCheckpoint || op.grad_off) {
    // A view made with grad mode off claims to require grad, but has no way back to its base.
    return output && output->requires_grad() && internals::stored_grad_fn(output);
  }
  const bool stops = op.kind == OpKind::Detach || op.kind == OpKind::Escape ||
                     op.kind == OpKind::Collective || (output && is_discrete(output));
  if (op.context == Context::Checkpoint && stops) return false;
  return std::any_of(reads.begin(), reads.end(), [&](const Read& read) {
    return read.role() != ReadRole::Captured && tape.values[read.value()].grad;
  });
}

}  // namespace gradwalk::trace
