/// Tells what a node's C++ type says about the gradients that it passes on.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <string>
#include <typeinfo>

#include "rearranging.h"
#include "torch_nodes.h"

namespace gradwalk {

/// Sorts node types by how they treat gradients. Code compares these values, so the order matters.
enum class Kind : uint8_t {
  Plain,        ///< passes a gradient along every edge
  Accumulator,  ///< AccumulateGrad, which fills a leaf's .grad
  Python,       ///< a torch.autograd.Function
  Custom,       ///< a C++ Function or a TorchScript region
  Raises,       ///< NotImplemented and Error
  ViewWrite,    ///< CopySlices, which wraps the node of an op that wrote into a view
  CudnnRnn,
  MiopenRnn,
  // These hand an undefined gradient to some edges.
  Foreach,
  ForeachByTensor,
  GroupNorm,  ///< which may also hand on zeros
  SecondOutputOnly,
  VectorNorm,
  NoDerivative,
  // These hand zeros to some edges.
  Zeroes,
  ZeroesFirst,
  ZeroesSecond,
  DivByTensor,
  DivByScalar,
  Softmax,
  LogSoftmax,
  LayerNorm,
  GridSampler2d,
  GridSampler3d,
};

/// What is known about one C++ type of node. It is made on first use, and never freed.
struct NodeType {
  const std::type_info* id;
  std::string name;
  Kind kind;
  Rearrangement rearrangement;
  uint8_t factors;           ///< a bit for each edge that leads to a factor of a product
  uint32_t without_formula;  ///< a bit for each edge whose derivative is not implemented
  /// The fields that hold saved tensors. Only graph/saved_tensors uses this, and fills it on first
  /// need. It is guarded by the GIL.
  mutable std::optional<std::vector<internals::SavedField>> saved_fields;

  /// Returns whether such a node may hand an undefined gradient to some of its edges.
  bool may_drop() const { return kind >= Kind::Foreach && kind <= Kind::NoDerivative; }
};

namespace detail {
/// A cache in front of `register_type`, indexed by the address of the type_info.
inline std::array<std::atomic<const NodeType*>, 1024> recent_types;
/// Returns the NodeType for a C++ type, and makes it if it is new. Any thread may call it.
const NodeType& register_type(const std::type_info& id);
}  // namespace detail

/// Returns what is known about the node's type. Needs no GIL.
inline const NodeType& type_of(const Node& node) {
  const std::type_info& id = typeid(node);
  auto& slot = detail::recent_types[(reinterpret_cast<uintptr_t>(&id) >> 3) % 1024];
  const NodeType* type = slot.load(std::memory_order_acquire);
  if (!type || type->id != &id) {
    type = &detail::register_type(id);
    slot.store(type, std::memory_order_release);
  }
  return *type;
}

struct TypedNode {
  Node* node;
  const NodeType* type;
};

/// Returns the node's name as `type(grad_fn).__name__` gives it. Needs no GIL.
std::string_view name_of(const Node& node);

constexpr uint32_t kAnyInput = UINT32_MAX;
constexpr uint32_t kNoInput = UINT32_MAX - 1;

/// Returns which of the node's incoming gradients feeds its edge `slot`: an input_nr, kAnyInput or
/// kNoInput.
uint32_t feeding_input(const Node& node, const NodeType& type, uint32_t slot);

/// Returns whether the node hands zeros to its edge `slot`, whatever the values are.
bool zeroes(const Node& node, const NodeType& type, uint32_t slot);

/// Returns whether the node is a fused RNN that ran in eval mode, and so kept nothing for backward.
bool ran_in_eval_mode(const Node& node, const NodeType& type);

}  // namespace gradwalk
