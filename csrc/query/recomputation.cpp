/// The part of TraceQuery that compares each checkpoint's second run with its first.
#include "trace_query.h"

namespace gradwalk::trace {
namespace {

/// Returns whether an op takes part in the comparison. What torch's checkpoint itself does is left
/// out, since it differs between the runs.
bool is_compared(const Op& op) {
  return (op.kind == OpKind::Compute || op.kind == OpKind::Rearrange) && !op.grad_off &&
         op.context != Context::Function;
}

}  // namespace

std::vector<TraceQuery::Parting> TraceQuery::partings() const {
  constexpr size_t kMostCandidates = 64;
  const Recorder::Lock held = recorder_->lock();
  const auto are_alike = [&](Id a, Id b) {
    const Op &first = tape_.ops[a], &second = tape_.ops[b];
    const Site here = sites()[first.site], there = sites()[second.site];
    // If only torch's own code runs inside, the nearest line is that of the call, or of backward().
    const bool is_torchs = here.inner != kNoId && here.inner == there.inner && here.module != kNoId;
    return first.name == second.name && here.module == there.module &&
           (here.near == there.near || is_torchs);
  };
  const auto next_compared = [&](Id op) {
    while (op < recorded_ops_ && !is_compared(tape_.ops[op])) ++op;
    return op;
  };

  std::vector<Parting> found;
  for (size_t i = 0; i < tape_.runs.size(); ++i) {
    const NodeRun& run = tape_.runs[i];
    if (tape_.passes[run.pass].creates_graph) continue;
    std::vector<Id> again;
    const Id end = i + 1 < tape_.runs.size() ? tape_.runs[i + 1].op : recorded_ops_;
    for (Id op = run.op; op < end && (tape_.ops[op].engine || !tape_.ops[op].ran_in_torch());
         ++op) {
      if (is_compared(tape_.ops[op])) again.push_back(op);
    }
    const Id node = again.empty() ? kNoId : op_number_of({run.thread, run.sequence}, 0);
    if (node == kNoId) continue;

    // The first run comes right after the op of a reentrant checkpoint's node. Any other node was
    // made inside the first run, so the search for its start goes backwards from there.
    const bool follows = tape_.ops[node].kind == OpKind::Call &&
                         tape_.ops[next_compared(node) % recorded_ops_].call == node;
    std::vector<Id> best;
    size_t candidates = 0;
    for (Id start = follows ? next_compared(node) : node;
         start != kNoId && candidates < kMostCandidates && best.size() <= again.size(); --start) {
      if (!is_compared(tape_.ops[start]) || !are_alike(start, again[0])) continue;
      std::vector<Id> first{start};  // those that are alike, and the one after them
      while (first.size() <= again.size() && first.back() < recorded_ops_ &&
             are_alike(first.back(), again[first.size() - 1]))
        first.push_back(next_compared(first.back() + 1));
      if (first.size() > best.size()) best = std::move(first);
      candidates += follows ? kMostCandidates : 1;
    }

    for (size_t k = 0; k < std::min(best.size(), again.size()) && best[k] < recorded_ops_; ++k) {
      const bool is_same_op = k + 1 < best.size();
      if (is_same_op && !(recorder_->results_differ(best[k], again[k]) &&
                          scan().paths[tape_.ops[best[k]].first_value].exists()))
        continue;
      found.emplace_back(describe(best[k]), describe(again[k]), is_same_op);
      break;
    }
  }
  return found;
}

}  // namespace gradwalk::trace
