#include "inquiry.h"

#include "../graph/arguments.h"
#include "../graph/node_type.h"

namespace gradwalk::trace {
namespace {

using Guard = std::lock_guard<std::mutex>;

const c10::TensorImpl* impl_of(py::handle object) {
  return internals::is_tensor(object) ? internals::unpack(object).unsafeGetTensorImpl() : nullptr;
}

}  // namespace

Inquiry::Inquiry(std::shared_ptr<Recorder> recorder, const py::list& outputs,
                 const py::list& inputs)
    : recorder_(std::move(recorder)) {
  const edge_list roots = roots_of(outputs);
  const std::vector<Target> targets = targets_of(inputs, py::none());
  Guard lock(recorder_->mutex);
  Ledger& ledger = recorder_->ledger;
  for (size_t i = 0; i < roots.size(); ++i) add_output(outputs[i], roots[i]);
  for (size_t i = 0; i < targets.size(); ++i) {
    const Edge& edge = targets[i].edge;
    const c10::TensorImpl* tensor = impl_of(inputs[i]);
    const bool is_leaf = !edge.is_valid() || type_of(*edge.function).kind == Kind::Accumulator;
    inputs_.emplace_back(tensor ? ledger.look_up(tensor) : value_at(edge), is_leaf);
    lost_.push_back(tensor && ledger.lost_sight_of(tensor));
  }
  flow_.emplace(ledger.tape, recorder_->sites, outputs_, nullptr);
}

/// For an output that was computed after the trace closed, takes what it was computed from.
void Inquiry::add_output(py::handle output, const Edge& root) {
  Ledger& ledger = recorder_->ledger;
  const c10::TensorImpl* tensor = impl_of(output);
  const bool changed_since = root.is_valid() && ledger.made_later(*root.function);
  if (const Id value = tensor && !changed_since ? ledger.look_up(tensor) : kNoId; value != kNoId) {
    outputs_.push_back(value);
    return;
  }
  std::vector<const Edge*> stack{&root};
  ska::flat_hash_set<const Node*> seen;
  outputs_seen_ &= !tensor && !changed_since;
  while (!stack.empty()) {
    const Edge& edge = *stack.back();
    stack.pop_back();
    if (!edge.is_valid()) continue;
    if (ledger.made_later(*edge.function)) {
      if (!seen.insert(edge.function.get()).second) continue;
      for (const Edge& next : edge.function->next_edges()) stack.push_back(&next);
    } else if (const Id value = value_at(edge); value != kNoId) {
      outputs_.push_back(value);
    } else {
      outputs_seen_ = false;
    }
  }
}

Id Inquiry::value_at(const Edge& edge) {
  Ledger& ledger = recorder_->ledger;
  const Node& node = *edge.function;
  if (type_of(node).kind == Kind::Accumulator) {
    return ledger.look_up(internals::accumulated_leaf(node).unsafeGetTensorImpl());
  }
  const Id op = ledger.op_of(node.sequence_nr(), node.thread_id());
  if (op == kNoId) return kNoId;
  const Id first = ledger.tape.ops[op].first_value;
  return std::min(first + edge.input_nr, ledger.tape.end_value(op) - 1);
}

void Inquiry::follow_numbers(const Links& links) {
  Guard lock(recorder_->mutex);
  flow_.emplace(recorder_->ledger.tape, recorder_->sites, outputs_, &links);
}

std::pair<std::vector<Id>, std::vector<Id>> Inquiry::escapes_and_entries() const {
  Guard lock(recorder_->mutex);
  ska::flat_hash_set<Id> escapes, entries;
  for (const Op& op : recorder_->ledger.tape.ops) {
    const Id frame = recorder_->sites[op.site].near;
    if (frame == kNoId || op.engine) continue;
    (op.kind == OpKind::Escape ? escapes : entries).insert(frame);
  }
  return {{escapes.begin(), escapes.end()}, {entries.begin(), entries.end()}};
}

std::vector<Lead> Inquiry::leads() {
  Guard lock(recorder_->mutex);
  std::vector<Lead> leads;
  for (const auto& [value, is_leaf] : inputs_) {
    leads.push_back(lead_for(recorder_->ledger.tape, recorder_->sites, *flow_, value, is_leaf));
    leads.back().lost = lost_[leads.size() - 1];
  }
  return leads;
}

OpInfo Inquiry::describe(Id number) const {
  const Tape& tape = recorder_->ledger.tape;
  const Op& op = tape.ops.at(number);
  OpInfo info{op, number, tape.names[op.name], tape.values[op.first_value].discrete};
  const auto before = [](Id op, const Switch& change) { return op < change.op; };
  const auto next = std::upper_bound(tape.switches.begin(), tape.switches.end(), number, before);
  if (op.grad_off && next != tape.switches.begin()) {
    info.grad_switch = *(next - 1);
    info.switch_stayed = std::any_of(outputs_.begin(), outputs_.end(), [&](Id output) {
      while (tape.maker(output).kind == OpKind::Enable) output = tape.values[output].previous;
      return tape.maker(output).grad_off &&
             (next == tape.switches.end() || tape.values[output].op < next->op);
    });
  }
  return info;
}

OpInfo Inquiry::op(Id number) const {
  Guard lock(recorder_->mutex);
  return describe(number);
}

OpInfo Inquiry::maker(Id value) const {
  Guard lock(recorder_->mutex);
  return describe(recorder_->ledger.tape.values.at(value).op);
}

std::vector<OpInfo> Inquiry::way(Id value, size_t count) const {
  Guard lock(recorder_->mutex);
  const Tape& tape = recorder_->ledger.tape;
  std::vector<OpInfo> steps;
  for (; steps.size() < count && (*flow_)[value].way.next != kNoId;
       value = (*flow_)[value].way.next) {
    const Flow::Way& way = (*flow_)[value].way;
    steps.push_back(describe(tape.values[way.next].op));
    steps.back().discrete = tape.values[way.next].discrete;
    steps.back().cut = way.cut_from == value;
  }
  return steps;
}

std::optional<Id> Inquiry::next_cut(Id value) const {
  Guard lock(recorder_->mutex);
  const Tape& tape = recorder_->ledger.tape;
  const Id site = tape.maker((*flow_)[value].way.next).site;
  for (int skipped = 0; skipped < 64; ++skipped) {
    const Flow::Way& rest = (*flow_)[(*flow_)[value].way.next].way;
    if (rest.cut_from == kNoId) break;
    const Id other = tape.maker(rest.first_cut).site;
    value = rest.cut_from;
    if (other != kNoId && !recorder_->sites.on_one_line(site, other)) return value;
  }
  return std::nullopt;
}

std::optional<Id> Inquiry::op_of_node(uint64_t sequence_nr, uint64_t thread_id) const {
  Guard lock(recorder_->mutex);
  const Id op = recorder_->ledger.op_of(sequence_nr, thread_id);
  return recorder_->truncated() ? std::nullopt : maybe(op);
}

std::string Inquiry::gap() const {
  if (recorder_->truncated()) return "truncated";
  if (*recorder_->blind_spot()) return recorder_->blind_spot();
  if (flow_->has_unseen_kernel()) return "kernel";
  if (flow_->has_source_abroad()) return "thread";
  if (!outputs_seen_) return "outputs";
  return flow_->has_unseen_source() ? "source" : "";
}

std::optional<Id> Inquiry::last_entry() const {
  return maybe(flow_->last_entry());
}

std::optional<Id> Inquiry::first_engine_op() const {
  return maybe(flow_->first_engine_op());
}

}  // namespace gradwalk::trace
