/// Custom Functions and checkpoints, as they run. See Note [Values inside a Function].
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

/// The calls of all threads, in the order of their ops. Others refer to them by index.
using FunctionCalls = std::vector<FunctionCall>;

/// The calls that one thread is inside.
class FunctionStack {
 public:
  explicit FunctionStack(FunctionCalls& calls) : calls_(&calls) {}

  /// `key` is anything that `leave` can give again.
  void enter(const TapeWriter& writer, const void* key, Op op, c10::ArrayRef<Read> arguments,
             FunctionRole role);
  void leave(const void* key);
  void leave_all();
  /// A `with no_grad()` block opened (+1) or closed (-1).
  void count_no_grad_block(int change);

  /// kNoId outside all Functions.
  Id innermost() const { return open_.empty() ? kNoId : open_.back().call; }
  /// Broadcast packs all parameters into one buffer. Its ops would make each seem to feed all.
  bool hides_ops() const { return !open_.empty() && (*calls_)[innermost()].replicates; }
  /// Fills in what the Functions around an op mean for it.
  void apply_to(Op& op) const;
  /// Whether the innermost Function reads `value` though it was neither given nor made it.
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

/// Whether a gradient will pass from the output of an op back to what the op read.
bool passes_gradient(const Tape& tape, const Op& op, c10::ArrayRef<Read> reads,
                     const TensorImpl* output);

}  // namespace gradwalk::trace
