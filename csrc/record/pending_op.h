/// Holds an operator from its start, when its arguments can be read, to its end.
#pragma once

#include "spared_values.h"
#include "tensor_tracker.h"

namespace gradwalk::trace {

using Tensors = c10::SmallVector<const TensorImpl*, 4>;

/// Appends the tensors in `value`, which may be a list, to `tensors`.
void gather_tensors(const c10::IValue& value, Tensors& tensors);
/// Returns the first element of a float or double tensor, if reading it needs no kernel, no device
/// and no Python.
std::optional<double> first_number(const TensorImpl* tensor);
/// Records a number for the op that is about to be written, so that a number which leaves torch can
/// be recognised when it comes back. Round numbers are skipped, since they recur by chance.
void note_number(Tape& tape, const Op& op, double number);

/// An operator that raised, with the values that it was given.
struct FailedOp {
  Op op;
  std::vector<Id> reads;
};

/// An operator that has started, and that is written to the tape when it finishes.
class PendingOp {
 public:
  /// The parts of the trace that the op is written to.
  struct Destination {
    TensorTables& tables;
    TensorTracker& tracker;
    RecordedThread& thread;
  };

  bool is_started() const { return operator_; }
  const Op& op() const { return op_; }
  /// Returns whether the op was given a floating-point tensor of a torch.func transform.
  bool is_in_transform() const { return is_in_transform_; }

  /// Collects the values of the operator's arguments, before it can change them.
  void start(const Destination& target, const Operator& what, const at::RecordFunction& record,
             Id site);
  /// Puts off the checks for NaN and Inf that can wait; see Note [Sparing a device]. Call it after
  /// `start`, under the same lock.
  void spare_arguments(const Tape& tape, ValueChecks& checks, SparedValues& spared);
  /// Checks the arguments for NaN and Inf. Call it after `start`, with no lock held, while the
  /// record's inputs are still there.
  void check_arguments(ValueChecks& checks) const;
  /// Writes the op and its results to the tape.
  void finish(const Destination& target, const at::RecordFunction& record);
  /// Returns the op and the values that it was given, for an operator that has raised.
  FailedOp failure() const;
  void clear();
  /// Returns a hash of the state of the generator that a random op may draw from. Hold no lock.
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
  void collect(const Destination& target, const c10::IValue& value, Access access, int element);
  void append(const Destination& target, c10::ArrayRef<const Argument*> arguments,
              c10::ArrayRef<const TensorImpl*> results);
  void append_by_element(const Destination& target, int elements,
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
