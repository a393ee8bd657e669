#include "recorder.h"

#include <cstring>

#include "../core/gil.h"
#include "../core/names.h"
#include "../core/node_type.h"
#include "threads.h"

namespace gradwalk::trace {
namespace {

/// Returns the list of all recorders, which the GIL guards. It is never freed, since it may still
/// hold some at exit.
std::vector<std::weak_ptr<Recorder>>& every_recorder() {
  static auto* recorders = new std::vector<std::weak_ptr<Recorder>>;
  return *recorders;
}

uint64_t this_thread_id() {
  return at::RecordFunction::currentThreadId();
}

}  // namespace

Recorder::Recorder(Options options)
    : max_ops_(options.max_ops),
      first_thread_(this_thread_id()),
      has_on_full_(!options.on_full.is_none()),
      locator_(std::move(options.owners)),
      on_full_(std::move(options.on_full)) {
  name_number("");
}

std::shared_ptr<Recorder> Recorder::make(Options options) {
  for (Recorder* orphan = orphans_.exchange(nullptr); orphan;) {
    Recorder* next = orphan->next_orphan_;
    delete std::exchange(orphan, next);
  }
  std::shared_ptr<Recorder> recorder(new Recorder(std::move(options)), dispose);
  auto& known = every_recorder();
  if (known.size() == known.capacity()) {
    const auto is_freed = [](const auto& weak) { return weak.expired(); };
    known.erase(std::remove_if(known.begin(), known.end(), is_freed), known.end());
  }
  known.push_back(recorder);
  return recorder;
}

std::vector<std::shared_ptr<Recorder>> Recorder::all() {
  std::vector<std::shared_ptr<Recorder>> alive;
  for (const auto& weak : every_recorder()) {
    if (auto recorder = weak.lock()) alive.push_back(std::move(recorder));
  }
  return alive;
}

/// Deletes a recorder or, without the GIL, leaves it for the next trace to delete. The last owner
/// may be a thread that has left Python, and must not ask for the GIL: the interpreter may be gone
/// by then.
void Recorder::dispose(Recorder* recorder) {
  if (PyGILState_Check() && Py_IsInitialized()) {
    delete recorder;
    return;
  }
  recorder->next_orphan_ = orphans_.load();
  while (!orphans_.compare_exchange_weak(recorder->next_orphan_, recorder)) {
  }
}

RecordedThread& Recorder::this_thread() {
  auto& thread = threads_[this_thread_id()];
  if (!thread) thread = std::make_unique<RecordedThread>(tables_, -1);
  return *thread;
}

void Recorder::begin_thread() {
  if (!is_recording()) return;
  const Lock held = lock();
  this_thread().outer_backward = internals::running_backward();
}

void Recorder::end_thread() {
  if (!is_recording()) return;
  const Lock held = lock();
  RecordedThread& thread = this_thread();
  thread.functions.leave_all();
  tables_.nodes.close_span(thread.writer.span(), at::sequence_number::peek());
  threads_.erase(this_thread_id());
}

void Recorder::close() {
  if (closed_.exchange(true)) return;
  const py::object on_full = std::exchange(on_full_, py::none());
  const py::object callback = std::exchange(callback_, py::none());
  // Declared before the lock, since letting go of a tensor may run Python.
  std::vector<c10::intrusive_ptr<TensorImpl>> unread;
  const Lock held = lock();
  spared_.clear();
  if (truncated_) return;
  for (auto& [id, thread] : threads_) thread->functions.leave_all();

  // Later, a requires_grad that a constructor set could not be told from one set after the trace.
  tables_.tensors.for_each([&](const Pin<TensorImpl>& pin, const TensorState& state) {
    if (state.was_read || state.requires_grad) return;
    if (auto tensor = pin.lock()) unread.push_back(std::move(tensor));
  });
  RecordedThread& thread = this_thread();
  for (const auto& tensor : unread) {
    if (tensor->requires_grad()) tracker_.current(thread, tensor.get());
  }
  tables_.tensors.sweep();
  tables_.aliases.drop_dead();
  tables_.nodes.close_span(thread.writer.span(), at::sequence_number::peek());
  tables_.nodes.close_all();
}

void Recorder::truncate() {
  const Lock held = lock();
  truncated_ = true;
  tables_.nodes.close_all();
}

/// Counts ops towards the limit, or truncates the trace if they would exceed it.
void Recorder::count_ops(size_t count) {
  if (ops_ + count > max_ops_ || tables_.tape.values.size() > (1u << 29)) {
    truncated_ = true;
    tables_.nodes.close_all();
    return;
  }
  // The mutex is held, so no increment can be lost.
  ops_.store(ops_ + count, std::memory_order_relaxed);
  if (this_thread_id() == first_thread_)
    ops_of_first_thread_.store(ops_of_first_thread_ + count, std::memory_order_relaxed);
}

void Recorder::call_after(size_t nodes, py::object callback) {
  if (closed_) return;
  callback_ = std::move(callback);
  callers_thread_ = this_thread_id();
  due_at_ = at::sequence_number::peek() + nodes;
}

void Recorder::call_back() {
  const bool is_full = truncated_ && has_on_full_.exchange(false);
  if (!is_full && !is_call_due()) return;
  due_at_ = UINT64_MAX;
  const py::object callback = is_full ? on_full_ : callback_;
  try {
    if (!callback.is_none()) callback();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_KeyboardInterrupt)) throw;
    PyErr_SetInterrupt();  // no error can get out of torch's callback
  }
}

