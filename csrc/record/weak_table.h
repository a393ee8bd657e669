/// A map from live objects of torch's to a few numbers, which keeps none of them alive.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <vector>

#include "pin.h"

namespace gradwalk::trace {

/// Note [Addresses are reused]
/// A freed tensor's address soon belongs to another, which would inherit its history. Each key is
/// pinned, so that cannot happen. Most tensors die young, so the newest keys are swept often.
template <class T, class Entry, class KeyPin = Pin<T>>
class WeakTable {
 public:
  /// Returns the entry of a live object, or null. The pointer is valid until the next `add`.
  Entry* find(const T* live) {
    const auto found = entries_.find(live);
    return found != entries_.end() && found->second.pin.holds(live) ? &found->second.entry
                                                                    : nullptr;
  }
  const Entry* find(const T* live) const { return const_cast<WeakTable*>(this)->find(live); }

  /// Returns the last entry made at an address, whose object may be dead; or null.
  Entry* last_at(const T* address) {
    const auto found = entries_.find(address);
    return found == entries_.end() ? nullptr : &found->second.entry;
  }
  const Entry* last_at(const T* address) const {
    return const_cast<WeakTable*>(this)->last_at(address);
  }

  /// Pins an object, and returns an empty entry for it, which replaces any at that address.
  Entry& add(const T* object) {
    if (young_.size() == kNursery) sweep_young();
    if (entries_.size() >= next_sweep_) sweep();
    young_.push_back(object);
    return entries_.insert_or_assign(object, PinnedEntry{KeyPin(object), Entry{}})
        .first->second.entry;
  }

  void erase(const T* object) { entries_.erase(object); }

  /// Calls `visit(pin, entry)` for each entry, whose object may be dead.
  template <class Visit>
  void for_each(Visit visit) {
    for (auto& [object, slot] : entries_) visit(slot.pin, slot.entry);
  }

  /// Drops the entries of all objects that have died.
  void sweep() {
    for (auto it = entries_.begin(); it != entries_.end();) {
      it = it->second.pin.expired() ? entries_.erase(it) : std::next(it);
    }
    next_sweep_ = entries_.size() * 2 + 16 * kNursery;
  }

 private:
  static constexpr size_t kNursery = 64;

  struct PinnedEntry {
    KeyPin pin;
    Entry entry;
  };

  /// Drops the dead among the older half of the newest keys, which have had time to die.
  void sweep_young() {
    for (size_t i = 0; i < kNursery / 2; ++i) {
      const auto found = entries_.find(young_[i]);
      if (found != entries_.end() && found->second.pin.expired()) entries_.erase(found);
    }
    young_.erase(young_.begin(), young_.begin() + kNursery / 2);
  }

  ska::flat_hash_map<const T*, PinnedEntry> entries_;
  std::vector<const T*> young_;
  size_t next_sweep_ = 16 * kNursery;
};

}  // namespace gradwalk::trace
