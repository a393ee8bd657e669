/// Numbers for all that the judgement of a pass or a step rests on, so that an equal one needs
/// none.
#pragma once

#include <c10/util/hash.h>

#include "../graph/graph_query.h"
#include "edge_probe.h"

namespace gradwalk {

/// Of its structure, its weights and what is routed to them. Other leaves may be new at each step.
inline size_t signature_of_graph(const GraphQuery& query, const py::dict& weights_by_id) {
  const Graph& graph = *query.graph;
  size_t signature = 0;
  const auto add = [&](auto part) { signature = c10::hash_combine(signature, (size_t)part); };
  for (uint32_t v = 0; v < graph.size(); ++v) {
    const Graph::Vertex& vertex = graph[v];
    add(vertex.type);
    if (vertex.type->kind == Kind::Python) add(internals::python_class(*vertex.node));
    for (const Graph::Arc& arc : graph.arcs(v)) add(arc.port);
    add(query.is_live(vertex.first_port));
  }
  for (const at::Tensor& leaf : query.leaves) {
    const py::object object = internals::wrap(leaf);
    const auto id = reinterpret_cast<uintptr_t>(object.ptr());
    add(internals::is_parameter(object) || weights_by_id.contains(py::int_(id)) ? id : 0);
  }
  return signature;
}

/// Of which leaves have a .grad after it, and of what its opaque nodes have delivered.
inline size_t signature_of_pass(const EdgeProbe& probe, const GraphQuery& query) {
  size_t signature = probe.has_seen_pass();
  for (const at::Tensor& leaf : query.leaves)
    signature = c10::hash_combine(signature, leaf.grad().defined());
  for (uint32_t v = 0; v < probe.graph().size(); ++v) {
    if (probe.graph().is_opaque(v)) return c10::get_hash(signature, probe.deliveries());
  }
  return signature;
}

/// Of which tensors these are, whether they require grad and, `with_grads`, whether they have one.
inline size_t signature_of_tensors(const py::list& tensors, bool with_grads) {
  size_t signature = 0;
  for (const py::handle object : tensors) {
    const at::Tensor& tensor = internals::unpack(object);
    const bool has_grad = with_grads && tensor.is_leaf() && tensor.grad().defined();
    signature = c10::get_hash(signature, object.ptr(), tensor.requires_grad(), has_grad);
  }
  return signature;
}

}  // namespace gradwalk