void Recorder::check_spared() {
  Lock held = lock();
  const std::vector<KeyedTensor> survivors = spared_.take_survivors();
  held.unlock();
  checks_->check_together(survivors);
}

/// Returns the site of the op that is about to run. In a backward pass that is the site of the call
/// that began the pass, unless the program's own code is running.
Id Recorder::locate(bool with_callers) {
  if (const int task = internals::running_backward(); task != -1) {
    Lock held = lock();
    if (task != this_thread().outer_backward) {
      const auto found = passes_.find(task);
      if (found == passes_.end()) {
        held.unlock();
        return locate_backward(task);
      }
      // If the program has turned grad mode on, as a checkpoint does, its own code is running.
      const Pass& pass = tables_.tape.passes[found->second];
      if (pass.creates_graph || !c10::GradMode::is_enabled()) {
        const Id of_pass = pass.site;
        if (of_pass == SiteLocator::kCompiling) return of_pass;
        if (!with_callers && (pass.creates_graph || !is_in_custom_backward())) return of_pass;
        // A hook of the program's may cut a gradient on purpose, and its backward may make a NaN.
        held.unlock();
        WithGil gil;
        const Id own = locator_.locate(StackFrame::current());
        if (own == SiteLocator::kCompiling || sites()[own].near == kNoId) return of_pass;
        const bool is_in_backward =
            is_in_custom_backward() && sites()[own].near != sites()[of_pass].near;
        return is_in_backward || sites()[own].inner == kNoId ? own : of_pass;
      }
      has_recomputed_ = true;
    }
  }
  WithGil gil;
  return locator_.locate(StackFrame::current(), with_callers);
}

/// Records a new backward pass, and returns the site of the call that began it. The pass's ops are
/// put down to that call, which the calling thread is still in. The engine announces each node
/// before it runs, so this happens at the first node.
Id Recorder::locate_backward(int task) {
  const unsigned long caller = thread_that_called_backward();
  WithGil gil;
  Id site = kNoId;
  if (PyThread_get_thread_ident() == caller) {
    site = locator_.locate(StackFrame::current());
  } else {
    const py::object frames = py::module_::import("sys").attr("_current_frames")();
    const py::object frame = frames.attr("get")(caller);
    if (!frame.is_none())
      site = locator_.locate(StackFrame(reinterpret_cast<PyFrameObject*>(frame.ptr())));
  }
  const Lock held = lock();
  Tape& tape = tables_.tape;
  if (passes_.emplace(task, tape.passes.size()).second)
    tape.passes.push_back({static_cast<Id>(tape.ops.size()), site,
                           internals::backward_keeps_graph(), c10::GradMode::is_enabled()});
  return site;
}

