/// The ops that need no check for NaN or Inf as they run.
#pragma once

#include "core/rearranging.h"

namespace gradwalk {

/// Note [Sparing a device]
/// A check costs a device one kernel, as much as the op itself. But NaN and Inf travel on, and a
/// *tame* op makes none out of moderate values. So once a loop is steady, only what the other ops
/// read and make is checked as they run, and all that is in float16, whose range is moderate. The
/// rest is *spared*. Of that, one kernel checks what the graph has saved, and another the leaves'
/// gradients. If one of those is not finite, its origin is worked out from the checks around it.
enum class Arithmetic : uint8_t {
  Other,
  Sum,      ///< tame, and its result is never much larger than its arguments
  Product,  ///< tame, but large values overflow in it
};

/// Takes an op's name or that of its node, as `rearrangement_of` does.
inline Arithmetic arithmetic_of(std::string_view name) {
  const std::string op = squeezed(name);
  const auto has = [&](const char* part) { return op.find(part) != op.npos; };
  if (one_of(op, {"addmm", "baddbmm", "bmm", "convolution", "einsum", "linear", "matmul", "mm",
                  "mul", "square", "conv1d", "conv2d", "conv3d"}) ||
      starts_with(op, "convtranspose") || starts_with(op, "scaleddotproduct") || has("layernorm") ||
      has("rmsnorm") || has("groupnorm") || has("batchnorm") || is_cast(name)) {
    return Arithmetic::Product;
  }
  const bool is_sum =
      one_of(op, {"abs",       "add",  "cos",      "elu",  "embedding", "gelu", "hardswish",
                  "leakyrelu", "mish", "neg",      "relu", "roll",      "rsub", "sigmoid",
                  "silu",      "sin",  "softplus", "sub",  "sum",       "tanh"}) ||
      has("dropout") || has("avgpool") || has("maxpool") || starts_with(op, "upsample") ||
      rearrangement_of(name) == Rearrangement::Join;
  return is_sum ? Arithmetic::Sum : Arithmetic::Other;
}

}  // namespace gradwalk
