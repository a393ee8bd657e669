/// Joins a number that left torch to a later op that took it in.
#pragma once

#include <unordered_map>
#include <vector>

#include "cut_search.h"

namespace gradwalk::trace {

/// For a frame at which Python data entered torch, those at which the source shows that it left.
using NumberLinks = std::unordered_map<Id, std::vector<Id>>;

/// A link is made because one call did both, because the source code shows it or, least surely,
/// because the two numbers are equal, and unlikely to be so by chance.
class NumberLinker {
 public:
  NumberLinker(const Tape& tape, const Sites& sites, const NumberLinks& links)
      : tape_(tape), sites_(sites), links_(links), numbers_end_(tape.numbers.size()) {}

  /// Call for every op, from the last to the first, before its steps are followed.
  void visit(Id op, CutSearch& paths);

 private:
  using Numbers = c10::SmallVector<float, 2>;

  void link_escape(const Op& op, Id frame, const Numbers& numbers, CutSearch& paths);
  void note_entry(const Op& op, Id value, Id frame, const Numbers& numbers);

  const Tape& tape_;
  const Sites& sites_;
  const NumberLinks& links_;
  size_t numbers_end_;  ///< those from here on belong to later ops
  // The next value on the tape that Python data became, by what it may be known by.
  std::unordered_map<Id, Id> entry_by_frame_;
  std::unordered_map<float, Id> entry_by_number_;
  Id entry_in_call_ = kNoId;
  Id frame_of_call_ = kNoId;
};

}  // namespace gradwalk::trace
