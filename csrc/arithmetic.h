/// Classifies the ops that need no check for NaN or Inf as they run.
#pragma once

#include "core/rearranging.h"

namespace gradwalk {

/// Note [Sparing a device]
/// On a device, checking a tensor costs one kernel, which is as much as the op itself. But NaN and
/// Inf propagate, and many ops *keep values finite*: they make no NaN or Inf out of moderate
/// values. So once a loop is steady, only two things are checked as the ops run: what the remaining
/// ops read and make, and everything in float16, whose range ends at moderate values.
///
/// The other values are *spared*, which means that their check is put off. Of those, one kernel
/// checks what the graph has saved, and another checks the leaves' gradients. If one of them is not
/// finite, its origin is worked out from the checks around it.
enum class Arithmetic : uint8_t {
  Other,    ///< may make NaN or Inf out of moderate values
  Sum,      ///< keeps values finite, and its result is never much larger than its arguments
  Product,  ///< keeps moderate values finite, but large values overflow in it
};

/// Classifies an op by its name or by the name of its node, as `rearrangement_of` does.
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
