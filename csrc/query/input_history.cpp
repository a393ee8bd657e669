#include "input_history.h"

#include <algorithm>

namespace gradwalk::trace {

InputHistory HistoryReader::read(Id value, bool is_leaf) {
  InputHistory history;
  if (value == kNoId) return history;
  history.was_seen = true;
  const Id content = content_of(value);
  history.made = tape_.values[content].op;
  if (!tape_.values[value].grad) history.lost_grad = maybe(grad_losses_.lost_at(value));

  // A leaf gets the gradients of all that it has ever held; any other tensor, only of the last.
  std::vector<Id> values{value};  // newest first
  while (tape_.values[values.back()].previous != kNoId && (is_leaf || values.back() != content))
    values.push_back(tape_.values[values.back()].previous);

  const Path best = find_paths(values, history);
  find_uses(values, history);
  find_swaps(values, best, history);
  if (history.has_uncut_path && !history.gets_values)
    history.zeroed_by = maybe(first_zeroing_op(best));
  if (!is_leaf || !history.last_result) history.source_use = maybe(use_of_source(value));
  const Id older = tape_.values[content].previous;
  if (!is_leaf && older != kNoId && scan_.gradients[older].fed)
    history.changed_after_use = history.made;
  return history;
}

/// Returns the value at which the tensor last got new content. It goes back past swaps and changes
/// of requires_grad.
Id HistoryReader::content_of(Id value) const {
  for (;; value = tape_.values[value].previous) {
    const OpKind kind = tape_.maker(value).kind;
    if (kind != OpKind::Swap && kind != OpKind::Enable && kind != OpKind::Freeze) return value;
  }
}

/// Returns the best path of the values that required grad. The best path of those that did not is
/// noted as `history.early_use`.
Path HistoryReader::find_paths(const std::vector<Id>& values, InputHistory& history) const {
  Path best, early;
  Id enabled = kNoId;  // the op that switched requires_grad on next after the value in hand
  for (size_t i = 0; i < values.size(); ++i) {
    const Path& path = scan_.paths[values[i]];
    // A path that only leads on to the tensor's own next value has been counted already.
    const bool is_own = path.exists() && (i == 0 || path.next != values[i - 1]);
    if (tape_.values[values[i]].grad) {
      if (is_own && path.beats(best)) best = path;
    } else if (is_own && path.next != kNoId && enabled != kNoId && path.beats(early)) {
      const Id use = tape_.values[path.next].op;
      if (use > enabled) {
        // It was read later, through its memory and not through the tensor, as deepcopy does.
        if (path.cuts && path.beats(best)) best = path;
      } else if (!only_initialises(path)) {
        early = path;
        history.early_use = {use, enabled, maybe(path.before_cut)};
      }
    }
    if (tape_.maker(values[i]).kind == OpKind::Enable) enabled = tape_.values[values[i]].op;
  }
  history.has_uncut_path = best.cuts == 0;
  history.first_step = maybe(best.next);
  history.before_cut = maybe(best.before_cut);
  history.other_cut = maybe(best.other_cut);
  if (best.after_cut != kNoId) history.cut = tape_.values[best.after_cut].op;
  return best;
}

/// Returns whether the path only copies values into a weight. Such values set the computation up,
/// and are not used by it.
bool HistoryReader::only_initialises(const Path& path) const {
  if (path.cuts == 0) return false;
  const Op& cut = tape_.maker(path.after_cut);
  if (cut.kind != OpKind::Detach && !cut.grad_off) return false;
  const Id next_cut = scan_.paths[path.after_cut].after_cut;
  const bool makes_leaf = next_cut != kNoId && tape_.maker(next_cut).kind == OpKind::Enable &&
                          scan_.paths[next_cut].next != kNoId;
  return makes_leaf || path.guesses > 0;  // see CutSearch::is_weight_update
}

/// Fills in the input's uses and the gradients that it gets, over all of its values.
void HistoryReader::find_uses(const std::vector<Id>& values, InputHistory& history) const {
  Id first_use = kNoId, escape = kNoId, last = kNoId;
  for (const Id value : values) {
    const Uses& uses = scan_.uses[value];
    first_use = std::min(first_use, uses.first_use);
    escape = std::min(escape, uses.escape);
    if (!tape_.values[value].grad) continue;
    history.gets_gradient |= scan_.gradients[value].fed;
    history.gets_values |= scan_.gradients[value].live;
    history.through_checkpoint |= scan_.gradients[value].through_checkpoint;
    if (last == kNoId) last = uses.last_result != kNoId ? uses.last_result : uses.last_use;
  }
  history.first_use = maybe(first_use);
  history.escape = maybe(escape);
  history.last_result = maybe(last);
}

/// Fills in the last swaps of the input out of and into a module. It leaves out the swaps that undo
/// another, and those whose other tensor never fed the outputs.
void HistoryReader::find_swaps(const std::vector<Id>& values, const Path& best,
                               InputHistory& history) const {
  for (const Id value : values) {
    if (tape_.maker(value).kind != OpKind::Swap) continue;
    const Id op = tape_.values[value].op;
    const Swap& swap = tape_.swap_at(op);
    const bool went_out = value == tape_.ops[op].first_value;
    const Id other_use = scan_.uses[went_out ? value + 1 : value - 1].first_use;
    auto& facts = went_out ? history.swapped_out : history.swapped_in;
    if (facts || swap.restores || other_use == kNoId) continue;
    facts = {op, other_use, sites_[tape_.ops[other_use].site].module != kNoId,
             best.next != kNoId && sites_[tape_.maker(best.next).site].module == swap.module,
             scan_.uses[value].last_result != kNoId};
  }
}

/// Goes back through slices, views, casts, joins and detaches to a tensor that the outputs use.
/// Returns the op that first uses it (or else the one that made it), or kNoId if there is no such
/// tensor.
Id HistoryReader::use_of_source(Id value) const {
  constexpr size_t kFurthest = 256;
  std::vector<Id> queue{value};
  for (size_t i = 0; i < std::min(queue.size(), kFurthest); ++i) {
    const Id number = tape_.values[content_of(queue[i])].op;
    const OpKind kind = tape_.ops[number].kind;
    if (kind != OpKind::Rearrange && kind != OpKind::Detach) continue;
    for (const Read& read : tape_.reads_of(number)) {
      const Id source = read.value(), first_use = scan_.uses[source].first_use;
      // If the outputs use a sibling from the same unbind, this piece was simply left out.
      if (tape_.values[source].discrete || first_use == number) continue;
      if (scan_.paths[source].cuts == 0)
        return first_use != kNoId ? first_use : tape_.values[source].op;
      queue.push_back(source);
    }
  }
  return kNoId;
}

/// Returns the first op on the path that is marked as having a zero derivative, or kNoId.
Id HistoryReader::first_zeroing_op(const Path& path) const {
  for (Id value = path.next; value != kNoId; value = scan_.paths[value].next) {
    if (tape_.maker(value).zeroes) return tape_.values[value].op;
  }
  return kNoId;
}

}  // namespace gradwalk::trace
