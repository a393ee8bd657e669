/// Binds the part of gradwalk._C that reads the autograd graph. gradwalk/_C.pyi documents it.
#include "../bindings.h"

#include <pybind11/stl.h>

#include "graph_query.h"

namespace gradwalk {
void bind_graph(py::module_& module) {
  py::enum_<Rearrangement>(module, "Rearrangement", py::module_local())
      .value("NONE", Rearrangement::None)
      .value("PART", Rearrangement::Part)
      .value("JOIN", Rearrangement::Join)
      .value("WHOLE", Rearrangement::Whole);
  py::enum_<FunctionRole>(module, "FunctionRole", py::module_local())
      .value("CUSTOM", FunctionRole::Custom)
      .value("REENTRANT", FunctionRole::Reentrant)
      .value("COMPILED", FunctionRole::Compiled)
      .value("DDP_SINK", FunctionRole::DdpSink)
      .value("BACKWARD_HOOK", FunctionRole::BackwardHook)
      .value("FSDP_HOOK", FunctionRole::FsdpHook)
      .value("REPLICATE", FunctionRole::Replicate)
      .value("TRANSFER", FunctionRole::Transfer);

  module.def("rearrangement_of", [](const std::string& op) { return rearrangement_of(op); });

  py::class_<NodeInfo>(module, "NodeInfo", py::module_local())
      .def_readonly("name", &NodeInfo::name)
      .def_readonly("sequence_nr", &NodeInfo::sequence_nr)
      .def_readonly("thread_id", &NodeInfo::thread_id)
      .def_readonly("has_derivative", &NodeInfo::has_derivative)
      .def_readonly("routes_by_element", &NodeInfo::routes_by_element)
      .def_readonly("rearrangement", &NodeInfo::rearrangement)
      .def_readonly("role", &NodeInfo::role);

  py::class_<UsedSource>(module, "UsedSource", py::module_local())
      .def_readonly("leaf", &UsedSource::leaf)
      .def_readonly("shape", &UsedSource::shape)
      .def_readonly("node", &UsedSource::node);

  py::class_<GraphFacts>(module, "GraphFacts", py::module_local())
      .def_readonly("wants_gradient", &GraphFacts::wants_gradient)
      .def_readonly("fed", &GraphFacts::fed)
      .def_readonly("live", &GraphFacts::live)
      .def_readonly("open", &GraphFacts::open)
      .def_readonly("stale", &GraphFacts::stale)
      .def_readonly("used_elsewhere", &GraphFacts::used_elsewhere)
      .def_readonly("maker", &GraphFacts::maker)
      .def_readonly("dropper", &GraphFacts::dropper)
      .def_readonly("zeroer", &GraphFacts::zeroer)
      .def_readonly("opaque", &GraphFacts::opaque)
      .def_readonly("withholder", &GraphFacts::withholder)
      .def_readonly("source", &GraphFacts::source);

  bind_routed_graph<GraphQuery>(module, "GraphQuery")
      .def("nodes_on_path",
           [](const GraphQuery& self, const py::list& input) {
             py::list nodes;
             for (const auto& step : self.path(input))
               nodes.append(describe(*self.graph, step.node_nr));
             return nodes;
           })
      .def("newest_users", &GraphQuery::newest_users)
      .def("ops", [](const GraphQuery& self) { return self.graph->count_ops(); })
      .def("behind", &GraphQuery::behind)
      .def("users_of", &GraphQuery::users_of)
      .def("dtypes", &GraphQuery::dtypes)
      .def("facts", &GraphQuery::facts)
      .def("trained_by", &GraphQuery::trained_by);
}

}  // namespace gradwalk
