/// Tracks the custom Functions and checkpoints that are running. See
/// Note [Values inside a Function].
#pragma once

#include <vector>

#include "../core/function_role.h"
#include "tape_writer.h"

namespace gradwalk::trace {

/// One call of a Function's forward.
struct FunctionCall {
  Id op;      ///< its Call op
  Id parent;  ///< the call that it ran inside, or kNoId
  Context inside;
  bool replicates;  ///< it is nn.DataParallel's Broadcast
  bool open;
};

/// The calls of all threads, in the order of their ops. Other tables refer to a call by its index.
using FunctionCalls = std::vector<FunctionCall>;

/// The Function calls that one thread is inside, the innermost last.
class FunctionStack {
 public:
  explicit FunctionStack(FunctionCalls& calls) : calls_(&calls) {}

  /// Records that a Function's forward begins, and appends its Call op. `key` is any address by
  /// which `leave` can name the call.
  void enter(const TapeWriter& writer, const void* key, Op op, c10::ArrayRef<Read> arguments,
             FunctionRole role);
  /// Records that the call with this key has returned. An unknown key is ignored.
  void leave(const void* key);
  void leave_all();
  /// Records that a `with no_grad()` block has opened (+1) or closed (-1).
  void count_no_grad_block(int change);

  /// Returns the index of the innermost open call, or kNoId outside all Functions.
  Id innermost() const { return open_.empty() ? kNoId : open_.back().call; }
  /// Returns whether ops are left off the tape now, as they are inside nn.DataParallel's Broadcast.
  /// That packs all parameters into one buffer, so each would seem to feed all the others.
  bool hides_ops() const { return !open_.empty() && (*calls_)[innermost()].replicates; }
  /// Sets the op's `call`, `context` and `grad_off` from the Function that it runs inside, if any.
  void apply_to(Op& op) const;
  /// Returns whether the innermost Function was neither given `value` nor made it.
  bool captures(Id value, Id made_in_call) const;

  /// The last call to return, until one of its results is read.
  Id unread_call = kNoId;

 private:
  struct OpenCall {
    const void* key;
    Id call;
    std::vector<Id> arguments;  // sorted
    bool grad_was_on;
    int no_grad_blocks;
  };

  FunctionCalls* calls_;
  std::vector<OpenCall> open_;
};

/// Returns whether a gradient will pass from the output of an op back to what the op read.
bool passes_gradient(const Tape& tape, const Op& op, c10::ArrayRef<Read> reads,
                     const TensorImpl* output);

}  // namespace gradwalk::trace
