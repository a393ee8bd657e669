/// All that a trace can say about one input, as numbers for the Python layer to put into words.
#pragma once

#include <optional>

#include "flow.h"

namespace gradwalk::trace {

/// Ops by number, unless said otherwise.
struct Lead {
  using Maybe = std::optional<Id>;

  bool seen = false;  ///< the trace met this tensor
  bool lost = false;  ///< ... or may have, but can no longer tell
  bool fed = false;   ///< `.backward()` brings it a tensor
  bool hidden = false;
  bool uncut = false;  ///< its values reach the outputs with no cut on the way
  Maybe cut;           ///< the *value* before the first cut on its best way
  Maybe rival_cut;     ///< the *value* after the first cut on an equally good way
  Maybe first_use;
  Maybe made;
  Maybe lost_grad;
  Maybe early_use;  ///< read it before it required grad
  Maybe enabled;    ///< ... and switched that on; none if it happened unseen
  Maybe swap;
  Maybe stale_use;   ///< used the other tensor, though this one had been swapped in
  Maybe source_use;  ///< used what this one was cut from or joined out of
  Maybe changed;     ///< changed it in place after the outputs had used it
  Maybe end;
  Maybe escape;
};

Lead lead_for(const Tape& tape, const Sites& sites, Flow& flow, Id value, bool is_leaf);

}  // namespace gradwalk::trace
