/// The one place that reads what nodes have saved for backward. It runs no unpack hook.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include "../core/walk.h"
#include "../saved_variables.h"

namespace gradwalk {

/// One tensor that a node has saved for backward.
struct SavedTensor {
  size_t saved_by;  ///< the position of its node among those that were given
  internals::SavedState state;
  /// False if a custom backward shows no sign of reading its saved tensors.
  bool is_read = true;
};

/// Reads the saved tensors of nodes. It needs the GIL, and must not outlive their graph.
class SavedTensorReader {
 public:
  /// Calls `visit` for each saved tensor, and once for each list of them that has been freed.
  ///
  /// The pointers in a SavedTensor are valid only during the call. A node that the engine is
  /// running just now is left out, and so are TorchScript's regions. `prefetch` starts the loads
  /// that `visit` will need.
  void read(c10::ArrayRef<TypedNode> nodes, c10::function_ref<void(const SavedTensor&)> visit,
            void (*prefetch)(const c10::TensorImpl*) = internals::prefetch_version);

 private:
#ifdef __SANITIZE_THREAD__
  static constexpr size_t kBatch = 24;  // it aborts at 64 held locks, and a node can take two
#else
  static constexpr size_t kBatch = 160;
#endif

  bool lock(Node& node);
  /// Appends what one node has saved to `found_`.
  void collect(size_t saved_by, Node& node, const NodeType& type);
  /// Returns whether a Python Function's backward reads its saved tensors. Asks once per class.
  bool reads_its_tensors(const Node& node);

  c10::SmallVector<std::mutex*, kBatch> locked_;
  c10::SmallVector<SavedTensor, 2 * kBatch> found_;
  ska::flat_hash_map<PyTypeObject*, bool> readers_;
};

}  // namespace gradwalk
