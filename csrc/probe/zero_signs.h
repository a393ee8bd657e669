/// Finds the signs in a graph of why a gradient came out as zeros.
#pragma once

#include "../core/graph.h"
#include "../graph/saved_tensors.h"

namespace gradwalk {

/// Returns whether any gradient in the graph is of type float16.
inline bool has_float16(const Graph& graph) {
  for (uint32_t v = 0; v < graph.size(); ++v) {
    const Node& node = *graph[v].node;
    for (uint32_t input = 0; input < node.num_inputs(); ++input) {
      if (node.input_metadata(input).options().dtype() == at::kHalf) return true;
    }
  }
  return false;
}

/// Returns the factors that a product has saved, and none for any other node. Needs the GIL.
inline std::vector<at::Tensor> saved_factors(const Graph::NodeEntry& entry) {
  std::vector<at::Tensor> factors;
  // A norm also saves its bias and its statistics, which are no factors.
  if (!entry.type->factors || entry.type->name.find("Norm") != std::string::npos) return factors;
  const TypedNode node{entry.node, entry.type};
  SavedTensorReader().read(node, [&](const SavedTensor& saved) {
    if (saved.state.data) factors.push_back(*saved.state.data);
  });
  return factors;
}

}  // namespace gradwalk
