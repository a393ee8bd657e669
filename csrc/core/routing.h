/// What the engine would hand to every port of a graph, worked out in one pass without running it.
#pragma once

#include <vector>

#include "graph.h"

namespace gradwalk {

/// A bit for each group of outputs, so that one pass serves up to 64 loss terms.
using Terms = uint64_t;

struct Arrival {
  Terms linked = 0;    ///< edges lead here
  Terms fed = 0;       ///< a tensor arrives, be it zeros
  Terms live = 0;      ///< ... by a path on which no op always gives zeros
  bool plain = false;  ///< ... by a path with no custom Function or compiled region
  bool open = false;   ///< ... by a path with no reentrant checkpoint
  // Vertices to name in a message, or kNone.
  uint32_t dropper = kNone;     ///< passed nothing on
  uint32_t zeroer = kNone;      ///< passed zeros on
  uint32_t opaque = kNone;      ///< a custom Function or compiled region
  uint32_t withholder = kNone;  ///< was seen to hand on None or zeros, on some of the paths

  void merge(const Arrival& other);
};

/// What an edge out of an opaque node was seen to carry in a real backward pass. TimesZero is for
/// the edge out of a product with the number zero.
enum class Delivery : uint8_t { AsExpected, Nothing, Zeros, TimesZero };

/// Returns the arrivals by port. `terms[i]` holds the bits of root i; if it is empty, every root is
/// the first term. `deliveries` is by arc, or empty.
std::vector<Arrival> route_gradients(const Graph& graph, const std::vector<Terms>& terms = {},
                                     const std::vector<Delivery>& deliveries = {});

/// The tensor that `edge`'s was cut from or joined out of, if the graph uses that one instead.
/// `dead` remembers the nodes that lead to none, so that many calls stay linear together.
const Edge* used_source(const Graph& graph, const std::vector<Arrival>& arrivals, const Edge& edge,
                        ska::flat_hash_set<const Node*>& dead);

}  // namespace gradwalk
