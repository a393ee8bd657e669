#include "use_search.h"

#include <algorithm>

namespace gradwalk::trace {

void UseSearch::find_first_use(const TapeLink& step) {
  if (step.op.kind == OpKind::Swap) return;
  const bool is_use = step.is_read && step.op.kind != OpKind::Store;
  Id& first = uses_[step.from].first_use;
  first = std::min(first, is_use ? step.op_number : uses_[step.to].first_use);
}

void UseSearch::find_escape(const TapeLink& step) {
  const bool escapes = step.op.kind == OpKind::Escape && !step.op.engine;
  Id& first = uses_[step.from].escape;
  first = std::min(first, escapes ? step.op_number : uses_[step.to].escape);
}

/// An op whose own line only logs its result, as in `h.mean().item()`, has abandoned nothing.
void UseSearch::find_last_result(const TapeLink& step) {
  Uses& uses = uses_[step.from];
  const Uses& later = uses_[step.to];
  const Op& op = step.op;
  const bool logs =
      op.kind == OpKind::Escape || op.kind == OpKind::Detach || (later.is_read && !later.is_kept);
  if (step.is_read || op.computes()) {
    uses.is_read = true;
    uses.is_kept |= !logs || !sites_.on_one_line(op.site, tape_.maker(step.from).site);
  } else {
    uses.is_read |= later.is_read;
    uses.is_kept |= later.is_kept;
  }

  Id result = step.carries_gradient || !step.is_read ? later.last_result : kNoId;
  if (op.computes() && !op.engine) {
    const bool read_by_module = step.is_read && sites_[op.site].module != kNoId;
    if (result == kNoId && !logs && (step.carries_gradient ? !op.grad_off : read_by_module))
      result = step.op_number;
    const bool joins = step.is_read && tape_.reads_of(step.op_number).size() > 1;
    if (uses.last_use == kNoId && (read_by_module || joins)) uses.last_use = step.op_number;
  }
  if (result != kNoId && (uses.last_result == kNoId || result > uses.last_result))
    uses.last_result = result;
}

}  // namespace gradwalk::trace
