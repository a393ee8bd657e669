#include "walk.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <optional>

#include "frontier.h"
#include "function_role.h"
#include "gil.h"
#include "marks.h"
#include "node_type.h"
#include "strides.h"

namespace gradwalk {
namespace {

/// The part of the graph that is too old to hold a target, or a checkpoint that used one.
///
/// The engine prunes by topological_nr alone. A reentrant checkpoint has no edge to a tensor that
/// it captured and so may rank below it, but it was made later, which sequence_nr shows.
class Horizon {
 public:
  /// Moves the horizon back so that it does not hide this target. After a target without a node, or
  /// targets from different threads, it hides nothing.
  void include(const Target& target) {
    const Node* node = target.edge.function.get();
    if (!node || (thread_ && node->thread_id() != thread_)) {
      rank_ = 0;
      return;
    }
    thread_ = node->thread_id();
    rank_ = std::min(rank_, internals::topological_nr(*node));
    sequence_ = std::min(sequence_, node->sequence_nr());
  }

  /// Returns whether the walk need not follow this node's edges.
  bool hides(const Node& node) const {
    return rank_ && internals::topological_nr(node) <= rank_ && node.sequence_nr() < sequence_ &&
           node.thread_id() == thread_;
  }

 private:
  uint64_t rank_ = UINT64_MAX;
  uint64_t sequence_ = UINT64_MAX;
  uint64_t thread_ = 0;
};

/// One traversal of a graph. Call either `run` or `visit_all`, once.
class Walk {
 public:
  Walk(const edge_list& roots, const std::vector<Target>& targets)
      : targets_(targets), frontier_(roots) {
    for (const Target& target : targets) {
      if (target.wants_gradient()) await(target);
    }
  }

  /// Passes the nodes to `visit` in blocks, and does not stop when the targets have been found.
  void visit_all(c10::function_ref<void(c10::ArrayRef<TypedNode>)> visit) {
    if (!missing_) horizon_.include({});
    std::array<TypedNode, kBlock> block;
    size_t filled = 0, done = 0;
    for (Batch batch; !(batch = next()).empty();) {
      for (const Node* node : batch) {
        block[filled++] = {const_cast<Node*>(node), &type_of(*node)};
        if (filled == kBlock) visit({block.data(), std::exchange(filled, 0)});
      }
      if ((done += batch.size()) > kLongWalk) guess_ahead(batch);
    }
    if (filled) visit({block.data(), filled});
  }

  /// Walks until every target is found or no node is left.
  WalkResult run() {
    std::optional<WithoutGil> released;
    const Kind last_ignored = notes_accumulators_ ? Kind::Plain : Kind::Accumulator;
    size_t done = 0;
    for (Batch batch; missing_ && !(batch = next()).empty();) {
      for (const Node* node : batch) {
        const NodeType& type = type_of(*node);
        if (type.kind > last_ignored) note(*node, type);
      }
      if ((done += batch.size()) <= kLongWalk) continue;
      if (!released) released.emplace();
      guess_ahead(batch);
    }
    result_.reached.resize(targets_.size());
    for (size_t i = 0; i < targets_.size(); ++i) result_.reached[i] = was_reached(targets_[i]);
    if (missing_ && !accumulators_.empty()) look_for_stale_accumulators();
    return std::move(result_);
  }

 private:
  static constexpr size_t kBlock = 128;
  /// Below this many nodes, handing over the GIL costs more than the walk.
  static constexpr size_t kLongWalk = 4096;
  /// Guessing ahead pays only in batches of at most this many nodes, which have few loads of their
  /// own.
  static constexpr size_t kNarrow = 2;

  using Batch = Frontier::Batch;
  using Port = std::pair<const Node*, uint32_t>;
  struct PortHash {
    size_t operator()(const Port& port) const {
      return reinterpret_cast<uintptr_t>(port.first) + port.second;
    }
  };

  static Port port_of(const Edge& edge) { return {edge.function.get(), edge.input_nr}; }

  /// Returns whether the target's node has other inputs too. If it has none, as with every leaf,
  /// the marks alone tell whether the target has been reached.
  static bool shares_its_node(const Target& target) {
    return !target.leaf.defined() && target.edge.function->num_inputs() > 1;
  }

  /// Adds a target to those that the walk searches for.
  void await(const Target& target) {
    if (target.leaf.defined()) {
      horizon_.include({});
      // A leaf is owned by its Python object, this query and its accumulator. Any further owner may
      // be a stale accumulator.
      notes_accumulators_ |= target.leaf.use_count() > 2u + target.edge.is_valid();
    } else {
      horizon_.include(target);
    }
    const Node* node = target.edge.function.get();
    if (!node) {
      // A leaf in no graph is never found: the walk goes on, to see whether anything may hide it.
      ++missing_;
      return;
    }
    uint64_t& wanted = marks_.around(node).wanted;
    if (shares_its_node(target)) {
      shared_nodes_.insert(node);
      missing_ += waiting_.insert(port_of(target.edge)).second;
    } else {
      missing_ += !(wanted & Marks::bit(node));
    }
    wanted |= Marks::bit(node);
  }

