#include "lead.h"

namespace gradwalk::trace {
namespace {

/// Whether an op only restates a tensor, as opposed to giving it new content.
bool is_mark(OpKind kind) {
  return kind == OpKind::Swap || kind == OpKind::Enable || kind == OpKind::Freeze;
}

Id before_marks(const Tape& tape, Id value) {
  while (is_mark(tape.maker(value).kind)) value = tape.values[value].previous;
  return value;
}

/// Goes back through slices, views, casts and joins to something that the outputs use.
Id use_of_source(const Tape& tape, const Flow& flow, Id value) {
  constexpr size_t kFurthest = 256;
  std::vector<Id> queue{value};
  for (size_t i = 0; i < std::min(queue.size(), kFurthest); ++i) {
    const Id number = tape.values[before_marks(tape, queue[i])].op;
    const Op& op = tape.ops[number];
    if (op.kind != OpKind::Rearrange && op.kind != OpKind::Detach) continue;
    for (const Read& read : tape.reads_of(number)) {
      const Flow::Fate& source = flow[read.value];
      if (tape.values[read.value].discrete) continue;
      // Where the outputs use a sibling from the same unbind, this piece was left out, not re-cut.
      if (source.first_use == number) continue;
      if (source.way.cuts == 0)
        return source.first_use != kNoId ? source.first_use : tape.values[read.value].op;
      queue.push_back(read.value);
    }
  }
  return kNoId;
}

/// Values that only went into a new leaf were never meant to carry a gradient.
bool only_initialises(const Tape& tape, const Flow::Way& way) {
  if (way.cuts == 0) return false;
  const Op& cut = tape.maker(way.first_cut);
  // A view, though, gets requires_grad along with its base, and still has no edge to it.
  if (cut.kind == OpKind::Enable)
    return way.cut_from != way.next || tape.maker(way.next).kind != OpKind::Rearrange;
  return cut.kind == OpKind::Detach || cut.grad_off;
}

void look_for_swap(const Tape& tape, const Sites& sites, const Flow& flow, Id value,
                   const Flow::Way& way, Lead& lead) {
  const Id number = tape.values[value].op;
  const Swap& swap = tape.swap_at(number);
  const bool went_out = value == tape.ops[number].first_value;
  const Id use = flow[went_out ? value + 1 : value - 1].first_use;
  if (swap.restores || use == kNoId) return;
  if (!went_out) {
    if (flow[value].end != kNoId || way.exists() || sites[tape.ops[use].site].module == kNoId)
      return;
    lead.stale_use = use;
  } else if (way.exists()) {
    // It matters only if the other tensor was made from this one across a cut.
    const bool ran_in_module = sites[tape.maker(way.next).site].module == swap.module;
    if (way.cuts == 0 || tape.values[way.first_cut].op > number || ran_in_module) return;
  }
  lead.swap = number;
}

}  // namespace

Lead lead_for(const Tape& tape, const Sites& sites, Flow& flow, Id value, bool is_leaf) {
  Lead lead;
  if (value == kNoId) return lead;
  lead.seen = true;
  const Id content = before_marks(tape, value);
  lead.made = tape.values[content].op;
  if (!tape.values[value].grad) lead.lost_grad = maybe(flow.lost_grad_at(value));

  // A leaf gets the gradients of all that it has ever held; any other tensor, only of the last.
  std::vector<Id> history{value};
  while (tape.values[history.back()].previous != kNoId && (is_leaf || history.back() != content)) {
    history.push_back(tape.values[history.back()].previous);
  }

  Flow::Way best, early;
  Id enabled = kNoId, end = kNoId, escape = kNoId, first_use = kNoId;
  for (size_t i = 0; i < history.size(); ++i) {
    const Flow::Fate& fate = flow[history[i]];
    const bool is_own_way = fate.way.exists() && (i == 0 || fate.way.next != history[i - 1]);
    first_use = std::min(first_use, fate.first_use);
    escape = std::min(escape, fate.escape);
    if (tape.values[history[i]].grad) {
      lead.fed |= fate.fed;
      lead.hidden |= fate.hidden;
      if (is_own_way && fate.way.beats(best)) best = fate.way;
      if (end == kNoId) end = fate.end != kNoId ? fate.end : fate.last_use;
    } else if (is_own_way && fate.way.next != kNoId && enabled != kNoId && fate.way.beats(early)) {
      if (tape.values[fate.way.next].op > enabled) {
        // Read later, through its memory and not through the tensor, as deepcopy does.
        if (fate.way.cuts && fate.way.beats(best)) best = fate.way;
        continue;
      }
      if (only_initialises(tape, fate.way)) continue;
      early = fate.way;
      lead.enabled = enabled;
    }
    if (tape.maker(history[i]).kind == OpKind::Enable) enabled = tape.values[history[i]].op;
  }
  if (early.exists() && (early.cuts == 0 || !best.exists()))
    lead.early_use = tape.values[early.next].op;
  lead.uncut = best.cuts == 0;
  lead.cut = maybe(best.cut_from);
  lead.rival_cut = maybe(best.rival_cut);
  lead.first_use = maybe(first_use);
  lead.end = maybe(end);
  lead.escape = maybe(escape);

  for (const Id held : history) {
    if (!lead.swap && tape.maker(held).kind == OpKind::Swap)
      look_for_swap(tape, sites, flow, held, best, lead);
  }
  if (!is_leaf || end == kNoId) lead.source_use = maybe(use_of_source(tape, flow, value));
  if (const Id older = tape.values[content].previous;
      !is_leaf && older != kNoId && flow[older].fed) {
    lead.changed = lead.made;
  }
  return lead;
}

}  // namespace gradwalk::trace
