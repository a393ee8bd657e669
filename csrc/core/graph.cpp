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
      if (vertices_[v].type->kind != Kind::Python) continue;
      functions.insert(internals::python_class(*vertices_[v].node));
    }
  }
  for (PyTypeObject* function : functions) {
    has_checkpoint_ |= (roles_[function] = role_of(function)) == FunctionRole::Reentrant;
  }
}

void Graph::copy_structure() {
  uint32_t ports = 0;
  const auto add_arcs = [&](const edge_list& edges) {
    for (uint32_t slot = 0; slot < edges.size(); ++slot) {
      Node* node = edges[slot].function.get();
      if (!node) continue;
      const auto [entry, is_new] = numbers_.emplace(node, vertices_.size());
      const uint32_t vertex = entry->second;
      if (is_new) {
        vertices_.push_back({node, &type_of(*node), ports, 0});
        ports += std::max(node->num_inputs(), 1u);
        __builtin_prefetch(node->next_edges().data());
      }
      arcs_.push_back({vertex, vertices_[vertex].first_port + edges[slot].input_nr, slot});
    }
  };
  add_arcs(roots_);
  for (size_t v = 0; v < vertices_.size(); ++v) {
    vertices_[v].first_arc = arcs_.size();
    add_arcs(vertices_[v].node->next_edges());
  }
  vertices_.push_back({nullptr, nullptr, ports, static_cast<uint32_t>(arcs_.size())});
}

void Graph::sort() {
  std::vector<uint32_t> awaited(size());
  for (const Arc& arc : arcs_) ++awaited[arc.vertex];
  order_.reserve(size());
  const auto release = [&](c10::ArrayRef<Arc> arcs) {
    for (const Arc& arc : arcs) {
      if (--awaited[arc.vertex] == 0) order_.push_back(arc.vertex);
    }
  };
  release(roots());
  for (size_t i = 0; i < order_.size(); ++i) release(arcs(order_[i]));
}

uint32_t Graph::vertex_of(const Node* node) const {
  const auto found = numbers_.find(node);
  return found == numbers_.end() ? kNone : found->second;
}

uint32_t Graph::port_of(const Edge& edge) const {
  const uint32_t vertex = vertex_of(edge.function.get());
  return vertex == kNone ? kNone : vertices_[vertex].first_port + edge.input_nr;
}

std::optional<FunctionRole> Graph::role(uint32_t vertex) const {
  if (vertices_[vertex].type->kind != Kind::Python) return std::nullopt;
  return roles_.at(internals::python_class(*vertices_[vertex].node));
}

bool Graph::is_opaque(uint32_t vertex) const {
  const auto function = role(vertex);
  if (!function) return vertices_[vertex].type->kind == Kind::Custom;
  return function != FunctionRole::DdpSink && function != FunctionRole::Replicate &&
         function != FunctionRole::Transfer;
}

uint32_t Graph::depth() const {
  std::vector<uint32_t> depths(size());
  uint32_t deepest = 0;
  for (const uint32_t v : order_) {
    deepest = std::max(deepest, depths[v]);
    for (const Arc& arc : arcs(v)) depths[arc.vertex] = std::max(depths[arc.vertex], depths[v] + 1);
  }
  return deepest;
}

std::map<std::string, size_t> Graph::count_ops() const {
  ska::flat_hash_map<std::string_view, size_t> counts;
  for (uint32_t v = 0; v < size(); ++v) {
    const Vertex& vertex = vertices_[v];
    ++counts[vertex.type->kind == Kind::Python ? name_of(*vertex.node) : vertex.type->name];
  }
  std::map<std::string, size_t> named;
  for (const auto& [name, count] : counts) named.emplace(name, count);
  return named;
}

std::vector<Graph::Step> Graph::path_to(uint32_t port, bool routed) const {
  struct Visit {
    const Arc* arc;
    uint32_t from;
  };
  std::vector<Visit> queue;
  std::vector<bool> seen(ports()), expanded(size());
  const auto enqueue = [&](const Arc& arc, uint32_t from) {
    if (!seen[arc.port]) queue.push_back({&arc, from});
    seen[arc.port] = true;
  };
  const auto input_nr = [&](const Arc& arc) { return arc.port - vertices_[arc.vertex].first_port; };

  for (const Arc& root : roots()) enqueue(root, kNone);
  for (uint32_t i = 0; i < queue.size(); ++i) {
    const Arc& here = *queue[i].arc;
    if (here.port == port) {
      std::vector<Step> steps;
      for (uint32_t at = i; at != kNone; at = queue[at].from) {
        steps.push_back({queue[at].arc->vertex, input_nr(*queue[at].arc)});
      }
      std::reverse(steps.begin(), steps.end());
      return steps;
    }
    if (expanded[here.vertex]) continue;
    const Vertex& vertex = vertices_[here.vertex];
    bool all_followed = true;
    for (const Arc& arc : arcs(here.vertex)) {
      const uint32_t input =
          routed ? feeding_input(*vertex.node, *vertex.type, arc.slot) : kAnyInput;
      if (input == kAnyInput || input == input_nr(here)) {
        enqueue(arc, i);
      } else {
        all_followed = false;
      }
    }
    expanded[here.vertex] = all_followed;
  }
  return {};
}

}  // namespace gradwalk
