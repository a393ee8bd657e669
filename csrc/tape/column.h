/// A list that only grows, and that may continue another without changing it.
#pragma once

#include <cstddef>
#include <vector>

namespace gradwalk::trace {

/// An append-only vector. A query can add items to a continuation of it, and so leave the recorded
/// tape unchanged.
template <class T>
class Column {
 public:
  /// Returns a column that begins with the present items of this one, which must outlive it.
  Column continuation() const {
    Column next;
    next.earlier_ = &own_;
    next.offset_ = own_.size();
    return next;
  }

  size_t size() const { return offset_ + own_.size(); }
  bool empty() const { return size() == 0; }
  const T& operator[](size_t i) const { return i < offset_ ? (*earlier_)[i] : own_[i - offset_]; }
  const T& back() const { return (*this)[size() - 1]; }
  void push_back(const T& item) { own_.push_back(item); }

  /// Returns the first index in [begin, end) whose item fails `test`. The items that pass must come
  /// first.
  template <class Test>
  size_t partition_point(size_t begin, size_t end, Test test) const {
    while (begin < end) {
      const size_t middle = begin + (end - begin) / 2;
      if (test((*this)[middle])) {
        begin = middle + 1;
      } else {
        end = middle;
      }
    }
    return begin;
  }
  template <class Test>
  size_t partition_point(Test test) const {
    return partition_point(0, size(), test);
  }

 private:
  const std::vector<T>* earlier_ = nullptr;
  size_t offset_ = 0;
  std::vector<T> own_;
};

}  // namespace gradwalk::trace
