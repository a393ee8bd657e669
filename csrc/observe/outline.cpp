#include "outline.h"

#include <c10/util/flat_hash_map.h>

namespace gradwalk {
namespace {

/// Returns a number for the node's type. Python Functions go by name, since some libraries make a
/// new class for every call.
size_t kind_of(const Node& node, const NodeType& type) {
  if (type.kind != Kind::Python) return reinterpret_cast<size_t>(&type);
  return std::hash<std::string_view>()(internals::python_class(node)->tp_name);
}

/// Returns the leaf that is the node's only argument, or null.
const void* leaf_behind(const Node& node) {
  if (node.num_outputs() != 1 || !node.next_edge(0).is_valid()) return nullptr;
  const Node& next = *node.next_edge(0).function;
  if (type_of(next).kind != Kind::Accumulator) return nullptr;
  return internals::accumulated_leaf(next).unsafeGetTensorImpl();
}

/// Returns whether the node adds a number without a graph to a scalar, as with a detached term.
bool adds_constant_term(const Node& node, const NodeType& type) {
  if (node.num_outputs() != 2 || (node.next_edge(0).is_valid() && node.next_edge(1).is_valid()))
    return false;
  if (type.name != "AddBackward0" && type.name != "SubBackward0") return false;
  const auto& metadata = node.input_metadata(0);
  return !metadata.is_nested_tensor() && metadata.shape_as_dim_vector().empty();
}

}  // namespace

size_t kind_with_edges(const Node& node, const NodeType& type) {
  size_t hash = kind_of(node, type), last = 1;
  for (const Edge& edge : node.next_edges()) {
    size_t next = edge.is_valid() ? kind_of(*edge.function, type_of(*edge.function)) : 0;
    // FSDP1 splits one leaf into many parameters, and it matters which of those are used.
    if (next && edge.function->num_inputs() > 1 &&
        type_of(*edge.function).name == "SplitWithSizesBackward0" && leaf_behind(*edge.function))
      next += c10::get_hash(leaf_behind(*edge.function), edge.input_nr);
    // A stack of ten tensors is of the same kind as a stack of three.
    if (next != last) hash = (hash ^ next) * 0x9E3779B97F4A7C15 + 1;
    last = next;
  }
  return hash;
}

Outline::Outline(const edge_list& roots) {
  // The set is kept between calls, so that a step need not allocate it again.
  thread_local ska::flat_hash_set<size_t> kinds;
  kinds.clear();
  for_each_block(roots, {}, [&](c10::ArrayRef<TypedNode> nodes) {
    for (const auto& [node, type] : nodes) {
      if (type->kind == Kind::Accumulator) {
        leaves.push_back(internals::accumulated_leaf(*node));
        continue;
      }
      const size_t kind = kind_with_edges(*node, *type);
      if (kinds.insert(kind).second) signature += c10::twang_mix64(kind);
      signature += adds_constant_term(*node, *type);
    }
  });
}

}  // namespace gradwalk
