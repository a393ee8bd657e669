/// The little that is observed of every graph: its leaves, and the kinds of node in it.
#pragma once

#include <c10/util/hash.h>

#include "../core/arguments.h"

namespace gradwalk {

/// Equal for two nodes of one kind whose edges lead to the same kinds. Needs the GIL.
size_t kind_with_edges(const Node& node, const NodeType& type);

struct Outline {
  /// Needs the GIL.
  explicit Outline(const edge_list& roots);

  std::vector<at::Tensor> leaves;
  /// Of which kinds of node there are, and not of how many: a longer sequence has the same.
  size_t signature = 0;
};

}  // namespace gradwalk
