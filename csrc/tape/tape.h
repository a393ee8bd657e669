/// The record of how values flowed through a forward pass.
///
/// A *value* is the content of one tensor between two changes to it. An *op* reads values and makes
/// new ones. Both are numbered in the order of time, over all threads, so the tape is a graph in
/// topological order. It holds numbers only, and so keeps no tensor alive. It is only appended to.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <optional>
#include <string>

#include "column.h"

namespace gradwalk::trace {

using Id = uint32_t;
constexpr Id kNoId = UINT32_MAX;

/// Converts kNoId to nullopt, which Python sees as None.
inline std::optional<Id> maybe(Id id) {
  return id == kNoId ? std::nullopt : std::optional<Id>(id);
}

/// What an op on the tape stands for.
enum class OpKind : uint8_t {
  // Operators that torch ran.
  Compute,
  Rearrange,   ///< a slice, view, cast, copy or join
  Detach,      ///< detach() and .data
  Escape,      ///< item(), numpy(), data_ptr()...; its one value stands for the Python object
  Blank,       ///< empty(): memory that nothing has written
  Lift,        ///< a tensor made from Python data
  Collective,  ///< torch.distributed
  // The origins of tensors that no recorded op made.
  Source,       ///< from before the trace, with no grad_fn
  Untraced,     ///< computed before the trace, on the thread that opened it
  OtherThread,  ///< computed on a thread that the trace did not follow
  Alias,        ///< another tensor object for a known value, as saved tensors are
  // Changes to a tensor that are not operators of their own.
  Store,    ///< memory after an in-place write
  Refresh,  ///< a tensor after a write to its memory through another
  Freeze,   ///< requires_grad went off
  Enable,   ///< requires_grad came on
  Swap,     ///< a module's parameter gave way to another; the values are the old and the new
  // The ways into and out of custom Functions and compiled regions.
  Call,     ///< a Function began; its one value stands for all of the arguments
  Result,   ///< a tensor left a Function
  Replica,  ///< nn.DataParallel's copy of a parameter
  Region,   ///< a compiled region began; its ops follow
};

/// Where an op ran, as far as that decides what "requires grad" means.
///
/// Note [Values inside a Function]
/// A Function's forward runs with grad mode off, yet gradients pass through it. So inside one, a
/// value's `grad` is what will hold in the backward pass: in a Function, that it comes from an
/// argument which requires grad; in a checkpoint, what the recomputation will find. A checkpoint
/// none of whose arguments requires grad is dead, since it is never recomputed.
enum class Context : uint8_t { Plain, Function, Checkpoint, DeadCheckpoint };

/// How an op uses a value that it reads.
enum class ReadRole : uint8_t {
  Data,
  Captured,   ///< read by a Function's forward, but not passed to it
  Foreign,    ///< passed on through shared memory, without the history
  Structure,  ///< an edge of the graph along which no value need flow
};

/// One argument of an op: a value and its role, packed into 32 bits.
class Read {
 public:
  Read(ReadRole role, Id value) : value_(value), role_(static_cast<Id>(role)) {}
  Id value() const { return value_; }
  ReadRole role() const { return static_cast<ReadRole>(role_); }

 private:
  Id value_ : 30;
  Id role_ : 2;
};
using Reads = c10::SmallVector<Read, 4>;

/// One state of one tensor. A write in place makes a new value.
struct Value {
  Id op = kNoId;
  Id previous = kNoId;     ///< the same tensor's value before this one
  uint32_t port = kNoId;   ///< see NodeIndex::port_of; only if its tensor may be evicted
  bool continues = false;  ///< `previous` flows into this one: it was not simply overwritten
  bool grad = false;       ///< see Note [Values inside a Function]
  bool discrete = false;   ///< integer or boolean
  bool boolean = false;
};

constexpr uint32_t kMaxNames = 1 << 19;

/// One entry of the tape. Its reads and values extend to where those of the next op begin.
struct Op {
  Id first_read;
  Id first_value;
  Id site;
  Id call;            ///< the Call op that this one ran inside or is the Result of
  Id span;            ///< of its thread, in the NodeIndex
  uint32_t sequence;  ///< autograd's next sequence_nr when it began, from the span's first
  uint32_t name : 19;
  OpKind kind : 5;
  Context context : 2;
  bool grad_off : 1;
  bool inference : 1;
  bool engine : 1;        ///< ran as part of a backward pass
  bool zeroes : 1;        ///< its derivative is zero; marked only in compiled regions
  bool takes_number : 1;  ///< had a Python number or array among its arguments
  bool keeps_finite : 1;  ///< see Note [Sparing a device]

