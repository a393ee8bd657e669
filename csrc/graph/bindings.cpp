/// The graph's half of gradwalk._C. gradwalk/_C.pyi documents it.
#include "../bindings.h"

#include <pybind11/stl.h>

#include "../gil.h"
#include "arguments.h"
#include "facts.h"
#include "rehearsal.h"

namespace gradwalk {
namespace {

py::tuple reach(const py::list& outputs, const py::list& inputs, py::handle names) {
  check_same_transform(outputs, inputs, names);
  const edge_list roots = roots_of(outputs);
  const std::vector<Target> targets = targets_of(inputs, names);
  WalkResult result = walk(roots, targets);
  bool checkpoint = false;
  if (result.needs_routing) {
    const Graph graph(roots);
    WithoutGil released;
    const auto arrivals = survey(graph);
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
  checkpoint |= std::any_of(result.functions.begin(), result.functions.end(), is_reentrant);
  return py::make_tuple(answers, checkpoint                 ? "checkpoint"
                                 : result.stale_accumulator ? "accumulator"
                                                            : "nothing");
}

py::list blame(const Rehearsal& rehearsal, const py::list& inputs) {
  const auto blames = rehearsal.blame();
  py::list found;
  for (const Target& target : targets_of(inputs, py::none())) {
    const uint32_t port = rehearsal.graph().port_of(target.edge);
    const auto one = port == kNone ? Rehearsal::Blame{} : blames[port];
    found.append(py::make_tuple(describe(rehearsal.graph(), one.vertex), one.passing));
  }
  return found;
}

}  // namespace

// Note [No Python objects for nodes]
// From torch 2.13, a node keeps its Python object once it has had one, and freeing a long chain of
// such nodes overflows the stack. Nothing here ever hands a node to Python.
void bind_graph(py::module_& module) {
  module.def("reach", &reach);
  module.def("zeros_for", [](const py::list& output) {
    const Edge edge = roots_of(output).at(0);
    if (!edge.is_valid()) throw py::value_error("this output does not require grad");
    return internals::wrap(edge.function->input_metadata(edge.input_nr).zeros_like());
  });

  py::class_<NodeInfo>(module, "NodeInfo", py::module_local())
      .def_readonly("name", &NodeInfo::name)
      .def_readonly("sequence_nr", &NodeInfo::sequence_nr)
      .def_readonly("thread_id", &NodeInfo::thread_id)
      .def_readonly("has_derivative", &NodeInfo::has_derivative);

  py::class_<Facts>(module, "Facts", py::module_local())
      .def_readonly("wants_gradient", &Facts::wants_gradient)
      .def_readonly("fed", &Facts::fed)
      .def_readonly("live", &Facts::live)
      .def_readonly("open", &Facts::open)
      .def_readonly("stale", &Facts::stale)
      .def_readonly("used_elsewhere", &Facts::used_elsewhere)
      .def_readonly("maker", &Facts::maker)
      .def_readonly("dropper", &Facts::dropper)
      .def_readonly("zeroer", &Facts::zeroer)
      .def_readonly("opaque", &Facts::opaque)
      .def_readonly("raiser", &Facts::raiser)
      .def_readonly("source", &Facts::source);

  py::class_<Surveyed>(module, "Graph", py::module_local())
      .def(py::init<const py::list&>())
      .def("size",
           [](const Surveyed& self) {
             WithoutGil released;
             return std::make_tuple(self.graph->size(), self.graph->edges(), self.graph->depth());
           })
      .def("ops", [](const Surveyed& self) { return self.graph->count_ops(); })
      .def("has_checkpoint", [](const Surveyed& self) { return self.graph->has_checkpoint(); })
      .def("leaves",
           [](const Surveyed& self) {
             py::list leaves;
             for (const at::Tensor& leaf : self.leaves) leaves.append(internals::wrap(leaf));
             return leaves;
           })
      .def("ddp_sinks",
           [](const Surveyed& self) {
             py::list sinks;
             for (uint32_t v = 0; v < self.graph->size(); ++v) {
               const Graph::Vertex& vertex = (*self.graph)[v];
               if (vertex.type->kind == Kind::Python &&
                   is_ddp_sink(internals::python_class(*vertex.node))) {
                 sinks.append(internals::python_context(*vertex.node));
               }
             }
             return sinks;
           })
      .def("path",
           [](const Surveyed& self, const py::list& input) {
             py::list steps;
             for (const auto& step : self.path(input)) {
               steps.append(
                   py::make_tuple(name_of(*(*self.graph)[step.vertex].node), step.input_nr));
             }
             return steps;
           })
      .def("nodes_on_path",
           [](const Surveyed& self, const py::list& input) {
             py::list nodes;
             for (const auto& step : self.path(input))
               nodes.append(describe(*self.graph, step.vertex));
             return nodes;
           })
      .def("facts", &Surveyed::facts)
      .def("trained_by", &Surveyed::trained_by);

  py::class_<Rehearsal>(module, "Rehearsal", py::module_local())
      .def(py::init(
          [](const Surveyed& self, bool watch) { return new Rehearsal(self.graph, watch); }))
      .def("finish", &Rehearsal::finish)
      .def("blame", &blame);
}

}  // namespace gradwalk
