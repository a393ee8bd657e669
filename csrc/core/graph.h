/// A numbered copy of a graph's structure, for questions that need more than one look at a node.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <map>
#include <string>
#include <vector>

#include "function_role.h"
#include "node_type.h"

namespace gradwalk {

constexpr uint32_t kNone = UINT32_MAX;

/// A node stands for a Node, and a port for one of its inputs: a (node, input_nr) pair.
class Graph {
 public:
  /// A valid edge; `slot` is its index in next_edges(), or among the roots.
  struct EdgeEntry {
    uint32_t node_nr;
    uint32_t port;
    uint32_t slot;
  };
  struct NodeEntry {
    Node* node;
    const NodeType* type;
    uint32_t first_port;
    uint32_t first_edge;
  };
  struct PathStep {
    uint32_t node_nr;
    uint32_t input_nr;
  };

  /// Call with the GIL held; it is released meanwhile. Keeps the autograd graph alive.
  explicit Graph(edge_list roots);

  uint32_t size() const { return nodes_.size() - 1; }
  uint32_t ports() const { return nodes_.back().first_port; }
  size_t edge_count() const { return edges_.size() - roots().size(); }
  size_t edge_count_with_roots() const { return edges_.size(); }
  size_t index(const EdgeEntry& edge) const { return &edge - edges_.data(); }
  const NodeEntry& operator[](uint32_t node_nr) const { return nodes_[node_nr]; }
  uint32_t end_port(uint32_t node_nr) const { return nodes_[node_nr + 1].first_port; }
  c10::ArrayRef<EdgeEntry> roots() const { return {edges_.data(), nodes_[0].first_edge}; }
  c10::ArrayRef<EdgeEntry> next_edges(uint32_t node_nr) const {
    return {edges_.data() + nodes_[node_nr].first_edge,
            edges_.data() + nodes_[node_nr + 1].first_edge};
  }
  /// Every node, each before those that it has edges to.
  const std::vector<uint32_t>& order() const { return order_; }

  uint32_t node_nr_of(const Node* node) const;
  /// kNone for an edge that leads outside this graph.
  uint32_t port_of(const Edge& edge) const;
  /// Nothing for a node that is no Python Function.
  std::optional<FunctionRole> role(uint32_t node_nr) const;
  /// Whether its edges do not tell what it passes on: a custom Function or a compiled region.
  bool is_opaque(uint32_t node_nr) const;
  bool has_checkpoint() const { return has_checkpoint_; }

  uint32_t depth() const;
  std::map<std::string, size_t> count_ops() const;
  /// A shortest chain from a root to `port`, or none. With `routed`, only along edges that are fed.
  std::vector<PathStep> path_to(uint32_t port, bool routed) const;

 private:
  void copy_structure();
  void sort();

  edge_list roots_;
  std::vector<NodeEntry> nodes_;  // with an end marker
  std::vector<EdgeEntry> edges_;  // the roots first
  std::vector<uint32_t> order_;
  ska::flat_hash_map<const Node*, uint32_t> numbers_;
  ska::flat_hash_map<PyTypeObject*, FunctionRole> roles_;
  bool has_checkpoint_ = false;
};

}  // namespace gradwalk
