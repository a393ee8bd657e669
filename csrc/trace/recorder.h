/// One trace: turns what torch announces into entries of the ledger.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "ledger.h"
#include "sites.h"

namespace gradwalk::trace {

/// An operator between its start, when its arguments can be read, and its end.
struct Pending {
  struct Argument {
    Pin<c10::TensorImpl> tensor;  ///< only if written
    const c10::TensorImpl* address;
    Read read;
    Access access;
    int element;  ///< its place in a list, or -1
  };

  Operator* what = nullptr;
  Op op;
  c10::SmallVector<Argument, 4> arguments;
  c10::SmallVector<double, 2> numbers;
};

/// Note [Two locks]
/// Ops release the GIL, and finding their line needs it; a GPU's backward pass reports from threads
/// of its own. So `sites` is guarded by the GIL and `ledger` by `mutex`, and nothing takes the GIL,
/// or runs Python, while it holds `mutex`.
class Recorder {
 public:
  /// Needs the GIL.
  static std::shared_ptr<Recorder> make(Owners owners, size_t max_ops);

  Sites sites;
  Ledger ledger;
  mutable std::mutex mutex;

  bool recording() const { return !closed_ && !truncated_; }
  bool truncated() const { return truncated_; }
  /// What ran where the trace cannot follow values: "compiled", "transform", or nothing.
  const char* blind_spot() const { return blind_spot_; }
  size_t ops() const { return ops_; }
  /// Needs the GIL, as do the `note_` functions.
  void close();
  /// After a fork, when the mutex may belong to a thread that no longer exists.
  void abandon() { closed_ = true; }
  void fail() { truncated_ = true; }

  /// Returns whether the record is an operator, to be passed to `finish`.
  bool start(const at::RecordFunction& record, Pending& pending);
  void finish(const at::RecordFunction& record, Pending& pending);
  void leave_function(const at::RecordFunction& record);

  void note_op(OpKind kind, const char* name, const at::Tensor& from, const at::Tensor* to,
               Access access);
  /// Call before a tensor's requires_grad or data is set.
  void note_tensor(const at::Tensor& tensor);
  void note_requires_grad(const at::Tensor& tensor);
  void note_swap(const at::Tensor& old, const at::Tensor& fresh, py::handle module);
  void note_grad_off(bool bare);
  void note_block(int change);

 private:
  Recorder(Owners owners, size_t max_ops);
  static void dispose(Recorder* recorder);

  Id locate();
  Id locate_backward(int task);
  Context context_of_function(const char* name);
  void start_other(const at::RecordFunction& record, Id site);
  void collect(const c10::IValue& value, Access access, int element, Pending& pending);
  void append(const Pending& pending, c10::ArrayRef<const Pending::Argument*> arguments,
              c10::ArrayRef<const c10::TensorImpl*> results);
  void append_by_element(const Pending& pending, int elements,
                         c10::ArrayRef<const c10::TensorImpl*> results);
  void note_number(const Op& op, double number);
  void count_op();

  static inline std::atomic<Recorder*> orphans_ = nullptr;
  Recorder* next_orphan_ = nullptr;

  const size_t max_ops_;
  const unsigned long python_thread_;
  std::atomic<size_t> ops_ = 0;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> truncated_ = false;
  std::atomic<const char*> blind_spot_ = "";
  ska::flat_hash_map<int, Id> backward_sites_;
  ska::flat_hash_map<std::string, Context> functions_;  // guarded by the GIL
};

}  // namespace gradwalk::trace
