#include "endings.h"

namespace gradwalk {
namespace {

using Traffic = EdgeProbe::Traffic;

/// Returns whether the tensor can be read and holds only zeros. It waits for the device.
bool is_all_zeros(const at::Tensor& tensor) {
  ValueChecks checks;
  checks.check(0, tensor);
  checks.read_now();
  return checks.is_nonzero(0) == false;
}

/// Returns, for each node, whether a gradient that is not zero goes on from it to a leaf.
std::vector<bool> learning_nodes(const Graph& graph, const Traffic& traffic) {
  std::vector<bool> learns(graph.size());
  for (auto v = graph.order().rbegin(); v != graph.order().rend(); ++v) {
    learns[*v] = graph[*v].type->kind == Kind::Accumulator;
    for (const Graph::EdgeEntry& edge : graph.next_edges(*v)) {
      if (traffic.along[graph.index(edge)].seen == Seen::Values && learns[edge.node_nr])
        learns[*v] = true;
    }
  }
  return learns;
}

/// Returns whether the zeros along `edge` come from a product whose other factor gets a gradient,
/// and so will not stay zero.
bool is_behind_zero_factor(const Graph& graph, const Traffic& traffic, uint32_t node_nr,
                           const Graph::EdgeEntry& edge, const std::vector<bool>& learns) {
  const NodeType& type = *graph[node_nr].type;
  const auto is_factor = [&](uint32_t slot) { return slot < 8 && (type.factors >> slot & 1); };
  const bool opaque = type.kind == Kind::Python || type.kind == Kind::Custom;
  if (!opaque && (!is_factor(edge.slot) || zeroes(*graph[node_nr].node, type, edge.slot)))
    return false;
  for (const Graph::EdgeEntry& other : graph.next_edges(node_nr)) {
    if (traffic.along[graph.index(other)].seen != Seen::Values || !learns[other.node_nr]) continue;
    if (is_factor(other.slot)) return true;
    // The products inside a Function cannot be seen; a weight matrix of zeros is their sign.
    const Graph::NodeEntry& next = graph[other.node_nr];
    if (opaque && next.type->kind == Kind::Accumulator) {
      const at::Tensor& leaf = internals::accumulated_leaf(*next.node);
      if (leaf.dim() > 1 && is_all_zeros(leaf)) return true;
    }
  }
  return false;
}

/// Returns, for each node, the slice or index through which alone the outputs use its result, or
/// kNone if there is none.
std::vector<uint32_t> selectors(const Graph& graph) {
  std::vector<uint32_t> selector(graph.size(), kNone);
  std::vector<bool> is_used_whole(graph.size());
  for (const Graph::EdgeEntry& root : graph.roots()) is_used_whole[root.node_nr] = true;
  for (const uint32_t v : graph.order()) {
    if (is_used_whole[v]) selector[v] = kNone;
    const Rearrangement how = graph[v].type->rearrangement;
    uint32_t own = kNone;
    if (how == Rearrangement::Part) {
      own = v;
    } else if (how == Rearrangement::Whole) {
      own = selector[v];
    }
    for (const Graph::EdgeEntry& edge : graph.next_edges(v)) {
      selector[edge.node_nr] = own;
      if (own == kNone) is_used_whole[edge.node_nr] = true;
    }
  }
  return selector;
}

}  // namespace

std::vector<Blame> blame_endings(const EdgeProbe& probe) {
  const Graph& graph = probe.graph();
  const Traffic traffic = probe.traffic();
  const auto learns = learning_nodes(graph, traffic);
  const auto selector = selectors(graph);
  const auto merge = [&](Blame& into, const Blame& other) {
    // If values have come as far as a tensor's own op, what other paths have lost is no reason.
    const auto rank = [&](const Blame& blame) {
      return std::pair(blame.awaits_factor, blame.is_own && !graph.is_opaque(blame.node_nr));
    };
    if (into.node_nr == kNone || (other.node_nr != kNone && rank(other) > rank(into))) into = other;
  };
  std::vector<Blame> blames(graph.ports());
  for (const uint32_t v : graph.order()) {
    Blame inherited;
    for (uint32_t port = graph[v].first_port; port < graph.end_port(v); ++port) {
      merge(inherited, blames[port]);
    }
    inherited.is_own &= graph[v].type->rearrangement != Rearrangement::None;
    for (const Graph::EdgeEntry& edge : graph.next_edges(v)) {
      const Seen along = traffic.along[graph.index(edge)].seen;
      if (along == Seen::Values) continue;
      if (traffic.into[v].seen != Seen::Values && inherited.node_nr != kNone) {
        merge(blames[edge.port], inherited);
      } else if (graph[v].type->rearrangement == Rearrangement::Join && selector[v] != kNone) {
        merge(blames[edge.port], {selector[v]});
      } else {
        merge(blames[edge.port],
              {v, along == Seen::Zeros && is_behind_zero_factor(graph, traffic, v, edge, learns)});
      }
    }
  }
  return blames;
}

}  // namespace gradwalk
