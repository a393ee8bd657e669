/// Measures the graph that stays alive because the program still has some tensors.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "saved_tensors.h"

namespace gradwalk {

/// The size and the state of such a graph. gradwalk/_C.pyi says what each field means.
struct HeldGraph {
  size_t nodes = 0;
  size_t bytes = 0;
  uint64_t oldest = UINT64_MAX;
  bool is_spent = false;
};

/// Counts the nodes behind the roots, and the bytes that they have saved. Needs the GIL.
inline HeldGraph measure_held_graph(const edge_list& roots) {
  HeldGraph held;
  std::vector<TypedNode> nodes;
  for_each_block(roots, {},
                 [&](auto block) { nodes.insert(nodes.end(), block.begin(), block.end()); });
  ska::flat_hash_set<const c10::StorageImpl*> counted;
  const auto storage_of = [](const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  };
  for (const auto& [node, type] : nodes) {
    if (type->kind == Kind::Accumulator) {  // a weight is there with or without the graph
      counted.insert(storage_of(internals::accumulated_leaf(*node)));
    } else {
      ++held.nodes;
      held.oldest = std::min(held.oldest, node->sequence_nr());
    }
  }
  SavedTensorReader().read(nodes, [&](const SavedTensor& saved) {
    const internals::SavedState& state = saved.state;
    held.is_spent |= state.holds == state.Freed ||
                     (state.tensor && internals::version_of(state.tensor) != state.version);
    const c10::StorageImpl* storage = state.tensor ? storage_of(*state.data) : nullptr;
    if (storage && counted.insert(storage).second)
      held.bytes += storage->sym_nbytes().maybe_as_int().value_or(0);
  });
  return held;
}

}  // namespace gradwalk