  bool ran_in_torch() const { return kind <= OpKind::Collective; }
  bool computes() const {
    return kind == OpKind::Compute || kind == OpKind::Rearrange || kind == OpKind::Call;
  }
};

/// A number that left torch at an Escape, or that entered it at any other op.
struct Number {
  Id op;
  double value;
};

/// A module's parameter was replaced by another tensor at `op`.
struct Swap {
  Id op;
  Id module;
  bool restores;  ///< undoes the swap before it, as functional_call does on return
};

/// Grad mode went off on one thread, just before `op`.
struct GradModeOff {
  Id op;
  Id span;
  Id site;
  bool bare;  ///< by a call that is not the start of a `with` block
};

/// An op wrote into a tensor.
struct Write {
  uintptr_t counter;  ///< the address of the tensor's version counter, which may be reused
  Id op;
  uint32_t version;  ///< afterwards
  bool is_view;
  bool is_weight;  ///< a leaf that requires grad, or a view of one
};

/// A backward pass began, just before `op`.
struct Pass {
  Id op;
  Id site;
  bool keeps_graph;
  bool creates_graph;
};

/// A pass ran an autograd node. The ops from `op` on are that node's.
struct NodeRun {
  uint64_t sequence;
  uint64_t thread;
  Id op;
  Id pass;
};

/// An op made a node that raises. Such a node has no sequence number to be known by.
struct RaisingNode {
  uintptr_t address;
  Id op;
};

/// The recorded ops, their reads and values, and the events between them, all in order of time.
struct Tape {
  Column<Op> ops;
  Column<Read> reads;
  Column<Value> values;
  Column<std::string> names;
  Column<Number> numbers;
  Column<Swap> swaps;
  Column<GradModeOff> grad_mode_offs;
  Column<Write> writes;
  Column<Pass> passes;
  Column<NodeRun> runs;
  Column<RaisingNode> raising_nodes;

  /// Returns a tape that reads as this one does now, and can be added to without changing this one.
  Tape continuation() const {
    return {ops.continuation(),
            reads.continuation(),
            values.continuation(),
            names.continuation(),
            numbers.continuation(),
            swaps.continuation(),
            grad_mode_offs.continuation(),
            writes.continuation(),
            passes.continuation(),
            runs.continuation(),
            raising_nodes.continuation()};
  }

  /// Returns what an op read.
  c10::ArrayRef<Read> reads_of(Id op) const {
    const size_t begin = ops[op].first_read;
    const size_t end = op + 1 < ops.size() ? ops[op + 1].first_read : reads.size();
    return begin == end ? c10::ArrayRef<Read>() : c10::ArrayRef<Read>(&reads[begin], end - begin);
  }
  /// Returns the number after the last value that an op made.
  Id end_value(Id op) const {
    return op + 1 < ops.size() ? ops[op + 1].first_value : values.size();
  }
  /// Returns the details of an op, whose kind must be Swap.
  const Swap& swap_at(Id op) const {
    return swaps[swaps.partition_point([&](const Swap& swap) { return swap.op < op; })];
  }
  /// Returns the op that made a value.
  const Op& maker(Id value) const { return ops[values[value].op]; }
};

}  // namespace gradwalk::trace
