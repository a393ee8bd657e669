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

}  // namespace

std::vector<GradientOrigin> origins_of(const EdgeProbe& probe, const std::vector<uint32_t>& ports) {
  const Graph& graph = probe.graph();
  const EdgeProbe::Traffic traffic = probe.traffic();
  const auto is_bad = [](const EdgeProbe::Carried& it) {
    return it.holds % ValueChecks::kUnchecked;
  };

  // For each port, the arc on which what it got first went wrong, and the vertex of that arc. A
  // number past the arcs stands for a hook before that vertex.
  using Source = std::pair<uint32_t, uint32_t>;
  std::vector<Source> sources(graph.ports(), {kNone, kNone});
  std::vector<uint32_t> consumers(graph.size(), kNone);
  for (const uint32_t v : graph.order()) {
    Source incoming{kNone, kNone};
    for (uint32_t port = graph[v].first_port; port < graph.end_port(v); ++port)
      incoming = std::min(incoming, sources[port]);
    if (incoming.first == kNone && is_bad(traffic.into[v])) incoming = {graph.arc_count(), v};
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
    const bool by_hook = arc == graph.arc_count();
    const EdgeProbe::Carried& carried = by_hook ? traffic.into[v] : traffic.along[arc];
    if (!by_vertex.count(v)) {
      by_vertex[v] = {*describe(graph, v),
                      describe(graph, consumers[v]),
                      carried.holds,
                      carried.is_half,
                      has_saved_non_finite(graph[v]),
                      by_hook,
                      by_hook ? 0 : graph.arcs(v)[arc - graph[v].first_arc].slot};
    }
    by_vertex[v].inputs.push_back(i);
  }
  std::vector<GradientOrigin> found;
  for (auto& [v, origin] : by_vertex) found.push_back(std::move(origin));
  return found;
}

}  // namespace gradwalk