void Recorder::note_node(const Node& node) {
  Lock held = lock();
  if (const int task = internals::running_backward(); is_recording() && !passes_.count(task)) {
    held.unlock();
    locate_backward(task);
    held.lock();
  }
  if (is_recording()) note_node_run(node);
}

/// Appends a NodeRun, unless the pass is not traced or the node has no edges.
void Recorder::note_node_run(const Node& node) {
  const auto pass = passes_.find(internals::running_backward());
  if (pass == passes_.end() || node.next_edges().empty()) return;
  Tape& tape = tables_.tape;
  tape.runs.push_back(
      {node.sequence_nr(), node.thread_id(), static_cast<Id>(tape.ops.size()), pass->second});
  if (tape.runs.size() > 2 * max_ops_) count_ops(max_ops_ + 1);
}

/// Returns whether the engine is running the backward of a Python Function that is not compiled.
bool Recorder::is_in_custom_backward() {
  const Node* node = internals::running_node();
  return node && type_of(*node).kind == Kind::Python &&
         name_of(*node) != "CompiledFunctionBackward";
}

/// Returns whether to check the op's arguments for NaN and Inf. An ordinary backward pass is left
/// out, since an EdgeProbe sees more of it for less. An optimizer's update only spreads what the
/// gradients hold, so it is checked only with Checking::Everything.
bool Recorder::wants_checks(const Op& op) const {
  const Checking checking = checking_;
  if (!op.grad_off) return checking != Checking::Nothing;
  return checking == Checking::Everything && (!op.engine || is_in_custom_backward());
}

void Recorder::start(const at::RecordFunction& record, PendingOp& pending) {
  const std::string_view name = record.name();
  const bool writes = !name.empty() && name.back() == '_' && internals::running_backward() == -1;
  const Id site = locate(writes || one_of(name, {"aten::detach", "aten::item"}));
  if (site == SiteLocator::kCompiling) return;
  {
    Lock held = lock();
    if (!is_recording()) return;
    RecordedThread& thread = this_thread();
    if (thread.functions.hides_ops()) return;
    if (const Operator* what = operators_.find(record, tables_.tape)) {
      pending.start({tables_, tracker_, thread}, *what, record, site);
      if (pending.is_in_transform()) missed_transform_ = true;
      const bool is_checked = wants_checks(pending.op());
      if (is_checked && is_sparing_) pending.spare_arguments(tables_.tape, *checks_, spared_);
      held.unlock();
      if (is_checked) pending.check_arguments(*checks_);
      pending.random_state_before = takes_fingerprints_ ? pending.random_state() : std::nullopt;
      if (site_of_first_nan_ == kNoId && checks_->found() & kNan) site_of_first_nan_ = locate();
      return;
    }
    if (const Node* node = internals::announced_node(record)) return note_node_run(*node);
  }
  if (record.seqNr() >= 0) {
    start_function(record, site);
  } else if (internals::is_compiled_kernel_call(record)) {
    missed_compiled_code_ = true;
  }
}

void Recorder::finish(const at::RecordFunction& record, PendingOp& pending) {
  const bool wants_print = takes_fingerprints_ && pending.op().kind == OpKind::Compute &&
                           !pending.op().grad_off && !record.outputs().empty() &&
                           record.outputs()[0].isTensor() && !pending.is_in_transform();
  const auto print = wants_print ? fingerprint_of(record.outputs()[0].toTensor()) : std::nullopt;
  const std::optional<size_t> state = pending.random_state_before;
  const bool has_drawn = state && state != pending.random_state();
  const Lock held = lock();
  if (is_recording()) count_ops();
  if (!is_recording()) return;
  const bool has_failed = record.outputs().empty() && std::uncaught_exceptions();
  if (has_failed) failed_op_ = pending.failure();
  const Id number = tables_.tape.ops.size();
  pending.finish({tables_, tracker_, this_thread()}, record);
  // A checkpoint ends its second run by raising inside the last op that saves a tensor.
  if (has_failed && has_drawn && pending.op().engine && number == tables_.tape.ops.size()) {
    this_thread().writer.push(pending.op(), {});
    this_thread().writer.push_value(first_value(false));
  }
  if (number == tables_.tape.ops.size()) return;
  if (print) fingerprints_[number] = *print;
  if (has_drawn) random_states_[number] = *state;
}

