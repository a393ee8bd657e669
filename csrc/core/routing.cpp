#include "routing.h"

namespace gradwalk {
namespace {

/// Corrects what was expected to leave node `v` by what a backward pass showed.
void apply(Delivery delivery, uint32_t v, Arrival& out) {
  if (delivery == Delivery::Nothing || delivery == Delivery::Zeros) out.withholder = v;
  if (delivery == Delivery::Nothing && out.fed) {
    out.fed = out.live = false;
    out.dropper = v;
  } else if (delivery >= Delivery::Zeros && out.live) {
    out.live = false;
    out.zeroer = v;
  }
}

/// Returns what leaves node `v` by its edge `slot`. `all` is what arrived at any of its inputs.
Arrival pass_on(const Graph& graph, const std::vector<Arrival>& arrivals, uint32_t v,
                const Arrival& all, uint32_t slot) {
  const Graph::NodeEntry& entry = graph[v];
  if (entry.type->kind == Kind::Plain) return all;

  Arrival out = feeding(graph, arrivals, v, all, slot);
  out.linked = all.linked;
  if (!out.fed && all.fed) out.dropper = v;
  if (!out.fed && !all.fed) out.dropper = all.dropper;
  if (materializes(entry)) {
    if (!out.fed) {
      out.zeroer = out.dropper;
      out.open = true;
    }
    out.fed = out.linked;
  }
  if (out.live && zeroes(*entry.node, *entry.type, slot)) {
    out.live = false;
    out.zeroer = v;
  }
  if (graph.is_opaque(v)) {
    out.plain = false;
    out.opaque = v;
  }
  if (graph.role(v) == FunctionRole::Reentrant) out.open = false;
  return out;
}

}  // namespace

void Arrival::merge(const Arrival& other) {
  linked |= other.linked;
  fed |= other.fed;
  live |= other.live;
  plain |= other.plain;
  open |= other.open;
  if (dropper == kNone) dropper = other.dropper;
  if (zeroer == kNone) zeroer = other.zeroer;
  if (opaque == kNone) opaque = other.opaque;
  if (withholder == kNone) withholder = other.withholder;
}

std::vector<Arrival> route_gradients(const Graph& graph, const std::vector<Delivery>& deliveries) {
  std::vector<Arrival> arrivals(graph.ports());
  for (const Graph::EdgeEntry& root : graph.roots())
    arrivals[root.port] = {true, true, true, true, true};
  for (const uint32_t v : graph.order()) {
    Arrival all;
    for (uint32_t port = graph[v].first_port; port < graph.end_port(v); ++port) {
      all.merge(arrivals[port]);
    }
    for (const Graph::EdgeEntry& edge : graph.next_edges(v)) {
      Arrival out = pass_on(graph, arrivals, v, all, edge.slot);
      if (!deliveries.empty()) apply(deliveries[graph.index(edge)], v, out);
      arrivals[edge.port].merge(out);
    }
  }
  return arrivals;
}

const Edge* used_source(const Graph& graph, const std::vector<Arrival>& arrivals, const Edge& edge,
                        ska::flat_hash_set<const Node*>& dead) {
  std::vector<const Node*> queue{edge.function.get()};
  ska::flat_hash_set<const Node*> seen;
  for (size_t i = 0; i < queue.size(); ++i) {
    const Node* node = queue[i];
    if (!node || type_of(*node).rearrangement == Rearrangement::None) continue;
    // If the output uses a sibling from the same unbind, this piece was simply left out.
    if (graph.node_nr_of(node) != kNone) continue;
    if (dead.count(node) || !seen.insert(node).second) continue;
    for (const Edge& next : node->next_edges()) {
      const uint32_t port = graph.port_of(next);
      if (port != kNone && arrivals[port].fed) return &next;
      queue.push_back(next.function.get());
    }
  }
  dead.insert(seen.begin(), seen.end());
  return nullptr;
}

}  // namespace gradwalk
