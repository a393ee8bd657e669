/// What the graph alone proves about the inputs, in the terms that Python asks in.
#pragma once

#include <memory>
#include <optional>
#include <set>

#include "../core/routed_graph.h"

namespace gradwalk {

/// A node as Python may know it. It is a copy: see Note [No Python objects for nodes].
struct NodeInfo {
  std::string name;
  uint64_t sequence_nr;
  uint64_t thread_id;
  uintptr_t address;
  bool has_derivative;
  bool routes_by_element;
  Rearrangement rearrangement;
  std::optional<FunctionRole> role;
};

/// The tensor that the outputs use in an input's place: a leaf itself, or else its shape and node.
struct UsedSource {
  py::object leaf = py::none();
  std::vector<int64_t> shape;
  std::string node;
};

/// Nothing for kNone.
std::optional<NodeInfo> describe(const Graph& graph, uint32_t node_nr);

/// About one input. gradwalk/_C.pyi says what each field means.
struct GraphFacts {
  bool wants_gradient = false, fed = false, live = false, open = false, stale = false;
  bool used_elsewhere = false;
  std::optional<NodeInfo> maker, dropper, zeroer, opaque, withholder;
  std::optional<UsedSource> source;
};

/// Every function needs the GIL.
struct GraphQuery : RoutedGraph {
  explicit GraphQuery(const py::list& outputs);

  /// Routes the gradients again, now by what a backward pass was seen to deliver.
  void correct(std::vector<Delivery> deliveries);

  std::vector<GraphFacts> facts(const py::list& inputs, py::handle names) const;
  std::vector<std::vector<bool>> trained_by(const std::vector<size_t>& term_of_output, size_t terms,
                                            const py::list& inputs) const;
  /// For each set of names of nodes, whether a gradient goes through such a node to each input.
  std::vector<std::vector<bool>> behind(const std::vector<std::set<std::string>>& kinds,
                                        const py::list& inputs) const;
  /// A tensor that an op has made: the sequence number of its node, and its output_nr.
  using Result = std::pair<uint64_t, uint32_t>;
  std::vector<std::vector<NodeInfo>> users_of(const std::vector<Result>& results) const;
  /// Those of the gradients in it, by ATen's names, such as "Half".
  std::set<std::string> dtypes() const;
  /// For each input, the last node to be made of those that have an edge to it.
  std::vector<std::optional<NodeInfo>> newest_users(const py::list& inputs) const;
  /// kNone for an input that is not in the graph.
  std::vector<uint32_t> ports_of(const py::list& inputs) const;

 private:
  uint32_t port_of(const Target& target) const;

  std::vector<Delivery> times_zero_;  // by edge; empty if no product has the factor zero
};

}  // namespace gradwalk