bool Recorder::results_differ(Id op, Id other) const {
  const auto drawn = random_states_.find(op), redrawn = random_states_.find(other);
  if (drawn != random_states_.end() && redrawn != random_states_.end())
    return drawn->second != redrawn->second;
  const auto first = fingerprints_.find(op), second = fingerprints_.find(other);
  return first != fingerprints_.end() && second != fingerprints_.end() &&
         first->second.differs_from(second->second);
}

/// Returns the role of the Function called `name` that is being applied. Needs the GIL.
FunctionRole Recorder::role_of_function(const char* name) {
  const py::object cls = StackFrame::current().first_argument("cls");
  if (cls && PyType_Check(cls.ptr())) {
    auto* caller = reinterpret_cast<PyTypeObject*>(cls.ptr());
    if (std::strcmp(caller->tp_name, name) == 0) return role_of(caller);
  }
  // Where Function.apply is written in C, it has no frame to give the class away.
  if (!roles_by_name_.count(name)) {
    PyTypeObject* function = internals::function_named(name);
    const FunctionRole role = function ? role_of(function) : FunctionRole::Custom;
    roles_by_name_.emplace(name, role);
  }
  return roles_by_name_.at(name);
}

/// Records the start of a custom Function's forward, as a Call op.
void Recorder::start_function(const at::RecordFunction& record, Id site) {
  FunctionRole role;
  {
    WithGil gil;
    role = role_of_function(record.name());
  }
  if (role == FunctionRole::Compiled) missed_compiled_code_ = true;
  Tensors arguments;
  for (const c10::IValue& argument : record.inputs()) gather_tensors(argument, arguments);

  Lock held = lock();
  if (is_recording()) count_ops();
  if (!is_recording()) return;
  RecordedThread& thread = this_thread();
  Reads reads;
  for (const TensorImpl* tensor : arguments) reads.push_back(tracker_.read(thread, tensor));
  const Op call = thread.begin_op(OpKind::Call, name_number(record.name()), site);
  thread.functions.enter(thread.writer, &record, call, reads, role);
  held.unlock();
  // Check tensor subclasses here, since no op may ever be seen to read the subclass itself.
  for (size_t i = 0; i < arguments.size() && wants_checks(call); ++i) {
    if (!arguments[i]->is_python_dispatch() || checks_->was_checked(reads[i].value())) continue;
    using Pointer = c10::intrusive_ptr<TensorImpl, c10::UndefinedTensorImpl>;
    checks_->check(reads[i].value(),
                   at::Tensor(Pointer::reclaim_copy(const_cast<TensorImpl*>(arguments[i]))));
  }
}

void Recorder::leave_function(const at::RecordFunction& record) {
  const Lock held = lock();
  if (is_recording()) this_thread().functions.leave(&record);
}

template <class Write>
void Recorder::record_at(Id site, Write write) {
  if (site == SiteLocator::kCompiling) return;
  const Lock held = lock();
  if (!is_recording() || this_thread().functions.hides_ops()) return;
  count_ops();
  if (is_recording()) write(this_thread(), site);
}

void Recorder::note_detach(const char* name, const TensorImpl* from, const TensorImpl* to,
                           Access access) {
  record_at(locate(), [&](RecordedThread& thread, Id site) {
    const Read read = tracker_.read(thread, from);
    const Op op = thread.begin_op(OpKind::Detach, name_number(name), site);
    tracker_.append(thread, op, {read}, {{to, access}});
  });
}

