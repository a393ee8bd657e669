#include "untraced_nan.h"

#include "../graph/saved_tensors.h"
#include "../probe/edge_probe.h"
#include "outline.h"

namespace gradwalk {
namespace {

/// With more suspects than this, none is named.
constexpr size_t kMostSuspects = 256;

/// What a tensor is known to hold. Bad means NaN or +Inf. -Inf proves nothing either way, since
/// masks hold it on purpose.
enum class Values : uint8_t { Unknown, Finite, Bad };

/// Reads a tensor on the CPU. A tensor on any other device is Unknown.
Values values_in(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu()) return Values::Unknown;
  ValueChecks checks;
  checks.check(0, tensor);
  if (checks.found() & (kNan | kPlusInf)) return Values::Bad;
  return checks.was_checked(0) && !checks.found() ? Values::Finite : Values::Unknown;
}

/// Returns whether the node is a power such as x ** 2, which is finite and has a finite derivative
/// wherever x is moderate.
bool is_whole_power(const Graph::NodeEntry& entry) {
  return entry.type->name == "PowBackward0" && internals::is_whole_power(*entry.node);
}

/// Returns whether this saved argument has an element at which the node's op is not finite.
bool is_outside_domain(const NodeType& type, const at::Tensor& argument) {
  if (!argument.is_cpu() || !internals::has_plain_floats(argument) || !may_run_ops()) return false;
  const auto op = op_of(type.name);
  const OwnOps guard;
  const auto any = [](const at::Tensor& mask) { return mask.any().item<bool>(); };
  if (one_of(op, {"Log", "Log2", "Log10", "Pow"})) return any(argument.le(0));
  if (one_of(op, {"Acos", "Asin", "Atanh"})) return any(argument.abs().ge(1));
  return (op == "Div" && any(argument.eq(0))) || (op == "Log1P" && any(argument.le(-1)));
}

/// Returns `first` and the nodes that it leads to, going only through nodes that `passes` accepts.
template <class Passes>
std::vector<uint32_t> behind(const Graph& graph, uint32_t first, Passes passes) {
  std::vector<uint32_t> found{first};
  std::vector<bool> is_found(graph.size());
  for (size_t i = 0; i < found.size(); ++i) {
    for (const Graph::EdgeEntry& edge : graph.next_edges(found[i])) {
      if (is_found[edge.node_nr] || !passes(edge.node_nr)) continue;
      is_found[edge.node_nr] = true;
      found.push_back(edge.node_nr);
    }
  }
  return found;
}

bool is_leaf(const Graph& graph, uint32_t node_nr) {
  return graph[node_nr].type->kind == Kind::Accumulator;
}

const at::Tensor& leaf_at(const Graph& graph, uint32_t node_nr) {
  return internals::accumulated_leaf(*graph[node_nr].node);
}

/// Returns the parameter that the forward pass used last, or None. It considers the leaves that the
/// nodes in `node_nrs` have an edge to, and that `counts` accepts.
template <class Counts>
py::object last_used(const Graph& graph, const std::vector<uint32_t>& node_nrs, Counts counts) {
  py::object last = py::none();
  uint64_t latest = 0;
  for (const uint32_t v : node_nrs) {
    for (const Graph::EdgeEntry& edge : graph.next_edges(v)) {
      const uint64_t time = graph[v].node->sequence_nr();
      if (!is_leaf(graph, edge.node_nr) || !counts(edge.node_nr) || time < latest) continue;
      py::object leaf = internals::wrap(leaf_at(graph, edge.node_nr));
      if (!internals::is_parameter(leaf)) continue;
      last = std::move(leaf);
      latest = time;
    }
  }
  return last;
}

/// Returns a hash of the graph's kinds of node and of how they are connected.
size_t hash_of_shape(const Graph& graph) {
  size_t hash = 0;
  for (uint32_t v = 0; v < graph.size(); ++v) {
    hash = c10::hash_combine(hash, kind_with_edges(*graph[v].node, *graph[v].type));
    for (const Graph::EdgeEntry& edge : graph.next_edges(v))
      hash = c10::hash_combine(hash, edge.port);
  }
  return hash;
}

}  // namespace

