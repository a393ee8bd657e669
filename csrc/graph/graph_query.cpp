#include "graph_query.h"

#include <pybind11/stl.h>

#include "../core/arguments.h"
#include "../core/each_output.h"
#include "../core/gil.h"
#include "saved_tensors.h"

namespace gradwalk {
namespace {

std::optional<NodeInfo> describe(const Node* node, std::optional<FunctionRole> role = {}) {
  if (!node) return std::nullopt;
  const NodeType& type = type_of(*node);
  const bool by_element = type.kind == Kind::Foreach || type.kind == Kind::ForeachByTensor ||
                          role == FunctionRole::DdpSink || role == FunctionRole::Replicate;
  return NodeInfo{std::string(name_of(*node)),
                  node->sequence_nr(),
                  node->thread_id(),
                  reinterpret_cast<uintptr_t>(node),
                  type.kind != Kind::NoDerivative,
                  by_element,
                  type.rearrangement,
                  role};
}

/// Describes the tensor whose gradient arrives at `edge`. A symbolic size is given as -1.
UsedSource describe_source(const Edge& edge) {
  const Node& node = *edge.function;
  UsedSource source;
  if (type_of(node).kind == Kind::Accumulator) {
    source.leaf = internals::wrap(internals::accumulated_leaf(node));
    return source;
  }
  source.node = name_of(node);
  if (const auto& metadata = node.input_metadata(edge.input_nr); !metadata.is_nested_tensor()) {
    for (const auto& size : metadata.shape_as_dim_vector())
      source.shape.push_back(size.maybe_as_int().value_or(-1));
  }
  return source;
}

/// Returns whether the node multiplies a tensor by the Python number zero.
bool multiplies_by_zero(const Graph& graph, uint32_t node_nr) {
  const auto [node, type, first_port, first_edge] = graph[node_nr];
  if (graph.next_edges(node_nr).size() != 1 || type->name != "MulBackward0") return false;
  bool is_zero = false;
  SavedTensorReader().read(TypedNode{node, type}, [&](const SavedTensor& saved) {
    const at::Tensor* factor = saved.state.data;
    if (!factor || !factor->defined() || !factor->unsafeGetTensorImpl()->is_wrapped_number())
      return;
    if (!factor->is_cpu() || factor->unsafeGetTensorImpl()->is_python_dispatch()) return;
    const auto* bytes = static_cast<const char*>(factor->const_data_ptr());
    is_zero = std::all_of(bytes, bytes + factor->element_size(), [](char byte) { return !byte; });
  });
  return is_zero;
}

}  // namespace

GraphQuery::GraphQuery(const py::list& outputs) : RoutedGraph(outputs) {
  for (uint32_t v = 0; v < graph->size(); ++v) {
    if (!multiplies_by_zero(*graph, v)) continue;
    times_zero_.resize(graph->edge_count_with_roots());
    times_zero_[graph->index(graph->next_edges(v)[0])] = Delivery::TimesZero;
  }
  if (!times_zero_.empty()) arrivals_ = route_gradients(*graph, times_zero_);
}

std::vector<std::optional<NodeInfo>> GraphQuery::newest_users(const py::list& inputs) const {
  std::vector<uint32_t> newest(graph->ports(), kNone);
  for (uint32_t v = 0; v < graph->size(); ++v) {
    for (const Graph::EdgeEntry& edge : graph->next_edges(v)) {
      uint32_t& user = newest[edge.port];
      if (user == kNone || (*graph)[v].node->sequence_nr() > (*graph)[user].node->sequence_nr())
        user = v;
    }
  }
  std::vector<std::optional<NodeInfo>> users;
  for (const uint32_t port : ports_of(inputs))
    users.push_back(describe(*graph, port == kNone ? kNone : newest[port]));
  return users;
}

std::optional<NodeInfo> describe(const Graph& graph, uint32_t node_nr) {
  return node_nr == kNone ? std::nullopt : describe(graph[node_nr].node, graph.role(node_nr));
}

void GraphQuery::correct(std::vector<Delivery> deliveries) {
  TORCH_CHECK(deliveries.size() == graph->edge_count_with_roots(),
              "the deliveries are of another graph");
  for (size_t edge = 0; edge < times_zero_.size(); ++edge)
    deliveries[edge] = std::max(deliveries[edge], times_zero_[edge]);
  arrivals_ = route_gradients(*graph, deliveries);
}

uint32_t GraphQuery::port_of(const Target& target) const {
  const uint32_t port = graph->port_of(target.edge);
  if (port != kNone || !target.leaf.defined()) return port;
  const auto found = leaf_ports_.find(target.leaf.unsafeGetTensorImpl());
  return found == leaf_ports_.end() ? kNone : found->second;
}

std::vector<uint32_t> GraphQuery::ports_of(const py::list& inputs) const {
  std::vector<uint32_t> ports;
  for (const Target& target : targets(inputs, py::none())) ports.push_back(port_of(target));
  return ports;
}

std::vector<GraphFacts> GraphQuery::facts(const py::list& inputs, py::handle names) const {
  std::vector<GraphFacts> all;
  ska::flat_hash_set<const Node*> dead;
  for (const Target& target : targets(inputs, names)) {
    const Node* node = target.edge.function.get();
    const uint32_t port = port_of(target);
    const Arrival arrival = port == kNone ? Arrival{} : arrivals_[port];
    GraphFacts& facts = all.emplace_back();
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
    facts.withholder = describe(*graph, arrival.withholder);
    if (arrival.fed || target.leaf.defined()) continue;
    if (const Edge* source = used_source(*graph, arrivals_, target.edge, dead)) {
      facts.source = describe_source(*source);
    }
  }
  return all;
}

std::vector<std::vector<bool>> GraphQuery::trained_by(const std::vector<size_t>& term_of_output,
                                                      size_t terms, const py::list& inputs) const {
  const std::vector<uint32_t> ports = ports_of(inputs);
  WithoutGil released;
  const std::vector<Seed> seeds = seeds_of_roots(*graph, term_of_output);
  return reach_of_each(*graph, seeds, terms, ports, Zeros::DoNotCount, times_zero_);
}

std::vector<std::vector<bool>> GraphQuery::behind(const std::vector<std::set<std::string>>& kinds,
                                                  const py::list& inputs) const {
  std::vector<Seed> seeds;
  for (uint32_t v = 0; v < graph->size(); ++v) {
    const std::string name(name_of(*(*graph)[v].node));
    for (size_t kind = 0; kind < kinds.size(); ++kind) {
      if (!kinds[kind].count(name)) continue;
      for (const Graph::EdgeEntry& edge : graph->next_edges(v)) seeds.push_back({edge.port, kind});
    }
  }
  return reach_of_each(*graph, seeds, kinds.size(), ports_of(inputs), Zeros::Count);
}

std::vector<std::vector<NodeInfo>> GraphQuery::users_of(const std::vector<Result>& results) const {
  std::map<Result, std::vector<NodeInfo>> users;
  for (const Result& result : results) users[result];
  for (uint32_t v = 0; v < graph->size(); ++v) {
    for (const Graph::EdgeEntry& edge : graph->next_edges(v)) {
      const Graph::NodeEntry& maker = (*graph)[edge.node_nr];
      const auto found = users.find({maker.node->sequence_nr(), edge.port - maker.first_port});
      if (found != users.end()) found->second.push_back(*describe(*graph, v));
    }
  }
  std::vector<std::vector<NodeInfo>> in_order;
  for (const Result& result : results) in_order.push_back(users[result]);
  return in_order;
}

std::set<std::string> GraphQuery::dtypes() const {
  std::set<at::ScalarType> types;
  for (uint32_t v = 0; v < graph->size(); ++v) {
    const Node& node = *(*graph)[v].node;
    for (uint32_t input = 0; input < node.num_inputs(); ++input)
      types.insert(node.input_metadata(input).options().dtype().toScalarType());
  }
  std::set<std::string> names;
  for (const at::ScalarType type : types) names.insert(c10::toString(type));
  return names;
}

}  // namespace gradwalk
