/// A number for the bits of each tensor, found with no copy and without waiting for a device.
#pragma once

#include <optional>
#include <vector>

#include "readable.h"

namespace gradwalk {

/// Two checksums can be compared if they are of tensors of one shape, on one kind of device.
class Checksums {
 public:
  /// For a tensor with no elements, as a rank's share may be.
  static constexpr int64_t kOfNothing = INT64_MIN;

  explicit Checksums(c10::ArrayRef<at::Tensor> tensors);

  /// The results that are still on devices. Pass their elements to `resolve`.
  std::vector<at::Tensor> unread() const { return on_devices_; }
  void resolve(const std::vector<int64_t>& elements);

  /// By position; nothing for a tensor that could not be read.
  std::vector<std::optional<int64_t>> results;

 private:
  std::vector<at::Tensor> on_devices_;
  std::vector<size_t> positions_;  // of those
};

}  // namespace gradwalk