  bool was_reached(const Target& target) {
    const Node* node = target.edge.function.get();
    if (!node) return false;
    if (!missing_) return true;
    if (shares_its_node(target)) return !waiting_.count(port_of(target.edge));
    return marks_.around(node).seen & Marks::bit(node);
  }

  /// Returns the next nodes. Their edges are already loading when the caller reads them.
  C10_ALWAYS_INLINE Batch next() {
    const Batch batch = frontier_.pop([this](const Edge& edge) { return arrive(edge); });
    frontier_.push(batch, [horizon = horizon_](const Node& node) { return !horizon.hides(node); });
    return batch;
  }

  /// Marks the edge's node as seen, counts a target that the edge finds, and returns whether this
  /// is the first arrival at that node.
  C10_ALWAYS_INLINE bool arrive(const Edge& edge) {
    const uint64_t bit = Marks::bit(edge.function.get());
    Marks::MemoryStretch& stretch = marks_.around(edge.function.get());
    const bool first = !(stretch.seen & bit);
    stretch.seen |= bit;
    if (stretch.wanted & bit) {
      const bool is_found = shared_nodes_.empty() ? first : finds_target(edge, first);
      missing_ -= is_found;
      result_.needs_routing |= is_found && met_router_;
    }
    return first;
  }

  /// Returns whether this edge into a target's node finds a target that was still missing.
  C10_NOINLINE bool finds_target(const Edge& edge, bool first) {
    return shared_nodes_.count(edge.function.get()) ? waiting_.erase(port_of(edge)) > 0 : first;
  }

  /// Prefetches the nodes that are likely to come later, if the graph is narrow here.
  void guess_ahead(Batch batch) {
    if (batch.size() > kNarrow) return;
    if (!strides_) strides_.emplace();
    for (const Node* node : batch) strides_->guess_ahead(*node, type_of(*node));
  }

  /// Records a node that may affect the answer: an accumulator, a Python Function, or a node that
  /// may drop gradients.
  C10_NOINLINE void note(const Node& node, const NodeType& type) {
    if (type.kind == Kind::Accumulator) {
      accumulators_.push_back(&node);
    } else if (type.kind == Kind::Python) {
      PyTypeObject* function = internals::python_class(node);
      if (!functions_.insert(function).second) return;
      result_.functions.push_back(function);
      met_router_ |= is_ddp_sink(function);
    } else if (type.may_drop()) {
      met_router_ |= feeding_input(node, type, 0) != kAnyInput;
    }
  }

  /// Checks whether the graph reaches a missed leaf through an accumulator that the leaf no longer
  /// uses. Giving a parameter a new dtype or device after the forward pass leaves one behind.
  void look_for_stale_accumulators() {
    ska::flat_hash_set<const c10::TensorImpl*> missed;
    for (size_t i = 0; i < targets_.size(); ++i) {
      const at::Tensor& leaf = targets_[i].leaf;
      if (leaf.defined() && !result_.reached[i]) missed.insert(leaf.unsafeGetTensorImpl());
    }
    for (const Node* node : accumulators_) {
      const auto* leaf = internals::accumulated_leaf(*node).unsafeGetTensorImpl();
      result_.stale_accumulator |= missed.count(leaf) > 0;
    }
  }

  const std::vector<Target>& targets_;
  /// The targets' nodes that have several inputs, and those of the inputs that are still missing.
  ska::flat_hash_set<const Node*> shared_nodes_;
  ska::flat_hash_set<Port, PortHash> waiting_;
  size_t missing_ = 0;
  Horizon horizon_;
  Frontier frontier_;
  Marks marks_;
  std::optional<Strides> strides_;
  bool met_router_ = false;  ///< a node was met that may pass a gradient to only some edges
  ska::flat_hash_set<PyTypeObject*> functions_;
  bool notes_accumulators_ = false;
  std::vector<const Node*> accumulators_;
  WalkResult result_;
};

}  // namespace

WalkResult walk(const edge_list& roots, const std::vector<Target>& targets) {
  const auto wanted = [](const Target& target) { return target.wants_gradient(); };
  if (std::none_of(targets.begin(), targets.end(), wanted)) {
    return {std::vector<bool>(targets.size())};
  }
  return Walk(roots, targets).run();
}

void for_each_block(const edge_list& roots, const std::vector<Target>& targets,
                    c10::function_ref<void(c10::ArrayRef<TypedNode>)> visit) {
  Walk(roots, targets).visit_all(visit);
}

}  // namespace gradwalk
