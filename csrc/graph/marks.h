/// Two bits for each node that a walk cares about, found from the node's address alone.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "../torch_internals.h"
#include "page_allocator.h"

namespace gradwalk {

/// Note [Neighbours in the graph are neighbours in memory]
/// Nodes made one after another mostly lie side by side. So this is a hash table of 16 kB stretches
/// of memory, each with a bit for every place where a node could start. It is many times smaller
/// than a set of nodes, the entry needed next is mostly the one just used, and asking about a node
/// does not read the node.
class Marks {
 public:
  struct Stretch {
    uintptr_t number;
    uint64_t seen;
    uint64_t wanted;
  };

  Marks() { std::fill_n(slots_, kSmall, Stretch{}); }
  Marks(const Marks&) = delete;
  Marks& operator=(const Marks&) = delete;

  static uint64_t bit(const Node* node) { return uint64_t{1} << (place(node) % 64); }

  /// Valid until the next call.
  Stretch& around(const Node* node) {
    const uintptr_t number = place(node) / 64 + 1;  // 0 is a free slot
    Stretch* stretch = &find(number);
    if (!stretch->number) {
      if (++size_ * 4 > capacity_ * 3) {
        grow();
        stretch = &find(number);
      }
      stretch->number = number;
    }
    return *stretch;
  }

 private:
  /// The first two sizes of the table lie inside this object. The first is quick to clear, and the
  /// second holds a model of 10,000 nodes, whose whole walk is too short to pay for new pages.
  static constexpr size_t kSmall = 32, kMedium = 1024;
  static constexpr size_t kSpacing = 256;
  static_assert(sizeof(Node) >= kSpacing, "two nodes must never share a bit");

  static uintptr_t place(const Node* node) { return reinterpret_cast<uintptr_t>(node) / kSpacing; }

  Stretch& find(uintptr_t number) {
    size_t at = (number * 0x9E3779B97F4A7C15ull) >> shift_;
    while (slots_[at].number != number && slots_[at].number) at = (at + 1) & (capacity_ - 1);
    return slots_[at];
  }

  void grow() {
    const c10::ArrayRef<Stretch> old(slots_, capacity_);
    decltype(large_) former;
    if (capacity_ == kSmall) {
      slots_ = inside_.data() + kSmall;
      std::fill_n(slots_, capacity_ = kMedium, Stretch{});
    } else {
      former.swap(large_);
      large_.resize(capacity_ *= 2);
      slots_ = large_.data();
    }
    shift_ = 64 - __builtin_ctzll(capacity_);
    for (const Stretch& stretch : old) {
      if (stretch.number) find(stretch.number) = stretch;
    }
  }

  std::array<Stretch, kSmall + kMedium> inside_;
  std::vector<Stretch, PageAllocator<Stretch>> large_;
  Stretch* slots_ = inside_.data();
  size_t capacity_ = kSmall;
  int shift_ = 64 - __builtin_ctzll(kSmall);
  size_t size_ = 0;
};

}  // namespace gradwalk
