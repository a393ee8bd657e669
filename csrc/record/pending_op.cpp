#include "pending_op.h"

#include <ATen/Context.h>

#include <cmath>

namespace gradwalk::trace {
namespace {

/// Returns whether the tensor has a real storage of at least one byte.
bool has_memory(const TensorImpl* tensor) {
  return !tensor->is_python_dispatch() && tensor->unsafe_storage() && !tensor->is_meta() &&
         tensor->unsafe_storage().sym_nbytes().maybe_as_int() > 0;
}

/// Returns whether an op that keeps values finite made this value, or what it is a rearrangement
/// of. A weight that trains counts too, since it outlives the pass and can be checked later. Data
/// may not outlive it, and so does not count.
bool comes_from_finite_keeping_op(const Tape& tape, Id value) {
  for (;;) {
    const Id number = tape.values[value].op;
    const Op& op = tape.ops[number];
    if (op.kind == OpKind::Source) return tape.values[value].grad;
    if (op.keeps_finite || op.kind != OpKind::Rearrange || tape.reads_of(number).empty())
      return op.keeps_finite;
    value = tape.reads_of(number)[0].value();
  }
}

/// Returns the argument as a number if Python passed one, even if torch has wrapped it in a tensor.
std::optional<double> python_number(const c10::IValue& value) {
  if (value.isDouble()) return value.toDouble();
  if (value.isInt()) return value.toInt();
  if (!value.isTensor() || !value.toTensor().defined()) return std::nullopt;
  const TensorImpl* tensor = value.toTensor().unsafeGetTensorImpl();
  if (!tensor->is_wrapped_number() || !tensor->is_cpu() || !has_memory(tensor)) return std::nullopt;
  if (tensor->dtype() == at::kLong) return *static_cast<const int64_t*>(tensor->data());
  return first_number(tensor);
}

/// Returns whether this call makes no NaN or Inf out of moderate values. That needs its Python
/// numbers to be moderate too, which the host can check for free. See Note [Sparing a device].
bool keeps_finite(const Operator& what, c10::ArrayRef<const c10::IValue> arguments) {
  constexpr double kLargest = 1e12;
  if (what.divides) {
    const auto divisor = arguments.size() > 1 ? python_number(arguments[1]) : std::nullopt;
    return divisor && std::abs(*divisor) > 1 / kLargest;
  }
  if (what.epsilon >= 0 && what.epsilon < static_cast<int>(arguments.size()) &&
      python_number(arguments[what.epsilon]).value_or(1) < 1 / kLargest / kLargest) {
    return false;
  }
  const auto is_moderate = [](const c10::IValue& argument) {
    return std::abs(python_number(argument).value_or(0)) < kLargest;
  };
  return what.keeps_finite && std::all_of(arguments.begin(), arguments.end(), is_moderate);
}

}  // namespace

void gather_tensors(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor() && value.toTensor().defined()) {
    tensors.push_back(value.toTensor().unsafeGetTensorImpl());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) gather_tensors(element, tensors);
  }
}

std::optional<double> first_number(const TensorImpl* tensor) {
  if (tensor->is_python_dispatch() || internals::is_transform_wrapper(tensor) ||
      tensor->is_nested() || !tensor->unsafe_storage() || !tensor->is_cpu() ||
      tensor->numel() == 0 ||
      tensor->unsafe_storage().nbytes() < (tensor->storage_offset() + 1) * tensor->itemsize() ||
      !tensor->storage_initialized()) {
    return std::nullopt;
  }
  if (tensor->dtype() == at::kDouble) return *static_cast<const double*>(tensor->data());
  if (tensor->dtype() == at::kFloat) return *static_cast<const float*>(tensor->data());
  return std::nullopt;
}

void note_number(Tape& tape, const Op& op, double number) {
  const bool none_has_left = tape.numbers.empty() && op.kind != OpKind::Escape;
  if (op.engine || none_has_left || !std::isfinite(number)) return;
  const auto is_round = [&](double scale) {
    return std::abs(number * scale - std::round(number * scale)) < 1e-3;
  };
  if (!is_round(1000) && !is_round(1024))
    tape.numbers.push_back({static_cast<Id>(tape.ops.size()), number});
}

