/// Answers Python's questions about what the graph alone proves of the inputs.
#pragma once

#include <memory>
#include <optional>
#include <set>

#include "../core/routed_graph.h"

namespace gradwalk {

/// Describes a node to Python. It is a copy: see Note [No Python objects for nodes].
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

/// Returns the description of a node, or nothing if `node_nr` is kNone.
std::optional<NodeInfo> describe(const Graph& graph, uint32_t node_nr);

/// What the graph shows about one input. gradwalk/_C.pyi says what each field means.
struct GraphFacts {
  bool wants_gradient = false, fed = false, live = false, open = false, stale = false;
  bool used_elsewhere = false;
  std::optional<NodeInfo> maker, dropper, zeroer, opaque, withholder;
  std::optional<UsedSource> source;
};

/// A routed graph that also knows of multiplications by zero. Every function needs the GIL.
struct GraphQuery : RoutedGraph {
  explicit GraphQuery(const py::list& outputs);

  /// Routes the gradients again, now by what a backward pass was seen to deliver.
  void correct(std::vector<Delivery> deliveries);

  /// Returns the facts about each input. `names` is used only in error messages.
  std::vector<GraphFacts> facts(const py::list& inputs, py::handle names) const;
  /// Returns, for each term of a loss, whether it can send each input a gradient other than zeros.
  /// Output i belongs to the term `term_of_output[i]`.
  std::vector<std::vector<bool>> trained_by(const std::vector<size_t>& term_of_output, size_t terms,
                                            const py::list& inputs) const;
  /// Returns, for each set of node names, whether a gradient goes through such a node to each
  /// input.
  std::vector<std::vector<bool>> behind(const std::vector<std::set<std::string>>& kinds,
                                        const py::list& inputs) const;
  /// A tensor that an op has made: the sequence number of its node, and its output_nr.
  using Result = std::pair<uint64_t, uint32_t>;
  /// Returns, for each of these tensors, the nodes that have an edge to it.
  std::vector<std::vector<NodeInfo>> users_of(const std::vector<Result>& results) const;
  /// Returns the dtypes of the graph's gradients, by ATen's names, such as "Half".
  std::set<std::string> dtypes() const;
  /// Returns, for each input, the newest of the nodes that have an edge to it.
  std::vector<std::optional<NodeInfo>> newest_users(const py::list& inputs) const;
  /// Returns each input's port, or kNone for an input that is not in the graph.
  std::vector<uint32_t> ports_of(const py::list& inputs) const;

 private:
  /// Returns the target's port, or kNone. It also finds a leaf through a stale accumulator.
  uint32_t port_of(const Target& target) const;

  std::vector<Delivery> times_zero_;  // by edge; empty if no product has the factor zero
};

}  // namespace gradwalk
