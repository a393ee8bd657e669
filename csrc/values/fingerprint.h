/// Two numbers that tell whether two tensors are the same, apart from rounding.
#pragma once

#include <ATen/ops/arange.h>

#include "readable.h"

namespace gradwalk {

/// A tensor's projection onto a fixed direction, and its norm.
struct Fingerprint {
  double projection, norm;

  /// Returns whether the tensors differ by more than rounding. Kernels that add in no fixed order
  /// change the last bits, which in bfloat16 are 0.4% of a value.
  bool differs_from(const Fingerprint& other) const {
    const double slack = 0.03 * std::max(norm, other.norm);
    return std::abs(projection - other.projection) > slack || std::abs(norm - other.norm) > slack;
  }
};

/// Returns the tensor's fingerprint, or nothing if it cannot be read. It copies the tensor and
/// waits for its device, so the caller must hold no lock.
inline std::optional<Fingerprint> fingerprint_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !may_run_ops() || tensor.is_meta() || tensor.is_complex() ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch() || tensor.layout() != at::kStrided) {
    return std::nullopt;
  }
  try {
    const OwnOps guard;
    const at::Tensor flat = tensor.to(at::kFloat).reshape({-1});
    const at::Tensor direction = at::arange(flat.numel(), flat.options()).square_().sin_();
    return Fingerprint{flat.dot(direction).item<double>(), flat.norm().item<double>()};
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

}  // namespace gradwalk
