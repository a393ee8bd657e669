/// Works out which of many outputs reach which inputs, with one bit for each output.
#pragma once

#include <vector>

#include "routing.h"

namespace gradwalk {

/// A port at which one output's gradient enters the graph. An output may have several.
struct Seed {
  uint32_t port;
  size_t output;
};

/// Whether a gradient of zeros counts as reaching an input.
enum class Zeros : bool { Count, DoNotCount };

/// Returns a seed for each of the graph's roots. Root i belongs to the output `output_of_root[i]`.
std::vector<Seed> seeds_of_roots(const Graph& graph, const std::vector<size_t>& output_of_root);

/// Returns, for each output, whether its gradient arrives at each of `ports`, which may include
/// kNone. `deliveries` means the same as in `route_gradients`. Needs no GIL.
std::vector<std::vector<bool>> reach_of_each(const Graph& graph, const std::vector<Seed>& seeds,
                                             size_t outputs, const std::vector<uint32_t>& ports,
                                             Zeros zeros,
                                             const std::vector<Delivery>& deliveries = {});

}  // namespace gradwalk
