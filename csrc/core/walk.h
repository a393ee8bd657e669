/// The fast walk, which finds out which of some edges the roots reach.
#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "node_type.h"

namespace gradwalk {

/// An input that the walk searches for.
struct Target {
  Edge edge;        ///< invalid for a leaf that is in no graph
  at::Tensor leaf;  ///< defined for a leaf that requires grad

  bool wants_gradient() const { return edge.is_valid() || leaf.defined(); }
};

struct WalkResult {
  std::vector<bool> reached;  ///< by target
  /// A target was found after a node that may drop gradients, so `reached` may be true for a target
  /// that gets none. The caller must then check with `route_gradients`.
  bool needs_routing = false;
  /// The classes of the Python Functions that the walk met. The roots keep them alive.
  std::vector<PyTypeObject*> functions;
  /// The graph accumulates into a missed leaf through an accumulator that the leaf has let go of.
  bool stale_accumulator = false;
};

/// Finds out which targets the roots reach, and stops as soon as it has found them all. Call it
/// with the GIL held; a long walk releases the GIL.
WalkResult walk(const edge_list& roots, const std::vector<Target>& targets);

/// Calls `visit`, with the GIL held, for a few nodes at a time, while they are still in the cache.
/// It visits every node that the roots reach. With `targets`, it skips the part of the graph that
/// is too old to lead to one.
void for_each_block(const edge_list& roots, const std::vector<Target>& targets,
                    c10::function_ref<void(c10::ArrayRef<TypedNode>)> visit);

}  // namespace gradwalk
