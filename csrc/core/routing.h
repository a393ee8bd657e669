/// Works out what the engine would hand to every port of a graph, in one sweep without running it.
#pragma once

#include <vector>

#include "graph.h"

namespace gradwalk {

/// What arrives at one port, over all the paths from the roots.
struct Arrival {
  bool linked = false;  ///< edges lead here from a root
  bool fed = false;     ///< a tensor arrives, even if it is all zeros
  bool live = false;    ///< ... by a path on which no op always gives zeros
  bool plain = false;   ///< ... by a path with no custom Function or compiled region
  bool open = false;    ///< ... by a path with no reentrant checkpoint
  // Nodes to name in a message, or kNone.
  uint32_t dropper = kNone;     ///< passed nothing on
  uint32_t zeroer = kNone;      ///< passed zeros on
  uint32_t opaque = kNone;      ///< a custom Function or compiled region
  uint32_t withholder = kNone;  ///< was seen to hand on None or zeros, on some of the paths

  /// Adds what arrives by another path. A node that is already named stays.
  void merge(const Arrival& other);
};

/// What an edge out of an opaque node was seen to carry in a real backward pass. TimesZero marks
/// the edge out of a multiplication by the number zero.
enum class Delivery : uint8_t { AsExpected, Nothing, Zeros, TimesZero };

/// Returns whether the node turns a missing gradient into zeros. That matters because the engine
/// runs every node that edges lead to, even if no gradient arrives there.
inline bool materializes(const Graph::NodeEntry& entry) {
  return entry.type->kind == Kind::Custom ||
         (entry.type->kind == Kind::Python && internals::materializes_gradients(*entry.node));
}

/// Returns what arrived at those inputs of node `v` that feed its edge `slot`. `all` is what
/// arrived at any of its inputs.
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

/// Returns what arrives at each port. `deliveries` corrects the prediction by what a real pass
/// showed. It has one item for each edge, or is empty.
std::vector<Arrival> route_gradients(const Graph& graph,
                                     const std::vector<Delivery>& deliveries = {});

/// Returns the edge of the tensor that the one at `edge` was sliced, viewed or joined from, if the
/// graph uses that source instead. Returns null otherwise. `dead` remembers the nodes that lead to
/// no such source, so that many calls take linear time together.
const Edge* used_source(const Graph& graph, const std::vector<Arrival>& arrivals, const Edge& edge,
                        ska::flat_hash_set<const Node*>& dead);

}  // namespace gradwalk
