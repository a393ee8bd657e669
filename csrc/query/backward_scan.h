/// Runs the cut, gradient and use searches in one pass from the end of a tape to its start.
#pragma once

#include "gradient_search.h"
#include "number_linker.h"
#include "use_search.h"

namespace gradwalk::trace {

/// What is known of the ops that feed the outputs, taken together.
struct Feeders {
  bool has_untraced_source = false;
  bool has_source_on_other_thread = false;
  bool has_unwritten_memory = false;  ///< which some kernel outside torch must have filled
  Id last_number_entry = kNoId;       ///< the last that took a number from Python
  Id first_engine_op = kNoId;         ///< the first that ran in a backward pass
};

/// The results of those searches. The scan answers for all values at once, so each input then costs
/// next to nothing.
class BackwardScan {
 public:
  /// Scans the tape. If `links` is not null, numbers that left torch are followed back into it.
  BackwardScan(const Tape& tape, const Sites& sites, const std::vector<Id>& outputs,
               const NumberLinks* links);

  CutSearch paths;
  GradientSearch gradients;
  UseSearch uses;
  Feeders feeders;

 private:
  void visit(Id op);
  bool is_more_telling(Id value, Id other) const;
  void follow(Id from, Id to, Id op, bool is_read, bool is_cut);
  void note_feeder(Id op);

  const Tape& tape_;
  const Sites& sites_;
};

}  // namespace gradwalk::trace
