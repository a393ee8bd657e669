#include "recorder.h"

#include <cstring>

#include "../gil.h"
#include "../graph/node_type.h"

namespace gradwalk::trace {
namespace {

using Lock = std::lock_guard<std::mutex>;
using Results = c10::SmallVector<const c10::TensorImpl*, 4>;

/// The first element, if reading it needs no kernel, no device and no Python.
std::optional<double> first_number(const c10::TensorImpl* tensor) {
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

bool has_memory(const c10::TensorImpl* tensor) {
  return !tensor->is_python_dispatch() && tensor->unsafe_storage() && !tensor->is_meta() &&
         tensor->unsafe_storage().sym_nbytes().maybe_as_int() > 0;
}

void gather(const c10::IValue& value, Results& results) {
  if (value.isTensor() && value.toTensor().defined()) {
    results.push_back(value.toTensor().unsafeGetTensorImpl());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) gather(element, results);
  }
}

}  // namespace

Recorder::Recorder(Owners owners, size_t max_ops)
    : sites(std::move(owners)), max_ops_(max_ops), python_thread_(PyThread_get_thread_ident()) {}

std::shared_ptr<Recorder> Recorder::make(Owners owners, size_t max_ops) {
  for (Recorder* orphan = orphans_.exchange(nullptr); orphan;) {
    Recorder* next = orphan->next_orphan_;
    delete std::exchange(orphan, next);
  }
  return {new Recorder(std::move(owners), max_ops), dispose};
}

/// The last owner may be a thread that has left Python, and must not ask for the GIL: the
/// interpreter may be gone by then. The next trace frees what such a thread leaves.
void Recorder::dispose(Recorder* recorder) {
  if (PyGILState_Check() && Py_IsInitialized()) {
    delete recorder;
    return;
  }
  recorder->next_orphan_ = orphans_.load();
  while (!orphans_.compare_exchange_weak(recorder->next_orphan_, recorder)) {
  }
}

void Recorder::close() {
  if (closed_.exchange(true)) return;
  Lock lock(mutex);
  ledger.close();
}

void Recorder::count_op() {
  if (ops_ >= max_ops_ || ledger.tape.values.size() > (1u << 29)) {
    truncated_ = true;
  } else {
    ++ops_;
  }
}

Id Recorder::locate() {
  if (const int task = internals::running_backward(); task != ledger.outer_backward()) {
    return locate_backward(task);
  }
  WithGil gil;
  return sites.locate(StackFrame::current());
}

/// Every op of a backward pass is put down to the call that began it, which the tracing thread is
/// still in. The engine announces each node before it runs, so the first look finds that call.
Id Recorder::locate_backward(int task) {
  {
    Lock lock(mutex);
    if (const auto found = backward_sites_.find(task); found != backward_sites_.end())
      return found->second;
  }
  WithGil gil;
  Id site = kNoId;
  if (PyThread_get_thread_ident() == python_thread_) {
    site = sites.locate(StackFrame::current());
  } else {
    const py::object frames = py::module_::import("sys").attr("_current_frames")();
    const py::object frame = frames.attr("get")(python_thread_);
    if (!frame.is_none())
      site = sites.locate(StackFrame(reinterpret_cast<PyFrameObject*>(frame.ptr())));
  }
  Lock lock(mutex);
  return backward_sites_[task] = site;
}

bool Recorder::start(const at::RecordFunction& record, Pending& pending) {
  pending.what = nullptr;
  const Id site = locate();
  if (site == Sites::kCompiling) return false;
  {
    Lock lock(mutex);
    if (Operator* what = recording() ? ledger.operators.find(record, ledger.tape) : nullptr) {
      pending.arguments.clear();
      pending.numbers.clear();
      pending.op.takes_number = what->kind == OpKind::Lift;
      const auto arguments = record.inputs();
      for (size_t i = 0; i < std::min(arguments.size(), what->arguments.size()); ++i) {
        if (what->arguments[i] != Access::ShapeOnly)
          collect(arguments[i], what->arguments[i], -1, pending);
      }
      const bool takes_number = pending.op.takes_number;
      pending.op = ledger.begin(what->kind, what->name, site);
      pending.op.takes_number = takes_number;
      pending.what = what;
      return true;
    }
  }
  if (recording()) start_other(record, site);
  return false;
}

/// How the Function that is about to run treats its insides. Needs the GIL.
Context Recorder::context_of_function(const char* name) {
  // torch's own pass-through Functions hand each gradient to one argument, so they too are clear.
  for (const char* known : {"_DDPSink", "BackwardHookFunction", "RegisterPostBackwardFunction"}) {
    if (std::strcmp(name, known) == 0) return Context::Checkpoint;
  }
  const auto context_of = [](PyTypeObject* function) {
    return function && is_reentrant(function) ? Context::Checkpoint : Context::Function;
  };
  const py::object cls = StackFrame::current().first_argument("cls");
  auto* caller =
      cls && PyType_Check(cls.ptr()) ? reinterpret_cast<PyTypeObject*>(cls.ptr()) : nullptr;
  if (caller && std::strcmp(caller->tp_name, name) == 0) return context_of(caller);
  // Where Function.apply is written in C, it has no frame to give the class away.
  if (!functions_.count(name)) {
    const Context context = context_of(internals::function_named(name));
    functions_.emplace(name, context);
  }
  return functions_.at(name);
}

void Recorder::start_other(const at::RecordFunction& record, Id site) {
  if (std::strstr(record.name(), "Compiled")) blind_spot_ = "compiled";
  if (record.seqNr() < 0) return;
  Context inside;
  {
    WithGil gil;
    inside = context_of_function(record.name());
  }
  Lock lock(mutex);
  Results tensors;
  for (const c10::IValue& argument : record.inputs()) gather(argument, tensors);
  Reads reads;
  for (const auto* tensor : tensors) reads.push_back(ledger.read(tensor));
  const uint32_t name = ledger.operators.name_number(record.name(), ledger.tape);
  count_op();
  ledger.enter_function(&record, ledger.begin(OpKind::Call, name, site), reads, inside);
}

void Recorder::leave_function(const at::RecordFunction& record) {
  Lock lock(mutex);
  ledger.leave_function(&record);
}

void Recorder::collect(const c10::IValue& value, Access access, int element, Pending& pending) {
  if (value.isDouble()) {
    pending.op.takes_number = true;
    pending.numbers.push_back(value.toDouble());
  } else if (value.isList()) {
    int index = 0;
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isInt()) break;  // sizes or dimensions
      collect(item, access, index++, pending);
    }
  } else if (value.isStorage()) {
    if (const auto read = ledger.read_memory(value.toStorage().unsafeGetStorageImpl()))
      pending.arguments.push_back({{}, nullptr, *read, Access::Reads, element});
  } else if (value.isTensor() && value.toTensor().defined()) {
    const c10::TensorImpl* tensor = value.toTensor().unsafeGetTensorImpl();
    if (tensor->is_wrapped_number()) {
      pending.op.takes_number = true;
      if (const auto number = first_number(tensor)) pending.numbers.push_back(*number);
      return;
    }
    if (internals::is_transform_wrapper(tensor) &&
        at::isFloatingType(value.toTensor().scalar_type())) {
      blind_spot_ = "transform";
    }
    pending.arguments.push_back({Pin<c10::TensorImpl>(access == Access::Reads ? nullptr : tensor),
                                 tensor, ledger.read(tensor), access, element});
  }
}

