/// A numbered copy of a graph's structure, for questions that must read a node more than once.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <map>
#include <string>
#include <vector>

#include "function_role.h"
#include "node_type.h"

namespace gradwalk {

constexpr uint32_t kNone = UINT32_MAX;

/// Numbers the nodes, edges and ports behind some roots. A *port* is one input of a node, that is,
/// a (node, input_nr) pair. A `node_nr`, called `v` in loops, is the index of a node in this copy.
class Graph {
 public:
  /// A valid edge. `node_nr` and `port` are where it leads, and `slot` is its index in
  /// next_edges(), or among the roots.
  struct EdgeEntry {
    uint32_t node_nr;
    uint32_t port;
    uint32_t slot;
  };
  /// A node. Its ports and its edges have consecutive numbers, which begin at the ones given here.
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

  /// Copies the structure behind the roots, and keeps the autograd graph alive. Call it with the
  /// GIL held; it releases the GIL while it works.
  explicit Graph(edge_list roots);

  uint32_t size() const { return nodes_.size() - 1; }
  uint32_t ports() const { return nodes_.back().first_port; }
  size_t edge_count() const { return edges_.size() - roots().size(); }
  size_t edge_count_with_roots() const { return edges_.size(); }
  /// Returns the edge's number. The edge must be a reference into this graph, and not a copy.
  size_t index(const EdgeEntry& edge) const { return &edge - edges_.data(); }
  const NodeEntry& operator[](uint32_t node_nr) const { return nodes_[node_nr]; }
  /// Returns the number that follows the node's last port.
  uint32_t end_port(uint32_t node_nr) const { return nodes_[node_nr + 1].first_port; }
  c10::ArrayRef<EdgeEntry> roots() const { return {edges_.data(), nodes_[0].first_edge}; }
  c10::ArrayRef<EdgeEntry> next_edges(uint32_t node_nr) const {
    return {edges_.data() + nodes_[node_nr].first_edge,
            edges_.data() + nodes_[node_nr + 1].first_edge};
  }
  /// Returns every node, each before the nodes that it has edges to.
  const std::vector<uint32_t>& order() const { return order_; }

  /// Returns the node's number, or kNone if it is not in this graph.
  uint32_t node_nr_of(const Node* node) const;
  /// Returns the port that an edge leads to, or kNone if that is outside this graph.
  uint32_t port_of(const Edge& edge) const;
  /// Returns the role of a Python Function's node, and nothing for any other node.
  std::optional<FunctionRole> role(uint32_t node_nr) const;
  /// Returns whether the node's edges do not tell what it passes on, as with a custom Function or a
  /// compiled region.
  bool is_opaque(uint32_t node_nr) const;
  /// Returns whether the graph has a reentrant checkpoint.
  bool has_checkpoint() const { return has_checkpoint_; }

  /// Returns the number of edges on the longest chain of nodes.
  uint32_t depth() const;
  /// Returns how many nodes there are of each name.
  std::map<std::string, size_t> count_ops() const;
  /// Returns a shortest path from a root to `port`, which is empty if there is none. With `routed`,
  /// the path follows only the edges along which each node passes that gradient on.
  std::vector<PathStep> path_to(uint32_t port, bool routed) const;

 private:
  /// Numbers the nodes breadth first, and fills `nodes_` and `edges_`.
  void copy_structure();
  /// Fills `order_` by a topological sort.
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
