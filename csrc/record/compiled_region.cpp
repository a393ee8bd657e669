#include "compiled_region.h"

namespace gradwalk::trace {

CompiledRegion::CompiledRegion(std::shared_ptr<Recorder> fake_run, const Tensors& inputs)
    : fake_run_(std::move(fake_run)), inputs_before_(values_of(inputs)) {
  first_op_ = fake_run_->tables_.tape.ops.size();
}

void CompiledRegion::finish(const Tensors& inputs, const Tensors& outputs, const Graph& graph) {
  inputs_after_ = values_of(inputs);
  outputs_ = values_of(outputs);
  // The real graph has one node for the whole region, so it cannot show an op such as sign().
  const Recorder::Lock held = fake_run_->lock();
  const TensorTables& tables = fake_run_->tables_;
  for (const uint32_t v : graph.order()) {
    const auto is_zeroed = [&](const Graph::EdgeEntry& edge) {
      return zeroes(*graph[v].node, *graph[v].type, edge.slot);
    };
    const auto edges = graph.next_edges(v);
    if (!edges.empty() && graph[v].type->kind != Kind::ZeroesFirst &&
        std::all_of(edges.begin(), edges.end(), is_zeroed)) {
      zeroing_ops_.insert(tables.nodes.op_of(tables.tape, id_of(*graph[v].node)));
    }
  }
}

/// Returns the values that these fake tensors now hold on the fake run's tape.
std::vector<Id> CompiledRegion::values_of(const Tensors& tensors) const {
  const Recorder::Lock held = fake_run_->lock();
  std::vector<Id> values;
  for (const TensorImpl* tensor : tensors)
    values.push_back(fake_run_->tracker_.current(fake_run_->this_thread(), tensor).value);
  return values;
}

CompiledRegion::Call CompiledRegion::enter(std::shared_ptr<Recorder> recorder,
                                           const Tensors& inputs) {
  Call call{recorder, recorder->locate(), {}, false};
  const Recorder::Lock held = recorder->lock();
  if (call.site == SiteLocator::kCompiling || !recorder->is_recording()) return call;
  RecordedThread& thread = recorder->this_thread();
  for (const TensorImpl* tensor : inputs)
    call.inputs.push_back(recorder->tracker_.read(thread, tensor));
  // The node that the region is about to make will be put down to this op.
  const uint32_t name = recorder->name_number("compiled region");
  thread.writer.push(thread.begin_op(OpKind::Region, name, call.site), {});
  thread.writer.push_value(first_value(false));
  recorder->has_regions_ = call.is_recorded = true;
  return call;
}

void CompiledRegion::leave(const Call& call, const CompiledRegion* region, const Tensors& inputs,
                           const Tensors& outputs) {
  if (!call.is_recorded) return;
  Recorder& recorder = *call.recorder;
  const bool fits = region && !region->fake_run_->is_truncated() &&
                    region->inputs_before_.size() == inputs.size() &&
                    region->outputs_.size() == outputs.size();
  std::vector<Id> sites;
  for (Id site = 0; fits && site < region->fake_run_->sites().sites.size(); ++site)
    sites.push_back(recorder.locator_.copy_site(region->fake_run_->sites(), site, call.site));

  const Recorder::Lock held = recorder.lock();
  if (recorder.is_recording()) recorder.count_ops(fits ? region->fake_run_->ops() + 1 : 1);
  if (!recorder.is_recording()) return;
  RecordedThread& thread = recorder.this_thread();
  Op op = thread.begin_op(OpKind::Compute, recorder.name_number("compiled region"), call.site);
  // In a Function's forward, the region was compiled without grad, and shows no cut of its own.
  if (fits && op.context == Context::Plain) return region->copy_into(call, sites, inputs, outputs);

  if (op.context != Context::Function) recorder.missed_compiled_code_ = true;
  op.kind = OpKind::Region;
  c10::SmallVector<Output, 4> made;
  for (const TensorImpl* tensor : outputs) {
    const auto is_same = [&](const Output& other) { return other.tensor == tensor; };
    if (!recorder.tracker_.knows(tensor) && std::none_of(made.begin(), made.end(), is_same))
      made.push_back({tensor, Access::Reads});
  }
  if (!made.empty()) recorder.tracker_.append(thread, op, call.inputs, made);
}

/// Appends the fake run's ops to the real tape, and links them to the real inputs and outputs.
/// `sites` maps the fake run's sites to the real trace's. Hold the real recorder's lock.
void CompiledRegion::copy_into(const Call& call, const std::vector<Id>& sites,
                               const Tensors& inputs, const Tensors& outputs) const {
  Recorder& recorder = *call.recorder;
  RecordedThread& thread = recorder.this_thread();
  const TapeWriter& writer = thread.writer;
  const Tape& source = fake_run_->tables_.tape;
  const Id op_shift = writer.tape().ops.size() - first_op_;

  std::vector<Id> values(source.values.size(), kNoId);
  for (size_t i = 0; i < inputs.size(); ++i) values[inputs_before_[i]] = call.inputs[i].value();
  std::vector<uint32_t> names;
  for (size_t i = 0; i < source.names.size(); ++i)
    names.push_back(recorder.name_number(source.names[i]));

  for (Id number = first_op_; number < source.ops.size(); ++number) {
    Op op = source.ops[number];
    op.name = names[op.name];
    op.site = op.site == kNoId ? kNoId : sites[op.site];
    op.call = op.call == kNoId ? kNoId : op.call + op_shift;
    op.zeroes = zeroing_ops_.count(number);
    op.span = writer.span();
    op.sequence = writer.new_op(op.kind, op.site).sequence;
    op.engine |= thread.in_backward();
    Reads reads;
    for (const Read& read : source.reads_of(number)) {
      if (values[read.value()] != kNoId) reads.push_back({read.role(), values[read.value()]});
    }
    writer.push(op, reads);
    for (Id id = source.ops[number].first_value; id < source.end_value(number); ++id) {
      Value value = source.values[id];
      value.previous = value.previous == kNoId ? kNoId : values[value.previous];
      value.port = kNoId;
      values[id] = writer.push_value(value);
    }
  }
  // The FX graph does not say on which line grad mode went off.
  for (size_t i = 0; i < source.grad_mode_offs.size(); ++i) {
    writer.tape().grad_mode_offs.push_back(
        {source.grad_mode_offs[i].op + op_shift, writer.span(), kNoId, false});
  }

  const auto hand_over = [&](Id value, const TensorImpl* tensor, Access access) {
    const Op op = thread.begin_op(OpKind::Alias, 0, writer.tape().maker(value).site);
    recorder.tracker_.append(thread, op, {{ReadRole::Data, value}}, {{tensor, access}});
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs_after_[i] != inputs_before_[i])
      hand_over(values[inputs_after_[i]], inputs[i], Access::Overwrites);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!recorder.tracker_.knows(outputs[i]))
      hand_over(values[outputs_[i]], outputs[i], Access::Reads);
  }
  if (fake_run_->missed_transform_) recorder.missed_transform_ = true;
  if (fake_run_->missed_compiled_code_) recorder.missed_compiled_code_ = true;
}

}  // namespace gradwalk::trace
