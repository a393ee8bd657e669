/// Records one trace: takes what torch announces, on any thread, and writes it to the tape.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "../values/fingerprint.h"
#include "pending_op.h"
#include "site_locator.h"

namespace gradwalk::trace {

/// Note [Two locks]
/// Ops release the GIL, finding their line needs it, and they come from several threads. So the
/// sites are guarded by the GIL, and the tables by the recorder's mutex. To rule out a deadlock,
/// nothing takes the GIL, or runs Python, while it holds the mutex.
class Recorder {
 public:
  /// The settings of a trace. It is truncated when it would exceed `max_ops`.
  struct Options {
    Owners owners;
    size_t max_ops;
    /// A function to call, between two ops, once the trace is full; or None.
    py::object on_full;
  };
  using Lock = std::unique_lock<std::mutex>;

  /// Creates a recorder. Needs the GIL.
  static std::shared_ptr<Recorder> make(Options options);
  /// Returns every recorder that has not been freed, open or closed. Needs the GIL.
  static std::vector<std::shared_ptr<Recorder>> all();

  // Queries use these. Hold `lock()` while reading the tables.
  Lock lock() const { return Lock(mutex_); }
  const TensorTables& tables() const { return tables_; }
  const Sites& sites() const { return locator_.sites(); }
  /// Returns the site at which the tensor's .grad was last assigned to, or kNoId. Needs the GIL.
  Id site_of_grad_set(const TensorImpl* tensor) const;
  /// Returns the site, with its callers, of the first op that was seen to read NaN; or kNoId.
  Id site_of_first_nan() const { return site_of_first_nan_; }
  bool is_open() const { return !closed_; }
  bool is_truncated() const { return truncated_; }
  bool is_recording() const { return !closed_ && !truncated_; }
  /// These two return whether code ran compiled, or in a torch.func transform, where values cannot
  /// be followed.
  bool missed_compiled_code() const { return missed_compiled_code_; }
  bool missed_transform() const { return missed_transform_; }
  bool has_regions() const { return has_regions_; }
  size_t ops() const { return ops_; }
  size_t ops_of_first_thread() const { return ops_of_first_thread_; }

  /// Which values are checked for NaN and Inf. Tracing alone launches no kernel, so the default is
  /// Nothing. ExceptUpdates leaves out what is read with grad mode off.
  enum class Checking : uint8_t { Nothing, ExceptUpdates, Everything };
  void set_checking(Checking checking) { checking_ = checking; }
  /// Returns the results of those checks, keyed by the number of the value.
  const std::shared_ptr<ValueChecks>& checks() const { return checks_; }
  /// Sets whether checks on a device may be put off. See Note [Sparing a device].
  void set_sparing(bool is_sparing) { is_sparing_ = is_sparing; }
  /// Runs the checks that were put off. Call it before a backward pass, with the GIL.
  void check_spared();
  /// Sets whether a backward pass may report its nodes and leave out their ops. See
  /// Note [A steady pass announces only its nodes].
  void set_passing_over_nodes(bool passes_over) { passes_over_nodes_ = passes_over; }
  bool passes_over_nodes() const { return passes_over_nodes_; }
  /// Returns whether the program has turned grad mode on in a backward pass, as a checkpoint does.
  bool has_recomputed() const { return has_recomputed_; }

  /// Takes a fingerprint of each op's result from now on. That waits for the device each time.
  void take_fingerprints() { takes_fingerprints_ = true; }
  /// Returns whether two ops drew from different random states or, if they did not both draw, have
  /// different fingerprints. Hold `lock()`.
  bool results_differ(Id op, Id other) const;
  /// Returns the last op that raised, if any did. Hold `lock()`.
  const std::optional<FailedOp>& failed_op() const { return failed_op_; }

  // The life of a trace. `close`, `call_after` and `call_back` need the GIL.

  /// Starts recording the calling thread.
  void begin_thread();
  /// Stops recording the calling thread, and closes its span.
  void end_thread();
  /// Stops recording on all threads. The trace can still be queried.
  void close();
  /// Closes without taking the mutex, which after a fork may belong to a thread that is gone.
  void abandon() { closed_ = true; }
  /// Stops recording, and marks the trace as incomplete.
  void truncate();
  /// Calls `callback` once, between two ops, when the calling thread has made so many more nodes.
  void call_after(size_t nodes, py::object callback);
  /// Returns whether `on_full` or the callback of `call_after` is due, and has not yet been called.
  bool wants_to_call_back() const {
    return !closed_ && ((truncated_ && has_on_full_) || is_call_due());
  }
  /// Calls whichever of those two is due.
  void call_back();
  /// Makes the threads that are handed this trace follow `next` from now on. Needs the GIL.
  void hand_over_to(const std::shared_ptr<Recorder>& next) {
    next->newest_ = newest_;
    *newest_ = next;
  }
  /// Returns the last of the traces that have taken over from this one, or null. Needs the GIL.
  std::shared_ptr<Recorder> successor() const {
    auto newest = newest_->lock();
    return newest.get() == this ? nullptr : newest;
  }

  /// Runs `action`. If that fails, the trace is cut short, and the program goes on.
  template <class Action>
  void guarded(Action action) {
    try {
      action();
    } catch (const std::exception&) {
      truncate();
    }
  }

