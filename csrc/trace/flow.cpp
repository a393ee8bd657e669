#include "flow.h"

#include <c10/util/SmallVector.h>

#include <tuple>

namespace gradwalk::trace {

bool Flow::Way::beats(const Way& other) const {
  return std::tie(cuts, doubts, first_cut, next) <
         std::tie(other.cuts, other.doubts, other.first_cut, other.next);
}

Flow::Flow(const Tape& tape, const Sites& sites, const std::vector<Id>& outputs, const Links* links)
    : tape_(tape), sites_(sites), fates_(tape.values.size()), next_number_(tape.numbers.size()) {
  for (const Id output : outputs) {
    Fate& fate = fates_.at(output);
    fate.way.cuts = 0;
    fate.linked = fate.fed = tape.values[output].grad;
  }
  for (Id op = tape.ops.size(); op-- > 0;) {
    if (links) link(op, *links);
    visit(op);
  }
}

/// Where the gradient was lost or, for a value that had none to lose, where it would have been.
bool Flow::is_cut(Id from, Role role, Id to) const {
  const Value &in = tape_.values[from], &out = tape_.values[to];
  const Op& op = tape_.ops[out.op];
  if (role == Role::Captured) return in.grad;
  if (op.kind == OpKind::Store || op.kind == OpKind::Refresh)
    return in.grad && (role == Role::Foreign || !out.grad);
  if (op.context == Context::Function && op.kind != OpKind::Result) return false;
  if (role == Role::Foreign) return true;
  if (op.kind == OpKind::Detach || op.kind == OpKind::Escape || op.kind == OpKind::Collective)
    return true;
  if (in.grad) return !out.grad || op.grad_off || op.context == Context::DeadCheckpoint;
  return !in.discrete && (out.discrete || (op.grad_off && !tape_.ops[in.op].grad_off));
}

/// A constant is written into a trainable tensor, as by an optimizer: the way of an earlier step.
bool Flow::is_update(Id from, Id to) const {
  const Op& op = tape_.maker(to);
  return !tape_.values[from].grad && tape_.values[to].grad &&
         (op.grad_off || op.kind == OpKind::Refresh);
}

bool Flow::is_cut_in_place(Id to) const {
  const Value& out = tape_.values[to];
  const OpKind kind = tape_.ops[out.op].kind;
  return kind == OpKind::Enable || (tape_.values[out.previous].grad && !out.grad);
}

void Flow::offer(Way& best, Way way) const {
  if (way.beats(best)) std::swap(best, way);
  if (!best.cuts || way.cuts != best.cuts || way.doubts != best.doubts || best.rival_cut != kNoId)
    return;
  const Id here = tape_.maker(best.first_cut).site, there = tape_.maker(way.first_cut).site;
  const bool apart = here != there && !sites_.on_one_line(here, there);
  best.rival_cut = apart ? way.first_cut : way.rival_cut;
}

/// Hands the fate of `to` back to `from`. `by_use` is false where both are the same tensor.
void Flow::pass(Id from, Id to, bool cut, bool by_use) {
  Fate& fate = fates_[from];
  const Fate& later = fates_[to];
  const Id number = tape_.values[to].op;
  const Op& op = tape_.ops[number];

  if (later.way.exists()) {
    Way way = later.way;
    way.next = to;
    way.doubts += op.kind == OpKind::Call;  // a Function need not use every argument
    way.doubts += by_use && is_update(from, to);
    if (cut) {
      ++way.cuts;
      way.first_cut = to;
      way.cut_from = from;
      way.rival_cut = kNoId;
    }
    offer(fate.way, way);
    const bool is_use = by_use && op.kind != OpKind::Store;
    if (op.kind != OpKind::Swap)
      fate.first_use = std::min(fate.first_use, is_use ? number : later.first_use);
  }
  fate.escape =
      std::min(fate.escape, op.kind == OpKind::Escape && !op.engine ? number : later.escape);

  const bool carries = !cut && tape_.values[from].grad;
  if (carries) {
    // The engine runs every Function that the graph leads to, with zeros if nothing else arrives.
    const bool fed = op.kind == OpKind::Result ? later.linked : later.fed;
    fate.linked |= later.linked;
    fate.fed |= fed;
    fate.hidden |= fed && (later.hidden || op.context == Context::Checkpoint);
  }

  // A result counts as abandoned unless its own line only logged it, as in `h.mean().item()`.
  const bool computes =
      op.kind == OpKind::Compute || op.kind == OpKind::Rearrange || op.kind == OpKind::Call;
  const bool in_module = sites_[op.site].module != kNoId;
  const bool logs =
      op.kind == OpKind::Escape || op.kind == OpKind::Detach || (later.read && !later.kept);
  if (by_use || computes) {
    fate.read = true;
    fate.kept |= !logs || !sites_.on_one_line(op.site, tape_.maker(from).site);
  } else {
    fate.read |= later.read;
    fate.kept |= later.kept;
  }
  Id end = carries || !by_use ? later.end : kNoId;
  if (end == kNoId && computes && !op.engine && !logs &&
      (carries ? !op.grad_off : by_use && in_module))
    end = number;
  if (computes && by_use && !op.engine && (in_module || tape_.reads_of(number).size() > 1)) {
    fate.last_use = fate.last_use == kNoId ? number : fate.last_use;
  }
  if (end != kNoId && (fate.end == kNoId || end > fate.end)) fate.end = end;
}

void Flow::visit(Id number) {
  const Op& op = tape_.ops[number];
  const auto reads = tape_.reads_of(number);
  // Whether a read is cut depends on two bits of the output, so four outputs can stand for all.
  Id best[4] = {kNoId, kNoId, kNoId, kNoId};
  bool feeds = false;
  for (Id to = op.first_value; to < tape_.end_value(number); ++to) {
    const Value& value = tape_.values[to];
    if (value.continues) pass(value.previous, to, is_cut_in_place(to), false);
    feeds |= fates_[to].way.exists();
    Id& rival = best[value.grad * 2 + value.discrete];
    const auto standing = [&](Id v) {
      return std::tuple(fates_[v].fed, fates_[v].escape != kNoId, fates_[v].end + 1);
    };
    if (rival == kNoId || fates_[to].way.beats(fates_[rival].way) ||
        (!fates_[rival].way.exists() && standing(to) > standing(rival))) {
      rival = to;
    }
  }
  for (const Read& read : reads) {
    for (const Id to : best) {
      if (to == kNoId) continue;
      if (read.kind() == Role::Structure) {
        fates_[read.value].linked |= fates_[to].linked;
      } else {
        pass(read.value, to, is_cut(read.value, read.kind(), to), true);
      }
    }
  }
  if (!feeds) return;
  has_unseen_source_ |= op.kind == OpKind::Unseen;
  has_source_abroad_ |= op.kind == OpKind::Abroad;
  if (op.kind == OpKind::Blank && op.context != Context::Function && !op.engine &&
      sites_[op.site].inner == kNoId) {
    // Nobody computes with empty memory: some kernel has filled it, without an op.
    const Id next = fates_[op.first_value].way.next;
    has_unseen_kernel_ |= next == kNoId || (tape_.maker(next).kind == OpKind::Compute &&
                                            tape_.values[next].previous != op.first_value);
  }
  if (op.engine) first_engine_op_ = number;
  if (op.takes_number && !op.engine && last_entry_ == kNoId) last_entry_ = number;
}

/// Joins a number that left torch to a later op that took it in: because the source code says so,
/// because one call did both, or, least surely, because it is the same number.
void Flow::link(Id number, const Links& links) {
  const Op& op = tape_.ops[number];
  const size_t end = next_number_;
  while (next_number_ > 0 && tape_.numbers[next_number_ - 1].op >= number) --next_number_;
  const c10::ArrayRef<Number> numbers(tape_.numbers.data() + next_number_, end - next_number_);
  const Id frame = sites_[op.site].near;
  if (op.engine || op.context == Context::Function) return;
  if (op.kind <= OpKind::Collective && std::exchange(call_frame_, frame) != frame)
    entry_in_call_ = kNoId;

  if (op.kind == OpKind::Escape) {
    Way& way = fates_[op.first_value].way;
    const auto offer = [&](Id entry, uint32_t doubts) {
      Way linked = fates_[entry].way;
      linked.next = entry;
      linked.doubts += doubts;
      if (linked.beats(way)) way = linked;
    };
    if (entry_in_call_ != kNoId) return offer(entry_in_call_, 0);
    const auto named = entry_by_frame_.find(frame);
    if (named != entry_by_frame_.end()) offer(named->second, 1);
    for (const Number& left : numbers) {
      const auto equal = entry_by_number_.find(left.value);
      if (equal == entry_by_number_.end()) continue;
      offer(equal->second, 2);
      if (named != entry_by_frame_.end()) entry_by_number_.erase(equal);  // it is accounted for
    }
    return;
  }

  if (op.kind > OpKind::Collective && op.kind != OpKind::Call) return;
  for (Id to = op.first_value; to < tape_.end_value(number); ++to) {
    if (!fates_[to].way.exists()) continue;
    // The earliest entry wins: the source code cannot tell the number from tensors made of it, and
    // entering at one of those would skip the cuts between.
    if (const auto found = links.find(frame); found != links.end()) {
      for (const Id escape : found->second) entry_by_frame_[escape] = to;
    }
    if (op.takes_number && frame != kNoId && sites_[op.site].inner == kNoId) entry_in_call_ = to;
    for (const Number& entered : numbers) entry_by_number_[entered.value] = to;
  }
}

Id Flow::lost_grad_at(Id wanted) {
  while (lost_.size() <= wanted) {
    const Id first = lost_.size(), number = tape_.values[first].op;
    const auto loss_from = [&](Id from) { return tape_.values[from].grad ? number : lost_[from]; };
    // kNoId wraps to the least.
    const auto later = [](Id a, Id b) { return a + 1 > b + 1 ? a : b; };
    Id by_reads = kNoId;
    for (const Read& read : tape_.reads_of(number))
      by_reads = later(by_reads, loss_from(read.value));
    for (Id to = first; to < tape_.end_value(number); ++to) {
      const Value& value = tape_.values[to];
      const Id own = value.previous == kNoId ? kNoId : loss_from(value.previous);
      lost_.push_back(value.grad ? kNoId : own != kNoId ? own : by_reads);
    }
  }
  return lost_[wanted];
}

}  // namespace gradwalk::trace
