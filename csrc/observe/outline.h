/// Summarises the graph of every pass by its leaves and by the kinds of node in it.
#pragma once

#include <c10/util/hash.h>

#include "../core/arguments.h"

namespace gradwalk {

/// Returns a hash that is equal for two nodes of one kind whose edges lead to the same kinds. Needs
/// the GIL.
size_t kind_with_edges(const Node& node, const NodeType& type);

/// The summary of one graph.
struct Outline {
  /// Walks the graph behind the roots once. Needs the GIL.
  explicit Outline(const edge_list& roots);

  std::vector<at::Tensor> leaves;
  /// A hash of which kinds of node occur, and not of how often. A longer sequence therefore has the
  /// same signature.
  size_t signature = 0;
};

}  // namespace gradwalk