NanSuspects suspects_for_loss(const GraphQuery& query) {
  const Graph& graph = *query.graph;
  NanSuspects suspects;
  if (graph.roots().empty()) return suspects;

  // What the saved tensors show of each node's result. They are read once no node is locked.
  std::vector<TypedNode> nodes;
  for (uint32_t v = 0; v < graph.size(); ++v) nodes.push_back({graph[v].node, graph[v].type});
  std::vector<std::tuple<uint32_t, bool, at::Tensor>> saved;
  SavedTensorReader().read(nodes, [&](const SavedTensor& each) {
    if (each.state.data) saved.emplace_back(each.saved_by, each.state.is_output, *each.state.data);
  });
  std::vector<Values> results(graph.size());
  std::vector<bool> reads_bad_data(graph.size()), has_saved_bad_result(graph.size());
  for (uint32_t v = 0; v < graph.size(); ++v) {
    if (is_leaf(graph, v)) results[v] = values_in(leaf_at(graph, v));
  }
  for (const auto& [saved_by, is_output, tensor] : saved) {
    const Values values = values_in(tensor);
    const Node* maker = internals::stored_grad_fn(tensor.unsafeGetTensorImpl());
    uint32_t v = kNone;  // the node whose result this tensor is
    if (is_output) {
      v = saved_by;
    } else if (maker) {
      v = graph.node_nr_of(maker);
    }
    if (v != kNone) results[v] = std::max(results[v], values);
    if (values != Values::Bad) continue;
    if (is_output) has_saved_bad_result[saved_by] = true;
    if (v == kNone && !tensor.requires_grad()) reads_bad_data[saved_by] = true;
  }

  // Find the earliest bad result that has no finite result between it and the loss.
  const auto is_not_finite = [&](uint32_t v) { return results[v] != Values::Finite; };
  uint32_t first = graph.roots()[0].node_nr;
  for (const uint32_t v : behind(graph, first, is_not_finite)) {
    if (results[v] != Values::Bad && !reads_bad_data[v]) continue;
    suspects.is_in_leaf |= is_leaf(graph, v);
    if (graph[v].node->sequence_nr() < graph[first].node->sequence_nr()) first = v;
  }
  suspects.seen_at = describe(graph, first);
  suspects.is_in_data = reads_bad_data[first];
  const auto any = [](uint32_t) { return true; };
  suspects.nearest_leaf = last_used(graph, behind(graph, first, any), any);
  if (suspects.is_in_data || suspects.is_in_leaf) return suspects;

  // It was made there, or by one of the ops before it whose results nothing has saved.
  std::vector<bool> is_possible(graph.size());
  std::vector<uint32_t> possible, proven;
  for (const uint32_t v : behind(graph, first, is_not_finite)) {
    is_possible[v] = !is_leaf(graph, v) && graph[v].type->rearrangement == Rearrangement::None;
    if (is_possible[v]) possible.push_back(v);
  }
  for (const auto& [saved_by, is_output, tensor] : saved) {
    // Only the first argument that a node has saved counts, which for a division is the divisor.
    if (is_output || !is_possible[saved_by]) continue;
    is_possible[saved_by] = false;
    if (!is_whole_power(graph[saved_by]) && is_outside_domain(*graph[saved_by].type, tensor))
      proven.push_back(saved_by);
  }
  const bool is_root_or_power = one_of(op_of(graph[first].type->name), {"Sqrt", "Rsqrt", "Exp"});
  if (proven.empty() && has_saved_bad_result[first] && is_root_or_power) proven.push_back(first);
  const std::vector<uint32_t>& makers = proven.empty() ? possible : proven;
  if (makers.size() > kMostSuspects) return suspects;
  for (const uint32_t v : makers) suspects.makers.push_back(*describe(graph, v));
  return suspects;
}

