/// For a value that does not require grad, where that began.
#pragma once

#include <vector>

#include "../tape/tape.h"

namespace gradwalk::trace {

/// This search runs forwards, and only as far as it is asked.
class GradLossSearch {
 public:
  explicit GradLossSearch(const Tape& tape) : tape_(tape) {}

  /// The op at which the value, or what it came from, stopped requiring grad; or kNoId.
  Id lost_at(Id value) {
    while (lost_.size() <= value) visit(tape_.values[lost_.size()].op);
    return lost_[value];
  }

 private:
  void visit(Id op) {
    const auto through = [&](Id from) { return tape_.values[from].grad ? op : lost_[from]; };
    Id by_reads = kNoId;
    for (const Read& read : tape_.reads_of(op)) {
      const Id loss = through(read.value());
      if (loss != kNoId && (by_reads == kNoId || loss > by_reads)) by_reads = loss;
    }
    for (Id to = lost_.size(); to < tape_.end_value(op); ++to) {
      const Value& value = tape_.values[to];
      const Id own = value.previous == kNoId ? kNoId : through(value.previous);
      lost_.push_back(value.grad ? kNoId : own != kNoId ? own : by_reads);
    }
  }

  const Tape& tape_;
  std::vector<Id> lost_;
};

}  // namespace gradwalk::trace
