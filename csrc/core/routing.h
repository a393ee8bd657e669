/// What the engine would hand to every port of a graph, worked out in one pass without running it.
#pragma once

#include <vector>

#include "graph.h"

namespace gradwalk {

struct Arrival {
  bool linked = false;  ///< edges lead here
  bool fed = false;     ///< a tensor arrives, be it zeros
  bool live = false;    ///< ... by a path on which no op always gives zeros
  bool plain = false;   ///< ... by a path with no custom Function or compiled region
  bool open = false;    ///< ... by a path with no reentrant checkpoint
  // Nodes to name in a message, or kNone.
  uint32_t dropper = kNone;     ///< passed nothing on
  uint32_t zeroer = kNone;      ///< passed zeros on
  uint32_t opaque = kNone;      ///< a custom Function or compiled region
  uint32_t withholder = kNone;  ///< was seen to hand on None or zeros, on some of the paths

  void merge(const Arrival& other);
};

/// What an edge out of an opaque node was seen to carry in a real backward pass. TimesZero is for
/// the edge out of a product with the number zero.
enum class Delivery : uint8_t { AsExpected, Nothing, Zeros, TimesZero };

/// The engine runs every linked node, and these turn a missing gradient into zeros.
inline bool materializes(const Graph::NodeEntry& entry) {
  return entry.type->kind == Kind::Custom ||
         (entry.type->kind == Kind::Python && internals::materializes_gradients(*entry.node));
}

/// What arrived at those inputs of node `v` that feed its edge `slot`. `all` is what arrived at
/// any of its inputs.
template <class Arrived>
Arrived feeding(const Graph& graph, const std::vector<Arrived>& by_port, uint32_t v,
                const Arrived& all, uint32_t slot) {
  const Graph::NodeEntry& entry = graph[v];
  const uint32_t inputs = graph.end_port(v) - entry.first_port;
  if (graph.role(v) == FunctionRole::Replicate) {
    Arrived copies;
    for (uint32_t input = slot; input < inputs; input += entry.node->num_outputs())
      copies.merge(by_port[entry.first_port + input]);
    return copies;
  }
  const uint32_t input = feeding_input(*entry.node, *entry.type, slot);
  if (input == kAnyInput) return all;
  return input < inputs ? by_port[entry.first_port + input] : Arrived{};
}

/// Returns the arrivals by port. `deliveries` is by edge, or empty.
std::vector<Arrival> route_gradients(const Graph& graph,
                                     const std::vector<Delivery>& deliveries = {});

/// The tensor that `edge`'s was cut from or joined out of, if the graph uses that one instead.
/// `dead` remembers the nodes that lead to none, so that many calls stay linear together.
const Edge* used_source(const Graph& graph, const std::vector<Arrival>& arrivals, const Edge& edge,
                        ska::flat_hash_set<const Node*>& dead);

}  // namespace gradwalk
