/// The fast walk: which of these edges do the roots reach?
#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "node_type.h"

namespace gradwalk {

struct Target {
  Edge edge;        ///< invalid for a leaf that is in no graph
  at::Tensor leaf;  ///< defined for a leaf that requires grad

  bool wants_gradient() const { return edge.is_valid() || leaf.defined(); }
};

struct WalkResult {
  std::vector<bool> reached;
  /// A target was found after a node that may drop gradients, so `reached` may say too much.
  bool needs_routing = false;
  /// The classes of the Python Functions met. The roots keep them alive.
  std::vector<PyTypeObject*> functions;
  /// The graph accumulates into a missed leaf through an accumulator that the leaf has let go of.
  bool stale_accumulator = false;
};

/// Call with the GIL held; a long walk releases it.
WalkResult walk(const edge_list& roots, const std::vector<Target>& targets);

/// Calls `visit`, with the GIL, for a few nodes at a time, while they are still in the cache. It
/// gets every node that the roots reach or, with `targets`, those that are not too old to lead to
/// one.
void for_each_block(const edge_list& roots, const std::vector<Target>& targets,
                    c10::function_ref<void(c10::ArrayRef<TypedNode>)> visit);

}  // namespace gradwalk
