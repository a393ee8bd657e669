#include "trace_query.h"

#include "../core/arguments.h"
#include "../core/node_type.h"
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
  recorded_values_ = tape_.values.size();
  TensorLookup lookup(recorder_->tables(), tape_, recorder_->is_recording());
  for (size_t i = 0; i < roots.size(); ++i) {
    const bool is_whole = lookup.add_output(impl_or_null(outputs[i]), roots[i], outputs_);
    value_of_output_.push_back(is_whole && !outputs_.empty() ? outputs_.back() : kNoId);
    outputs_are_whole_ &= is_whole;
  }
  for (size_t i = 0; i < targets.size(); ++i) {
    const Edge& edge = targets[i].edge;
    const TensorImpl* tensor = impl_or_null(inputs[i]);
    inputs_.push_back({tensor ? lookup.value_of(tensor) : lookup.value_of(edge),
                       !edge.is_valid() || type_of(*edge.function).kind == Kind::Accumulator});
  }
}

TraceQuery::TraceQuery(const TraceQuery& other)
    : recorder_(other.recorder_),
      tape_(other.tape_),
      recorded_ops_(other.recorded_ops_),
      recorded_values_(other.recorded_values_),
      outputs_(other.outputs_),
      outputs_are_whole_(other.outputs_are_whole_),
      value_of_output_(other.value_of_output_) {}

std::unique_ptr<TraceQuery> TraceQuery::about(const py::list& leaves) const {
  std::vector<const TensorImpl*> tensors;
  for (const py::handle leaf : leaves) tensors.push_back(impl_or_null(leaf));
  std::unique_ptr<TraceQuery> query(new TraceQuery(*this));
  const Recorder::Lock held = recorder_->lock();
  const TensorTables& tables = recorder_->tables();
  for (const TensorImpl* tensor : tensors) {
    const TensorState* state = tables.tensors.find(tensor);
    Id value = state ? state->value : kNoId;
    while (value != kNoId && value >= recorded_values_) value = tables.tape.values[value].previous;
    query->inputs_.push_back({value, true});
  }
  return query;
}

std::optional<Id> TraceQuery::site_of_grad_change(py::handle leaf) const {
  const at::Tensor& tensor = internals::unpack(leaf);
  const at::Tensor grad = tensor.grad();
  const Recorder::Lock held = recorder_->lock();
  const uintptr_t counter =
      grad.defined() ? internals::version_counter_of(grad.unsafeGetTensorImpl()) : 0;
  for (size_t i = tape_.writes.size(); counter && i-- > 0;) {
    const Op& op = tape_.ops[tape_.writes[i].op];
    if (tape_.writes[i].counter == counter &&
        one_of(plain(tape_.names[op.name]), {"zero", "_foreach_zero", "fill"}))
      return maybe(op.site);
  }
  return maybe(recorder_->site_of_grad_set(tensor.unsafeGetTensorImpl()));
}

const BackwardScan& TraceQuery::scan() const {
  if (!scan_) scan_.emplace(tape_, sites(), outputs_, links_ ? &*links_ : nullptr);
  return *scan_;
}

void TraceQuery::focus(Id value) {
  outputs_ = {checked_value(value)};
  differentiated_.reset();
  scan_.reset();
}

void TraceQuery::follow_numbers(const NumberLinks& links) {
  links_ = links;
  scan_.reset();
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
  HistoryReader reader(tape_, sites(), scan());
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
  info.is_boolean = tape_.values[op.first_value].boolean;
  info.has_zero_derivative = has_zero_derivative(tape_, op);
  if (const NodeRun* run = run_of(number))
    info.creates_graph = tape_.passes[run->pass].creates_graph;
  if (op.grad_off || op.inference) info.grad_mode_off = grad_mode_off_before(number);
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
  OpInfo op = describe(tape_.values[checked_value(value)].op);
  op.is_discrete = tape_.values[value].discrete;  // as topk's indices are, and not its first result
  return op;
}

