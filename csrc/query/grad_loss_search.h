/// Finds where a value that does not require grad stopped requiring it.
#pragma once

#include <vector>

#include "../tape/tape.h"

namespace gradwalk::trace {

/// Searches the tape forwards, and only as far as the value that it is asked about.
class GradLossSearch {
 public:
  explicit GradLossSearch(const Tape& tape) : tape_(tape) {}

  /// Returns the op at which the value, or what it came from, stopped requiring grad; or kNoId.
  Id lost_at(Id value) {
    while (lost_.size() <= value) visit(tape_.values[lost_.size()].op);
    return lost_[value];
  }

 private:
  /// Works out `lost_at` for the values of one op. The tensor's own previous value decides or,
  /// failing that, the latest loss among the op's reads.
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
      const Id inherited = own != kNoId ? own : by_reads;
      lost_.push_back(value.grad ? kNoId : inherited);
    }
  }

  const Tape& tape_;
  std::vector<Id> lost_;
};

}  // namespace gradwalk::trace
