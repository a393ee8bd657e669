/// The parts of TraceQuery that look for single ops.
#include "trace_query.h"

namespace gradwalk::trace {

std::vector<OpInfo> TraceQuery::ops_named(const std::vector<std::string>& names) const {
  const Recorder::Lock held = recorder_->lock();
  ska::flat_hash_set<Id> wanted, sites;
  for (Id name = 0; name < tape_.names.size(); ++name) {
    if (std::find(names.begin(), names.end(), tape_.names[name]) != names.end())
      wanted.insert(name);
  }
  std::vector<OpInfo> found;
  for (Id number = wanted.empty() ? 0 : tape_.ops.size(); number-- > 0;) {
    const Op& op = tape_.ops[number];
    if (wanted.count(op.name) && op.ran_in_torch() && !op.engine &&
        tape_.values[op.first_value].grad && scan().paths[op.first_value].cuts == 0 &&
        sites.insert(op.site).second)
      found.push_back(describe(number));
  }
  return found;
}

/// Returns the op that gave a value its content. It goes back past swaps, aliases and changes of
/// requires_grad.
OpInfo TraceQuery::origin_of_value(Id value) const {
  while (true) {
    const Value& made = tape_.values[value];
    const OpKind kind = tape_.ops[made.op].kind;
    const auto reads = tape_.reads_of(made.op);
    if (kind == OpKind::Enable || kind == OpKind::Freeze || kind == OpKind::Swap) {
      value = made.previous;
    } else if (kind == OpKind::Alias && !reads.empty()) {
      value = reads[0].value();
    } else {
      return describe(made.op);
    }
  }
}

std::vector<OpInfo> TraceQuery::sources(Id op) const {
  const Recorder::Lock held = recorder_->lock();
  std::vector<OpInfo> found;
  const Value& made = tape_.values[tape_.ops[describe(op).number].first_value];
  if (made.continues) found.push_back(origin_of_value(made.previous));
  for (const Read& read : tape_.reads_of(op)) found.push_back(origin_of_value(read.value()));
  return found;
}

std::vector<OpInfo> TraceQuery::readers(Id op) const {
  const Recorder::Lock held = recorder_->lock();
  std::vector<OpInfo> found;
  for (Id number = describe(op).number + 1; number < recorded_ops_; ++number) {
    const auto reads = tape_.reads_of(number);
    const auto is_own = [&](const Read& read) { return tape_.values[read.value()].op == op; };
    if (std::any_of(reads.begin(), reads.end(), is_own) &&
        scan().paths[tape_.ops[number].first_value].exists())
      found.push_back(describe(number));
  }
  return found;
}

std::optional<TraceQuery::Failure> TraceQuery::failed_op() const {
  const Recorder::Lock held = recorder_->lock();
  const std::optional<FailedOp>& failed = recorder_->failed_op();
  if (!failed) return std::nullopt;
  std::vector<OpInfo> sources;
  for (const Id value : failed->reads) {
    if (value < recorded_values_) sources.push_back(origin_of_value(value));
  }
  return Failure{tape_.names[failed->op.name], maybe(failed->op.site), sources};
}

std::optional<OpInfo> TraceQuery::last_differentiated() const {
  const Recorder::Lock held = recorder_->lock();
  if (tape_.runs.empty()) return std::nullopt;
  const NodeRun& run = tape_.runs.back();
  const Id op = op_number_of({run.thread, run.sequence}, 0);
  return op == kNoId ? std::nullopt : std::optional(describe(op));
}

std::optional<Id> TraceQuery::site_of_freeing_pass(Id value) const {
  const Recorder::Lock held = recorder_->lock();
  const Id maker = tape_.values[checked_value(value)].op;
  for (size_t i = tape_.writes.size(); i-- > 0 && tape_.writes[i].op > maker;) {
    if (tape_.writes[i].is_weight) return std::nullopt;
  }
  for (size_t i = tape_.runs.size(); i-- > 0 && tape_.runs[i].op > maker;) {
    const NodeRun& run = tape_.runs[i];
    const Pass& pass = tape_.passes[run.pass];
    if (!pass.keeps_graph && op_number_of({run.thread, run.sequence}, 0) == maker &&
        pass.op < (outputs_.empty() ? 0 : tape_.values[outputs_.back()].op))
      return maybe(pass.site);
  }
  return std::nullopt;
}

std::vector<Id> TraceQuery::cuts() const {
  const Recorder::Lock held = recorder_->lock();
  std::vector<bool> trains(tape_.values.size());
  for (const Input& input : inputs_) {
    for (Id value = input.value; value != kNoId; value = tape_.values[value].previous)
      trains[value] = tape_.values[value].grad;
  }
  std::vector<Id> found;
  ska::flat_hash_set<Id> known;
  for (Id to = 0; to < tape_.values.size(); ++to) {
    const Value& value = tape_.values[to];
    const Op& op = tape_.ops[value.op];
    // What is written with grad mode off is state, as a moving average of the weights is.
    const bool is_state = op.grad_off && value.previous != kNoId;
    const auto take = [&](Id from, bool is_cut) {
      if (!trains[from]) return;
      if (!is_cut) trains[to] = trains[to] || value.grad;
      if (is_cut && !is_state && !op.engine && scan().paths[to].exists() &&
          !sites().is_frameworks(op.site) && known.insert(op.site).second)
        found.push_back(to);
    };
    if (value.continues) take(value.previous, is_cut_in_place(tape_, to));
    for (const Read& read : tape_.reads_of(value.op)) {
      if (read.role() != ReadRole::Structure)
        take(read.value(), is_cut(tape_, read.value(), read.role(), to));
    }
  }
  return found;
}

}  // namespace gradwalk::trace