std::vector<OpInfo> TraceQuery::path(Id value, size_t count) const {
  const Recorder::Lock held = recorder_->lock();
  std::vector<OpInfo> ops;
  for (checked_value(value); ops.size() < count && scan().paths[value].next != kNoId;) {
    const Path& path = scan().paths[value];
    ops.push_back(describe(tape_.values[path.next].op));
    ops.back().is_discrete = tape_.values[path.next].discrete;
    ops.back().is_cut = path.before_cut == value;
    value = path.next;
  }
  return ops;
}

std::optional<Id> TraceQuery::next_cut(Id value) const {
  const Recorder::Lock held = recorder_->lock();
  const CutSearch& paths = scan().paths;
  const Id after = paths[checked_value(value)].next;
  return after == kNoId ? std::nullopt : maybe(paths[after].before_cut);
}

std::optional<OpInfo> TraceQuery::op_of_node(const NodeInfo& node) const {
  const Recorder::Lock held = recorder_->lock();
  const Id op = op_number_of({node.thread_id, node.sequence_nr}, node.address);
  return op == kNoId ? std::nullopt : std::optional(describe(op));
}

Id TraceQuery::op_number_of(const Node& node) const {
  return op_number_of(id_of(node), reinterpret_cast<uintptr_t>(&node));
}

Id TraceQuery::op_number_of(NodeId node, uintptr_t address) const {
  if (node.sequence == UINT64_MAX) {
    for (size_t i = tape_.raising_nodes.size(); i-- > 0;) {
      if (tape_.raising_nodes[i].address == address) return tape_.raising_nodes[i].op;
    }
    return kNoId;
  }
  const TensorTables& tables = recorder_->tables();
  const Id op = tables.nodes.op_of(tables.tape, node);
  return op < recorded_ops_ ? op : kNoId;
}

bool TraceQuery::made_after_trace(const Node& node) const {
  return recorder_->tables().nodes.made_after_trace(id_of(node));
}

const NodeRun* TraceQuery::run_of(Id op) const {
  if (!tape_.ops[op].engine) return nullptr;
  const size_t next = tape_.runs.partition_point([&](const NodeRun& run) { return run.op <= op; });
  return next == 0 ? nullptr : &tape_.runs[next - 1];
}

Id TraceQuery::forward_op_of(Id op) const {
  const NodeRun* run = run_of(op);
  if (!run) return kNoId;
  const TensorTables& tables = recorder_->tables();
  const Id earlier = tables.nodes.op_of(tables.tape, {run->thread, run->sequence});
  // A third derivative goes back through two passes.
  return earlier < op && tape_.ops[earlier].engine ? forward_op_of(earlier) : earlier;
}

std::optional<OpInfo> TraceQuery::forward_op(Id op) const {
  const Recorder::Lock held = recorder_->lock();
  const Id forward = forward_op_of(describe(op).number);
  return forward < op ? std::optional(describe(forward)) : std::nullopt;
}

std::optional<ValueOrigin> TraceQuery::origin_of_output(size_t output, NonFinite holds) const {
  const Id value = value_of_output_.at(output);
  if (value == kNoId) return std::nullopt;
  const Recorder::Lock held = recorder_->lock();
  return NonFiniteSearch(tape_, *recorder_->checks()).from_value(value, holds);
}

std::optional<ValueOrigin> TraceQuery::origin_at_op(Id op) const {
  const Recorder::Lock held = recorder_->lock();
  return NonFiniteSearch(tape_, *recorder_->checks()).from_op(describe(op).number);
}

std::optional<ValueOrigin> TraceQuery::origin_in_backward(const NodeInfo& node) const {
  const Recorder::Lock held = recorder_->lock();
  Id end = recorded_ops_;
  for (size_t i = tape_.runs.size(); i-- > 0; end = tape_.runs[i].op) {
    const NodeRun& run = tape_.runs[i];
    if (run.sequence == node.sequence_nr && run.thread == node.thread_id)
      return NonFiniteSearch(tape_, *recorder_->checks()).from_ops(run.op, end);
  }
  return std::nullopt;
}

