/// Works out the changes to a tensor that no op announced, and writes them to the tape as ops.
#pragma once

#include "tensor_tables.h"

namespace gradwalk::trace {

/// Brings a tensor's recorded state up to date with the tensor itself.
///
/// torch does not report a write through an alias, a change of requires_grad by a constructor, or a
/// tensor's way out of a custom Function. These are noticed when the tensor is next examined.
///
/// This changes no table, only the state that it is given and the writer's tape. So the recorder
/// uses it on the real ones, and a query on copies of its own.
class CatchUp {
 public:
  /// The circumstances in which the tensor is being examined.
  struct Occasion {
    bool is_recording = false;  ///< the trace is still open, so no change has gone unseen
    bool in_backward = false;
    Id unread_call = kNoId;  ///< see FunctionStack
  };

  CatchUp(const TensorTables& tables, const TapeWriter& writer, Occasion occasion)
      : tables_(tables), writer_(writer), tape_(writer.tape()), occasion_(occasion) {}

  /// Returns whether a recorded op made this tensor, although it has no table entry.
  bool was_recorded(const TensorImpl* tensor) const;
  /// Returns the state of a tensor that has no table entry. Unless the tensor was only evicted,
  /// this appends an op that says where it came from.
  TensorState first_sight(const TensorImpl* tensor) const;
  /// Appends ops for whatever has happened to the tensor since `state`, and updates `state`.
  void update(TensorState& state, const TensorImpl* tensor) const;
  /// Gives the tensor its next value, by an op that torch did not run.
  void advance(TensorState& state, const TensorImpl* tensor, Op op, c10::ArrayRef<Read> reads,
               bool grad) const;

 private:
  Id call_that_made(const TensorImpl* tensor) const;
  Reads sources_of_intermediate(Id op, const Node& intermediate) const;
  void leave_functions(TensorState& state, const TensorImpl* tensor) const;
  void leave_broadcast(TensorState& state, const TensorImpl* tensor, Id call_op) const;
  void leave_cpp_function(TensorState& state, const TensorImpl* tensor) const;
  void see_writes(TensorState& state, const TensorImpl* tensor) const;
  void see_requires_grad(TensorState& state, const TensorImpl* tensor) const;

  const TensorTables& tables_;
  const TapeWriter& writer_;
  const Tape& tape_;
  Occasion occasion_;
};

}  // namespace gradwalk::trace
