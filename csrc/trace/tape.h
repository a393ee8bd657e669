/// The record of how values flowed through a forward pass.
///
/// A *value* is the content of one tensor between two changes to it. An *op* reads values and makes
/// new ones. Both are numbered in the order of time, so the tape is a graph in topological order.
/// It holds numbers only, and so keeps no tensor alive.
#pragma once

#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gradwalk::trace {

using Id = uint32_t;
constexpr Id kNoId = UINT32_MAX;

inline std::optional<Id> maybe(Id id) {
  return id == kNoId ? std::nullopt : std::optional<Id>(id);
}

enum class OpKind : uint8_t {
  // What torch ran.
  Compute,
  Rearrange,   ///< a slice, view, cast, copy or join
  Detach,      ///< detach() and .data
  Escape,      ///< item(), numpy(), pickling...; its one value stands for the Python object
  Blank,       ///< empty(): memory that nothing has written
  Lift,        ///< a tensor made from Python data
  Collective,  ///< torch.distributed
  // What the recorder adds.
  Source,   ///< a tensor from before the trace
  Unseen,   ///< ... that was computed where the trace could not see
  Abroad,   ///< ... on another thread
  Alias,    ///< a tensor that appeared on known memory, as saved tensors do
  Store,    ///< memory after an in-place write
  Refresh,  ///< a tensor after a write to its memory through another
  Freeze,
  Enable,
  Swap,    ///< a module's parameter gave way to another; the values are the old and the new
  Call,    ///< a custom Function began; its one value stands for all of the arguments
  Result,  ///< a tensor left a custom Function
};

/// Where an op ran, as far as that decides what "requires grad" means.
///
/// Note [Values inside a Function]
/// A Function's forward runs with grad mode off, yet gradients pass through it. So inside one, a
/// value's `grad` is what will hold in the backward pass: in a Function, that it comes from an
/// argument which requires grad; in a checkpoint, what the recomputation will find.
enum class Context : uint8_t { Plain, Function, Checkpoint, DeadCheckpoint };

enum class Role : uint8_t {
  Data,
  Captured,   ///< read by a Function's forward, but not passed to it
  Foreign,    ///< passed on through shared memory, without the history
  Structure,  ///< an edge of the graph along which no value need flow
};

struct Read {
  Id value : 30;
  Id role : 2;

  Role kind() const { return static_cast<Role>(role); }
};

struct Value {
  Id op;
  Id previous;     ///< the same tensor's value before this one
  uint32_t port;   ///< its grad_fn and output_nr, if its tensor may be forgotten; else kNoId
  bool continues;  ///< `previous` flows into this one: it was not simply overwritten
  bool grad;       ///< see Note [Values inside a Function]
  bool discrete;   ///< integer or boolean
};

struct Op {
  Id first_read;
  Id first_value;
  Id site;
  Id call;            ///< the Call op that this one ran inside or is the Result of
  uint32_t sequence;  ///< autograd's next sequence_nr when it began, from the trace's first
  uint32_t name;
  OpKind kind;
  Context context;
  bool grad_off : 1;
  bool inference : 1;
  bool engine : 1;        ///< ran as part of a backward pass
  bool takes_number : 1;  ///< had a Python number or array among its arguments
};

/// A number that left torch at an Escape, or that entered it at any other op.
struct Number {
  Id op;
  double value;
};

struct Swap {
  Id op;
  Id module;
  bool restores;  ///< undoes the swap before it, as functional_call does on return
};

/// Grad mode went off just before `op`, by a `with` block or by a bare call.
struct Switch {
  Id op;
  Id site;
  bool bare;
};

struct Tape {
  std::vector<Op> ops;
  std::vector<Read> reads;
  std::vector<Value> values;
  std::vector<std::string> names;
  std::vector<Number> numbers;
  std::vector<Swap> swaps;
  std::vector<Switch> switches;

  c10::ArrayRef<Read> reads_of(Id op) const {
    const size_t end = op + 1 < ops.size() ? ops[op + 1].first_read : reads.size();
    return {reads.data() + ops[op].first_read, reads.data() + end};
  }
  Id end_value(Id op) const {
    return op + 1 < ops.size() ? ops[op + 1].first_value : values.size();
  }
  const Swap& swap_at(Id op) const {
    const auto before = [](const Swap& swap, Id op) { return swap.op < op; };
    return *std::lower_bound(swaps.begin(), swaps.end(), op, before);
  }
  const Op& maker(Id value) const { return ops[values[value].op]; }
};

}  // namespace gradwalk::trace
