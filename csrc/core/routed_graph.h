/// The graph behind some outputs, with its gradients routed. Every function needs the GIL.
#pragma once

#include <memory>

#include "gil.h"
#include "routing.h"
#include "walk.h"

namespace gradwalk {

/// A copy of the graph behind some outputs, together with what would arrive at each of its ports.
class RoutedGraph {
 public:
  explicit RoutedGraph(const py::list& outputs);

  /// Returns a shortest path from an output to the one input in the list. The path is empty if that
  /// input gets no gradient.
  std::vector<Graph::PathStep> path(const py::list& input) const;

  std::shared_ptr<const Graph> graph;
  /// The leaves whose .grad `.backward()` would fill.
  std::vector<at::Tensor> leaves;

 protected:
  /// Checks the inputs against the outputs' transform, and converts them to Targets.
  std::vector<Target> targets(const py::list& inputs, py::handle names) const;

  std::vector<Arrival> arrivals_;  ///< by port
  /// The port through which `.backward()` fills each leaf's .grad.
  ska::flat_hash_map<const c10::TensorImpl*, uint32_t> leaf_ports_;
  py::list outputs_;
};

/// Binds `Query` as a Python class, with the methods that a graph has in both binaries.
template <class Query>
py::class_<Query> bind_routed_graph(py::module_& module, const char* name) {
  return py::class_<Query>(module, name, py::module_local())
      .def(py::init<const py::list&>())
      .def("size",
           [](const Query& self) {
             WithoutGil released;
             return std::make_tuple(self.graph->size(), self.graph->edge_count(),
                                    self.graph->depth());
           })
      .def("has_checkpoint", [](const Query& self) { return self.graph->has_checkpoint(); })
      .def("leaves", [](const Query& self) {
        py::list leaves;
        for (const at::Tensor& leaf : self.leaves) leaves.append(internals::wrap(leaf));
        return leaves;
      });
}

}  // namespace gradwalk
