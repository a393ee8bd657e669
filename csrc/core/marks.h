/// Keeps two bits for each node that a walk cares about, found from the node's address alone.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "page_allocator.h"
#include "torch_nodes.h"

namespace gradwalk {

/// Note [Neighbours in the graph are neighbours in memory]
/// Nodes made one after another mostly lie side by side. So this is a hash table of 16 kB stretches
/// of memory, each with a bit for every place where a node could start. It is many times smaller
/// than a set of nodes, the entry needed next is mostly the one just used, and asking about a node
/// does not read the node.
class Marks {
 public:
  /// The marks of the nodes that start in one 16 kB stretch of memory.
  struct MemoryStretch {
    uintptr_t number;
    uint64_t seen;    ///< a bit for each node that the walk has reached
    uint64_t wanted;  ///< a bit for each node that a target leads to
  };

  Marks() = default;
  ~Marks() {
    if (capacity_ == kMedium) spare().swap(large_);
  }
  Marks(const Marks&) = delete;
  Marks& operator=(const Marks&) = delete;

  /// Returns the node's bit within the masks of its stretch.
  static uint64_t bit(const Node* node) { return uint64_t{1} << (place(node) % 64); }

  /// Returns the marks of the stretch that holds the node. They are valid until the next call.
  C10_ALWAYS_INLINE MemoryStretch& around(const Node* node) {
    const uintptr_t number = place(node) / 64 + 1;  // 0 is a free slot
    MemoryStretch& stretch = find(number);
    return stretch.number ? stretch : add(number);
  }

 private:
  using Table = std::vector<MemoryStretch, PageAllocator<MemoryStretch>>;

  /// The first two sizes of the table. A small table lies inside this object. A medium one holds a
  /// model of 10,000 nodes, whose whole walk is too short to pay for new pages, so each thread
  /// keeps one for its next walk.
  static constexpr size_t kSmall = 32, kMedium = 2048;
  static constexpr size_t kSpacing = 256;
  static_assert(sizeof(Node) >= kSpacing, "two nodes must never share a bit");

  static uintptr_t place(const Node* node) { return reinterpret_cast<uintptr_t>(node) / kSpacing; }

  /// Returns the slot that has this number, or else the free slot where it belongs.
  MemoryStretch& find(uintptr_t number) {
    size_t at = (number * 0x9E3779B97F4A7C15ull) >> shift_;
    while (slots_[at].number != number && slots_[at].number) at = (at + 1) & (capacity_ - 1);
    return slots_[at];
  }

  C10_NOINLINE MemoryStretch& add(uintptr_t number) {
    if (++size_ * 4 > capacity_ * 3) grow();
    MemoryStretch& stretch = find(number);
    stretch.number = number;
    return stretch;
  }

  /// Returns the medium table that this thread keeps between walks.
  static Table& spare() {
    thread_local Table table;
    return table;
  }

  void grow() {
    const c10::ArrayRef<MemoryStretch> old(slots_, capacity_);
    Table former;
    former.swap(large_);
    if (capacity_ == kSmall) large_.swap(spare());
    large_.assign(std::max(2 * capacity_, kMedium), MemoryStretch{});
    slots_ = large_.data();
    capacity_ = large_.size();
    shift_ = 64 - __builtin_ctzll(capacity_);
    for (const MemoryStretch& stretch : old) {
      if (stretch.number) find(stretch.number) = stretch;
    }
  }

  std::array<MemoryStretch, kSmall> small_{};
  Table large_;
  MemoryStretch* slots_ = small_.data();
  size_t capacity_ = kSmall;
  int shift_ = 64 - __builtin_ctzll(kSmall);
  size_t size_ = 0;
};

}  // namespace gradwalk
