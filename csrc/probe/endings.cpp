#include "endings.h"

namespace gradwalk {
namespace {

using Traffic = EdgeProbe::Traffic;

bool is_all_zeros(const at::Tensor& tensor) {
  ValueChecks checks;
  checks.check(0, tensor);
  checks.read_now();
  return checks.is_nonzero(0) == false;
}

/// The vertices from which a gradient that is not zero goes on to a leaf.
std::vector<bool> learning_vertices(const Graph& graph, const Traffic& traffic) {
  std::vector<bool> learns(graph.size());
  for (auto v = graph.order().rbegin(); v != graph.order().rend(); ++v) {
    learns[*v] = graph[*v].type->kind == Kind::Accumulator;
    for (const Graph::Arc& arc : graph.arcs(*v)) {
      if (traffic.along[graph.index(arc)].seen == Seen::Values && learns[arc.vertex])
        learns[*v] = true;
    }
  }
  return learns;
}

bool is_behind_zero_factor(const Graph& graph, const Traffic& traffic, uint32_t vertex,
                           const Graph::Arc& arc, const std::vector<bool>& learns) {
  const NodeType& type = *graph[vertex].type;
  const auto is_factor = [&](uint32_t slot) { return slot < 8 && (type.factors >> slot & 1); };
  const bool opaque = type.kind == Kind::Python || type.kind == Kind::Custom;
  if (!opaque && (!is_factor(arc.slot) || zeroes(*graph[vertex].node, type, arc.slot)))
    return false;
  for (const Graph::Arc& other : graph.arcs(vertex)) {
    if (traffic.along[graph.index(other)].seen != Seen::Values || !learns[other.vertex]) continue;
    if (is_factor(other.slot)) return true;
    // The products inside a Function cannot be seen; a weight matrix of zeros is their sign.
    const Graph::Vertex& next = graph[other.vertex];
    if (opaque && next.type->kind == Kind::Accumulator) {
      const at::Tensor& leaf = internals::accumulated_leaf(*next.node);
      if (leaf.dim() > 1 && is_all_zeros(leaf)) return true;
    }
  }
  return false;
}

/// For each vertex, the slice or index by which alone the outputs use its result, if there is one.
std::vector<uint32_t> selectors(const Graph& graph) {
  std::vector<uint32_t> selector(graph.size(), kNone);
  std::vector<bool> is_used_whole(graph.size());
  for (const Graph::Arc& root : graph.roots()) is_used_whole[root.vertex] = true;
  for (const uint32_t v : graph.order()) {
    if (is_used_whole[v]) selector[v] = kNone;
    const Rearrangement how = graph[v].type->rearrangement;
    const uint32_t own = how == Rearrangement::Part    ? v
                         : how == Rearrangement::Whole ? selector[v]
                                                       : kNone;
    for (const Graph::Arc& arc : graph.arcs(v)) {
      selector[arc.vertex] = own;
      if (own == kNone) is_used_whole[arc.vertex] = true;
    }
  }
  return selector;
}

}  // namespace

std::vector<Blame> blame_endings(const EdgeProbe& probe) {
  const Graph& graph = probe.graph();
  const Traffic traffic = probe.traffic();
  const auto learns = learning_vertices(graph, traffic);
  const auto selector = selectors(graph);
  const auto merge = [&](Blame& into, const Blame& other) {
    // If values have come as far as a tensor's own op, what other paths have lost is no reason.
    const auto rank = [&](const Blame& blame) {
      return std::pair(blame.awaits_factor, blame.is_own && !graph.is_opaque(blame.vertex));
    };
    if (into.vertex == kNone || (other.vertex != kNone && rank(other) > rank(into))) into = other;
  };
  std::vector<Blame> blames(graph.ports());
  for (const uint32_t v : graph.order()) {
    Blame inherited;
    for (uint32_t port = graph[v].first_port; port < graph.end_port(v); ++port) {
      merge(inherited, blames[port]);
    }
    inherited.is_own &= graph[v].type->rearrangement != Rearrangement::None;
    for (const Graph::Arc& arc : graph.arcs(v)) {
      const Seen along = traffic.along[graph.index(arc)].seen;
      if (along == Seen::Values) continue;
      if (traffic.into[v].seen != Seen::Values && inherited.vertex != kNone) {
        merge(blames[arc.port], inherited);
      } else if (graph[v].type->rearrangement == Rearrangement::Join && selector[v] != kNone) {
        merge(blames[arc.port], {selector[v]});
      } else {
        merge(blames[arc.port],
              {v, along == Seen::Zeros && is_behind_zero_factor(graph, traffic, v, arc, learns)});
      }
    }
  }
  return blames;
}

}  // namespace gradwalk
