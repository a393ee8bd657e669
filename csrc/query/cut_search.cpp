#include "cut_search.h"

namespace gradwalk::trace {

void CutSearch::follow(const TapeLink& link) {
  Path path = paths_[link.to];
  if (!path.exists()) return;
  path.next = link.to;
  path.guesses += link.op.kind == OpKind::Call;  // a Function need not use every argument
  path.guesses += is_weight_update(link);
  if (link.is_cut) {
    ++path.cuts;
    path.before_cut = link.from;
    path.after_cut = link.to;
    path.other_cut = kNoId;
  }
  keep_better(paths_[link.from], path);
}

void CutSearch::link_number(Id number, Id entry, uint32_t guesses) {
  Path path = paths_[entry];
  path.next = entry;
  path.guesses += guesses;
  if (path.beats(paths_[number])) paths_[number] = path;
}

/// Returns whether the link writes a constant into a trainable tensor, as an optimizer does. Such a
/// path belongs to an earlier training step, so any other is preferred.
bool CutSearch::is_weight_update(const TapeLink& link) const {
  return link.is_read && !tape_.values[link.from].grad && tape_.values[link.to].grad &&
         (link.op.grad_off || link.op.kind == OpKind::Refresh);
}

/// Keeps the better of two paths in `best`. If they are equally good but are cut on different
/// lines, it also notes the other's cut.
void CutSearch::keep_better(Path& best, Path path) const {
  if (path.beats(best)) std::swap(best, path);
  const bool is_as_good = path.cuts == best.cuts && path.guesses == best.guesses;
  if (!best.cuts || !is_as_good || best.other_cut != kNoId) return;
  const Id here = tape_.maker(best.after_cut).site, there = tape_.maker(path.after_cut).site;
  const bool apart = here != there && !sites_.on_one_line(here, there);
  best.other_cut = apart ? path.after_cut : path.other_cut;
}

}  // namespace gradwalk::trace
