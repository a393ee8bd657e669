/// Tracks what each storage holds, so that a write through one tensor is seen by all that share it.
#pragma once

#include "operators.h"
#include "tape_writer.h"
#include "weak_table.h"

namespace gradwalk::trace {

/// What the trace knows of one storage. `content` is the value that it holds now.
struct StorageState {
  Id content = kNoId;
  Id overwritten = 0;             ///< values older than this are gone
  const void* history = nullptr;  ///< the view root of the last writer
  bool shared = false;            ///< more than one tensor object has been seen on it
  /// The value of a detached alias, if that is the tensor whose storage was last asked for.
  Id exposed = kNoId;

  /// Returns the value that an op reads when it is given the storage itself, as in deepcopy.
  Id through_storage() const { return exposed != kNoId && exposed > content ? exposed : content; }
};

/// Keeps a StorageState for each storage that the trace has met, without keeping the storage alive.
class AliasTracker {
 public:
  /// Returns the entry for a tensor's storage. Returns null if the tensor has no storage, or if its
  /// storage is new to the trace.
  const StorageState* find(const TensorImpl* tensor) const { return find(storage_of(tensor)); }
  const StorageState* find(const StorageImpl* storage) const {
    return storage ? memories_.find(storage) : nullptr;
  }

  /// Records that a new tensor object holds `value`. Returns whether its storage was new to the
  /// trace.
  bool note_tensor(const TensorImpl* tensor, Id value);
  /// Records that `op` has changed the tensor's memory in place, and that the tensor now holds
  /// `value`. This appends a Store op.
  void note_write(const TapeWriter& writer, const Op& op, const TensorImpl* tensor, Id value,
                  bool overwrites);
  /// Records that a kernel outside torch may have written this storage, from `sources`.
  void note_kernel_write(const TapeWriter& writer, const Op& op, const StorageImpl* storage,
                         c10::ArrayRef<Id> sources);

  /// Records that Python has asked for the storage of a tensor that holds `value`.
  void note_exposed(const Tape& tape, const TensorImpl* tensor, Id value);

  /// Returns whether the storage at this address, which may be dead, was only ever seen to hold
  /// `value`.
  bool only_holds(const StorageImpl* address, Id value) const;
  void forget(const StorageImpl* address) { memories_.erase(address); }
  void drop_dead() { memories_.sweep(); }

 private:
  WeakTable<StorageImpl, StorageState, StoragePin> memories_;
};

}  // namespace gradwalk::trace
