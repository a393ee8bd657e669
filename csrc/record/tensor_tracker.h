/// Tracks which value each live tensor holds.
#pragma once

#include "catch_up.h"
#include "evictor.h"
#include "recorded_thread.h"

namespace gradwalk::trace {

/// A tensor that an op made or changed.
struct Output {
  const TensorImpl* tensor;
  Access access;  ///< Reads, for a new tensor
};

/// Writes ops to the tape, and keeps the TensorTables up to date with them.
class TensorTracker {
 public:
  explicit TensorTracker(TensorTables& tables) : tables_(tables) {}

  bool knows(const TensorImpl* tensor) const { return tables_.tensors.find(tensor); }
  /// Returns the tensor's state, after the tape has caught up on it. The reference is valid until
  /// the next call.
  TensorState& current(RecordedThread& thread, const TensorImpl* tensor);
  /// Returns the tensor's value and role as an argument of the op that the thread is about to run.
  Read read(RecordedThread& thread, const TensorImpl* tensor);
  /// Writes an op that has run, and gives its outputs their values.
  void append(RecordedThread& thread, const Op& op, c10::ArrayRef<Read> reads,
              c10::ArrayRef<Output> outputs);

  /// Records that `op` wrote the tensor, so that the line can be found if the write has invalidated
  /// a saved tensor. `append` does this by itself.
  void note_write(Id op, const TensorImpl* tensor);
  /// Records that the tensor's requires_grad has just been set. Call `current` before it is set.
  void note_requires_grad(RecordedThread& thread, const TensorImpl* tensor, Id site);
  /// Records that `fresh` has replaced the parameter `old` in a module.
  void note_swap(RecordedThread& thread, const TensorImpl* old, const TensorImpl* fresh, Id site,
                 Id module);

  /// Unpins a tensor, and returns what `adopt` needs to carry on with another in its place.
  std::optional<TensorState> release(const TensorImpl* tensor);
  /// Gives a tensor the state that `release` returned, unless it already has one.
  void adopt(const TensorImpl* tensor, TensorState state);
  /// Drops the tensor's entries. When it is next met, it will seem to be from before the trace.
  void forget(const TensorImpl* tensor);

 private:
  void note_for_backward(const Op& op, Id number, const Output& output);
  void note_output(RecordedThread& thread, const Op& op, const Output& output, Id value);

  TensorTables& tables_;
  Evictor evictor_;
};

}  // namespace gradwalk::trace
