/// Holds the nodes that a walk has still to read.
#pragma once

#include <array>
#include <deque>
#include <optional>

#include "page_allocator.h"
#include "torch_nodes.h"

namespace gradwalk {

/// Note [The walk waits for memory]
/// A node and its edge array are cache misses, and little else costs anything. So the walk works in
/// batches, and asks for all the nodes of a batch, or all their edges, before it reads the first.
/// The misses then overlap, as long as the loops are short and their branches easy to predict.
///
/// Where the graph is wider than a batch, the walk stays on the paths that it is on, whose pages it
/// has just used. Every kStint batches it turns to the paths that have waited longest, so that a
/// target near the roots is still found early.
class Frontier {
 public:
  using Batch = c10::ArrayRef<const Node*>;

  /// Starts with the nodes that the roots lead to.
  explicit Frontier(const edge_list& roots) { newest_[newest_size_++] = span_of(roots); }

  /// Queues the edges of those nodes of the last batch for which `follows(node)` holds.
  template <class Follows>
  C10_ALWAYS_INLINE void push(Batch batch, Follows follows) {
    size_t size = 0;
    for (const Node* node : batch) {
      const EdgeRange span = newest_[size] = span_of(node->next_edges());
      const bool is_wanted = (span.begin != span.end) & follows(*node);
      internals::prefetch_line(is_wanted ? static_cast<const void*>(span.begin) : this);
      size += is_wanted;
    }
    newest_size_ = size;
  }

  /// Returns the next nodes, or none at the end of the walk. They are valid until the next call.
  /// `is_first(edge)` is called once for each valid edge, and must return whether that edge is the
  /// first to arrive at its node.
  template <class IsFirst>
  C10_ALWAYS_INLINE Batch pop(IsFirst is_first) {
    size_t size = 0;
    if (backlog_ && ++pops_ % kStint == 0) size = take_backlog(size, is_first);
    EdgeRange *span = newest_.data(), *const end = span + std::exchange(newest_size_, 0);
    while (span != end && take(*span, size, is_first)) ++span;
    if (span != end) postpone(span, end);
    if (backlog_) size = take_backlog(size, is_first);
    return {nodes_.data(), size};
  }

 private:
  static constexpr size_t kBatch = 96;
  static constexpr size_t kStint = 32;  ///< in batches

  struct EdgeRange {
    const Edge* begin;
    const Edge* end;
  };

  static EdgeRange span_of(const edge_list& edges) {
    return {edges.data(), edges.data() + edges.size()};
  }

  /// Moves nodes from the span into the batch, until that is full. Returns whether all fitted.
  template <class IsFirst>
  C10_ALWAYS_INLINE bool take(EdgeRange& span, size_t& size, IsFirst is_first) {
    for (const Edge *edge = span.begin, *end = span.end; edge != end; ++edge) {
      if (size == kBatch) {
        span.begin = edge;
        return false;
      }
      if (!edge->is_valid()) continue;
      internals::prefetch(nodes_[size] = edge->function.get());
      size += is_first(*edge);
    }
    return true;
  }

  /// Fills the batch from the edges that have waited longest, and returns its new size.
  template <class IsFirst>
  C10_NOINLINE size_t take_backlog(size_t size, IsFirst is_first) {
    while (!backlog_->empty() && take(backlog_->front(), size, is_first)) backlog_->pop_front();
    return size;
  }

  /// Puts edges that did not fit into the batch at the end of the backlog.
  C10_NOINLINE void postpone(const EdgeRange* begin, const EdgeRange* end) {
    if (!backlog_) backlog_.emplace();
    backlog_->insert(backlog_->end(), begin, end);
  }

  std::array<const Node*, kBatch> nodes_;
  /// The edges of the last batch. In most models they fit into the next, and need no queue.
  std::array<EdgeRange, kBatch> newest_;
  size_t newest_size_ = 0;
  std::optional<std::deque<EdgeRange, PageAllocator<EdgeRange>>> backlog_;
  size_t pops_ = 0;
};

}  // namespace gradwalk
