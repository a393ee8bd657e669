#include "checksums.h"

#include <ATen/ops/arange.h>

#include <cstring>

namespace gradwalk {
namespace {

constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;

/// Mixes a word into a lane. This is a bijection of the lane, so a change to one word always shows.
uint64_t stirred(uint64_t lane, uint64_t word) {
  lane = (lane ^ word) * kOddMultiplier;
  return lane ^ (lane >> 32);
}

/// Returns the checksum `sum` with `size` contiguous bytes mixed in.
uint64_t sum_of_bytes(const char* data, size_t size, uint64_t sum) {
  uint64_t lanes[8] = {}, words[8];
  const auto add_words = [&] {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) lanes[i] = stirred(lanes[i], words[i]);
  };
  for (; size >= sizeof(words); data += sizeof(words), size -= sizeof(words)) {
    std::memcpy(words, data, sizeof(words));
    add_words();
  }
  std::memset(words, 0, sizeof(words));
  std::memcpy(words, data, size);
  add_words();
  for (const uint64_t lane : lanes) sum = stirred(sum, lane);
  return sum;
}

/// Returns the checksum `sum` with strided elements mixed in. The outermost dimension comes last.
uint64_t sum_on_cpu(const char* data, c10::ArrayRef<std::pair<int64_t, int64_t>> dimensions,
                    size_t element_size, uint64_t sum) {
  if (dimensions.empty()) return sum_of_bytes(data, element_size, sum);
  const auto [size, stride] = dimensions.back();
  if (dimensions.size() == 1 && stride == 1) return sum_of_bytes(data, size * element_size, sum);
  for (int64_t i = 0; i < size; ++i) {
    sum = sum_on_cpu(data + i * stride * element_size, dimensions.slice(0, dimensions.size() - 1),
                     element_size, sum);
  }
  return sum;
}

/// Computes checksums on a device. In a plain sum of the bits, updates of one unit up and one unit
/// down would cancel. So the tensor is summed into columns, which takes no copy, and each column
/// gets a multiplier of its own.
class DeviceSums {
 public:
  at::Tensor of(const Readable& values) {
    const at::Tensor bits = as_integers(values.in_memory_order().reshape({-1}));
    const at::ScalarType type = bits.scalar_type();
    const at::Tensor multipliers = multipliers_on(bits.device());
    const int64_t rest = bits.numel() % kColumns, whole = bits.numel() - rest;
    at::Tensor sum;
    if (rest) sum = bits.slice(0, whole).mul(multipliers.slice(0, 0, rest)).sum();
    if (!whole) return sum;
    const at::Tensor columns = bits.slice(0, 0, whole).view({-1, kColumns}).sum(0, false, type);
    const at::Tensor own = columns.mul(multipliers).sum();
    return rest ? own.add(sum) : own;
  }

 private:
  static constexpr int64_t kColumns = 4096;

  const at::Tensor& multipliers_on(at::Device device) {
    if (!multipliers_.defined() || multipliers_.device() != device) {
      const auto multiplier = static_cast<int64_t>(kOddMultiplier);
      const at::Tensor spread =
          at::arange(1, kColumns + 1, at::device(device).dtype(at::kLong)).mul(multiplier);
      multipliers_ = spread.bitwise_xor(spread.__rshift__(32)).mul(multiplier).bitwise_or(1);
    }
    return multipliers_;
  }

  at::Tensor multipliers_;
};

}  // namespace

Checksums::Checksums(c10::ArrayRef<at::Tensor> tensors) : results(tensors.size()) {
  DeviceSums sums;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::optional<Readable> values = readable(tensors[i]);
    if (!values) continue;
    const at::Tensor& tensor = values->tensor;
    if (tensor.numel() == 0) {
      results[i] = kOfNothing;
    } else if (tensor.is_cpu()) {
      results[i] = sum_on_cpu(static_cast<const char*>(tensor.const_data_ptr()), values->dimensions,
                              tensor.element_size(), 0);
    } else if (may_run_ops()) {
      try {
        const OwnOps guard;
        on_devices_.push_back(sums.of(*values));
        positions_.push_back(i);
      } catch (const c10::Error&) {
        // This device lacks a kernel, or the memory for it. The tensor stays unread.
      }
    }
  }
}

void Checksums::resolve(const std::vector<int64_t>& elements) {
  TORCH_CHECK(elements.size() == positions_.size(), "these are not the results that were unread");
  for (size_t i = 0; i < elements.size(); ++i) results[positions_[i]] = elements[i];
  on_devices_.clear();
  positions_.clear();
}

}  // namespace gradwalk
