/// What became of each value: where it was first used, where it left torch, and where it ended.
#pragma once

#include <vector>

#include "step.h"

namespace gradwalk::trace {

/// Ops by number, or kNoId.
struct Uses {
  Id first_use = kNoId;    ///< the first op that reads the value and feeds the outputs
  Id escape = kNoId;       ///< the first op at which something computed from it left torch
  Id last_result = kNoId;  ///< the op that made the last result computed from it
  Id last_use = kNoId;     ///< the last op that a module ran on it, or that joined it with others
  bool is_read = false;
  bool is_kept = false;  ///< read for more than logging on its own line
};

class UseSearch {
 public:
  UseSearch(const Tape& tape, const Sites& sites)
      : tape_(tape), sites_(sites), uses_(tape.values.size()) {}

  const Uses& operator[](Id value) const { return uses_[value]; }

  void follow(const TapeLink& step, bool feeds_outputs) {
    if (feeds_outputs) find_first_use(step);
    find_escape(step);
    find_last_result(step);
  }

 private:
  void find_first_use(const TapeLink& step);
  void find_escape(const TapeLink& step);
  void find_last_result(const TapeLink& step);

  const Tape& tape_;
  const Sites& sites_;
  std::vector<Uses> uses_;
};

}  // namespace gradwalk::trace