void Recorder::finish(const at::RecordFunction& record, Pending& pending) {
  if (!pending.what) return;
  Results results;
  for (const c10::IValue& output : record.outputs()) gather(output, results);
  if (pending.op.kind == OpKind::Escape) {
    pending.numbers.clear();
    if (!record.outputs().empty() && record.outputs()[0].isDouble()) {
      pending.numbers.push_back(record.outputs()[0].toDouble());
    }
  } else if (pending.op.kind == OpKind::Blank && !(results.size() == 1 && has_memory(results[0]))) {
    pending.op.kind = OpKind::Compute;
  } else if (pending.op.kind == OpKind::Lift && !results.empty()) {
    if (const auto number = first_number(results[0])) pending.numbers.push_back(*number);
  }

  Lock lock(mutex);
  if (recording()) count_op();
  if (recording()) {
    int elements = 0;
    for (const auto& argument : pending.arguments)
      elements = std::max(elements, argument.element + 1);
    const bool splits = pending.what->by_element && elements > 0 &&
                        (results.empty() || results.size() == static_cast<size_t>(elements));
    if (splits) {
      append_by_element(pending, elements, results);
    } else {
      c10::SmallVector<const Pending::Argument*, 8> arguments;
      for (const auto& argument : pending.arguments) arguments.push_back(&argument);
      append(pending, arguments, results);
    }
  }
  pending.arguments.clear();
}

