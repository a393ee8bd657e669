#include "origins.h"

#include <map>

#include "../graph/saved_tensors.h"

namespace gradwalk {
namespace {

/// Returns whether the node has saved a NaN or Inf. It can tell only while the node still has its
/// tensors, and only for those on the CPU.
bool has_saved_non_finite(const Graph::NodeEntry& entry) {
  std::vector<at::Tensor> tensors;
  SavedTensorReader().read({{entry.node, entry.type}}, [&](const SavedTensor& saved) {
    if (saved.state.data && saved.state.data->is_cpu()) tensors.push_back(*saved.state.data);
  });
  ValueChecks checks;
  for (const at::Tensor& tensor : tensors) checks.check(0, tensor);
  return checks.found();
}

/// Returns whether a gradient is known to hold NaN or Inf.
bool is_bad(const EdgeProbe::Carried& carried) {
  return carried.holds % ValueChecks::kUnchecked;
}

/// Returns the spared nodes that may have made the NaN or Inf which the flagged nodes got, the
/// nearest to the outputs first. A node is a suspect only if everything that was checked behind one
/// of its edges is non-finite.
std::vector<NodeInfo> suspects_for(const EdgeProbe& probe, std::vector<bool> is_non_finite) {
  constexpr size_t kMost = 64;
  const Graph& graph = probe.graph();
  std::vector<uint32_t> node_nrs;
  for (auto v = graph.order().rbegin(); v != graph.order().rend(); ++v) {
    if (probe.has_checked(*v) || graph.next_edges(*v).empty()) continue;
    const auto edges = graph.next_edges(*v);
    const auto leads_to_non_finite = [&](const Graph::EdgeEntry& edge) {
      return is_non_finite[edge.node_nr];
    };
    is_non_finite[*v] = std::all_of(edges.begin(), edges.end(), leads_to_non_finite);
    if (probe.has_spared(*v) && std::any_of(edges.begin(), edges.end(), leads_to_non_finite))
      node_nrs.push_back(*v);
  }
  std::vector<NodeInfo> suspects;
  for (auto v = node_nrs.rbegin(); v != node_nrs.rend() && suspects.size() < kMost; ++v)
    suspects.push_back(*describe(graph, *v));
  return suspects;
}

}  // namespace

std::vector<GradientOrigin> origins_of(const EdgeProbe& probe, const std::vector<uint32_t>& ports) {
  const Graph& graph = probe.graph();
  if (!probe.has_seen_pass()) return {};
  const EdgeProbe::Traffic traffic = probe.traffic();

  // For each port, the edge on which what it got first went wrong, and the node of that edge. A
  // number past the edges stands for a hook before that node, and the next for a spared node.
  const uint32_t hook = graph.edge_count_with_roots(), spared = hook + 1;
  std::vector<bool> is_non_finite(graph.size());
  using Source = std::pair<uint32_t, uint32_t>;
  std::vector<Source> sources(graph.ports(), {kNone, kNone});
  std::vector<uint32_t> consumers(graph.size(), kNone);
  for (const uint32_t v : graph.order()) {
    Source incoming{kNone, kNone};
    for (uint32_t port = graph[v].first_port; port < graph.end_port(v); ++port)
      incoming = std::min(incoming, sources[port]);
    if (probe.has_checked(v) && graph.next_edges(v).empty() && traffic.into[v].holds == 0) {
      incoming = sources[graph[v].first_port] = {kNone, kNone};  // a spared node has dropped it
    } else if (incoming.first == kNone && is_bad(traffic.into[v])) {
      const bool is_in_grad = graph.next_edges(v).empty() && probe.has_checked(v);
      const bool is_from_spared = is_in_grad || (probe.is_sparing() && probe.has_no_hooks(v));
      incoming = {is_from_spared ? spared : hook, v};
      if (is_in_grad) sources[graph[v].first_port] = incoming;
    }
    is_non_finite[v] = incoming.first == spared && probe.has_checked(v);
    for (const Graph::EdgeEntry& edge : graph.next_edges(v)) {
      const auto index = static_cast<uint32_t>(graph.index(edge));
      const EdgeProbe::Carried& carried = traffic.along[index];
      consumers[edge.node_nr] = v;
      if (carried.holds == 0 || carried.seen == Seen::Nothing) continue;
      const bool is_new = incoming.first == kNone && is_bad(carried);
      // A compiled region's edge shows the whole port's sum, so the fault may be another edge's.
      if (is_new && graph.role(v) == FunctionRole::Compiled && sources[edge.port].first != kNone)
        continue;
      Source& source = sources[edge.port];
      if (is_new && source.second != kNone && graph.role(source.second) == FunctionRole::Compiled)
        source = {index, v};
      source = std::min(source, is_new ? Source{index, v} : incoming);
    }
  }

  std::map<uint32_t, GradientOrigin> by_node;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (ports[i] == kNone || sources[ports[i]].first == kNone) continue;
    const auto [edge, v] = sources[ports[i]];
    const EdgeProbe::Carried& carried = edge >= hook ? traffic.into[v] : traffic.along[edge];
    const uint32_t key = edge == spared ? kNone : v;
    if (!by_node.count(key)) {
      by_node[key] = {*describe(graph, v),
                      describe(graph, consumers[v]),
                      carried.holds,
                      carried.is_half,
                      has_saved_non_finite(graph[v]),
                      edge == hook,
                      edge >= hook ? 0 : graph.next_edges(v)[edge - graph[v].first_edge].slot};
      if (edge == spared) by_node[key].suspects = suspects_for(probe, is_non_finite);
    }
    by_node[key].inputs.push_back(i);
  }
  std::vector<GradientOrigin> found;
  for (auto& [v, origin] : by_node) found.push_back(std::move(origin));
  return found;
}

}  // namespace gradwalk
