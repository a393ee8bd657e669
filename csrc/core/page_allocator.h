/// An allocator for the walk's tables.
#pragma once

#include <sys/mman.h>

#include <memory>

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

}  // namespace gradwalk