std::optional<ValueOrigin> TraceQuery::origin_of_dropped_loss(bool has_died) const {
  constexpr size_t kNodesOfLoss = 3;  // it may have been scaled, and divided for accumulation
  const Recorder::Lock held = recorder_->lock();
  const TensorTables& tables = recorder_->tables();
  ska::flat_hash_set<Id> loss_sites, losses;
  for (size_t i = 0; i < tape_.runs.size(); ++i) {
    const NodeRun& run = tape_.runs[i];
    if (i >= kNodesOfLoss && tape_.runs[i - kNodesOfLoss].pass == run.pass) continue;
    const Id op = tables.nodes.op_of(tables.tape, {run.thread, run.sequence});
    if (op == kNoId) continue;
    losses.insert(op);
    loss_sites.insert(tape_.ops[op].site);
  }
  return NonFiniteSearch(tape_, *recorder_->checks()).from_dropped_value([&](Id op) {
    const bool is_last = has_died && (tape_.passes.empty() || op >= tape_.passes.back().op);
    return is_last || (loss_sites.count(tape_.ops[op].site) && !losses.count(op));
  });
}

std::unique_ptr<TermSearch> TraceQuery::search_terms(const std::vector<size_t>& inputs) const {
  std::vector<Id> parameters;
  // A transform hides the way that gradients take, so that a term would only seem to be idle.
  if (!recorder_->missed_transform() && !recorder_->is_truncated()) {
    for (const size_t input : inputs) parameters.push_back(inputs_.at(input).value);
  }
  const Recorder::Lock held = recorder_->lock();
  return std::make_unique<TermSearch>(tape_, sites(), outputs_, parameters,
                                      links_ ? &scan().paths : nullptr);
}

std::vector<std::vector<size_t>> TraceQuery::inputs_behind_outputs() const {
  const Recorder::Lock held = recorder_->lock();
  std::vector<Id> input_of(tape_.values.size(), kNoId), seen_for(tape_.values.size(), kNoId);
  for (Id input = 0; input < inputs_.size(); ++input) {
    for (Id value = inputs_[input].value; value != kNoId; value = tape_.values[value].previous)
      input_of[value] = input;
  }
  std::vector<std::vector<size_t>> behind(value_of_output_.size());
  for (Id output = 0; output < behind.size(); ++output) {
    for (std::vector<Id> stack{value_of_output_[output]}; !stack.empty();) {
      const Id value = stack.back();
      stack.pop_back();
      if (value == kNoId || std::exchange(seen_for[value], output) == output) continue;
      if (input_of[value] != kNoId) behind[output].push_back(input_of[value]);
      stack.push_back(tape_.values[value].previous);
      for (const Read& read : tape_.reads_of(tape_.values[value].op)) stack.push_back(read.value());
    }
  }
  return behind;
}

Feeders TraceQuery::feeders() const {
  const Recorder::Lock held = recorder_->lock();
  return scan().feeders;
}

bool TraceQuery::is_differentiated(Id op) const {
  const Recorder::Lock held = recorder_->lock();
  if (!differentiated_) {
    differentiated_.emplace();
    const TensorTables& tables = recorder_->tables();
    const Id first = scan().feeders.first_engine_op;
    const size_t next_pass =
        tape_.passes.partition_point([&](const Pass& pass) { return pass.op <= first; });
    for (size_t i = 0; first != kNoId && i < tape_.runs.size(); ++i) {
      const NodeRun& run = tape_.runs[i];
      if (run.pass + 1 >= next_pass)
        differentiated_->insert(tables.nodes.op_of(tables.tape, {run.thread, run.sequence}));
    }
  }
  return differentiated_->count(op);
}

std::optional<TraceGap> TraceQuery::gap() const {
  if (recorder_->is_truncated()) return TraceGap::Truncated;
  if (recorder_->missed_compiled_code()) return TraceGap::Compiled;
  if (recorder_->missed_transform()) return TraceGap::Transform;
  if (feeders().has_unwritten_memory) return TraceGap::Kernel;
  if (feeders().has_source_on_other_thread) return TraceGap::OtherThread;
  if (!outputs_are_whole_) return TraceGap::Outputs;
  if (feeders().has_untraced_source) return TraceGap::Untraced;
  return std::nullopt;
}

}  // namespace gradwalk::trace