void PendingOp::clear() {
  operator_ = nullptr;
  arguments_.clear();
  numbers_.clear();
}

void PendingOp::start(const Destination& target, const Operator& what,
                      const at::RecordFunction& record, Id site) {
  takes_number_ = what.kind == OpKind::Lift;
  is_in_transform_ = false;
  const auto values = record.inputs();
  for (size_t i = 0; i < std::min(values.size(), what.arguments.size()); ++i) {
    if (what.arguments[i] != Access::ShapeOnly) collect(target, values[i], what.arguments[i], -1);
  }
  const bool ignores_first = what.beta >= 0 && what.beta < static_cast<int>(values.size()) &&
                             values[what.beta].isScalar() && values[what.beta].toScalar().equal(0);
  if (ignores_first && !arguments_.empty()) {
    arguments_[0].read = {ReadRole::Structure, arguments_[0].read.value()};
    arguments_[0].given = nullptr;
  }
  if (what.is_random && !arguments_.empty()) device_ = arguments_[0].tensor->device();
  op_ = target.thread.begin_op(what.kind, what.name, site);
  op_.takes_number = takes_number_;
  op_.keeps_finite = keeps_finite(what, values);
  operator_ = &what;
}

/// Adds the tensors, storages and numbers in one argument. `element` is its place in a list, or -1.
void PendingOp::collect(const Destination& target, const c10::IValue& value, Access access,
                        int element) {
  if (value.isDouble()) {
    takes_number_ = true;
    numbers_.push_back(value.toDouble());
  } else if (value.isList()) {
    int index = 0;
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isInt()) break;  // sizes or dimensions
      collect(target, item, access, index++);
    }
  } else if (value.isStorage()) {
    if (const StorageState* memory =
            target.tables.aliases.find(value.toStorage().unsafeGetStorageImpl()))
      arguments_.push_back(
          {{}, nullptr, {ReadRole::Foreign, memory->through_storage()}, Access::Reads, element});
    takes_number_ = true;  // as when a file is loaded
  } else if (value.isTensor() && value.toTensor().defined()) {
    const TensorImpl* tensor = value.toTensor().unsafeGetTensorImpl();
    if (tensor->is_wrapped_number()) {
      takes_number_ = true;
      if (const auto number = first_number(tensor)) numbers_.push_back(*number);
      return;
    }
    is_in_transform_ |= internals::is_transform_wrapper(tensor) &&
                        at::isFloatingType(value.toTensor().scalar_type());
    arguments_.push_back({Pin<TensorImpl>(access == Access::Reads ? nullptr : tensor), tensor,
                          target.tracker.read(target.thread, tensor), access, element,
                          &value.toTensor()});
  }
}

bool PendingOp::wants_check(const Argument& argument) const {
  if (!argument.given) return false;
  if (argument.access == Access::Updates) return operator_->checks_updates;
  return argument.access == Access::Reads && operator_->checks_reads;
}

void PendingOp::spare_arguments(const Tape& tape, ValueChecks& checks, SparedValues& spared) {
  if (!op_.keeps_finite) return;
  for (Argument& argument : arguments_) {
    if (!wants_check(argument)) continue;
    const at::Tensor& tensor = *argument.given;
    const Id value = argument.read.value();
    if (!internals::has_plain_floats(tensor) || tensor.is_cpu() || tensor.dtype() == at::kHalf ||
        !comes_from_finite_keeping_op(tape, value)) {
      continue;
    }
    if (checks.spare(value)) spared.add(value, tensor);
    argument.given = nullptr;
  }
}

void PendingOp::check_arguments(ValueChecks& checks) const {
  for (const Argument& argument : arguments_) {
    if (!wants_check(argument)) continue;
    // In a device's backward pass, a tensor on the host has been offloaded, and the copy may not be
    // complete yet.
    const bool is_offloaded = op_.engine && checks.has_seen_device() && argument.given->is_cpu();
    if (!is_offloaded && !checks.was_checked(argument.read.value()))
      checks.check(argument.read.value(), *argument.given);
  }
}

