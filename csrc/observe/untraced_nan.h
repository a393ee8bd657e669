/// Finds where a NaN or Inf came from, in a pass that was neither traced nor probed.
#pragma once

#include "../graph/graph_query.h"

namespace gradwalk {

/// What the graph shows of where a NaN or Inf was made. gradwalk/_C.pyi describes the fields.
struct NanSuspects {
  std::optional<NodeInfo> seen_at;
  std::vector<NodeInfo> makers;
  bool is_in_data = false, is_in_leaf = false;
  py::object nearest_leaf = py::none();
};

/// Finds the nodes that may have made a loss on the CPU non-finite. Call it before the pass has
/// freed the saved tensors.
NanSuspects suspects_for_loss(const GraphQuery& query);
/// Finds the nodes that may have left NaN or Inf in the .grad of some leaves, after a pass whose
/// loss was finite.
NanSuspects suspects_for_gradients(const GraphQuery& query);

/// Remembers the nodes of a traced graph, to find the source lines of a later, untraced one.
class GraphShape {
 public:
  explicit GraphShape(const GraphQuery& query);

  /// Returns the traced nodes that correspond to `node` of the `later` graph. That is the node in
  /// the same place if the graphs have one shape, and otherwise every node of the same kind.
  /// Returns none if there are too many.
  std::vector<NodeInfo> counterparts(const GraphQuery& later, const NodeInfo& node) const;

 private:
  struct Traced {
    size_t kind;
    uint64_t thread_id, sequence_nr;
  };

  size_t hash_;
  std::vector<Traced> nodes_;  // by node
};

}  // namespace gradwalk
