/// Appends ops and values to a tape, on behalf of one thread.
#pragma once

#include <ATen/SequenceNumber.h>

#include "../tape/node_index.h"
#include "../torch_internals.h"

namespace gradwalk::trace {

using c10::StorageImpl;
using c10::TensorImpl;

inline NodeId id_of(const Node& node) {
  return {node.thread_id(), node.sequence_nr()};
}

inline const StorageImpl* storage_of(const TensorImpl* tensor) {
  return tensor->unsafe_storage().unsafeGetStorageImpl();
}

/// Returns whether the tensor's dtype is an integer or boolean one.
inline bool is_discrete(const TensorImpl* tensor) {
  return c10::isIntegralType(c10::typeMetaToScalarType(tensor->dtype()), /*includeBool=*/true);
}

/// Appends to a tape, and keeps the NodeIndex, if there is one, up to date.
class TapeWriter {
 public:
  /// Writes for the calling thread, which is recorded as `span`.
  TapeWriter(Tape& tape, NodeIndex& nodes, Id span) : tape_(tape), nodes_(&nodes), span_(span) {}
  /// Writes to a query's own continuation of a tape, whose ops ran on no thread.
  explicit TapeWriter(Tape& tape) : tape_(tape) {}

  Tape& tape() const { return tape_; }
  Id span() const { return span_; }

  /// Returns an op that begins now, outside any Function and with grad mode on. `push` appends it.
  Op new_op(OpKind kind, Id site, uint32_t name = 0) const {
    Op op{};
    op.kind = kind;
    op.site = site;
    op.name = name;
    op.call = kNoId;
    op.span = span_;
    if (nodes_) op.sequence = at::sequence_number::peek() - nodes_->first_sequence(span_);
    return op;
  }

  /// Appends an op, and returns its number. Then call `push_value` once for each of its values.
  Id push(Op op, c10::ArrayRef<Read> reads) const {
    op.first_read = tape_.reads.size();
    op.first_value = tape_.values.size();
    for (const Read& read : reads) tape_.reads.push_back(read);
    tape_.ops.push_back(op);
    const Id number = tape_.ops.size() - 1;
    if (nodes_) nodes_->add_op(span_, number, at::sequence_number::peek());
    return number;
  }

  /// Appends a value that the last op made, and returns its number.
  Id push_value(Value value) const {
    value.op = tape_.ops.size() - 1;
    value.continues &= value.previous != kNoId;
    tape_.values.push_back(value);
    return tape_.values.size() - 1;
  }

 private:
  Tape& tape_;
  NodeIndex* nodes_ = nullptr;
  Id span_ = kNoId;
};

/// Returns a value that follows no earlier one of the same tensor.
inline Value first_value(bool grad, bool discrete = false) {
  return {kNoId, kNoId, kNoId, false, grad, discrete};
}

/// Returns a value into which the tensor's `previous` one flows.
inline Value next_value(Id previous, bool grad, const TensorImpl* tensor) {
  return {kNoId, previous, kNoId, true, grad, is_discrete(tensor), tensor->dtype() == at::kBool};
}

}  // namespace gradwalk::trace
