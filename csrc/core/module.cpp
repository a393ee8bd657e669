/// Defines the walker's binary, which answers the queries. gradwalk/_walk/_walker.pyi documents it.
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>

#include "arguments.h"
#include "each_output.h"
#include "module_parameters.h"
#include "routed_graph.h"

namespace gradwalk {
namespace {

/// Returns why `.backward()` may deliver to an input that the graph does not reach, or "".
const char* reason_for_hiding(bool has_checkpoint, bool has_stale_accumulator) {
  if (has_checkpoint) return "checkpoint";
  return has_stale_accumulator ? "stale accumulator" : "";
}

/// Returns whether each input gets a gradient. The second item is None, unless an input that
/// requires grad was missed: it is then the `reason_for_hiding`.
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
  return py::make_tuple(answers, reason_for_hiding(checkpoint, result.stale_accumulator));
}

/// Answers `reach` for each output separately. Neighbouring outputs mostly reach the same inputs,
/// so each answer lists only the inputs for which it differs from the one before. Python can then
/// copy the previous answer and patch it.
py::tuple reach_each(const py::list& roots, const std::vector<size_t>& output_of_root,
                     size_t outputs, const py::list& inputs, py::handle names) {
  check_same_transform(roots, inputs, names);
  const Graph graph(roots_of(roots));
  const std::vector<Target> targets = targets_of(inputs, names);
  std::vector<uint32_t> ports;
  for (const Target& target : targets) ports.push_back(graph.port_of(target.edge));
  std::vector<std::vector<uint32_t>> changes(outputs);
  std::vector<bool> is_always_reached(ports.size(), true);
  {
    WithoutGil released;
    const auto seeds = seeds_of_roots(graph, output_of_root);
    const auto answers = reach_of_each(graph, seeds, outputs, ports, Zeros::Count);
    for (size_t output = 0; output < outputs; ++output) {
      for (uint32_t input = 0; input < ports.size(); ++input) {
        const bool is_reached = answers[output][input];
        if (is_reached != (output > 0 && answers[output - 1][input]))
          changes[output].push_back(input);
        if (!is_reached) is_always_reached[input] = false;
      }
    }
  }
  bool is_any_missed = false, is_any_outside = false;
  for (size_t i = 0; i < targets.size(); ++i) {
    is_any_missed |= !is_always_reached[i] && targets[i].wants_gradient();
    is_any_outside |= ports[i] == kNone && targets[i].leaf.defined();
  }
  if (!is_any_missed) return py::make_tuple(changes, py::none());
  const bool is_stale = is_any_outside && walk(roots_of(roots), targets).stale_accumulator;
  const char* reason = reason_for_hiding(graph.has_checkpoint(), is_stale);
  return py::make_tuple(changes, py::make_tuple(reason, is_always_reached));
}

py::dict ops_of(const RoutedGraph& query) {
  py::dict counts;
  for (const auto& [name, count] : query.graph->count_ops()) counts[name.c_str()] = count;
  return counts;
}

/// Returns the `ctx` of each Python Function in the graph that has this role.
py::list contexts_of(const RoutedGraph& query, FunctionRole role) {
  py::list contexts;
  for (uint32_t v = 0; v < query.graph->size(); ++v) {
    if (query.graph->role(v) == role)
      contexts.append(internals::python_context(*(*query.graph)[v].node));
  }
  return contexts;
}

/// Returns the path to the one input in the list, as (node name, input_nr) pairs.
py::list path_to(const RoutedGraph& query, const py::list& input) {
  py::list steps;
  for (const auto& step : query.path(input))
    steps.append(py::make_tuple(name_of(*(*query.graph)[step.node_nr].node), step.input_nr));
  return steps;
}

/// Returns zeros that are shaped like the gradient of the one output in the list.
py::object zeros_for(const py::list& output) {
  const Edge edge = roots_of(output).at(0);
  if (!edge.is_valid()) throw py::value_error("this output does not require grad");
  return internals::wrap(edge.function->input_metadata(edge.input_nr).zeros_like());
}

/// Calls `run` with the graph's retain_grad() hooks taken off, so that a backward pass leaves the
/// retained gradients as they are.
py::object sparing_retained(const RoutedGraph& query, const py::function& run) {
  using Hooks = std::decay_t<decltype(std::declval<Node>().retains_grad_hooks())>;
  std::vector<std::pair<Node*, Hooks>> muted;
  const auto unmute = c10::make_scope_exit([&] {
    for (auto& [node, hooks] : muted) node->retains_grad_hooks().merge(hooks);
  });
  for (uint32_t v = 0; v < query.graph->size(); ++v) {
    Node* node = (*query.graph)[v].node;
    if (node->retains_grad_hooks().empty()) continue;
    muted.emplace_back(node, Hooks()).second.swap(node->retains_grad_hooks());
  }
  return run();
}

}  // namespace
}  // namespace gradwalk

// Note [No Python objects for nodes]
// From torch 2.13, a node keeps its Python object once it has had one, and freeing a long chain of
// such nodes overflows the stack. Neither binary ever hands a node to Python.
PYBIND11_MODULE(_walker, module) {
  using namespace gradwalk;
  module.def("reach", &reach);
  module.def("reach_each", &reach_each);
  module.def("are_tensors", &are_tensors);
  module.def("parameters_of", &parameters_of);
  module.def("zeros_for", &zeros_for);
  bind_routed_graph<RoutedGraph>(module, "Graph")
      .def("ops", &ops_of)
      .def("path", &path_to)
      .def("ddp_sinks",
           [](const RoutedGraph& self) { return contexts_of(self, FunctionRole::DdpSink); })
      .def("custom_functions",
           [](const RoutedGraph& self) { return contexts_of(self, FunctionRole::Custom); })
      .def("sparing_retained", &sparing_retained);
}
