#include "routed_graph.h"

#include "arguments.h"
#include "gil.h"

namespace gradwalk {

RoutedGraph::RoutedGraph(const py::list& outputs)
    : graph(std::make_shared<Graph>(roots_of(outputs))), outputs_(outputs) {
  WithoutGil released;
  arrivals_ = route_gradients(*graph);
  for (uint32_t v = 0; v < graph->size(); ++v) {
    const Graph::NodeEntry& entry = (*graph)[v];
    if (entry.type->kind != Kind::Accumulator || !arrivals_[entry.first_port].fed) continue;
    const at::Tensor& leaf = internals::accumulated_leaf(*entry.node);
    if (leaf.requires_grad() &&
        leaf_ports_.emplace(leaf.unsafeGetTensorImpl(), entry.first_port).second) {
      leaves.push_back(leaf);
    }
  }
}

std::vector<Target> RoutedGraph::targets(const py::list& inputs, py::handle names) const {
  check_same_transform(outputs_, inputs, names);
  return targets_of(inputs, names);
}

std::vector<Graph::PathStep> RoutedGraph::path(const py::list& input) const {
  const uint32_t port = graph->port_of(targets(input, py::none()).at(0).edge);
  if (port == kNone || !arrivals_[port].fed) return {};
  WithoutGil released;
  auto steps = graph->path_to(port, /*routed=*/true);
  // If no gradient is routed there, a Function on the way has made zeros of None.
  return steps.empty() ? graph->path_to(port, /*routed=*/false) : steps;
}

}  // namespace gradwalk
