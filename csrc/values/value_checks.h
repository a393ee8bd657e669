/// Finds out whether tensors hold NaN or Inf, or only zeros, without ever waiting for a device.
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

/// A tensor to check, with the key under which its result is kept.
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
  /// Checks a tensor, and keeps the result under `key`. Does nothing for a tensor that is not
  /// floating point, or that cannot be read harmlessly. It may run Python, so the caller must hold
  /// no lock.
  void check(uint32_t key, const at::Tensor& tensor);
  /// Checks many tensors, with one foreach op for each device and dtype. That op reports -Inf as
  /// +Inf.
  void check_together(c10::ArrayRef<KeyedTensor> tensors);
  bool was_checked(uint32_t key) const;
  /// Notes that the key is left unchecked on purpose. Returns false if it was already spared or
  /// checked.
  bool spare(uint32_t key);
  /// Returns, by key, whether it was spared. `found` leaves out the infinities of those keys.
  std::vector<bool> spared() const;
  /// Returns whether the tensor held anything but zeros, or nothing if there is no result.
  std::optional<bool> is_nonzero(uint32_t key) const;

  /// Returns the results that are still on devices, as tensors of integers. Pass their elements to
  /// `resolve`.
  std::vector<at::Tensor> unread();
  /// Stores the results, given the elements of the tensors that `unread` returned.
  void resolve(const std::vector<int64_t>& elements);
  /// Calls `unread` and `resolve`, and so waits for the devices.
  void read_now();

  /// Returns the results by key, with kUnchecked where there is none.
  std::vector<NonFinite> results() const;
  /// Returns the union of what all the checks have found.
  NonFinite found() const { return found_; }
  bool has_seen_device() const { return has_seen_device_; }
  /// Returns whether a device held a value so large that an overflow may be near.
  bool has_large() const { return has_large_; }
  /// Marks a key without a result. It is the bit after those of NonFinite, so `result % kUnchecked`
  /// is what a tensor is known to hold.
  static constexpr NonFinite kUnchecked = 8;

 private:
  /// The least and the greatest element of one tensor, still on its device.
  struct Extremes {
    uint32_t key;
    at::Tensor least, greatest;
    c10::Stream stream;  ///< that computes them, which may be a prefetcher's
  };
  /// The Extremes of many tensors of one stream and dtype, stacked into one tensor.
  struct Packed {
    std::vector<uint32_t> keys;
    at::ScalarType type;
    at::Tensor bits;  ///< the two extremes of each, in turn
    c10::Stream stream;
  };

  /// Stores a result. The caller must hold `mutex_`.
  void set(uint32_t key, NonFinite result);
  /// Queues a result that is on a device, and packs the queue once it is long.
  void await(Extremes extremes);
  /// Moves everything in `waiting_` into `packed_`.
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
