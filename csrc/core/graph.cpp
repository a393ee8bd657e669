#include "graph.h"

#include <algorithm>

#include "gil.h"

namespace gradwalk {

Graph::Graph(edge_list roots) : roots_(std::move(roots)) {
  ska::flat_hash_set<PyTypeObject*> functions;
  {
    WithoutGil released;
    copy_structure();
    sort();
    for (uint32_t v = 0; v < size(); ++v) {
      if (nodes_[v].type->kind != Kind::Python) continue;
      functions.insert(internals::python_class(*nodes_[v].node));
    }
  }
  for (PyTypeObject* function : functions) {
    const FunctionRole function_role = role_of(function);
    roles_[function] = function_role;
    has_checkpoint_ |= function_role == FunctionRole::Reentrant;
  }
}

void Graph::copy_structure() {
  uint32_t ports = 0;
  const auto add_edges = [&](const edge_list& edges) {
    for (uint32_t slot = 0; slot < edges.size(); ++slot) {
      Node* node = edges[slot].function.get();
      if (!node) continue;
      const auto [entry, is_new] = numbers_.emplace(node, nodes_.size());
      const uint32_t node_nr = entry->second;
      if (is_new) {
        nodes_.push_back({node, &type_of(*node), ports, 0});
        ports += std::max(node->num_inputs(), 1u);
        __builtin_prefetch(node->next_edges().data());
      }
      edges_.push_back({node_nr, nodes_[node_nr].first_port + edges[slot].input_nr, slot});
    }
  };
  add_edges(roots_);
  for (size_t v = 0; v < nodes_.size(); ++v) {
    nodes_[v].first_edge = edges_.size();
    add_edges(nodes_[v].node->next_edges());
  }
  nodes_.push_back({nullptr, nullptr, ports, static_cast<uint32_t>(edges_.size())});
}

void Graph::sort() {
  std::vector<uint32_t> awaited(size());
  for (const EdgeEntry& edge : edges_) ++awaited[edge.node_nr];
  order_.reserve(size());
  const auto release = [&](c10::ArrayRef<EdgeEntry> edges) {
    for (const EdgeEntry& edge : edges) {
      if (--awaited[edge.node_nr] == 0) order_.push_back(edge.node_nr);
    }
  };
  release(roots());
  for (size_t i = 0; i < order_.size(); ++i) release(next_edges(order_[i]));
}

uint32_t Graph::node_nr_of(const Node* node) const {
  const auto found = numbers_.find(node);
  return found == numbers_.end() ? kNone : found->second;
}

uint32_t Graph::port_of(const Edge& edge) const {
  const uint32_t node_nr = node_nr_of(edge.function.get());
  return node_nr == kNone ? kNone : nodes_[node_nr].first_port + edge.input_nr;
}

std::optional<FunctionRole> Graph::role(uint32_t node_nr) const {
  if (nodes_[node_nr].type->kind != Kind::Python) return std::nullopt;
  return roles_.at(internals::python_class(*nodes_[node_nr].node));
}

bool Graph::is_opaque(uint32_t node_nr) const {
  const auto function = role(node_nr);
  if (!function) return nodes_[node_nr].type->kind == Kind::Custom;
  return function != FunctionRole::DdpSink && function != FunctionRole::Replicate &&
         function != FunctionRole::Transfer;
}

uint32_t Graph::depth() const {
  std::vector<uint32_t> depths(size());
  uint32_t deepest = 0;
  for (const uint32_t v : order_) {
    deepest = std::max(deepest, depths[v]);
    for (const EdgeEntry& edge : next_edges(v))
      depths[edge.node_nr] = std::max(depths[edge.node_nr], depths[v] + 1);
  }
  return deepest;
}

std::map<std::string, size_t> Graph::count_ops() const {
  ska::flat_hash_map<std::string_view, size_t> counts;
  for (uint32_t v = 0; v < size(); ++v) {
    const NodeEntry& entry = nodes_[v];
    ++counts[entry.type->kind == Kind::Python ? name_of(*entry.node) : entry.type->name];
  }
  std::map<std::string, size_t> named;
  for (const auto& [name, count] : counts) named.emplace(name, count);
  return named;
}

std::vector<Graph::PathStep> Graph::path_to(uint32_t port, bool routed) const {
  struct QueuedEdge {
    const EdgeEntry* edge;
    uint32_t from;
  };
  std::vector<QueuedEdge> queue;
  std::vector<bool> seen(ports()), expanded(size());
  const auto enqueue = [&](const EdgeEntry& edge, uint32_t from) {
    if (!seen[edge.port]) queue.push_back({&edge, from});
    seen[edge.port] = true;
  };
  const auto input_nr = [&](const EdgeEntry& edge) {
    return edge.port - nodes_[edge.node_nr].first_port;
  };

  for (const EdgeEntry& root : roots()) enqueue(root, kNone);
  for (uint32_t i = 0; i < queue.size(); ++i) {
    const EdgeEntry& here = *queue[i].edge;
    if (here.port == port) {
      std::vector<PathStep> steps;
      for (uint32_t at = i; at != kNone; at = queue[at].from) {
        steps.push_back({queue[at].edge->node_nr, input_nr(*queue[at].edge)});
      }
      std::reverse(steps.begin(), steps.end());
      return steps;
    }
    if (expanded[here.node_nr]) continue;
    const NodeEntry& entry = nodes_[here.node_nr];
    bool all_followed = true;
    for (const EdgeEntry& edge : next_edges(here.node_nr)) {
      const uint32_t input =
          routed ? feeding_input(*entry.node, *entry.type, edge.slot) : kAnyInput;
      if (input == kAnyInput || input == input_nr(here)) {
        enqueue(edge, i);
      } else {
        all_followed = false;
      }
    }
    expanded[here.node_nr] = all_followed;
  }
  return {};
}

}  // namespace gradwalk
