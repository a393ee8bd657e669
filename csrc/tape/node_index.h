/// Finds the op that made an autograd node, from the node's thread and sequence number.
#pragma once

#include <unordered_map>
#include <vector>

#include "tape.h"

namespace gradwalk::trace {

/// Identifies an autograd node. The thread is needed because each thread numbers its own nodes.
struct NodeId {
  uint64_t thread;
  uint64_t sequence;
};

/// Maps autograd nodes to the ops that made them.
///
/// A *span* is a stretch of time for which one thread was recorded. A pool's thread has one for
/// each task, and the nodes that it makes between them belong to no op.
class NodeIndex {
 public:
  /// Starts a span at the next node that a thread will make, and returns the span's number.
  Id open_span(NodeId next_node);
  /// Ends a span. The thread's nodes from `next_sequence` on belong to none of its ops.
  void close_span(Id span, uint64_t next_sequence);
  /// Ends a span after its last recorded op, for a thread that cannot be asked for its next
  /// sequence number.
  void close_span(Id span) { close_span(span, spans_[span].after_last_op); }
  /// Ends every open span after its last recorded op.
  void close_all();
  /// Adds an op to a span. `next_sequence` is the thread's next sequence number after the op.
  void add_op(Id span, Id op, uint64_t next_sequence);
  uint64_t first_sequence(Id span) const { return spans_[span].first; }

  /// Returns the op that made the node, or kNoId if it was made outside every span.
  Id op_of(const Tape& tape, NodeId node) const;
  /// Returns whether the node was made after the last span of its thread had ended.
  bool made_after_trace(NodeId node) const;
  /// Returns whether the node is from the thread that opened the trace.
  bool is_on_first_thread(NodeId node) const;
  /// Packs a node that `op` made and one of its outputs into 32 bits. Returns kNoId if they do not
  /// fit.
  uint32_t port_of(const Op& op, NodeId node, uint32_t output_nr) const;

 private:
  /// A range of consecutive ops on the tape that all belong to one span.
  struct OpRange {
    Id begin;
    Id end;
  };
  /// One span. `first`, `after_last_op` and `end` are sequence numbers, and `end` is UINT64_MAX
  /// while the span is open.
  struct ThreadSpan {
    uint64_t thread;
    uint64_t first;
    uint64_t after_last_op;
    uint64_t end;
    std::vector<OpRange> runs;
  };

  std::vector<ThreadSpan> spans_;
  std::unordered_map<uint64_t, std::vector<Id>> spans_of_thread_;
};

}  // namespace gradwalk::trace
