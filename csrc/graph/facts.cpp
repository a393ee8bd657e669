#include "facts.h"

#include <pybind11/stl.h>

#include "../gil.h"
#include "arguments.h"

namespace gradwalk {
namespace {

std::optional<NodeInfo> describe(const Node* node) {
  if (!node) return std::nullopt;
  return NodeInfo{std::string(name_of(*node)), node->sequence_nr(), node->thread_id(),
                  type_of(*node).kind != Kind::NoDerivative};
}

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

}  // namespace

std::optional<NodeInfo> describe(const Graph& graph, uint32_t vertex) {
  return describe(vertex == kNone ? nullptr : graph[vertex].node);
}

Surveyed::Surveyed(const py::list& outputs)
    : graph(std::make_shared<Graph>(roots_of(outputs))), outputs_(outputs) {
  WithoutGil released;
  arrivals_ = survey(*graph);
  for (uint32_t v = 0; v < graph->size(); ++v) {
    const Graph::Vertex& vertex = (*graph)[v];
    if (vertex.type->kind != Kind::Accumulator || !arrivals_[vertex.first_port].fed) continue;
    const at::Tensor& leaf = internals::accumulated_leaf(*vertex.node);
    if (leaf.requires_grad() &&
        leaf_ports_.emplace(leaf.unsafeGetTensorImpl(), vertex.first_port).second) {
      leaves.push_back(leaf);
    }
  }
}

std::vector<Target> Surveyed::targets(const py::list& inputs, py::handle names) const {
  check_same_transform(outputs_, inputs, names);
  return targets_of(inputs, names);
}

uint32_t Surveyed::port_of(const Target& target) const {
  const uint32_t port = graph->port_of(target.edge);
  if (port != kNone || !target.leaf.defined()) return port;
  const auto found = leaf_ports_.find(target.leaf.unsafeGetTensorImpl());
  return found == leaf_ports_.end() ? kNone : found->second;
}

std::vector<Facts> Surveyed::facts(const py::list& inputs, py::handle names) const {
  std::vector<Facts> all;
  ska::flat_hash_set<const Node*> dead;
  for (const Target& target : targets(inputs, names)) {
    const Node* node = target.edge.function.get();
    const uint32_t port = port_of(target);
    const Arrival arrival = port == kNone ? Arrival{} : arrivals_[port];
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
    if (const Edge* source = used_source(*graph, arrivals_, target.edge, dead)) {
      facts.source = describe_source(*source);
    }
  }
  return all;
}

std::vector<std::vector<size_t>> Surveyed::trained_by(const std::vector<size_t>& term_of_output,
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

std::vector<Graph::Step> Surveyed::path(const py::list& input) const {
  const uint32_t port = graph->port_of(targets(input, py::none()).at(0).edge);
  if (port == kNone || !arrivals_[port].fed) return {};
  WithoutGil released;
  auto steps = graph->path_to(port, /*routed=*/true);
  // If no gradient is routed there, a Function on the way has made zeros of None.
  return steps.empty() ? graph->path_to(port, /*routed=*/false) : steps;
}

}  // namespace gradwalk