void Recorder::append_by_element(const Pending& pending, int elements,
                                 c10::ArrayRef<const c10::TensorImpl*> results) {
  std::vector<c10::SmallVector<const Pending::Argument*, 4>> shares(elements);
  for (const auto& argument : pending.arguments) {
    for (int i = std::max(argument.element, 0); i < elements; ++i) {
      shares[i].push_back(&argument);
      if (argument.element >= 0) break;
    }
  }
  for (int i = 0; i < elements; ++i)
    append(pending, shares[i], results.empty() ? results : results.slice(i, 1));
}

void Recorder::append(const Pending& pending, c10::ArrayRef<const Pending::Argument*> arguments,
                      c10::ArrayRef<const c10::TensorImpl*> results) {
  c10::SmallVector<Output, 4> outputs;
  for (const auto* argument : arguments) {
    if (argument->access != Access::Reads && !argument->tensor.expired()) {
      outputs.push_back({argument->address, argument->access});
    }
  }
  // An op that hands back a known tensor, as x.to(x.dtype) does, has made nothing.
  for (const auto* result : results) {
    if (!ledger.knows(result)) outputs.push_back({result, Access::Reads});
  }
  if (outputs.empty() && pending.op.kind != OpKind::Escape) return;
  Reads reads;
  for (const auto* argument : arguments) {
    const bool feeds_others = argument->access == Access::Updates && outputs.size() > 1;
    if (argument->access == Access::Reads || feeds_others) reads.push_back(argument->read);
  }
  for (const double number : pending.numbers) note_number(pending.op, number);
  ledger.append(pending.op, reads, outputs);
}

/// Keeps a number that is odd enough for meeting it again to be no coincidence.
void Recorder::note_number(const Op& op, double number) {
  auto& numbers = ledger.tape.numbers;
  if (op.engine || (numbers.empty() && op.kind != OpKind::Escape) || !std::isfinite(number)) return;
  const auto is_round = [&](double scale) {
    return std::abs(number * scale - std::round(number * scale)) < 1e-3;
  };
  if (!is_round(1000) && !is_round(1024))
    numbers.push_back({static_cast<Id>(ledger.tape.ops.size()), number});
}

void Recorder::note_op(OpKind kind, const char* name, const at::Tensor& from, const at::Tensor* to,
                       Access access) {
  const Id site = locate();
  Lock lock(mutex);
  if (site == Sites::kCompiling) return;
  count_op();
  if (!recording()) return;
  const Read read = ledger.read(from.unsafeGetTensorImpl());
  c10::SmallVector<Output, 1> outputs;
  if (to) outputs.push_back({to->unsafeGetTensorImpl(), access});
  const Op op = ledger.begin(kind, ledger.operators.name_number(name, ledger.tape), site);
  if (kind == OpKind::Escape) {
    if (const auto number = first_number(from.unsafeGetTensorImpl())) note_number(op, *number);
  }
  ledger.append(op, {read}, outputs);
}

void Recorder::note_tensor(const at::Tensor& tensor) {
  Lock lock(mutex);
  ledger.current(tensor.unsafeGetTensorImpl());
}

void Recorder::note_requires_grad(const at::Tensor& tensor) {
  const Id site = locate();
  Lock lock(mutex);
  count_op();
  ledger.note_switch(tensor.unsafeGetTensorImpl(), site == Sites::kCompiling ? kNoId : site);
}

void Recorder::note_swap(const at::Tensor& old, const at::Tensor& fresh, py::handle module) {
  const Id site = locate(), owner = sites.module_number(module);
  if (site == Sites::kCompiling || old.is_same(fresh)) return;
  Lock lock(mutex);
  count_op();
  ledger.note_swap(old.unsafeGetTensorImpl(), fresh.unsafeGetTensorImpl(), site, owner);
}

void Recorder::note_grad_off(bool bare) {
  const Id site = locate();
  if (site == Sites::kCompiling) return;
  Lock lock(mutex);
  auto& switches = ledger.tape.switches;
  const Id op = ledger.tape.ops.size();
  if (!switches.empty() && switches.back().op == op) switches.pop_back();
  switches.push_back({op, site, bare});
}

void Recorder::note_block(int change) {
  Lock lock(mutex);
  ledger.count_block(change);
}

}  // namespace gradwalk::trace
