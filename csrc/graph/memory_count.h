/// Counts the bytes that a graph keeps for backward, and finds the node that keeps each storage.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "saved_tensors.h"

namespace gradwalk {

/// Why a storage is kept. gradwalk/_C.pyi says what each value means.
enum class KeptAs : uint8_t { Saved, WeightCopy, CheckpointInput };

/// One storage that the graph keeps alive, or that belongs to a weight.
struct KeptStorage {
  size_t bytes;
  const Node* node;  ///< the first, in the order of the forward pass, that keeps it
  c10::Device device;
  KeptAs kept_as;
  bool is_weight = false;  ///< it is a parameter's or a buffer's, and exists without the graph
};

/// Lists the storages that a graph keeps. Each is counted once and in full, since a view keeps all
/// of its base alive. Needs the GIL.
class MemoryCount {
 public:
  /// `weights` are the model's parameters and buffers. Other Parameters are found by their type.
  MemoryCount(edge_list roots, const py::list& weights);

  std::vector<KeptStorage> storages;
  size_t gradient_bytes = 0;  ///< of the weights that require grad

 private:
  /// A Python object that a node keeps, and that may have tensors inside it.
  struct Hidden {
    const Node* node;
    py::object object;
    bool is_checkpoint;
  };

  /// Returns the entry of the tensor's storage, and whether this call has added it.
  std::pair<KeptStorage&, bool> enter(const at::Tensor& tensor, const Node* node, KeptAs kept_as);
  /// Counts what these nodes have saved, and the parameters that they accumulate into.
  void add_block(c10::ArrayRef<TypedNode> nodes);
  /// Counts a saved tensor. If a hook has packed it, queues the hook's objects for `search`.
  void add_saved(const internals::SavedState& saved, const Node* node, KeptAs kept_as);
  /// Counts the tensor's storage. A sparse tensor or a subclass is queued, since it needs Python.
  void add_tensor(const at::Tensor& tensor, const Node* node, KeptAs kept_as);
  /// Marks the tensor's storages as a weight's, and counts the bytes of its gradient.
  void add_weight(const at::Tensor& tensor);
  void search(const Hidden& hidden);

  edge_list roots_;
  ska::flat_hash_map<const c10::StorageImpl*, size_t> positions_;  ///< in `storages`
  SavedTensorReader reader_;
  std::vector<Hidden> hidden_;
  std::vector<std::pair<at::Tensor, const Node*>> composite_;
  std::vector<at::Tensor> maybe_weights_;
  ska::flat_hash_set<const c10::TensorImpl*> weights_;
  ska::flat_hash_set<PyObject*> searched_;
};

}  // namespace gradwalk
