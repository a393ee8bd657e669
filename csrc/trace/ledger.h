/// Which value each live tensor holds. It writes the tape, adding what no op announces: writes
/// through an alias, changes of requires_grad, and the ways into and out of custom Functions.
#pragma once

#include <c10/util/SmallVector.h>

#include "../torch_internals.h"
#include "operators.h"
#include "tape.h"
#include "weak_table.h"

namespace gradwalk::trace {

using c10::TensorImpl;
using Reads = c10::SmallVector<Read, 4>;

inline const c10::StorageImpl* storage_of(const TensorImpl* tensor) {
  return tensor->unsafe_storage().unsafeGetStorageImpl();
}

inline bool is_discrete(const TensorImpl* tensor) {
  return c10::isIntegralType(c10::typeMetaToScalarType(tensor->dtype()), /*includeBool=*/true);
}

inline Read as(Role role, Id value) {
  return {value, static_cast<Id>(role)};
}

/// A tensor that an op made or changed.
struct Output {
  const TensorImpl* tensor;
  Access access;  ///< Reads, for a new tensor
};

class Ledger {
 public:
  Ledger();

  Tape tape;
  Operators operators;

  /// An op that begins now. Its site and mode are filled in; see `append`.
  Op begin(OpKind kind, uint32_t name, Id site) const;
  /// The value that the tensor holds now, after bringing the tape up to date on it.
  Id current(const TensorImpl* tensor);
  bool knows(const TensorImpl* tensor) { return tensors_.find(tensor); }
  Read read(const TensorImpl* tensor);
  /// What memory holds now, for an op that is given the storage itself.
  std::optional<Read> read_memory(const c10::StorageImpl* storage);
  void append(Op op, c10::ArrayRef<Read> reads, c10::ArrayRef<Output> outputs);

  /// For a finished computation: the tensor's value, or kNoId if the trace never met it.
  Id look_up(const TensorImpl* tensor);
  /// Whether it may be a leaf that got new memory after the trace closed.
  bool lost_sight_of(const TensorImpl* tensor) const;
  /// The op that made a node, or kNoId.
  Id op_of(uint64_t sequence_nr, uint64_t thread_id) const;
  bool made_later(const Node& node) const;

  void enter_function(const void* key, Op op, c10::ArrayRef<Read> arguments, Context inside);
  void leave_function(const void* key);
  /// A `with no_grad()` block opened (+1) or closed (-1).
  void count_block(int change);

  /// `tensor`'s requires_grad has just been set. It was brought up to date before.
  void note_switch(const TensorImpl* tensor, Id site);
  void note_swap(const TensorImpl* old, const TensorImpl* fresh, Id site, Id module);
  /// Lets go of a tensor, and returns its value for `adopt`.
  Id release(const TensorImpl* tensor);
  void adopt(const TensorImpl* tensor, Id value);
  /// When it is next met, it will seem to be from before the trace.
  void forget(const TensorImpl* tensor);
  void close();

  uint64_t thread_id() const { return thread_id_; }
  /// The backward pass that the trace was opened inside, or -1.
  int outer_backward() const { return outer_backward_; }

 private:
  struct Held {
    Id value = kNoId;
    Id content = kNoId;  ///< its memory's content, when it took this value
    Id call = kNoId;     ///< the Function that it was made in, in `calls_`
    bool requires_grad = false;
    bool was_read = false;
  };
  struct Memory {
    Id content = kNoId;
    Id overwritten = 0;             ///< values older than this are gone
    const void* history = nullptr;  ///< the view root of the last writer
    bool shared = false;
  };
  struct Call {
    Id op;
    Id parent;
    Context inside;
    bool open;
  };
  struct OpenCall {
    const void* key;
    Id call;
    std::vector<Id> arguments;  // sorted
    bool grad_on;
    int blocks;
  };
  struct Recent {
    const TensorImpl* tensor;
    const c10::StorageImpl* storage;
    Id value;
  };
  struct Parked {
    StoragePin storage;
    Held held;
  };

  Id push(Op op, c10::ArrayRef<Read> reads);
  Id push_value(Id previous, bool continues, bool grad, const TensorImpl* tensor);
  Op aside(OpKind kind, Id site) const;
  void step(Held& held, const TensorImpl* tensor, Op op, c10::ArrayRef<Read> reads, bool grad);
  Reads sources_inside(Id op, const Node& step);
  uint32_t port_of(const TensorImpl* tensor, Id op) const;
  void forget_later(const TensorImpl* tensor, Id value);
  Id forgotten_value(const TensorImpl* tensor) const;
  bool recall(Held& held, const TensorImpl* tensor);
  Held& meet(const TensorImpl* tensor);
  void catch_up(Held& held, const TensorImpl* tensor);
  void leave_calls(Held& held, const TensorImpl* tensor);
  void adopt_into_graph(const Held& held, const Node& grad_fn);
  void store(const Output& output, Id value, const Op& writer);
  bool passes_gradient(const Op& op, c10::ArrayRef<Read> reads, const TensorImpl* output) const;
  Id call_that_made(const TensorImpl* tensor) const;

  WeakTable<TensorImpl, Held> tensors_;
  WeakTable<c10::StorageImpl, Memory, StoragePin> memories_;
  ska::flat_hash_map<const TensorImpl*, Parked> parked_;
  std::array<Recent, 64> recent_{};  ///< see Note [Forgetting]
  size_t recent_count_ = 0;
  std::vector<Call> calls_;
  std::vector<OpenCall> open_calls_;
  Id unclaimed_call_ = kNoId;  ///< the last to return, until a result of it is read
  uint64_t thread_id_;
  uint64_t first_sequence_;
  uint64_t end_sequence_ = UINT64_MAX;
  int outer_backward_;
};

}  // namespace gradwalk::trace
