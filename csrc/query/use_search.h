/// Finds what became of each value: where it was first used, left torch, and ended.
#pragma once

#include <vector>

#include "tape_link.h"

namespace gradwalk::trace {

/// What became of one value. Each Id is the number of an op, or kNoId.
struct Uses {
  Id first_use = kNoId;    ///< the first op that reads the value and feeds the outputs
  Id escape = kNoId;       ///< the first op at which something computed from it left torch
  Id last_result = kNoId;  ///< the op that made the last result computed from it
  Id last_use = kNoId;     ///< the last op that a module ran on it, or that joined it with others
  bool is_read = false;
  bool is_kept = false;  ///< read for more than logging on its own line
};

/// Keeps the Uses of each value, as a BackwardScan passes it the links.
class UseSearch {
 public:
  UseSearch(const Tape& tape, const Sites& sites)
      : tape_(tape), sites_(sites), uses_(tape.values.size()) {}

  const Uses& operator[](Id value) const { return uses_[value]; }

  /// Updates the uses of `link.from`. `feeds_outputs` says whether `link.to` has a path to the
  /// outputs.
  void follow(const TapeLink& link, bool feeds_outputs) {
    if (feeds_outputs) find_first_use(link);
    find_escape(link);
    find_last_result(link);
  }

 private:
  void find_first_use(const TapeLink& link);
  void find_escape(const TapeLink& link);
  void find_last_result(const TapeLink& link);

  const Tape& tape_;
  const Sites& sites_;
  std::vector<Uses> uses_;
};

}  // namespace gradwalk::trace
