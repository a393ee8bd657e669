/// Whether tensors hold NaN or Inf, or only zeros, found without ever waiting for a device.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "readable.h"

namespace gradwalk {

/// What a tensor holds besides finite numbers, as bits.
using NonFinite = uint8_t;
constexpr NonFinite kMinusInf = 1, kPlusInf = 2, kNan = 4;

struct KeyedTensor {
  static constexpr uint32_t kNoKey = UINT32_MAX;  ///< it is not to be checked

  uint32_t key;
  at::Tensor tensor;
};

inline c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// The results of many checks, each under a small number. Any thread may use it.
///
/// A CPU tensor is read on the spot. On any other device, one kernel finds the least and the
/// greatest element, and the result stays there until the caller reads all of them at once.
class ValueChecks {
 public:
  /// Does nothing for a tensor that is not floating point, or that cannot be read harmlessly. It
  /// may run Python, so hold no lock.
  void check(uint32_t key, const at::Tensor& tensor);
  /// As `check`, with one foreach op for each type. That takes -Inf for +Inf.
  void check_together(c10::ArrayRef<KeyedTensor> tensors);
  bool was_checked(uint32_t key) const;
  /// Notes that it is left unchecked on purpose. Returns false if that was known.
  bool spare(uint32_t key);
  /// By key, whether `spare` was called. `found` leaves out the infinities of those.
  std::vector<bool> spared() const;
  /// Nothing where there is no result.
  std::optional<bool> is_nonzero(uint32_t key) const;

  /// The results that are still on devices, as tensors of integers. Pass their elements to
  /// `resolve`.
  std::vector<at::Tensor> unread();
  void resolve(const std::vector<int64_t>& elements);
  /// Does both, and so waits.
  void read_now();

  /// By key; kUnchecked where there is no result.
  std::vector<NonFinite> results() const;
  /// All that any of the checks has found.
  NonFinite found() const { return found_; }
  bool has_seen_device() const { return has_seen_device_; }
  /// Whether a device held a value so large that an overflow may be near.
  bool has_large() const { return has_large_; }
  /// It is the next bit, so `result % kUnchecked` is what a tensor is known to hold.
  static constexpr NonFinite kUnchecked = 8;

 private:
  struct Extremes {
    uint32_t key;
    at::Tensor least, greatest;
    c10::Stream stream;  ///< that computes them, which may be a prefetcher's
  };
  struct Packed {
    std::vector<uint32_t> keys;
    at::ScalarType type;
    at::Tensor bits;  ///< the two extremes of each, in turn
    c10::Stream stream;
  };

  void set(uint32_t key, NonFinite result);
  void await(Extremes extremes);
  void pack();

  mutable std::mutex mutex_;
  std::vector<NonFinite> results_;
  std::vector<bool> spared_;
  std::vector<Extremes> waiting_;
  std::vector<Packed> packed_;
  std::vector<std::pair<uint32_t, at::ScalarType>> being_read_;
  std::atomic<NonFinite> found_ = 0;
  std::atomic<bool> has_large_ = false, has_seen_device_ = false;
};

}  // namespace gradwalk
