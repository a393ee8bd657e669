/// Finds the nodes at which a backward pass would raise, without running it.
#pragma once

#include <memory>
#include <optional>

#include "graph_query.h"

namespace gradwalk {

enum class ObstacleKind : uint8_t {
  Modified,   ///< a saved tensor has been changed in place
  Freed,      ///< an earlier pass has freed the saved tensors
  NoFormula,  ///< the derivative is not implemented
  EvalMode,   ///< a cuDNN or MIOpen RNN ran in eval mode
};

/// A node at which a pass would raise. gradwalk/_C.pyi says what each field means.
struct Obstacle {
  ObstacleKind kind;
  uint32_t node_nr;
  NodeInfo node;
  bool is_certain = true;
  std::string error;
  // These describe the saved tensor, if the kind is Modified.
  std::vector<int64_t> shape;
  uintptr_t counter = 0;
  uint32_t saved_version = 0;
  bool is_output = false;
};

/// What a pass is asked to compute.
enum class Demand : uint8_t {
  Everything,     ///< `.backward()`
  GradOfInputs,   ///< `autograd.grad(outputs, inputs)`
  FillingInputs,  ///< `.backward(inputs=...)`, which also runs the inputs' own nodes
};

/// Lists the obstacles to one backward pass. A healthy graph costs one fast walk, and nothing of it
/// is kept. Every function needs the GIL.
class Obstacles {
 public:
  Obstacles(const edge_list& roots, const std::vector<Target>& inputs, Demand demand);

  /// Returns the obstacles at nodes that the pass would run, the nearest to the roots first.
  const std::vector<Obstacle>& all() const { return all_; }

  // Call the following functions only if `all` is not empty.

  const Graph& graph() const { return *graph_; }
  /// Returns each input's port, or kNone for an input that is not in the graph.
  const std::vector<uint32_t>& input_ports() const { return input_ports_; }
  /// Returns whether a node that still has its tensors leads to a freed one. If so, the pass that
  /// freed it did not start from these roots.
  bool is_apart_from_freeing_pass() const { return is_apart_; }
  /// Returns whether the node would run, and would raise because its tensors were freed. `all`
  /// lists only the first such node on each path.
  bool is_freed(uint32_t node_nr) const { return is_freed_[node_nr]; }
  /// Returns an obstacle at this node, without listing it. A write into a view is named after the
  /// op that wrote.
  Obstacle obstacle_at(ObstacleKind kind, uint32_t node_nr) const;

 private:
  void find_nodes_that_run(Demand demand);
  /// Lists the nodes whose saved tensors have been modified or freed.
  void add_saved_tensors();
  /// Lists the nodes that have no derivative, and the fused RNNs that ran in eval mode.
  void add_missing_derivatives();
  Obstacle& add(ObstacleKind kind, uint32_t node_nr);

  std::unique_ptr<const Graph> graph_;
  std::vector<uint32_t> input_ports_;
  std::vector<bool> runs_, is_wanted_, is_freed_;
  std::vector<Obstacle> all_;
  bool is_apart_ = false;
};

}  // namespace gradwalk
