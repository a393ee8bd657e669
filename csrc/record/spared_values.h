/// The values whose check for NaN and Inf has been put off; see Note [Sparing a device].
#pragma once

#include "../values/value_checks.h"
#include "pin.h"

namespace gradwalk::trace {

/// Remembers the tensors to check later, and keeps none of them alive. Hold the recorder's mutex.
class SparedValues {
 public:
  /// Remembers that `tensor` holds `value`, which has not been checked.
  void add(uint32_t value, const at::Tensor& tensor) {
    if (spared_.size() == spared_.capacity())
      drop_if([](const Spared& each) { return each.pin.expired(); });
    // A slice cannot join the others in one kernel. If its base is finite, so is it.
    const c10::TensorImpl* own = tensor.unsafeGetTensorImpl();
    const bool is_slice = !own->is_non_overlapping_and_dense() && tensor.requires_grad();
    const c10::TensorImpl* whole = is_slice ? internals::view_root(own) : own;
    spared_.push_back({Pin<c10::TensorImpl>(whole), value, internals::version_of(whole),
                       current_stream(tensor.device())});
  }

  /// Empties the list, and returns the tensors that are still alive and on the current stream. One
  /// that has been written since gets no key, and so is not checked. Needs the GIL. Free the result
  /// only without the mutex, since that may run Python.
  std::vector<KeyedTensor> take_survivors() {
    std::vector<KeyedTensor> survivors;
    for (const Spared& each : std::exchange(spared_, {})) {
      // What a prefetcher has made may not be written yet.
      if (each.stream != current_stream(each.stream.device())) continue;
      if (auto tensor = each.pin.lock()) {
        const bool is_same = internals::version_of(tensor.get()) == each.version;
        using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
        survivors.push_back({is_same ? each.value : KeyedTensor::kNoKey,
                             at::Tensor(Pointer::reclaim(tensor.release()))});
      }
    }
    return survivors;
  }

  /// Forgets a tensor, so that no weak reference to it is left here.
  void unpin(const c10::TensorImpl* tensor) {
    drop_if([&](const Spared& each) { return each.pin.holds(tensor); });
  }
  void clear() { spared_.clear(); }

 private:
  struct Spared {
    Pin<c10::TensorImpl> pin;
    uint32_t value;
    uint32_t version;
    c10::Stream stream;
  };

  template <class Test>
  void drop_if(Test test) {
    spared_.erase(std::remove_if(spared_.begin(), spared_.end(), test), spared_.end());
    spared_.reserve(2 * spared_.size());
  }

  std::vector<Spared> spared_;
};

}  // namespace gradwalk::trace
