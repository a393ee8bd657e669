#include "origins.h"

#include <map>

#include "../graph/saved_tensors.h"

namespace gradwalk {
namespace {

/// Only while the node still has its tensors, and only those that are on the CPU.
bool has_saved_non_finite(const Graph::Vertex& vertex) {
  std::vector<at::Tensor> tensors;
  SavedTensorReader().read({{vertex.node, vertex.type}}, [&](const SavedTensor& saved) {
    if (saved.state.data && saved.state.data->is_cpu()) tensors.push_back(*saved.state.data);
  });
  ValueChecks checks;
  for (const at::Tensor& tensor : tensors) checks.check(0, tensor);
  return checks.found();
}

bool is_bad(const EdgeProbe::Carried& carried) {
  return carried.holds % ValueChecks::kUnchecked;
}

/// The spared nodes that may have spoilt what these vertices got, the nearest to the outputs first.
/// One has, only if all that is checked behind one of its arcs is spoilt.
std::vector<NodeInfo> suspects_for(const EdgeProbe& probe, std::vector<bool> is_spoilt) {
  constexpr size_t kMost = 64;
  const Graph& graph = probe.graph();
  std::vector<uint32_t> vertices;
  for (auto v = graph.order().rbegin(); v != graph.order().rend(); ++v) {
    if (probe.has_checked(*v) || graph.arcs(*v).empty()) continue;
    const auto arcs = graph.arcs(*v);
    const auto spoils = [&](const Graph::Arc& arc) { return is_spoilt[arc.vertex]; };
    is_spoilt[*v] = std::all_of(arcs.begin(), arcs.end(), spoils);
    if (probe.has_spared(*v) && std::any_of(arcs.begin(), arcs.end(), spoils))
      vertices.push_back(*v);
  }
  std::vector<NodeInfo> suspects;
  for (auto v = vertices.rbegin(); v != vertices.rend() && suspects.size() < kMost; ++v)
    suspects.push_back(*describe(graph, *v));
  return suspects;
}

}  // namespace

std::vector<GradientOrigin> origins_of(const EdgeProbe& probe, const std::vector<uint32_t>& ports) {
  const Graph& graph = probe.graph();
  if (!probe.has_seen_pass()) return {};
  const EdgeProbe::Traffic traffic = probe.traffic();

  // For each port, the arc on which what it got first went wrong, and the vertex of that arc. A
  // number past the arcs stands for a hook before that vertex, and the next for a spared node.
  const uint32_t hook = graph.arc_count(), spared = hook + 1;
  std::vector<bool> is_spoilt(graph.size());
  using Source = std::pair<uint32_t, uint32_t>;
  std::vector<Source> sources(graph.ports(), {kNone, kNone});
  std::vector<uint32_t> consumers(graph.size(), kNone);
  for (const uint32_t v : graph.order()) {
    Source incoming{kNone, kNone};
    for (uint32_t port = graph[v].first_port; port < graph.end_port(v); ++port)
      incoming = std::min(incoming, sources[port]);
    if (probe.has_checked(v) && graph.arcs(v).empty() && traffic.into[v].holds == 0) {
      incoming = sources[graph[v].first_port] = {kNone, kNone};  // a spared node has dropped it
    } else if (incoming.first == kNone && is_bad(traffic.into[v])) {
      const bool is_in_grad = graph.arcs(v).empty() && probe.has_checked(v);
      incoming = {is_in_grad || (probe.is_sparing() && probe.has_no_hooks(v)) ? spared : hook, v};
      if (is_in_grad) sources[graph[v].first_port] = incoming;
    }
    is_spoilt[v] = incoming.first == spared && probe.has_checked(v);
    for (const Graph::Arc& arc : graph.arcs(v)) {
      const auto index = static_cast<uint32_t>(graph.index(arc));
      const EdgeProbe::Carried& carried = traffic.along[index];
      consumers[arc.vertex] = v;
      if (carried.holds == 0 || carried.seen == Seen::Nothing) continue;
      const bool is_new = incoming.first == kNone && is_bad(carried);
      // A compiled region's arc shows the whole port's sum, which another arc may have spoilt.
      if (is_new && graph.role(v) == FunctionRole::Compiled && sources[arc.port].first != kNone)
        continue;
      Source& source = sources[arc.port];
      if (is_new && source.second != kNone && graph.role(source.second) == FunctionRole::Compiled)
        source = {index, v};
      source = std::min(source, is_new ? Source{index, v} : incoming);
    }
  }

  std::map<uint32_t, GradientOrigin> by_vertex;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (ports[i] == kNone || sources[ports[i]].first == kNone) continue;
    const auto [arc, v] = sources[ports[i]];
    const EdgeProbe::Carried& carried = arc >= hook ? traffic.into[v] : traffic.along[arc];
    const uint32_t key = arc == spared ? kNone : v;
    if (!by_vertex.count(key)) {
      by_vertex[key] = {*describe(graph, v),
                        describe(graph, consumers[v]),
                        carried.holds,
                        carried.is_half,
                        has_saved_non_finite(graph[v]),
                        arc == hook,
                        arc >= hook ? 0 : graph.arcs(v)[arc - graph[v].first_arc].slot};
      if (arc == spared) by_vertex[key].suspects = suspects_for(probe, is_spoilt);
    }
    by_vertex[key].inputs.push_back(i);
  }
  std::vector<GradientOrigin> found;
  for (auto& [v, origin] : by_vertex) found.push_back(std::move(origin));
  return found;
}

}  // namespace gradwalk
