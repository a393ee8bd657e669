#include "cut_search.h"

namespace gradwalk::trace {

void CutSearch::follow(const TapeLink& step) {
  Path path = paths_[step.to];
  if (!path.exists()) return;
  path.next = step.to;
  path.guesses += step.op.kind == OpKind::Call;  // a Function need not use every argument
  path.guesses += is_weight_update(step);
  if (step.is_cut) {
    ++path.cuts;
    path.before_cut = step.from;
    path.after_cut = step.to;
    path.other_cut = kNoId;
  }
  offer(paths_[step.from], path);
}

void CutSearch::link(Id number, Id entry, uint32_t guesses) {
  Path path = paths_[entry];
  path.next = entry;
  path.guesses += guesses;
  if (path.beats(paths_[number])) paths_[number] = path;
}

/// A constant is written into a trainable tensor, as by an optimizer. Such a path belongs to an
/// earlier training step, so any other is preferred.
bool CutSearch::is_weight_update(const TapeLink& step) const {
  return step.is_read && !tape_.values[step.from].grad && tape_.values[step.to].grad &&
         (step.op.grad_off || step.op.kind == OpKind::Refresh);
}

void CutSearch::offer(Path& best, Path path) const {
  if (path.beats(best)) std::swap(best, path);
  const bool is_as_good = path.cuts == best.cuts && path.guesses == best.guesses;
  if (!best.cuts || !is_as_good || best.other_cut != kNoId) return;
  const Id here = tape_.maker(best.after_cut).site, there = tape_.maker(path.after_cut).site;
  const bool apart = here != there && !sites_.on_one_line(here, there);
  best.other_cut = apart ? path.after_cut : path.other_cut;
}

}  // namespace gradwalk::trace
