#include "use_search.h"

#include <algorithm>

namespace gradwalk::trace {

void UseSearch::find_first_use(const TapeLink& link) {
  if (link.op.kind == OpKind::Swap) return;
  const bool is_use = link.is_read && link.op.kind != OpKind::Store;
  Id& first = uses_[link.from].first_use;
  first = std::min(first, is_use ? link.op_number : uses_[link.to].first_use);
}

void UseSearch::find_escape(const TapeLink& link) {
  const bool escapes = link.op.kind == OpKind::Escape && !link.op.engine;
  Id& first = uses_[link.from].escape;
  first = std::min(first, escapes ? link.op_number : uses_[link.to].escape);
}

/// Updates the last result and the last use of `link.from`. An op whose own line only logs its
/// result, as in `h.mean().item()`, has abandoned nothing.
void UseSearch::find_last_result(const TapeLink& link) {
  Uses& uses = uses_[link.from];
  const Uses& later = uses_[link.to];
  const Op& op = link.op;
  const bool logs =
      op.kind == OpKind::Escape || op.kind == OpKind::Detach || (later.is_read && !later.is_kept);
  if (link.is_read || op.computes()) {
    uses.is_read = true;
    uses.is_kept |= !logs || !sites_.on_one_line(op.site, tape_.maker(link.from).site);
  } else {
    uses.is_read |= later.is_read;
    uses.is_kept |= later.is_kept;
  }

  Id result = link.carries_gradient || !link.is_read ? later.last_result : kNoId;
  if (op.computes() && !op.engine) {
    const bool read_by_module = link.is_read && sites_[op.site].module != kNoId;
    if (result == kNoId && !logs && (link.carries_gradient ? !op.grad_off : read_by_module))
      result = link.op_number;
    const bool joins = link.is_read && tape_.reads_of(link.op_number).size() > 1;
    if (uses.last_use == kNoId && (read_by_module || joins)) uses.last_use = link.op_number;
  }
  if (result != kNoId && (uses.last_result == kNoId || result > uses.last_result))
    uses.last_result = result;
}

}  // namespace gradwalk::trace
