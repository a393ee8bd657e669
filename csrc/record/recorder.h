/// One trace: takes what torch announces, on any thread, and writes it to the tape.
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
  struct Options {
    Owners owners;
    size_t max_ops;
    /// Called, between two ops, once the trace is full; or None.
    py::object on_full;
  };
  using Lock = std::unique_lock<std::mutex>;

  /// Needs the GIL.
  static std::shared_ptr<Recorder> make(Options options);
  /// Every recorder that has not been freed, open or closed. Needs the GIL.
  static std::vector<std::shared_ptr<Recorder>> all();

  // For queries. Hold `lock()` while reading the tables.
  Lock lock() const { return Lock(mutex_); }
  const TensorTables& tables() const { return tables_; }
  const Sites& sites() const { return locator_.sites(); }
  /// Where its .grad was last assigned to, or kNoId. Needs the GIL.
  Id site_of_grad_set(const TensorImpl* tensor) const;
  /// With its callers, the site of the first op that was seen to read NaN; or kNoId.
  Id site_of_first_nan() const { return site_of_first_nan_; }
  bool is_open() const { return !closed_; }
  bool is_truncated() const { return truncated_; }
  bool is_recording() const { return !closed_ && !truncated_; }
  /// Whether code ran compiled, or in a torch.func transform, where values cannot be followed.
  bool missed_compiled_code() const { return missed_compiled_code_; }
  bool missed_transform() const { return missed_transform_; }
  bool has_regions() const { return has_regions_; }
  size_t ops() const { return ops_; }
  size_t ops_of_first_thread() const { return ops_of_first_thread_; }

  /// By value. Tracing alone launches no kernel, so values are checked only on request.
  enum class Checking : uint8_t { Nothing, ExceptUpdates, Everything };
  void set_checking(Checking checking) { checking_ = checking; }
  const std::shared_ptr<ValueChecks>& checks() const { return checks_; }
  /// See Note [Sparing a device].
  void set_sparing(bool is_sparing) { is_sparing_ = is_sparing; }
  /// Call before a backward pass, with the GIL.
  void check_spared();
  /// See Note [A steady pass announces only its nodes].
  void set_passing_over_nodes(bool passes_over) { passes_over_nodes_ = passes_over; }
  bool passes_over_nodes() const { return passes_over_nodes_; }
  /// Whether the program has turned grad mode on inside a backward pass, as a checkpoint does.
  bool has_recomputed() const { return has_recomputed_; }

  /// From now on, take a fingerprint of each op's result. That waits for the device each time.
  void take_fingerprints() { takes_fingerprints_ = true; }
  // Hold `lock()` for these two.
  bool results_differ(Id op, Id other) const;
  const std::optional<FailedOp>& failed_op() const { return failed_op_; }

  // The life of a trace. `close`, `call_after` and `call_back` need the GIL.
  void begin_thread();
  void end_thread();
  void close();
  /// Closes without taking the mutex, which after a fork may belong to a thread that is gone.
  void abandon() { closed_ = true; }
  void truncate();
  /// Calls `callback` once, between two ops, when the calling thread has made so many more nodes.
  void call_after(size_t nodes, py::object callback);
  /// Whether the trace is full or that call is due, and Python has yet to hear of it.
  bool wants_to_call_back() const {
    return !closed_ && ((truncated_ && has_on_full_) || is_call_due());
  }
  void call_back();
  /// From now on, threads that are handed this trace follow that one. These two need the GIL.
  void hand_over_to(const std::shared_ptr<Recorder>& next) {
    next->newest_ = newest_;
    *newest_ = next;
  }
  /// The last of the traces that have taken over, one from another; or null.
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

  // What the RecordFunction callback reports. `pending` is started if the record is an operator.
  void start(const at::RecordFunction& record, PendingOp& pending);
  void finish(const at::RecordFunction& record, PendingOp& pending);
  void leave_function(const at::RecordFunction& record);
  /// In a steady pass, a node is about to run.
  void note_node(const Node& node);

  // What hooks report. All need the GIL.
  /// `to` has the values of `from`, without their history.
  void note_detach(const char* name, const TensorImpl* from, const TensorImpl* to, Access access);
  void note_escape(const char* name, const TensorImpl* tensor);
  void note_address_taken(const TensorImpl* tensor, bool is_parameter);
  /// Call before a tensor's requires_grad or data is set.
  void note_tensor(const TensorImpl* tensor);
  void note_requires_grad(const TensorImpl* tensor);
  void note_grad_set(const TensorImpl* tensor);
  void note_swap(const TensorImpl* old, const TensorImpl* fresh, py::handle module);
  void note_replica(py::handle replica, py::handle original);
  void note_grad_mode_off(bool bare);
  void note_no_grad_block(int change);
  Owner owner_of(PyCodeObject* code) { return locator_.owner_of(code); }

  /// An optimizer has stepped these. Afterwards each seems to be from before the trace.
  void note_step(c10::ArrayRef<const TensorImpl*> tensors);
  std::optional<TensorState> release(const TensorImpl* tensor);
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
  std::atomic<uint64_t> due_at_ = UINT64_MAX,
                        callers_thread_ = 0;  // the first is a sequence number
  const std::shared_ptr<ValueChecks> checks_ = std::make_shared<ValueChecks>();

  // Guarded by the GIL.
  SiteLocator locator_;
  /// Shared by all those traces. An old one may be kept for long, and must keep no later one.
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
