/// An operator between its start, when its arguments can be read, and its end.
#pragma once

#include "spared_values.h"
#include "tensor_tracker.h"

namespace gradwalk::trace {

using Tensors = c10::SmallVector<const TensorImpl*, 4>;

/// Adds the tensors in a value, which may be a list.
void gather_tensors(const c10::IValue& value, Tensors& tensors);
/// The first element, if reading it needs no kernel, no device and no Python.
std::optional<double> first_number(const TensorImpl* tensor);
/// Keeps a number for the op about to be written, if meeting it again would be no coincidence.
void note_number(Tape& tape, const Op& op, double number);

/// An operator that raised, with the values that it was given.
struct FailedOp {
  Op op;
  std::vector<Id> reads;
};

class PendingOp {
 public:
  /// What the op is being written with.
  struct Target {
    TensorTables& tables;
    TensorTracker& tracker;
    RecordedThread& thread;
  };

  bool is_started() const { return operator_; }
  const Op& op() const { return op_; }
  /// Whether it was given a floating-point tensor of a torch.func transform.
  bool is_in_transform() const { return is_in_transform_; }

  void start(const Target& target, const Operator& what, const at::RecordFunction& record, Id site);
  /// Call after `start`, under the same lock, to put off the checks that can wait.
  void spare_arguments(const Tape& tape, ValueChecks& checks, SparedValues& spared);
  /// Call after `start`, with no lock held, while the record's inputs are still there.
  void check_arguments(ValueChecks& checks) const;
  void finish(const Target& target, const at::RecordFunction& record);
  FailedOp failure() const;
  void clear();
  /// A hash of the state of the generator that it may draw from. Hold no lock.
  std::optional<size_t> random_state() const;

  std::optional<size_t> random_state_before;

 private:
  struct Argument {
    Pin<TensorImpl> pin;  ///< only if the op writes it
    const TensorImpl* tensor;
    Read read;
    Access access;
    int element;                        ///< its place in a list, or -1
    const at::Tensor* given = nullptr;  ///< valid only until the operator runs
  };

  bool wants_check(const Argument& argument) const;
  void collect(const Target& target, const c10::IValue& value, Access access, int element);
  void append(const Target& target, c10::ArrayRef<const Argument*> arguments,
              c10::ArrayRef<const TensorImpl*> results);
  void append_by_element(const Target& target, int elements,
                         c10::ArrayRef<const TensorImpl*> results);

  const Operator* operator_ = nullptr;
  at::Device device_ = at::kCPU;  // only for a random op
  Op op_;
  bool takes_number_ = false;
  bool is_in_transform_ = false;
  c10::SmallVector<Argument, 4> arguments_;
  c10::SmallVector<double, 2> numbers_;
};

}  // namespace gradwalk::trace