  // The RecordFunction callback calls these. `pending` is started if the record is an operator.
  void start(const at::RecordFunction& record, PendingOp& pending);
  void finish(const at::RecordFunction& record, PendingOp& pending);
  void leave_function(const at::RecordFunction& record);
  /// Records that a node is about to run in a steady pass.
  void note_node(const Node& node);

  // The hooks on tensors and modules call these. All need the GIL.

  /// Records that `to` has the values of `from`, without their history.
  void note_detach(const char* name, const TensorImpl* from, const TensorImpl* to, Access access);
  /// Records that the tensor's values leave torch, through the method called `name`.
  void note_escape(const char* name, const TensorImpl* tensor);
  /// Records a call of data_ptr() that may be part of a kernel's launch; see KernelLaunch.
  void note_address_taken(const TensorImpl* tensor, bool is_parameter);
  /// Brings the tensor's state up to date. Call it before its requires_grad or data is set, or its
  /// storage is handed out.
  void note_tensor(const TensorImpl* tensor);
  /// Records that the tensor's requires_grad has just been set.
  void note_requires_grad(const TensorImpl* tensor);
  /// Records the site at which the tensor's .grad has just been assigned to.
  void note_grad_set(const TensorImpl* tensor);
  /// Records that `fresh` has replaced the parameter `old` in `module`.
  void note_swap(const TensorImpl* old, const TensorImpl* fresh, py::handle module);
  /// Makes the ops of the module `replica` count as those of `original`.
  void note_replica(py::handle replica, py::handle original);
  /// Records that grad mode is turned off. `bare` means that no `with` block does it.
  void note_grad_mode_off(bool bare);
  /// Records that a `with no_grad()` block has opened (+1) or closed (-1).
  void note_no_grad_block(int change);
  Owner owner_of(PyCodeObject* code) { return locator_.owner_of(code); }

  /// Records that an optimizer has stepped these tensors. Afterwards each seems to be from before
  /// the trace.
  void note_step(c10::ArrayRef<const TensorImpl*> tensors);
  /// Unpins a tensor for torch.utils.swap_tensors, and returns its state for `adopt`.
  std::optional<TensorState> release(const TensorImpl* tensor);
  /// Pins a tensor, and gives it the state that `release` returned.
  void adopt(const TensorImpl* tensor, TensorState state);

 private:
  friend class CompiledRegion;

  explicit Recorder(Options options);
  static void dispose(Recorder* recorder);

  bool is_call_due() const {
    return at::sequence_number::peek() >= due_at_ &&
           at::RecordFunction::currentThreadId() == callers_thread_;
  }
  Id locate(bool with_callers = true);
  Id locate_backward(int task);
  static bool is_in_custom_backward();
  bool wants_checks(const Op& op) const;
  FunctionRole role_of_function(const char* name);
  void start_function(const at::RecordFunction& record, Id site);
  /// Locks, counts an op, and calls `write(thread, site)` if it may record.
  template <class Write>
  void record_at(Id site, Write write);

  // These need the mutex.
  RecordedThread& this_thread();
  void count_ops(size_t count = 1);
  void note_node_run(const Node& node);
  uint32_t name_number(const std::string& name) {
    return operators_.name_number(name, tables_.tape);
  }

  static inline std::atomic<Recorder*> orphans_ = nullptr;
  Recorder* next_orphan_ = nullptr;

  const size_t max_ops_;
  const uint64_t first_thread_;
  std::atomic<size_t> ops_ = 0, ops_of_first_thread_ = 0;
  std::atomic<bool> closed_ = false, truncated_ = false, has_on_full_;
  std::atomic<bool> missed_compiled_code_ = false, missed_transform_ = false, has_regions_ = false;
  std::atomic<Checking> checking_ = Checking::Nothing;
  std::atomic<bool> takes_fingerprints_ = false, is_sparing_ = false;
  std::atomic<Id> site_of_first_nan_ = kNoId;
  std::atomic<bool> passes_over_nodes_ = false, has_recomputed_ = false;
  /// The sequence number at which `callback_` is due, and the thread that must reach it.
  std::atomic<uint64_t> due_at_ = UINT64_MAX, callers_thread_ = 0;
  const std::shared_ptr<ValueChecks> checks_ = std::make_shared<ValueChecks>();

  // Guarded by the GIL.
  SiteLocator locator_;
  /// The newest of a chain of traces that took over from one another, shared by all of them. It is
  /// weak because an old trace may be kept for long, and must keep no later one alive.
  std::shared_ptr<std::weak_ptr<Recorder>> newest_ = std::make_shared<std::weak_ptr<Recorder>>();
  py::object on_full_, callback_ = py::none();
  ska::flat_hash_map<std::string, FunctionRole> roles_by_name_;
  ska::flat_hash_map<const TensorImpl*, Id> grad_sets_;

  // Guarded by the mutex.
  mutable std::mutex mutex_;
  TensorTables tables_;
  TensorTracker tracker_{tables_};
  Operators operators_;
  SparedValues spared_;
  ska::flat_hash_map<uint64_t, std::unique_ptr<RecordedThread>> threads_;
  ska::flat_hash_map<int, Id> passes_;                // by the engine's number
  ska::flat_hash_map<Id, Fingerprint> fingerprints_;  // by op
  ska::flat_hash_map<Id, size_t> random_states_;      // by op, for those that drew numbers
  std::optional<FailedOp> failed_op_;                 // the last
};

}  // namespace gradwalk::trace
