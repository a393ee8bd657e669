/// The ledger's account of custom Functions and checkpoints: see Note [Values inside a Function].
#include <algorithm>

#include "ledger.h"

namespace gradwalk::trace {

void Ledger::enter_function(const void* key, Op op, c10::ArrayRef<Read> arguments, Context inside) {
  const auto has_grad = [&](const Read& read) {
    return read.kind() == Role::Data && tape.values[read.value].grad;
  };
  const bool grad_on = !op.grad_off && op.context != Context::DeadCheckpoint;
  const bool live = grad_on && std::any_of(arguments.begin(), arguments.end(), has_grad);
  if (!grad_on) {
    inside = op.context;
  } else if (op.context == Context::Function) {
    inside = Context::Function;
  } else if (inside == Context::Checkpoint && !live) {
    inside = Context::DeadCheckpoint;
  }
  const Id parent = open_calls_.empty() ? kNoId : open_calls_.back().call;
  calls_.push_back({push(op, arguments), parent, inside, true});
  push_value(kNoId, false, live, nullptr);

  std::vector<Id> values;
  for (const Read& read : arguments) values.push_back(read.value);
  std::sort(values.begin(), values.end());
  open_calls_.push_back(
      {key, static_cast<Id>(calls_.size() - 1), std::move(values), !op.grad_off, 0});
}

void Ledger::leave_function(const void* key) {
  const auto found = std::find_if(open_calls_.begin(), open_calls_.end(),
                                  [&](const OpenCall& open) { return open.key == key; });
  if (found == open_calls_.end()) return;
  calls_[found->call].open = false;
  unclaimed_call_ = found->call;
  open_calls_.erase(found);
}

void Ledger::count_block(int change) {
  if (!open_calls_.empty()) open_calls_.back().blocks += change;
}

Id Ledger::call_that_made(const TensorImpl* tensor) const {
  const Node* grad_fn = internals::stored_grad_fn(tensor);
  const Id op = grad_fn ? op_of(grad_fn->sequence_nr(), grad_fn->thread_id()) : kNoId;
  if (op == kNoId || tape.ops[op].kind != OpKind::Call) return kNoId;
  const auto before = [](const Call& call, Id op) { return call.op < op; };
  return std::lower_bound(calls_.begin(), calls_.end(), op, before) - calls_.begin();
}

void Ledger::leave_calls(Held& held, const TensorImpl* tensor) {
  for (; held.call != kNoId && !calls_[held.call].open; held.call = calls_[held.call].parent) {
    const Call& call = calls_[held.call];
    const Op entry = tape.ops[call.op];
    const Value arguments = tape.values[entry.first_value];
    // Inside another Function nothing has a grad_fn to show; see Note [Values inside a Function].
    const bool grad =
        entry.context == Context::Plain
            ? tensor->requires_grad()
            : arguments.grad && (entry.context == Context::Function || !is_discrete(tensor));
    Op result = aside(OpKind::Result, entry.site);
    result.name = entry.name;
    result.call = call.op;
    result.context = call.inside;
    Reads reads;
    const bool is_output =
        grad ? entry.context != Context::Plain || internals::stored_grad_fn(tensor)
             : internals::running_backward() == outer_backward_;
    if (is_output) {  // which a kernel that no trace sees may have computed from any argument
      reads.push_back(
          as(call.inside == Context::Function ? Role::Data : Role::Structure, entry.first_value));
    }
    if (unclaimed_call_ == held.call) unclaimed_call_ = kNoId;
    step(held, tensor, result, reads, grad);
  }
}

/// A C++ Function announces nothing. Its forward shows as ops without grad whose result then has a
/// node, one made just before the first of them.
void Ledger::adopt_into_graph(const Held& held, const Node& grad_fn) {
  const uint64_t inside = grad_fn.sequence_nr() + 1 - first_sequence_;
  for (Id op = tape.values[held.value].op; op != kNoId && tape.ops[op].sequence == inside; --op) {
    if (!tape.ops[op].grad_off) continue;
    tape.ops[op].grad_off = false;
    tape.ops[op].context = Context::Function;
    for (Id value = tape.ops[op].first_value; value < tape.end_value(op); ++value)
      tape.values[value].grad = true;
  }
}

bool Ledger::passes_gradient(const Op& op, c10::ArrayRef<Read> reads,
                             const TensorImpl* output) const {
  if (op.context == Context::Plain || op.context == Context::DeadCheckpoint || op.grad_off) {
    // A view made with grad mode off claims to require grad, but has no way back to its base.
    return output && output->requires_grad() && internals::stored_grad_fn(output);
  }
  const bool stops = op.kind == OpKind::Detach || op.kind == OpKind::Escape ||
                     op.kind == OpKind::Collective || (output && is_discrete(output));
  if (op.context == Context::Checkpoint && stops) return false;
  return std::any_of(reads.begin(), reads.end(), [&](const Read& read) {
    return read.kind() != Role::Captured && tape.values[read.value].grad;
  });
}

}  // namespace gradwalk::trace
