#include "node_index.h"

#include <algorithm>

namespace gradwalk::trace {

Id NodeIndex::open_span(NodeId next_node) {
  spans_.push_back({next_node.thread, next_node.sequence, next_node.sequence, UINT64_MAX, {}});
  spans_of_thread_[next_node.thread].push_back(spans_.size() - 1);
  return spans_.size() - 1;
}

void NodeIndex::close_span(Id span, uint64_t next_sequence) {
  spans_[span].end = std::min(spans_[span].end, next_sequence);
}

void NodeIndex::close_all() {
  for (ThreadSpan& span : spans_) {
    if (span.end == UINT64_MAX) span.end = span.after_last_op;
  }
}

void NodeIndex::add_op(Id span, Id op, uint64_t next_sequence) {
  auto& runs = spans_[span].runs;
  if (runs.empty() || runs.back().end != op) runs.push_back({op, op});
  ++runs.back().end;
  spans_[span].after_last_op = next_sequence;
}

Id NodeIndex::op_of(const Tape& tape, NodeId node) const {
  const auto found = spans_of_thread_.find(node.thread);
  if (found == spans_of_thread_.end()) return kNoId;
  const std::vector<Id>& numbers = found->second;
  const auto has_begun = [&](Id span) { return spans_[span].first <= node.sequence; };
  const auto next_span = std::partition_point(numbers.begin(), numbers.end(), has_begun);
  if (next_span == numbers.begin()) return kNoId;
  const ThreadSpan& span = spans_[*(next_span - 1)];
  if (node.sequence >= span.end) return kNoId;

  // The node belongs to the last op that began before it was made.
  const auto is_earlier = [&](const Op& op) { return op.sequence <= node.sequence - span.first; };
  const auto starts_earlier = [&](const OpRange& run) { return is_earlier(tape.ops[run.begin]); };
  const auto next_run = std::partition_point(span.runs.begin(), span.runs.end(), starts_earlier);
  if (next_run == span.runs.begin()) return kNoId;
  const OpRange& run = *(next_run - 1);
  return tape.ops.partition_point(run.begin, run.end, is_earlier) - 1;
}

bool NodeIndex::made_after_trace(NodeId node) const {
  const auto found = spans_of_thread_.find(node.thread);
  return found != spans_of_thread_.end() && node.sequence >= spans_[found->second.back()].end;
}

bool NodeIndex::is_on_first_thread(NodeId node) const {
  return !spans_.empty() && spans_.front().thread == node.thread;
}

uint32_t NodeIndex::port_of(const Op& op, NodeId node, uint32_t output_nr) const {
  if (op.span == kNoId || spans_[op.span].thread != node.thread) return kNoId;
  const uint64_t nodes_before = node.sequence - spans_[op.span].first - op.sequence;
  return nodes_before < (1 << 24) && output_nr < 255 ? nodes_before << 8 | output_nr : kNoId;
}

}  // namespace gradwalk::trace
