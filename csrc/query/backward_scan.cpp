#include "backward_scan.h"

namespace gradwalk::trace {

BackwardScan::BackwardScan(const Tape& tape, const Sites& sites, const std::vector<Id>& outputs,
                           const NumberLinks* links)
    : paths(tape, sites), gradients(tape), uses(tape, sites), tape_(tape), sites_(sites) {
  for (const Id output : outputs) {
    paths.add_output(output);
    gradients.add_output(output);
  }
  std::optional<NumberLinker> linker;
  if (links) linker.emplace(tape, sites, *links);
  for (Id op = tape.ops.size(); op-- > 0;) {
    if (linker) linker->visit(op, paths);
    visit(op);
  }
}

/// Follows all the links into the values of one op. It is flattened, since it runs for every op,
/// and each search does little for one link.
[[gnu::flatten]] void BackwardScan::visit(Id number) {
  // Following every read to every value would be quadratic for an op such as unbind. But whether a
  // link is cut depends on only two bits of its value, so the best of each kind stands for all.
  Id best[4] = {kNoId, kNoId, kNoId, kNoId};
  bool feeds_outputs = false;
  for (Id to = tape_.ops[number].first_value, end = tape_.end_value(number); to < end; ++to) {
    const Value& value = tape_.values[to];
    if (value.continues) follow(value.previous, to, number, false, is_cut_in_place(tape_, to));
    feeds_outputs |= paths[to].exists();
    Id& kept = best[value.grad * 2 + value.discrete];
    if (kept == kNoId || is_more_telling(to, kept)) kept = to;
  }
  for (const Read& read : tape_.reads_of(number)) {
    for (const Id to : best) {
      if (to == kNoId) continue;
      if (read.role() == ReadRole::Structure) {
        gradients.follow_edge(read.value(), to);
      } else {
        follow(read.value(), to, number, true, is_cut(tape_, read.value(), read.role(), to));
      }
    }
  }
  if (feeds_outputs) note_feeder(number);
}

/// Returns whether `value` should stand for its op's results rather than `other`. The better path
/// to the outputs wins; if neither has one, a gradient, then an escape, then the later result.
bool BackwardScan::is_more_telling(Id value, Id other) const {
  const auto rank = [&](Id v) {
    // Adding one turns kNoId into the least.
    return std::tuple(gradients[v].fed, uses[v].escape != kNoId, uses[v].last_result + 1);
  };
  return paths[value].beats(paths[other]) || (!paths[other].exists() && rank(value) > rank(other));
}

/// Passes one link to each search, unless it is only a framework's handling of a weight.
void BackwardScan::follow(Id from, Id to, Id op, bool is_read, bool is_cut) {
  // To copy, shard or broadcast a weight is no use of it.
  const Op& made = tape_.ops[op];
  const bool goes_nowhere = !paths[to].exists() && !tape_.maker(from).computes();
  const bool is_plain = is_read && made.context == Context::Plain && !made.engine;
  if ((is_cut || goes_nowhere) && is_plain && tape_.values[from].grad &&
      sites_.is_frameworks(made.site))
    return;
  const TapeLink link{
      from, to, op, tape_.ops[op], is_read, is_cut, !is_cut && tape_.values[from].grad};
  paths.follow(link);
  gradients.follow(link);
  uses.follow(link, paths[to].exists());
}

/// Updates `feeders` with an op that feeds the outputs.
void BackwardScan::note_feeder(Id number) {
  const Op& op = tape_.ops[number];
  feeders.has_untraced_source |= op.kind == OpKind::Untraced;
  feeders.has_source_on_other_thread |= op.kind == OpKind::OtherThread;
  if (op.kind == OpKind::Blank && op.context != Context::Function && !op.engine &&
      sites_[op.site].inner == kNoId) {
    // Nobody computes with empty memory, so some kernel has filled it without an op.
    const Id next = paths[op.first_value].next;
    feeders.has_unwritten_memory |=
        next == kNoId || (tape_.maker(next).kind == OpKind::Compute &&
                          tape_.values[next].previous != op.first_value);
  }
  if (op.engine) feeders.first_engine_op = number;
  if (op.takes_number && !op.engine && feeders.last_number_entry == kNoId)
    feeders.last_number_entry = number;
}

}  // namespace gradwalk::trace
