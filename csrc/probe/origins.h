/// Finds the node at which a gradient first became NaN or Inf, in a probed pass.
#pragma once

#include "../graph/graph_query.h"
#include "edge_probe.h"

namespace gradwalk {

/// Where a gradient became NaN or Inf. gradwalk/_C.pyi says what each field means.
struct GradientOrigin {
  NodeInfo node;
  std::optional<NodeInfo> consumer;
  NonFinite made;
  bool is_half;
  bool saved_non_finite;
  bool by_hook;
  uint32_t argument;
  std::vector<size_t> inputs;
  std::optional<std::vector<NodeInfo>> suspects;
};

/// Returns where the non-finite gradients of these ports came from.
std::vector<GradientOrigin> origins_of(const EdgeProbe& probe, const std::vector<uint32_t>& ports);

}  // namespace gradwalk
