#include "kernel_launch.h"

namespace gradwalk::trace {

void KernelLaunch::add(TensorTables& tables, const TapeWriter& writer, const Op& op,
                       const TensorImpl* tensor, Id address, bool may_be_output) {
  if (addresses_.size() == kMaxArguments) end();
  const StorageImpl* storage = storage_of(tensor);
  bool is_known = false;
  for (const StorageImpl* output : outputs_) {
    is_known |= output == storage;
    if (output != storage) tables.aliases.note_kernel_write(writer, op, output, {address});
  }
  if (may_be_output && storage && !is_known) {
    if (!addresses_.empty()) tables.aliases.note_kernel_write(writer, op, storage, addresses_);
    outputs_.push_back(storage);
  }
  addresses_.push_back(address);
}

}  // namespace gradwalk::trace
