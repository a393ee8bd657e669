/// The graph's half of gradwalk._C. gradwalk/_C.pyi documents it.
#include "../bindings.h"

#include <pybind11/stl.h>

#include "../gil.h"
#include "arguments.h"
#include "rehearsal.h"
#include "survey.h"
#include "walk.h"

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

/// A node as Python may know it. It is a copy: see Note [No Python objects for nodes].
struct NodeInfo {
  std::string name;
  uint64_t sequence_nr;
  uint64_t thread_id;
  bool has_derivative;
};

std::optional<NodeInfo> describe(const Node* node) {
  if (!node) return std::nullopt;
  return NodeInfo{std::string(name_of(*node)), node->sequence_nr(), node->thread_id(),
                  type_of(*node).kind != Kind::NoDerivative};
}

std::optional<NodeInfo> describe(const Graph& graph, uint32_t vertex) {
  return describe(vertex == kNone ? nullptr : graph[vertex].node);
}

/// What the graph alone proves about one input.
struct Facts {
  bool wants_gradient = false, fed = false, live = false, open = false, stale = false;
  bool used_elsewhere = false;
  std::optional<NodeInfo> maker, dropper, zeroer, opaque, raiser;
  py::object source = py::none();
};

/// A leaf itself, or else the shape of the tensor that the edge stands for and the op that made it.
py::object describe_source(const Edge& edge) {
  const Node& node = *edge.function;
  if (type_of(node).kind == Kind::Accumulator)
    return internals::wrap(internals::accumulated_leaf(node));
  std::vector<int64_t> shape;
  if (const auto& metadata = node.input_metadata(edge.input_nr); !metadata.is_nested_tensor()) {
    for (const auto& size : metadata.shape_as_dim_vector())
      shape.push_back(size.maybe_as_int().value_or(-1));
  }
  return py::make_tuple(shape, std::string(name_of(node)));
}

/// A Graph with the survey of it. Python calls this Graph.
struct Surveyed {
  std::shared_ptr<const Graph> graph;
  std::vector<Arrival> arrivals;
  /// The port through which `.backward()` fills each leaf's .grad.
  ska::flat_hash_map<const c10::TensorImpl*, uint32_t> leaf_ports;
  std::vector<at::Tensor> leaves;
  py::list outputs;

  explicit Surveyed(const py::list& outputs)
      : graph(std::make_shared<Graph>(roots_of(outputs))), outputs(outputs) {
    WithoutGil released;
    arrivals = survey(*graph);
    for (uint32_t v = 0; v < graph->size(); ++v) {
      const Graph::Vertex& vertex = (*graph)[v];
      if (vertex.type->kind != Kind::Accumulator || !arrivals[vertex.first_port].fed) continue;
      const at::Tensor& leaf = internals::accumulated_leaf(*vertex.node);
      if (leaf.requires_grad() &&
          leaf_ports.emplace(leaf.unsafeGetTensorImpl(), vertex.first_port).second) {
        leaves.push_back(leaf);
      }
    }
  }

  std::vector<Target> targets(const py::list& inputs, py::handle names) const {
    check_same_transform(outputs, inputs, names);
    return targets_of(inputs, names);
  }

  uint32_t port_of(const Target& target) const {
    const uint32_t port = graph->port_of(target.edge);
    if (port != kNone || !target.leaf.defined()) return port;
    const auto found = leaf_ports.find(target.leaf.unsafeGetTensorImpl());
    return found == leaf_ports.end() ? kNone : found->second;
  }

  std::vector<Facts> facts(const py::list& inputs, py::handle names) const {
    std::vector<Facts> all;
    ska::flat_hash_set<const Node*> dead;
    for (const Target& target : targets(inputs, names)) {
      const Node* node = target.edge.function.get();
      const uint32_t port = port_of(target);
      const Arrival arrival = port == kNone ? Arrival{} : arrivals[port];
      Facts& facts = all.emplace_back();
      facts.wants_gradient = target.wants_gradient();
      facts.fed = arrival.fed;
      facts.live = arrival.live;
      facts.open = arrival.open;
      facts.stale = port != graph->port_of(target.edge);
      // A graph owns a leaf's accumulator; so do DDP and FSDP, which put hooks on it.
      facts.used_elsewhere =
          target.leaf.defined() && node && port == kNone && node->post_hooks().empty();
      if (!target.leaf.defined()) facts.maker = describe(node);
      if (!arrival.fed) facts.dropper = describe(*graph, arrival.dropper);
      if (!arrival.live) facts.zeroer = describe(*graph, arrival.zeroer);
      if (!arrival.plain) facts.opaque = describe(*graph, arrival.opaque);
      facts.raiser = describe(*graph, arrival.raiser);
      if (arrival.fed || target.leaf.defined()) continue;
      if (const Edge* source = used_source(*graph, arrivals, target.edge, dead)) {
        facts.source = describe_source(*source);
      }
    }
    return all;
  }

  std::vector<std::vector<size_t>> trained_by(const std::vector<size_t>& term_of_output,
                                              size_t terms, const py::list& inputs) const {
    std::vector<uint32_t> ports;
    for (const Target& target : targets(inputs, py::none())) ports.push_back(port_of(target));
    WithoutGil released;
    std::vector<std::vector<size_t>> trained(terms);
    for (size_t first = 0; first < terms; first += 64) {
      std::vector<Terms> bits;
      for (const size_t term : term_of_output)
        bits.push_back(term - first < 64 ? Terms{1} << (term - first) : 0);
      const auto by_term = survey(*graph, bits);
      for (size_t i = 0; i < ports.size(); ++i) {
        for (Terms live = ports[i] == kNone ? 0 : by_term[ports[i]].live; live; live &= live - 1) {
          trained.at(first + __builtin_ctzll(live)).push_back(i);
        }
      }
    }
    return trained;
  }

  std::vector<Graph::Step> path(const py::list& input) const {
    const uint32_t port = graph->port_of(targets(input, py::none()).at(0).edge);
    if (port == kNone || !arrivals[port].fed) return {};
    WithoutGil released;
    auto steps = graph->path_to(port, /*routed=*/true);
    // If no gradient is routed there, a Function on the way has made zeros of None.
    return steps.empty() ? graph->path_to(port, /*routed=*/false) : steps;
  }
};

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