NanSuspects suspects_for_gradients(const GraphQuery& query) {
  const Graph& graph = *query.graph;
  // A node is a suspect if all the leaves behind one of its edges have a non-finite .grad, and
  // every leaf with such a .grad is behind the node.
  std::vector<bool> is_all_non_finite(graph.size());
  std::vector<uint32_t> possible;
  size_t non_finite_leaves = 0;
  bool has_hooks = false;
  for (auto v = graph.order().rbegin(); v != graph.order().rend(); ++v) {
    Node& node = *graph[*v].node;
    has_hooks |= !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty();
    if (is_leaf(graph, *v)) {
      ValueChecks checks;
      if (leaf_at(graph, *v).is_cpu()) checks.check(0, leaf_at(graph, *v).grad());
      const bool has_non_finite_grad = checks.found() != 0;
      is_all_non_finite[*v] = has_non_finite_grad;
      non_finite_leaves += has_non_finite_grad;
      continue;
    }
    const auto edges = graph.next_edges(*v);
    const auto leads_to_non_finite = [&](const Graph::EdgeEntry& edge) {
      return is_all_non_finite[edge.node_nr];
    };
    is_all_non_finite[*v] = std::all_of(edges.begin(), edges.end(), leads_to_non_finite);
    const bool is_harmless = keeps_finite_in_backward(graph, *v) || is_whole_power(graph[*v]) ||
                             graph[*v].type->name == "MseLossBackward0" ||
                             graph[*v].type->rearrangement != Rearrangement::None;
    if (!is_harmless && std::any_of(edges.begin(), edges.end(), leads_to_non_finite))
      possible.push_back(*v);
  }
  NanSuspects suspects;
  suspects.nearest_leaf =
      last_used(graph, graph.order(), [&](uint32_t v) { return is_all_non_finite[v]; });
  if (has_hooks || possible.size() > kMostSuspects) return suspects;
  for (const uint32_t v : possible) {
    const std::vector<uint32_t> all = behind(graph, v, [](uint32_t) { return true; });
    const auto is_non_finite_leaf = [&](uint32_t u) {
      return is_leaf(graph, u) && is_all_non_finite[u];
    };
    if (static_cast<size_t>(std::count_if(all.begin(), all.end(), is_non_finite_leaf)) ==
        non_finite_leaves)
      suspects.makers.push_back(*describe(graph, v));
  }
  return suspects;
}

GraphShape::GraphShape(const GraphQuery& query) : hash_(hash_of_shape(*query.graph)) {
  const Graph& graph = *query.graph;
  for (uint32_t v = 0; v < graph.size(); ++v) {
    const Node& node = *graph[v].node;
    nodes_.push_back({kind_with_edges(node, *graph[v].type), node.thread_id(), node.sequence_nr()});
  }
}

std::vector<NodeInfo> GraphShape::counterparts(const GraphQuery& later,
                                               const NodeInfo& node) const {
  const Graph& graph = *later.graph;
  const uint32_t own = graph.node_nr_of(reinterpret_cast<const Node*>(node.address));
  if (own == kNone) return {};
  const bool is_same_shape = hash_ == hash_of_shape(graph);
  const size_t kind = kind_with_edges(*graph[own].node, *graph[own].type);
  std::vector<NodeInfo> found;
  for (uint32_t v = 0; v < nodes_.size(); ++v) {
    const bool corresponds = is_same_shape ? v == own : nodes_[v].kind == kind;
    if (!corresponds) continue;
    if (found.size() == kMostSuspects) return {};
    NodeInfo& counterpart = found.emplace_back(node);
    counterpart.thread_id = nodes_[v].thread_id;
    counterpart.sequence_nr = nodes_[v].sequence_nr;
  }
  return found;
}

}  // namespace gradwalk