std::optional<size_t> PendingOp::random_state() const {
  if (!operator_->is_random || arguments_.empty() || !may_run_ops()) return std::nullopt;
  try {
    const OwnOps guard;
    const at::Tensor state = at::globalContext().defaultGenerator(device_).get_state();
    const auto* bytes = static_cast<const char*>(state.const_data_ptr());
    return std::hash<std::string_view>()({bytes, state.nbytes()});
  } catch (const c10::Error&) {  // this device has no generator
    return std::nullopt;
  }
}

FailedOp PendingOp::failure() const {
  FailedOp failed{op_, {}};
  for (const Argument& argument : arguments_) failed.reads.push_back(argument.read.value());
  return failed;
}

void PendingOp::finish(const Destination& target, const at::RecordFunction& record) {
  Tensors results;
  for (const c10::IValue& output : record.outputs()) gather_tensors(output, results);
  if (op_.kind == OpKind::Escape) {
    numbers_.clear();
    if (!record.outputs().empty() && record.outputs()[0].isDouble())
      numbers_.push_back(record.outputs()[0].toDouble());
  } else if (op_.kind == OpKind::Blank && !(results.size() == 1 && has_memory(results[0]))) {
    op_.kind = OpKind::Compute;
  } else if (op_.kind == OpKind::Lift && !results.empty()) {
    if (const auto number = first_number(results[0])) numbers_.push_back(*number);
  }
  if (op_.kind == OpKind::Compute && !arguments_.empty()) target.thread.launch.end();

  int elements = 0;
  for (const Argument& argument : arguments_) elements = std::max(elements, argument.element + 1);
  const bool splits = operator_->by_element && elements > 0 &&
                      (results.empty() || results.size() == static_cast<size_t>(elements));
  if (splits) return append_by_element(target, elements, results);
  c10::SmallVector<const Argument*, 8> all;
  for (const Argument& argument : arguments_) all.push_back(&argument);
  append(target, all, results);
}

/// Writes a foreach-like op as one op for each element, so that the elements do not seem to feed
/// each other. An argument that is not in a list goes to all of them.
void PendingOp::append_by_element(const Destination& target, int elements,
                                  c10::ArrayRef<const TensorImpl*> results) {
  std::vector<c10::SmallVector<const Argument*, 4>> shares(elements);
  for (const Argument& argument : arguments_) {
    if (argument.element >= 0) {
      shares[argument.element].push_back(&argument);
    } else {
      for (auto& share : shares) share.push_back(&argument);
    }
  }
  for (int i = 0; i < elements; ++i)
    append(target, shares[i], results.empty() ? results : results.slice(i, 1));
}

/// Writes one op with these arguments and results, unless it has made and changed nothing.
void PendingOp::append(const Destination& target, c10::ArrayRef<const Argument*> arguments,
                       c10::ArrayRef<const TensorImpl*> results) {
  c10::SmallVector<Output, 4> outputs;
  for (const Argument* argument : arguments) {
    if (argument->access != Access::Reads && !argument->pin.expired())
      outputs.push_back({argument->tensor, argument->access});
  }
  // An op that hands back a known tensor, as x.to(x.dtype) does, has made nothing.
  for (const TensorImpl* result : results) {
    if (!target.tracker.knows(result)) outputs.push_back({result, Access::Reads});
  }
  if (outputs.empty() && op_.kind != OpKind::Escape) return;
  Reads reads;
  for (const Argument* argument : arguments) {
    const bool feeds_others = argument->access == Access::Updates && outputs.size() > 1;
    if (argument->access == Access::Reads || feeds_others) reads.push_back(argument->read);
  }
  for (const double number : numbers_) note_number(target.tables.tape, op_, number);
  target.tracker.append(target.thread, op_, reads, outputs);
}

}  // namespace gradwalk::trace
