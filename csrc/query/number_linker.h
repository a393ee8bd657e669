/// Joins a number that left torch to a later op that took it in.
#pragma once

#include <unordered_map>
#include <vector>

#include "cut_search.h"

namespace gradwalk::trace {

/// Maps a frame at which Python data entered torch to the frames at which, going by the source
/// code, that data left torch.
using NumberLinks = std::unordered_map<Id, std::vector<Id>>;

/// Continues the path of a number that left torch, as by item(), at the op that took it in again.
///
/// A link is made because one call did both, because the source code shows it or, least surely,
/// because the two numbers are equal, and unlikely to be so by chance.
class NumberLinker {
 public:
  NumberLinker(const Tape& tape, const Sites& sites, const NumberLinks& links)
      : tape_(tape), sites_(sites), links_(links), numbers_end_(tape.numbers.size()) {}

  /// Notes the numbers that enter at an op, or links those that leave there. Call it for every op,
  /// from the last to the first, before the op's TapeLinks are followed.
  void visit(Id op, CutSearch& paths);

 private:
  using Numbers = c10::SmallVector<float, 2>;

  void link_escape(const Op& op, Id frame, const Numbers& numbers, CutSearch& paths);
  void note_entry(const Op& op, Id value, Id frame, const Numbers& numbers);

  const Tape& tape_;
  const Sites& sites_;
  const NumberLinks& links_;
  size_t numbers_end_;  ///< those from here on belong to later ops
  // The next value on the tape that Python data became, keyed by each way of recognising it.
  std::unordered_map<Id, Id> entry_by_frame_;
  std::unordered_map<float, Id> entry_by_number_;
  Id entry_in_call_ = kNoId;
  Id frame_of_call_ = kNoId;
};

}  // namespace gradwalk::trace
