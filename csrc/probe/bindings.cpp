/// Binds the part of gradwalk._C that watches backward passes. gradwalk/_C.pyi documents it.
#include "../bindings.h"

#include <pybind11/stl.h>

#include "../core/arguments.h"
#include "endings.h"
#include "engine_hook.h"
#include "gradient_sink.h"
#include "origins.h"
#include "zero_signs.h"

namespace gradwalk {
namespace {

/// A Blame as Python sees it. gradwalk/_C.pyi says what each field means.
struct Ending {
  std::optional<NodeInfo> node;
  bool awaits_factor, is_own;
};

/// Returns, for each input, where its gradient turned to None or to zeros.
std::vector<Ending> endings(const EdgeProbe& probe, const GraphQuery& query,
                            const py::list& inputs) {
  const std::vector<Blame> blames = blame_endings(probe);
  std::vector<Ending> found;
  for (const uint32_t port : query.ports_of(inputs)) {
    const Blame one = port == kNone ? Blame{} : blames.at(port);
    found.push_back({describe(probe.graph(), one.node_nr), one.awaits_factor, one.is_own});
  }
  return found;
}

/// Returns, for each input, the node to blame if its gradient has cancelled out.
std::vector<std::optional<NodeInfo>> cancellers(const EdgeProbe& probe, const GraphQuery& query,
                                                const py::list& inputs) {
  const std::vector<uint32_t> blamed = probe.cancellation().blame(probe.graph());
  std::vector<std::optional<NodeInfo>> nodes;
  for (const uint32_t port : query.ports_of(inputs))
    nodes.push_back(describe(probe.graph(), port == kNone ? kNone : blamed.at(port)));
  return nodes;
}

/// Returns the factors that a product's node has saved, without their graphs.
py::list saved_factors_of(const GraphQuery& query, const NodeInfo& node) {
  const uint32_t node_nr = query.graph->node_nr_of(reinterpret_cast<const Node*>(node.address));
  py::list factors;
  if (node_nr == kNone) return factors;
  for (const at::Tensor& factor : saved_factors((*query.graph)[node_nr]))
    factors.append(internals::wrap(factor.tensor_data()));
  return factors;
}

}  // namespace

void bind_probes(py::module_& module) {
  py::class_<Ending>(module, "Ending", py::module_local())
      .def_readonly("node", &Ending::node)
      .def_readonly("awaits_factor", &Ending::awaits_factor)
      .def_readonly("is_own", &Ending::is_own);
  py::class_<GradientOrigin>(module, "GradientOrigin", py::module_local())
      .def_readonly("node", &GradientOrigin::node)
      .def_readonly("consumer", &GradientOrigin::consumer)
      .def_readonly("made", &GradientOrigin::made)
      .def_readonly("by_hook", &GradientOrigin::by_hook)
      .def_readonly("argument", &GradientOrigin::argument)
      .def_readonly("is_half", &GradientOrigin::is_half)
      .def_readonly("saved_non_finite", &GradientOrigin::saved_non_finite)
      .def_readonly("suspects", &GradientOrigin::suspects)
      .def_readonly("inputs", &GradientOrigin::inputs);
  py::class_<EdgeProbe>(module, "EdgeProbe", py::module_local())
      .def(py::init([](const GraphQuery& query, bool may_spare) {
        return new EdgeProbe(query.graph, may_spare);
      }))
      .def_static("for_own_pass",
                  [](const GraphQuery& query, const std::vector<uint32_t>& suspects) {
                    return new EdgeProbe(query.graph,
                                         std::make_unique<Cancellation>(*query.graph, suspects));
                  })
      .def("finish", &EdgeProbe::finish, py::arg("may_read_grads") = false)
      .def("is_sparing", &EdgeProbe::is_sparing)
      .def("has_inner_hooks", &EdgeProbe::has_inner_hooks)
      .def("checks", &EdgeProbe::checks)
      .def("has_seen_pass", &EdgeProbe::has_seen_pass)
      .def("correct",
           [](const EdgeProbe& self, GraphQuery& query) { query.correct(self.deliveries()); })
      .def("origins",
           [](const EdgeProbe& self, const GraphQuery& query, const py::list& inputs) {
             return self.checks()->found() ? origins_of(self, query.ports_of(inputs))
                                           : std::vector<GradientOrigin>();
           })
      .def("endings", &endings)
      .def("cancelled", [](const EdgeProbe& self) { return self.cancellation().cancelled(); })
      .def("cancellers", &cancellers);
  py::class_<GradientSink>(module, "GradientSink", py::module_local())
      .def(py::init([](const py::list& inputs, py::function callback) {
        return new GradientSink(targets_of(inputs, py::none()), std::move(callback));
      }))
      .def("finish", &GradientSink::finish);

  module.def("has_all_grads", [](const GraphQuery& query) {
    const auto has_grad = [](const at::Tensor& leaf) { return leaf.grad().defined(); };
    return std::all_of(query.leaves.begin(), query.leaves.end(), has_grad);
  });
  module.def("saved_factors", &saved_factors_of);
  module.def("listen_to_engine", &listen_to_engine);
  module.def("is_another_pass_running", &is_another_pass_running);
}

}  // namespace gradwalk