void Recorder::note_escape(const char* name, const TensorImpl* tensor) {
  record_at(locate(), [&](RecordedThread& thread, Id site) {
    const Read read = tracker_.read(thread, tensor);
    const Op op = thread.begin_op(OpKind::Escape, name_number(name), site);
    if (const auto number = first_number(tensor)) note_number(tables_.tape, op, *number);
    tracker_.append(thread, op, {read}, {});
  });
}

void Recorder::note_address_taken(const TensorImpl* tensor, bool is_parameter) {
  // The line to edit is the launch, not the one inside Triton that takes the address.
  const Id site = locator_.locate(locator_.outside_package(StackFrame::current()));
  record_at(site, [&](RecordedThread& thread, Id) {
    const Read read = tracker_.read(thread, tensor);
    const Op op = thread.begin_op(OpKind::Escape, name_number("data_ptr"), site);
    // A Function answers for its own kernels: its outputs count as made from all its arguments.
    if (op.context == Context::Function || op.engine) return;
    tracker_.append(thread, op, {read}, {});
    const Tape& tape = tables_.tape;
    const StorageState* memory = tables_.aliases.find(tensor);
    const bool may_be_output =
        memory && !is_parameter && !tensor->requires_grad() && !tape.values[memory->content].grad;
    thread.launch.add(tables_, thread.writer, op, tensor, tape.values.size() - 1, may_be_output);
  });
}

void Recorder::note_tensor(const TensorImpl* tensor) {
  const Lock held = lock();
  if (!is_recording()) return;
  const Id value = tracker_.current(this_thread(), tensor).value;
  tables_.aliases.note_exposed(tables_.tape, tensor, value);
}

void Recorder::note_requires_grad(const TensorImpl* tensor) {
  record_at(locate(), [&](RecordedThread& thread, Id site) {
    tracker_.note_requires_grad(thread, tensor, site);
  });
}

void Recorder::note_grad_set(const TensorImpl* tensor) {
  const Id site = locate();
  if (site != SiteLocator::kCompiling && is_recording()) grad_sets_[tensor] = site;
}

Id Recorder::site_of_grad_set(const TensorImpl* tensor) const {
  const auto found = grad_sets_.find(tensor);
  return found == grad_sets_.end() ? kNoId : found->second;
}

void Recorder::note_swap(const TensorImpl* old, const TensorImpl* fresh, py::handle module) {
  if (old == fresh) return;
  const Id owner = locator_.module_number(module);
  record_at(locate(), [&](RecordedThread& thread, Id site) {
    tracker_.note_swap(thread, old, fresh, site, owner);
  });
}

void Recorder::note_replica(py::handle replica, py::handle original) {
  locator_.note_replica(replica, original);
}

void Recorder::note_grad_mode_off(bool bare) {
  const Id site = locate();
  const Lock held = lock();
  if (site == SiteLocator::kCompiling || !is_recording()) return;
  Tape& tape = tables_.tape;
  tape.grad_mode_offs.push_back(
      {static_cast<Id>(tape.ops.size()), this_thread().writer.span(), site, bare});
  // These are not counted as ops, but a loop of nothing else must not fill the memory either.
  if (tape.grad_mode_offs.size() > 2 * max_ops_) count_ops(max_ops_ + 1);
}

void Recorder::note_no_grad_block(int change) {
  const Lock held = lock();
  if (is_recording()) this_thread().functions.count_no_grad_block(change);
}

void Recorder::note_step(c10::ArrayRef<const TensorImpl*> tensors) {
  record_at(locate(), [&](RecordedThread& thread, Id site) {
    const Id op = thread.writer.push(thread.begin_op(OpKind::Store, name_number("step"), site), {});
    thread.writer.push_value(first_value(false));
    for (const TensorImpl* tensor : tensors) {
      tracker_.note_write(op, tensor);
      tracker_.forget(tensor);
    }
  });
}

std::optional<TensorState> Recorder::release(const TensorImpl* tensor) {
  const Lock held = lock();
  spared_.unpin(tensor);
  return tracker_.release(tensor);
}

void Recorder::adopt(const TensorImpl* tensor, TensorState state) {
  const Lock held = lock();
  tracker_.adopt(tensor, state);
}

}  // namespace gradwalk::trace
