#include "node_type.h"

#include <c10/util/Type.h>

#include "function_role.h"
#include "missing_formulas.h"
#include "names.h"

namespace gradwalk {
namespace {

/// Returns the kind of a node type, given its C++ name without the namespace.
Kind kind_of(std::string_view name) {
  const auto op = op_of(name);
  if (name == "AccumulateGrad") return Kind::Accumulator;
  if (name == "PyNode") return Kind::Python;
  if (starts_with(name, "CppNode<") || op == "DifferentiableGraph") return Kind::Custom;
  if (one_of(name, {"NotImplemented", "Error"})) return Kind::Raises;
  if (name == "CopySlices") return Kind::ViewWrite;
  if (name == "CudnnRnnBackward0") return Kind::CudnnRnn;
  if (name == "MiopenRnnBackward0") return Kind::MiopenRnn;
  if (name == "WarnNotImplemented") return Kind::NoDerivative;
  if (starts_with(name, "Foreach")) {
    return name.find("Tensor") == name.npos ? Kind::Foreach : Kind::ForeachByTensor;
  }
  if (name == "NativeGroupNormBackward0") return Kind::GroupNorm;
  if (name == "NativeLayerNormBackward0") return Kind::LayerNorm;
  if (name == "GridSampler2DBackward0") return Kind::GridSampler2d;
  if (name == "GridSampler3DBackward0") return Kind::GridSampler3d;
  if (name == "LinalgSlogdetBackward0") return Kind::SecondOutputOnly;
  if (name == "LinalgVectorNormBackward0") return Kind::VectorNorm;
  if (name == "DivBackward2") return Kind::DivByTensor;
  if (name == "DivBackward3") return Kind::DivByScalar;
  if (name == "SoftmaxBackward0") return Kind::Softmax;
  if (name == "LogSoftmaxBackward0") return Kind::LogSoftmax;
  if (one_of(op, {"Sign",   "Round",     "Floor",      "Ceil",   "Trunc",     "Zero",
                  "Eq",     "Ne",        "Lt",         "Le",     "Gt",        "Ge",
                  "Normal", "Uniform",   "Poisson",    "Random", "Bernoulli", "Geometric",
                  "Cauchy", "LogNormal", "Exponential"})) {
    return Kind::Zeroes;
  }
  if (one_of(op, {"Fill", "Copy"})) return Kind::ZeroesFirst;
  if (name == "CopysignBackward0") return Kind::ZeroesSecond;
  return Kind::Plain;
}

/// Returns a bit for each of the op's edges that leads to a factor of a product.
uint8_t factors_of(std::string_view op) {
  if (one_of(op, {"Addmm", "Addmv", "Addbmm", "Baddbmm", "Addcmul", "Addr"})) return 0b110;
  const bool product =
      one_of(op, {"Mul", "Mm", "Bmm", "Mv", "Dot", "Matmul", "Linear", "GroupedMm", "Convolution",
                  "NativeLayerNorm", "NativeGroupNorm", "NativeBatchNorm", "NativeBatchNormLegit",
                  "CudnnBatchNorm", "MiopenBatchNorm", "FusedRmsNorm"});
  return product ? 0b11 : 0;
}

}  // namespace

const NodeType& detail::register_type(const std::type_info& id) {
  // A list that only grows needs no lock, so a fork can never find one held.
  struct Link {
    NodeType type;
    const Link* next;
  };
  static std::array<std::atomic<const Link*>, 256> buckets;
  auto& head = buckets[(reinterpret_cast<uintptr_t>(&id) >> 3) % 251];
  for (const Link* link = head.load(); link; link = link->next) {
    if (link->type.id == &id) return link->type;
  }
  std::string name = c10::demangle(id.name());
  const size_t scope = name.rfind("::", name.find('<'));
  if (scope != name.npos) name.erase(0, scope + 2);
  const auto op = op_of(name);
  auto* link = new Link{
      {&id, name, kind_of(name), rearrangement_of(op), factors_of(op), edges_without_formula(name)},
      head.load()};
  while (!head.compare_exchange_weak(link->next, link)) {
  }
  return link->type;
}

std::string_view name_of(const Node& node) {
  const NodeType& type = type_of(node);
  if (type.kind == Kind::Python) return internals::python_class(node)->tp_name;
  return type.name;
}

uint32_t feeding_input(const Node& node, const NodeType& type, uint32_t slot) {
  switch (type.kind) {
    case Kind::Foreach:  // the edges are whole lists, one after another
      return slot % node.num_inputs();
    case Kind::ForeachByTensor:  // one list, then a tensor that all elements share
      return slot < node.num_inputs() ? slot : kAnyInput;
    case Kind::GroupNorm:
      return internals::differentiates_group_statistics() ? kAnyInput : 0;
    case Kind::SecondOutputOnly:
      return 1;
    case Kind::VectorNorm:
      return internals::counts_nonzeros(node) ? kNoInput : kAnyInput;
    case Kind::NoDerivative:
      return kNoInput;
    case Kind::Python:
      if (!is_ddp_sink(internals::python_class(node))) return kAnyInput;
      return internals::argument_position(node, slot) - 1;  // the first argument is DDP itself
    default:
      return kAnyInput;
  }
}

bool zeroes(const Node& node, const NodeType& type, uint32_t slot) {
  switch (type.kind) {
    case Kind::Zeroes:
      return true;
    case Kind::ZeroesFirst:
      return slot == 0;
    case Kind::ZeroesSecond:
      return slot == 1;
    case Kind::DivByTensor:
    case Kind::DivByScalar:
      return internals::rounds_quotient(node, type.kind == Kind::DivByScalar);
    case Kind::Softmax:
    case Kind::LogSoftmax:
      return internals::normalizes_one_element(node, type.kind == Kind::LogSoftmax);
    case Kind::LayerNorm:
    case Kind::GroupNorm:  // the third edge is the bias's
      return slot < 2 && internals::centers_one_element(node, type.kind == Kind::GroupNorm);
    case Kind::GridSampler2d:
    case Kind::GridSampler3d:
      return slot == 1 && internals::samples_nearest(node, type.kind == Kind::GridSampler3d);
    default:
      return false;
  }
}

bool ran_in_eval_mode(const Node& node, const NodeType& type) {
  return (type.kind == Kind::CudnnRnn || type.kind == Kind::MiopenRnn) &&
         !internals::is_in_training_mode(node, type.kind == Kind::MiopenRnn);
}

}  // namespace gradwalk
