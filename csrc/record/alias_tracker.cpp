#include "alias_tracker.h"

namespace gradwalk::trace {
namespace {

/// Returns whether the tensor is known to be as large as its whole storage.
bool fills_its_memory(const TensorImpl* tensor) {
  if (tensor->is_python_dispatch() || tensor->is_nested() || tensor->has_symbolic_sizes_strides())
    return false;
  const auto bytes = storage_of(tensor)->sym_nbytes().maybe_as_int();
  return bytes == static_cast<int64_t>(tensor->numel() * tensor->itemsize());
}

}  // namespace

bool AliasTracker::note_tensor(const TensorImpl* tensor, Id value) {
  const StorageImpl* storage = storage_of(tensor);
  if (!storage) return false;
  if (StorageState* memory = memories_.find(storage)) {
    memory->shared = true;
    return false;
  }
  memories_.add(storage) = {value, 0, internals::view_root(tensor)};
  return true;
}

void AliasTracker::note_write(const TapeWriter& writer, const Op& op, const TensorImpl* tensor,
                              Id value, bool overwrites) {
  StorageState* memory = memories_.find(storage_of(tensor));
  const void* history = internals::view_root(tensor);
  Reads reads{{ReadRole::Data, value}};
  if (overwrites && fills_its_memory(tensor)) {
    memory->overwritten = value;
  } else {
    reads.push_back(
        {memory->history == history ? ReadRole::Data : ReadRole::Foreign, memory->content});
  }
  writer.push(writer.new_op(OpKind::Store, op.site, op.name), reads);
  const bool grad = writer.tape().values[value].grad;
  memory->content = writer.push_value(first_value(grad, is_discrete(tensor)));
  memory->history = history;
}

void AliasTracker::note_kernel_write(const TapeWriter& writer, const Op& op,
                                     const StorageImpl* storage, c10::ArrayRef<Id> sources) {
  StorageState* memory = memories_.last_at(storage);
  if (!memory) return;
  Reads reads{{ReadRole::Data, memory->content}};
  for (const Id source : sources) reads.push_back({ReadRole::Data, source});
  writer.push(writer.new_op(OpKind::Store, op.site, op.name), reads);
  memory->content = writer.push_value(first_value(false));
  memory->shared = true;
}

void AliasTracker::note_exposed(const Tape& tape, const TensorImpl* tensor, Id value) {
  StorageState* memory = storage_of(tensor) ? memories_.find(storage_of(tensor)) : nullptr;
  if (!memory) return;
  const bool is_detached = tape.values[memory->content].grad && !tape.values[value].grad;
  memory->exposed = is_detached ? value : kNoId;
}

bool AliasTracker::only_holds(const StorageImpl* address, Id value) const {
  const StorageState* memory = memories_.last_at(address);
  return memory && memory->content == value && !memory->shared;
}

}  // namespace gradwalk::trace
