/// Computes a checksum of each tensor's bits, with no copy and without waiting for a device.
#pragma once

#include <optional>
#include <vector>

#include "readable.h"

namespace gradwalk {

/// The checksums of some tensors. Two checksums can be compared if their tensors have the same
/// shape, and are on the same kind of device.
class Checksums {
 public:
  /// The checksum of a tensor with no elements, as a rank's shard may be.
  static constexpr int64_t kOfNothing = INT64_MIN;

  explicit Checksums(c10::ArrayRef<at::Tensor> tensors);

  /// Returns the results that are still on devices. Pass their elements to `resolve`.
  std::vector<at::Tensor> unread() const { return on_devices_; }
  /// Stores the elements of the tensors that `unread` returned in `results`.
  void resolve(const std::vector<int64_t>& elements);

  /// The checksum of each tensor, or nothing for one that could not be read.
  std::vector<std::optional<int64_t>> results;

 private:
  std::vector<at::Tensor> on_devices_;
  std::vector<size_t> positions_;  ///< where each of `on_devices_` belongs in `results`
};

}  // namespace gradwalk
