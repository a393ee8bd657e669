/// Which op made an autograd node, found from the node's thread and sequence number.
#pragma once

#include <unordered_map>
#include <vector>

#include "tape.h"

namespace gradwalk::trace {

/// What tells one node from every other. Each thread numbers its nodes by itself.
struct NodeId {
  uint64_t thread;
  uint64_t sequence;
};

/// A *span* is a stretch of time for which one thread was recorded. A pool's thread has one for
/// each task, and the nodes that it makes between them belong to no op.
class NodeIndex {
 public:
  Id open_span(NodeId next_node);
  /// From here on, the span's thread makes nodes that the tape knows nothing of.
  void close_span(Id span, uint64_t next_sequence);
  /// For a thread that cannot be asked: its span ends after the last op that was recorded.
  void close_span(Id span) { close_span(span, spans_[span].after_last_op); }
  void close_all();
  void add_op(Id span, Id op, uint64_t next_sequence);
  uint64_t first_sequence(Id span) const { return spans_[span].first; }

  /// kNoId for a node that was made outside every span.
  Id op_of(const Tape& tape, NodeId node) const;
  bool made_after_trace(NodeId node) const;
  /// Whether the node is from the thread that opened the trace.
  bool is_on_first_thread(NodeId node) const;
  /// A node that `op` made and one of its outputs, packed into 32 bits; kNoId if they do not fit.
  uint32_t port_of(const Op& op, NodeId node, uint32_t output_nr) const;

 private:
  /// Ops of one span that lie side by side on the tape.
  struct Run {
    Id begin;
    Id end;
  };
  struct Span {
    uint64_t thread;
    uint64_t first;
    uint64_t after_last_op;
    uint64_t end;
    std::vector<Run> runs;
  };

  std::vector<Span> spans_;
  std::unordered_map<uint64_t, std::vector<Id>> spans_of_thread_;
};

}  // namespace gradwalk::trace
