#include "ledger.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "../graph/node_type.h"

namespace gradwalk::trace {
namespace {

bool fills_its_memory(const TensorImpl* tensor) {
  if (tensor->is_python_dispatch() || tensor->is_nested() || tensor->has_symbolic_sizes_strides())
    return false;
  const auto bytes = storage_of(tensor)->sym_nbytes().maybe_as_int();
  return bytes == static_cast<int64_t>(tensor->numel() * tensor->itemsize());
}

}  // namespace

Ledger::Ledger()
    : thread_id_(at::RecordFunction::currentThreadId()),
      first_sequence_(at::sequence_number::peek()),
      outer_backward_(internals::running_backward()) {
  operators.name_number("", tape);
}

Op Ledger::aside(OpKind kind, Id site) const {
  Op op{};
  op.kind = kind;
  op.site = site;
  op.call = kNoId;
  if (end_sequence_ != UINT64_MAX) {
    op.sequence = end_sequence_ - first_sequence_;
  } else if (at::RecordFunction::currentThreadId() == thread_id_) {  // else `push` keeps the order
    op.sequence = at::sequence_number::peek() - first_sequence_;
  }
  return op;
}

Op Ledger::begin(OpKind kind, uint32_t name, Id site) const {
  Op op = aside(kind, site);
  op.name = name;
  op.inference = c10::InferenceMode::is_enabled();
  op.engine = internals::running_backward() != outer_backward_;
  op.grad_off = !c10::GradMode::is_enabled();
  if (open_calls_.empty()) return op;
  const OpenCall& open = open_calls_.back();
  const Call& call = calls_[open.call];
  op.call = call.op;
  op.context = call.inside;
  // A checkpoint opens one no_grad block of its own, which its recomputation leaves out.
  op.grad_off =
      !open.grad_on || (call.inside == Context::Checkpoint && (open.blocks > 1 || op.inference));
  return op;
}

Id Ledger::push(Op op, c10::ArrayRef<Read> reads) {
  op.first_read = tape.reads.size();
  op.first_value = tape.values.size();
  if (!tape.ops.empty()) op.sequence = std::max(op.sequence, tape.ops.back().sequence);
  tape.reads.insert(tape.reads.end(), reads.begin(), reads.end());
  tape.ops.push_back(op);
  return tape.ops.size() - 1;
}

Id Ledger::push_value(Id previous, bool continues, bool grad, const TensorImpl* tensor) {
  tape.values.push_back({static_cast<Id>(tape.ops.size() - 1), previous, kNoId,
                         continues && previous != kNoId, grad, tensor && is_discrete(tensor)});
  return tape.values.size() - 1;
}

/// Gives a tensor its next value by an op of the ledger's own.
void Ledger::step(Held& held, const TensorImpl* tensor, Op op, c10::ArrayRef<Read> reads,
                  bool grad) {
  push(op, reads);
  held.value = push_value(held.value, true, grad, tensor);
  held.requires_grad = tensor->requires_grad();
}

/// An operator may save one of its own steps for backward. Only the graph knows which of the
/// operator's arguments that step was computed from.
Reads Ledger::sources_inside(Id op, const Node& step) {
  Reads sources;
  c10::SmallVector<const Node*, 16> inside{&step};
  for (size_t i = 0; i < std::min<size_t>(inside.size(), 64); ++i) {
    for (const Edge& edge : inside[i]->next_edges()) {
      const Node* node = edge.function.get();
      if (!node) continue;
      const Id maker = op_of(node->sequence_nr(), node->thread_id());
      if (type_of(*node).kind == Kind::Accumulator) {
        const Held* leaf = tensors_.find(internals::accumulated_leaf(*node).unsafeGetTensorImpl());
        if (leaf && leaf->value != kNoId) sources.push_back(as(Role::Data, leaf->value));
      } else if (maker == op) {
        if (std::find(inside.begin(), inside.end(), node) == inside.end()) inside.push_back(node);
      } else {
        for (const Read& read : tape.reads_of(op)) {
          const OpKind kind = tape.maker(read.value).kind;
          const bool has_other_node = kind == OpKind::Unseen || kind == OpKind::Abroad ||
                                      kind == OpKind::Result || kind == OpKind::Refresh;
          if (tape.values[read.value].op == maker || has_other_node) sources.push_back(read);
        }
      }
    }
  }
  return sources;
}

Ledger::Held& Ledger::meet(const TensorImpl* tensor) {
  Held& held = tensors_.add(tensor);
  if (recall(held, tensor)) return held;
  const auto* storage = storage_of(tensor);
  Memory* memory = storage ? memories_.find(storage) : nullptr;
  if (memory) memory->shared = true;
  const bool grad = tensor->requires_grad();
  const Node* grad_fn = internals::stored_grad_fn(tensor);
  const Id maker = grad_fn ? op_of(grad_fn->sequence_nr(), grad_fn->thread_id()) : kNoId;
  held.call = call_that_made(tensor);
  // A wrapper such as a DTensor is made without any op, by the Function that has just returned.
  if (!grad && !memory && tensor->is_python_dispatch()) held.call = unclaimed_call_;

  Reads reads;
  if (maker != kNoId && held.call == kNoId &&
      (!memory || tape.values[memory->content].op < maker)) {
    reads = sources_inside(maker, *grad_fn);
  } else if (memory) {
    reads.push_back(as(Role::Data, memory->content));
  }
  OpKind kind = reads.empty() ? OpKind::Source : OpKind::Alias;
  if (grad_fn && maker == kNoId)
    kind = grad_fn->thread_id() == thread_id_ ? OpKind::Unseen : OpKind::Abroad;
  step(held, tensor, aside(kind, kNoId), reads, grad);
  held.content = memory ? memory->content : held.value;
  if (storage && !memory) memories_.add(storage) = {held.value, 0, internals::view_root(tensor)};
  return held;
}

void Ledger::catch_up(Held& held, const TensorImpl* tensor) {
  if (held.call != kNoId) leave_calls(held, tensor);

  const auto* storage = storage_of(tensor);
  const Memory* memory = storage ? memories_.find(storage) : nullptr;
  if (memory && memory->content != held.content) {
    const bool same_history = memory->history == internals::view_root(tensor);
    const bool gone = held.value < memory->overwritten;
    const Op writer = tape.maker(memory->content);
    Op refresh = aside(OpKind::Refresh, writer.site);
    refresh.name = writer.name;
    const bool grad = tensor->requires_grad() ||
                      (held.call != kNoId && (tape.values[held.value].grad ||
                                              (same_history && tape.values[memory->content].grad)));
    step(held, tensor, refresh, {as(same_history ? Role::Data : Role::Foreign, memory->content)},
         grad);
    tape.values.back().continues = !gone;
    held.content = memory->content;
  }

  if (held.requires_grad == tensor->requires_grad()) return;
  if (const Node* grad_fn = internals::stored_grad_fn(tensor)) {
    adopt_into_graph(held, *grad_fn);
    step(held, tensor, aside(OpKind::Refresh, tape.maker(held.value).site), {}, true);
  } else {
    // Constructors set the flag after their last op: nn.Parameter(h), requires_grad=True.
    const bool by_constructor = !held.was_read && end_sequence_ == UINT64_MAX;
    const Id site = by_constructor ? tape.maker(held.value).site : kNoId;
    step(held, tensor, aside(held.requires_grad ? OpKind::Freeze : OpKind::Enable, site), {},
         !held.requires_grad);
  }
}

Id Ledger::current(const TensorImpl* tensor) {
  Held* held = tensors_.find(tensor);
  if (!held) held = &meet(tensor);
  catch_up(*held, tensor);
  held->was_read = true;
  return held->value;
}

Read Ledger::read(const TensorImpl* tensor) {
  const Id value = current(tensor);
  if (open_calls_.empty()) return as(Role::Data, value);
  const OpenCall& open = open_calls_.back();
  const Call& call = calls_[open.call];
  const bool is_own = call.inside != Context::Function ||
                      tensors_.find(tensor)->call == open.call ||
                      std::binary_search(open.arguments.begin(), open.arguments.end(), value);
  return as(is_own ? Role::Data : Role::Captured, value);
}

std::optional<Read> Ledger::read_memory(const c10::StorageImpl* storage) {
  const Memory* memory = storage ? memories_.find(storage) : nullptr;
  return memory ? std::optional(as(Role::Foreign, memory->content)) : std::nullopt;
}

void Ledger::append(Op op, c10::ArrayRef<Read> reads, c10::ArrayRef<Output> outputs) {
  const Id number = push(op, reads);
  if (op.kind == OpKind::Escape)
    push_value(kNoId, false, passes_gradient(op, reads, nullptr), nullptr);
  for (const Output& output : outputs) {
    const TensorImpl* tensor = output.tensor;
    Held* held = tensors_.find(tensor);
    if (!held) held = &tensors_.add(tensor);
    const bool in_place = output.access != Access::Reads && held->value != kNoId;
    const bool keeps_grad =
        in_place && tape.values[held->value].grad &&
        (tensor->requires_grad() || (op.context != Context::Plain && op.kind != OpKind::Detach));
    held->value = push_value(in_place ? held->value : kNoId, output.access == Access::Updates,
                             keeps_grad || passes_gradient(op, reads, tensor), tensor);
    held->call = open_calls_.empty() ? kNoId : open_calls_.back().call;
    held->requires_grad = tensor->requires_grad();
    held->was_read = false;
  }
  for (size_t i = 0; i < outputs.size(); ++i)
    store(outputs[i], tape.ops[number].first_value + i, op);
}

/// Notes what an op did to the memory of one output, for the other tensors that share it.
void Ledger::store(const Output& output, Id value, const Op& writer) {
  const auto* storage = storage_of(output.tensor);
  if (!storage) return;
  const void* history = internals::view_root(output.tensor);
  Memory* memory = memories_.find(storage);
  if (!memory) {
    memory = &memories_.add(storage);
    *memory = {value, 0, history};
    tensors_.find(output.tensor)->content = value;
    if (output.access == Access::Reads && writer.context == Context::Plain &&
        history == output.tensor)
      forget_later(output.tensor, value);
    return;
  }
  memory->shared = true;
  const bool writes = output.access == Access::Updates || output.access == Access::Overwrites;
  if (writes && writer.kind != OpKind::Detach && writer.kind != OpKind::Lift) {
    Reads reads{as(Role::Data, value)};
    if (output.access == Access::Overwrites && fills_its_memory(output.tensor)) {
      memory->overwritten = value;
    } else {
      reads.push_back(as(memory->history == history ? Role::Data : Role::Foreign, memory->content));
    }
    Op op = aside(OpKind::Store, writer.site);
    op.name = writer.name;
    push(op, reads);
    memory->content = push_value(kNoId, false, tape.values[value].grad, output.tensor);
    memory->history = history;
  }
  tensors_.find(output.tensor)->content = memory->content;
}

void Ledger::note_switch(const TensorImpl* tensor, Id site) {
  Held* held = tensors_.find(tensor);
  if (!held || held->requires_grad == tensor->requires_grad()) return;
  step(*held, tensor, aside(held->requires_grad ? OpKind::Freeze : OpKind::Enable, site), {},
       !held->requires_grad);
}

void Ledger::note_swap(const TensorImpl* old, const TensorImpl* fresh, Id site, Id module) {
  const Id before[] = {current(old), current(fresh)};
  const auto last_swap = [&](Id value) {
    while (value != kNoId && tape.maker(value).kind != OpKind::Swap)
      value = tape.values[value].previous;
    return value;
  };
  const Id came_in = last_swap(before[0]), went_out = last_swap(before[1]);
  const bool restores = went_out != kNoId && came_in == went_out + 1 &&
                        tape.values[came_in].op == tape.values[went_out].op &&
                        !tape.swap_at(tape.values[came_in].op).restores;
  tape.swaps.push_back({push(aside(OpKind::Swap, site), {}), module, restores});
  tensors_.find(old)->value = push_value(before[0], true, tape.values[before[0]].grad, old);
  tensors_.find(fresh)->value = push_value(before[1], true, tape.values[before[1]].grad, fresh);
}

}  // namespace gradwalk::trace
