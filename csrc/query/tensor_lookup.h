/// Finds the values that tensors and edges stand for, without changing the trace.
#pragma once

#include "../record/catch_up.h"

namespace gradwalk::trace {

/// Note [Queries only read]
/// Something may have happened to a tensor since the trace last saw it. The ops that say so go on a
/// continuation of the tape, which belongs to the query alone, and the tensor's state is a copy.
class TensorLookup {
 public:
  TensorLookup(const TensorTables& tables, Tape& continuation, bool is_recording)
      : tables_(tables), writer_(continuation), catch_up_(tables, writer_, {is_recording}) {}

  /// These two return the value that a tensor or an edge stands for, or kNoId if the trace never
  /// met it.
  Id value_of(const TensorImpl* tensor);
  Id value_of(const Edge& edge);

  /// Adds the output's value or, if it was computed after the trace closed, those that it was
  /// computed from. `tensor` is null for a GradientEdge. Returns whether nothing is missing.
  bool add_output(const TensorImpl* tensor, const Edge& root, std::vector<Id>& values);

 private:
  bool made_after_trace(const Node& node) const;

  const TensorTables& tables_;
  TapeWriter writer_;
  CatchUp catch_up_;
  ska::flat_hash_map<const TensorImpl*, Id> found_;
};

}  // namespace gradwalk::trace
