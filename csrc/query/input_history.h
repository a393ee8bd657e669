/// Collects all that a trace knows of one input. These are facts; Python decides on the cause.
#pragma once

#include <optional>

#include "backward_scan.h"
#include "grad_loss_search.h"

namespace gradwalk::trace {

/// The last time that the input left a module's parameters, or that it joined them.
struct SwapFacts {
  Id op;
  Id other_use;                  ///< the first op at which the other tensor fed the outputs
  bool other_used_in_module;     ///< ... while some module ran
  bool own_used_in_same_module;  ///< the input itself went on to be used by the module of the swap
  bool own_has_result;           ///< something was computed from the input after the swap
};

/// The input fed the outputs at a time when it did not require grad.
struct EarlyUse {
  Id use;
  Id enabled;                    ///< the op that switched requires_grad on afterwards
  std::optional<Id> before_cut;  ///< the value, if that use would have been cut anyway
};

/// What a trace knows of one input. gradwalk/_C.pyi says what each field means.
struct InputHistory {
  using Maybe = std::optional<Id>;

  bool was_seen = false;
  bool gets_gradient = false;
  bool through_checkpoint = false;
  bool gets_values = false;
  bool has_uncut_path = false;
  Maybe first_step, before_cut, other_cut;  // values
  Maybe cut, made, first_use, last_result, escape, lost_grad, source_use, changed_after_use,
      zeroed_by;  // ops
  std::optional<EarlyUse> early_use;
  std::optional<SwapFacts> swapped_out, swapped_in;
};

/// Reads the history of each input from the results of a BackwardScan.
class HistoryReader {
 public:
  HistoryReader(const Tape& tape, const Sites& sites, const BackwardScan& scan)
      : tape_(tape), sites_(sites), scan_(scan), grad_losses_(tape) {}

  /// Returns an input's history. `value` is the one that it holds now, or kNoId if the trace never
  /// met it.
  InputHistory read(Id value, bool is_leaf);

 private:
  Id content_of(Id value) const;
  Path find_paths(const std::vector<Id>& values, InputHistory& history) const;
  bool only_initialises(const Path& path) const;
  void find_uses(const std::vector<Id>& values, InputHistory& history) const;
  void find_swaps(const std::vector<Id>& values, const Path& best, InputHistory& history) const;
  Id use_of_source(Id value) const;
  Id first_zeroing_op(const Path& path) const;

  const Tape& tape_;
  const Sites& sites_;
  const BackwardScan& scan_;
  GradLossSearch grad_losses_;
};

}  // namespace gradwalk::trace
