/// Where a NaN or Inf came from, in a pass that was neither traced nor probed.
#pragma once

#include "../graph/graph_query.h"

namespace gradwalk {

/// gradwalk/_C.pyi says what each field means.
struct NanSuspects {
  std::optional<NodeInfo> seen_at;
  std::vector<NodeInfo> makers;
  bool is_in_data = false, is_in_leaf = false;
  py::object nearest_leaf = py::none();
};

/// For a loss on the CPU that is not finite, before its pass has freed the saved tensors.
NanSuspects suspects_for_loss(const GraphQuery& query);
/// For a pass whose loss was finite, and that has left NaN or Inf in the .grad of some leaves.
NanSuspects suspects_for_gradients(const GraphQuery& query);

/// The nodes of a graph that was traced, to find the lines of a later one that was not.
class GraphShape {
 public:
  explicit GraphShape(const GraphQuery& query);

  /// The node in the same place if the graphs have one shape, and otherwise all of the same kind.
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
