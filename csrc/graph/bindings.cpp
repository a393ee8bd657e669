/// The graph's part of gradwalk._C. gradwalk/_C.pyi documents it.
#include "../bindings.h"

#include <pybind11/stl.h>

#include "../gil.h"
#include "arguments.h"
#include "graph_query.h"
#include "module_parameters.h"

namespace gradwalk {
namespace {

/// What may make `.backward()` deliver a gradient that the walk did not find.
enum class HiddenBy : uint8_t { Nothing, Checkpoint, StaleAccumulator };

/// The members of the Python enum. With cold caches, making a new object for one, or comparing it
/// by value, takes as long as a walk over hundreds of nodes.
std::array<py::handle, 3> hidden_by_members;

py::handle& member(HiddenBy value) {
  return hidden_by_members[static_cast<size_t>(value)];
}

py::tuple reach(const py::list& outputs, const py::list& inputs, py::handle names) {
  check_same_transform(outputs, inputs, names);
  const edge_list roots = roots_of(outputs);
  const std::vector<Target> targets = targets_of(inputs, names);
  WalkResult result = walk(roots, targets);
  bool checkpoint = false;
  if (result.needs_routing) {
    const Graph graph(roots);
    WithoutGil released;
    const auto arrivals = route_gradients(graph);
    for (size_t i = 0; i < targets.size(); ++i) {
      if (result.reached[i]) result.reached[i] = arrivals[graph.port_of(targets[i].edge)].fed != 0;
    }
    checkpoint = graph.has_checkpoint();
  }

  py::list answers(targets.size());
  bool missed = false;
  for (size_t i = 0; i < targets.size(); ++i) {
    PyList_SET_ITEM(answers.ptr(), i, PyBool_FromLong(result.reached[i]));
    missed |= !result.reached[i] && targets[i].wants_gradient();
  }
  if (!missed) return py::make_tuple(answers, py::none());
  for (PyTypeObject* function : result.functions)
    checkpoint |= role_of(function) == FunctionRole::Reentrant;
  return py::make_tuple(answers, member(checkpoint                 ? HiddenBy::Checkpoint
                                        : result.stale_accumulator ? HiddenBy::StaleAccumulator
                                                                   : HiddenBy::Nothing));
}

}  // namespace

// Note [No Python objects for nodes]
// From torch 2.13, a node keeps its Python object once it has had one, and freeing a long chain of
// such nodes overflows the stack. Nothing here ever hands a node to Python.
void bind_graph(py::module_& module) {
  py::enum_<HiddenBy>(module, "HiddenBy", py::module_local())
      .value("NOTHING", HiddenBy::Nothing)
      .value("CHECKPOINT", HiddenBy::Checkpoint)
      .value("STALE_ACCUMULATOR", HiddenBy::StaleAccumulator);
  for (const auto& entry : py::dict(module.attr("HiddenBy").attr("__members__")))
    member(entry.second.cast<HiddenBy>()) = entry.second.inc_ref();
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

  module.def("reach", &reach);
  module.def("are_tensors", &are_tensors);
  module.def("parameters_of", &parameters_of);
  module.def("rearrangement_of", [](const std::string& op) { return rearrangement_of(op); });
  module.def("zeros_for", [](const py::list& output) {
    const Edge edge = roots_of(output).at(0);
    if (!edge.is_valid()) throw py::value_error("this output does not require grad");
    return internals::wrap(edge.function->input_metadata(edge.input_nr).zeros_like());
  });

  py::class_<NodeInfo>(module, "NodeInfo", py::module_local())
      .def_readonly("name", &NodeInfo::name)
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

  py::class_<GraphQuery>(module, "GraphQuery", py::module_local())
      .def(py::init<const py::list&>())
      .def("size",
           [](const GraphQuery& self) {
             WithoutGil released;
             return std::make_tuple(self.graph->size(), self.graph->edges(), self.graph->depth());
           })
      .def("ops", [](const GraphQuery& self) { return self.graph->count_ops(); })
      .def("has_checkpoint", [](const GraphQuery& self) { return self.graph->has_checkpoint(); })
      .def("leaves",
           [](const GraphQuery& self) {
             py::list leaves;
             for (const at::Tensor& leaf : self.leaves) leaves.append(internals::wrap(leaf));
             return leaves;
           })
      .def("ddp_sinks",
           [](const GraphQuery& self) {
             py::list sinks;
             for (uint32_t v = 0; v < self.graph->size(); ++v) {
               if (self.graph->role(v) == FunctionRole::DdpSink)
                 sinks.append(internals::python_context(*(*self.graph)[v].node));
             }
             return sinks;
           })
      .def("path",
           [](const GraphQuery& self, const py::list& input) {
             py::list steps;
             for (const auto& step : self.path(input)) {
               steps.append(
                   py::make_tuple(name_of(*(*self.graph)[step.vertex].node), step.input_nr));
             }
             return steps;
           })
      .def("nodes_on_path",
           [](const GraphQuery& self, const py::list& input) {
             py::list nodes;
             for (const auto& step : self.path(input))
               nodes.append(describe(*self.graph, step.vertex));
             return nodes;
           })
      .def("facts", &GraphQuery::facts)
      .def("trained_by", &GraphQuery::trained_by);
}

}  // namespace gradwalk
