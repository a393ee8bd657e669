/// Two bits for each node that a walk cares about, found from the node's address alone.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "../torch_internals.h"

namespace gradwalk {

/// Takes large blocks straight from the system. Asking glibc for one makes it first sort all the
/// small chunks that the forward pass has freed, which can take longer than the walk.
template <class T>
struct PageAllocator {
  using value_type = T;
  static constexpr size_t kLarge = 1000;

  PageAllocator() = default;
  template <class U>
  PageAllocator(const PageAllocator<U>&) {}
  bool operator==(const PageAllocator&) const { return true; }
  bool operator!=(const PageAllocator&) const { return false; }

  T* allocate(size_t count) {
    if (count * sizeof(T) < kLarge) return std::allocator<T>().allocate(count);
    void* pages = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    return static_cast<T*>(pages);
  }
  void deallocate(T* block, size_t count) {
    if (count * sizeof(T) < kLarge) return std::allocator<T>().deallocate(block, count);
    munmap(block, count * sizeof(T));
  }
};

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

  static uint64_t bit(const Node* node) { return uint64_t{1} << (place(node) % 64); }

  /// Valid until the next call.
  Stretch& around(const Node* node) {
    const uintptr_t number = place(node) / 64 + 1;  // 0 is a free slot
    Stretch* stretch = &find(number);
    if (!stretch->number) {
      if (++size_ * 4 > slots_.size() * 3) {
        grow();
        stretch = &find(number);
      }
      stretch->number = number;
    }
    return *stretch;
  }

 private:
  using Table = std::vector<Stretch, PageAllocator<Stretch>>;

  static constexpr size_t kSpacing = 256;
  static_assert(sizeof(Node) >= kSpacing, "two nodes must never share a bit");

  static uintptr_t place(const Node* node) { return reinterpret_cast<uintptr_t>(node) / kSpacing; }

  Stretch& find(uintptr_t number) {
    size_t at = (number * 0x9E3779B97F4A7C15ull) >> shift_;
    while (slots_[at].number != number && slots_[at].number) at = (at + 1) & (slots_.size() - 1);
    return slots_[at];
  }

  void grow() {
    const int doublings = slots_.size() < 512 ? 4 : 1;
    Table old(slots_.size() << doublings);
    old.swap(slots_);
    shift_ -= doublings;
    for (const Stretch& stretch : old) {
      if (stretch.number) find(stretch.number) = stretch;
    }
  }

  Table slots_ = Table(32);
  int shift_ = 64 - 5;
  size_t size_ = 0;
};

}  // namespace gradwalk
