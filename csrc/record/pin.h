/// Ways to tell one of torch's objects from a later one at its address, without keeping it alive.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <type_traits>

#include "../torch_internals.h"

namespace gradwalk::trace {

/// A weak reference. It keeps an object's address from being reused, but frees all that it owns.
template <class T>
class Pin {
 public:
  Pin() = default;
  explicit Pin(const T* object) : object_(const_cast<T*>(object)) {
    if (object_) c10::raw::weak_intrusive_ptr::incref(object_);
  }
  Pin(Pin&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Pin& operator=(Pin&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Pin() {
    if (object_) c10::raw::weak_intrusive_ptr::decref(object_);
  }

  /// Returns whether `live` is the pinned object.
  bool holds(const T* live) const { return live == object_; }
  bool expired() const { return !object_ || c10::raw::weak_intrusive_ptr::use_count(object_) == 0; }
  /// Returns a strong reference, or null if the object has died. Needs the GIL.
  c10::intrusive_ptr<T> lock() const {
    if (!object_) return {};
    auto weak = c10::weak_intrusive_ptr<T>::reclaim(object_);
    auto strong = weak.lock();
    weak.release();
    return strong;
  }

 private:
  T* object_ = nullptr;
};

/// Identifies a storage by its serial number, where it is not safe to pin one. Unlike a Pin, it
/// cannot tell when the storage has died.
class Stamp {
 public:
  explicit Stamp(const c10::StorageImpl* storage) : serial_(internals::serial_number(storage)) {}

  bool holds(const c10::StorageImpl* live) const {
    return live && internals::serial_number(live) == serial_;
  }
  bool expired() const { return false; }

 private:
  uint64_t serial_;
};

using StoragePin =
    std::conditional_t<internals::kStoragesCanBePinned, Pin<c10::StorageImpl>, Stamp>;

}  // namespace gradwalk::trace
