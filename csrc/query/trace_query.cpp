#include "trace_query.h"

#include "../graph/arguments.h"
#include "../graph/node_type.h"
#include "tensor_lookup.h"

namespace gradwalk::trace {
namespace {

const TensorImpl* impl_or_null(py::handle object) {
  return internals::is_tensor(object) ? internals::unpack(object).unsafeGetTensorImpl() : nullptr;
}

}  // namespace

TraceQuery::TraceQuery(std::shared_ptr<const Recorder> recorder, const py::list& outputs,
                       const py::list& inputs)
    : recorder_(std::move(recorder)) {
  const edge_list roots = roots_of(outputs);
  const std::vector<Target> targets = targets_of(inputs, py::none());
  const Recorder::Lock held = recorder_->lock();
  tape_ = recorder_->tables().tape.continuation();
  recorded_ops_ = tape_.ops.size();
  TensorLookup lookup(recorder_->tables(), tape_, recorder_->is_recording());
  for (size_t i = 0; i < roots.size(); ++i)
    outputs_are_whole_ &= lookup.add_output(impl_or_null(outputs[i]), roots[i], outputs_);
  for (size_t i = 0; i < targets.size(); ++i) {
    const Edge& edge = targets[i].edge;
    const TensorImpl* tensor = impl_or_null(inputs[i]);
    inputs_.push_back({tensor ? lookup.value_of(tensor) : lookup.value_of(edge),
                       !edge.is_valid() || type_of(*edge.function).kind == Kind::Accumulator});
  }
  scan_.emplace(tape_, sites(), outputs_, nullptr);
}

void TraceQuery::follow_numbers(const NumberLinks& links) {
  const Recorder::Lock held = recorder_->lock();
  scan_.emplace(tape_, sites(), outputs_, &links);
}

std::vector<Id> TraceQuery::frames(bool of_escapes) const {
  const Recorder::Lock held = recorder_->lock();
  ska::flat_hash_set<Id> found;
  for (Id number = 0; number < tape_.ops.size(); ++number) {
    const Op& op = tape_.ops[number];
    const Id frame = sites()[op.site].near;
    if (frame != kNoId && !op.engine && (op.kind == OpKind::Escape) == of_escapes)
      found.insert(frame);
  }
  return {found.begin(), found.end()};
}

std::vector<InputHistory> TraceQuery::histories() const {
  const Recorder::Lock held = recorder_->lock();
  HistoryReader reader(tape_, sites(), *scan_);
  std::vector<InputHistory> histories;
  for (const Input& input : inputs_) histories.push_back(reader.read(input.value, input.is_leaf));
  return histories;
}

Id TraceQuery::checked_value(Id value) const {
  if (value >= tape_.values.size()) throw std::out_of_range("the trace has no such value");
  return value;
}

OpInfo TraceQuery::describe(Id number) const {
  if (number >= tape_.ops.size()) throw std::out_of_range("the trace has no such op");
  const Op& op = tape_.ops[number];
  OpInfo info{number,         tape_.names[op.name],
              op.kind,        op.context,
              maybe(op.site), maybe(op.call),
              op.grad_off,    op.inference,
              op.engine,      tape_.values[op.first_value].discrete};
  if (op.grad_off) info.grad_mode_off = grad_mode_off_before(number);
  return info;
}

std::optional<GradModeOffInfo> TraceQuery::grad_mode_off_before(Id number) const {
  const auto& offs = tape_.grad_mode_offs;
  const Id span = tape_.ops[number].span;
  size_t next = offs.partition_point([&](const GradModeOff& off) { return off.op <= number; });
  size_t last = next;
  while (last > 0 && offs[last - 1].span != span) --last;
  if (last-- == 0) return std::nullopt;
  while (next < offs.size() && offs[next].span != span) ++next;

  const bool lasted = std::any_of(outputs_.begin(), outputs_.end(), [&](Id output) {
    while (tape_.maker(output).kind == OpKind::Enable) output = tape_.values[output].previous;
    return tape_.maker(output).grad_off &&
           (next == offs.size() || tape_.values[output].op < offs[next].op);
  });
  return GradModeOffInfo{maybe(offs[last].site), offs[last].bare, lasted};
}

OpInfo TraceQuery::op(Id number) const {
  const Recorder::Lock held = recorder_->lock();
  return describe(number);
}

OpInfo TraceQuery::maker(Id value) const {
  const Recorder::Lock held = recorder_->lock();
  return describe(tape_.values[checked_value(value)].op);
}

std::vector<OpInfo> TraceQuery::path(Id value, size_t count) const {
  const Recorder::Lock held = recorder_->lock();
  std::vector<OpInfo> ops;
  for (checked_value(value); ops.size() < count && scan_->paths[value].next != kNoId;) {
    const Path& path = scan_->paths[value];
    ops.push_back(describe(tape_.values[path.next].op));
    ops.back().is_discrete = tape_.values[path.next].discrete;
    ops.back().is_cut = path.before_cut == value;
    value = path.next;
  }
  return ops;
}

std::optional<Id> TraceQuery::next_cut(Id value) const {
  const Recorder::Lock held = recorder_->lock();
  const CutSearch& paths = scan_->paths;
  if (paths[checked_value(value)].next == kNoId) return std::nullopt;
  const Id site = tape_.maker(paths[value].next).site;
  for (int skipped = 0; skipped < 64; ++skipped) {
    const Path& rest = paths[paths[value].next];
    if (rest.before_cut == kNoId) break;
    const Id other = tape_.maker(rest.after_cut).site;
    value = rest.before_cut;
    if (other != kNoId && !sites().on_one_line(site, other)) return value;
  }
  return std::nullopt;
}

std::optional<OpInfo> TraceQuery::op_of_node(const NodeInfo& node) const {
  const Recorder::Lock held = recorder_->lock();
  const TensorTables& tables = recorder_->tables();
  const Id op = tables.nodes.op_of(tables.tape, {node.thread_id, node.sequence_nr});
  return op < recorded_ops_ ? std::optional(describe(op)) : std::nullopt;
}

std::optional<Gap> TraceQuery::gap() const {
  if (recorder_->is_truncated()) return Gap::Truncated;
  if (recorder_->missed_compiled_code()) return Gap::Compiled;
  if (recorder_->missed_transform()) return Gap::Transform;
  if (feeders().has_unwritten_memory) return Gap::Kernel;
  if (feeders().has_source_on_other_thread) return Gap::OtherThread;
  if (!outputs_are_whole_) return Gap::Outputs;
  if (feeders().has_untraced_source) return Gap::Untraced;
  return std::nullopt;
}

}  // namespace gradwalk::trace
