#include "edge_probe.h"

#include <torch/csrc/autograd/function_hook.h>

#include "../arithmetic.h"
#include "engine_hook.h"
#include "zero_signs.h"

namespace gradwalk {

/// Holds what the hooks have seen. Its keys number the edges first, and then the ports.
struct EdgeProbe::Log {
  explicit Log(size_t keys) : types(keys) {}

  /// Returns whether a hook should record. It should not if the probe has finished, or if the hook
  /// runs in another pass than the first hook did.
  bool admits_this_pass() {
    if (!is_open) return false;
    const int running = internals::running_backward();
    int first = -1;
    if (pass.compare_exchange_strong(first, running) || first == running) return true;
    is_mixed = true;
    return false;
  }

  /// Checks a gradient. One that `is_as_given`, which means that the node handed on its own input,
  /// needs no check of its own.
  void note(uint32_t key, const at::Tensor& gradient, bool is_as_given = false) {
    if (!gradient.defined()) return;
    if (is_as_given) {
      types[key] = AsGiven;
      return;
    }
    types[key] = gradient.scalar_type() == at::kHalf ? Half : Other;
    checks.check(key, gradient);
  }

  enum Type : uint8_t { NoTensor, AsGiven, Half, Other };
  std::vector<std::atomic<Type>> types;
  ValueChecks checks;
  std::unique_ptr<Cancellation> cancellation;
  std::atomic<int> pass = -1;
  std::atomic<bool> is_open = true, is_mixed = false;
};

namespace {

using Gradients = torch::autograd::variable_list;

/// The state that both kinds of hook share. A hook may outlast its probe, so it owns nothing of the
/// graph.
struct ProbeHook {
  std::weak_ptr<EdgeProbe::Log> log;
  uint32_t first_port_key;

  bool is_idle() const {
    const auto alive = log.lock();
    return !alive || !alive->is_open;
  }
  void note_inputs(EdgeProbe::Log& into, const Gradients& inputs, size_t count) const {
    for (size_t i = 0; i < std::min(inputs.size(), count); ++i)
      into.note(first_port_key + i, inputs[i]);
  }
};

/// A post hook that checks the gradients which a node hands on, and perhaps those that it got.
struct AfterNode : torch::autograd::FunctionPostHook, ProbeHook {
  c10::SmallVector<Graph::EdgeEntry, 3> edges;
  uint32_t first_edge, noted_inputs;
  bool may_write_inputs;

  Gradients operator()(const Gradients& outputs, const Gradients& inputs) override {
    const auto into = log.lock();
    if (!into || !into->admits_this_pass()) return outputs;
    note_inputs(*into, inputs, noted_inputs);
    for (uint32_t i = 0; i < edges.size(); ++i) {
      const at::Tensor given =
          edges[i].slot < outputs.size() ? outputs[edges[i].slot] : at::Tensor();
      const bool is_as_given = !may_write_inputs && inputs.size() == 1 && given.is_same(inputs[0]);
      into->note(first_edge + i, given, is_as_given);
      if (into->cancellation) into->cancellation->add(edges[i].port, given);
    }
    return outputs;
  }
};

/// A pre-hook that checks the gradients which a node is given.
struct BeforeNode : torch::autograd::FunctionPreHook, ProbeHook {
  uint32_t ports;

  Gradients operator()(const Gradients& inputs) override {
    const auto into = log.lock();
    if (into && into->admits_this_pass()) note_inputs(*into, inputs, ports);
    return inputs;
  }
};

/// Removes the hooks of type `Own` whose probe has finished.
template <class Own, class Hooks>
void remove_idle(Hooks& hooks) {
  const auto is_idle = [](const auto& hook) {
    return typeid(*hook.get()) == typeid(Own) && static_cast<const Own&>(*hook).is_idle();
  };
  hooks.erase(std::remove_if(hooks.begin(), hooks.end(), is_idle), hooks.end());
}

bool has_hooks(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty();
}

/// Returns whether the node's backward passes every value on unchanged. The backward of a join
/// drops elements, and that of a cast may overflow.
bool hands_on_all_it_gets(const NodeType& type) {
  return type.rearrangement != Rearrangement::None && type.rearrangement != Rearrangement::Join &&
         type.name != "ToCopyBackward0";
}

/// Returns whether checks may be spared in this graph. It must have a leaf on a device, and no hook
/// on a leaf, no reentrant checkpoint and no float16.
bool can_spare(const Graph& graph) {
  bool is_on_device = false;
  for (uint32_t v = 0; v < graph.size(); ++v) {
    if (graph[v].type->kind != Kind::Accumulator) continue;
    // A hook may have made a .grad non-finite, or may have repaired one that was.
    if (has_hooks(*graph[v].node)) return false;
    is_on_device |= !internals::accumulated_leaf(*graph[v].node).is_cpu();
  }
  return is_on_device && !graph.has_checkpoint() && !has_float16(graph);
}

/// Adds what another edge or port carried to `into`.
void merge(EdgeProbe::Carried& into, const EdgeProbe::Carried& other) {
  into.seen = std::max(into.seen, other.seen);
  into.is_half |= other.is_half;
  if (other.holds != ValueChecks::kUnchecked)
    into.holds = into.holds % ValueChecks::kUnchecked | other.holds;
}

}  // namespace

bool keeps_finite_in_backward(const Graph& graph, uint32_t node_nr) {
  thread_local ska::flat_hash_map<const NodeType*, bool> known;
  const NodeType& type = *graph[node_nr].type;
  if (type.name == "DivBackward0") return graph.next_edges(node_nr).back().slot == 0;
  const auto [entry, is_new] = known.emplace(&type, false);
  if (is_new) {
    const auto op = op_of(type.name);
    entry->second = arithmetic_of(op) != Arithmetic::Other ||
                    one_of(op, {"ToCopy", "Mean", "Softmax", "LogSoftmax", "NllLoss"});
  }
  return entry->second;
}

EdgeProbe::EdgeProbe(std::shared_ptr<const Graph> graph, bool may_spare)
    : graph_(std::move(graph)), is_sparing_(may_spare && can_spare(*graph_)) {
  attach(false);
}

EdgeProbe::EdgeProbe(std::shared_ptr<const Graph> graph, std::unique_ptr<Cancellation> cancellation)
    : graph_(std::move(graph)) {
  attach(true);
  log_->cancellation = std::move(cancellation);
}

void EdgeProbe::attach(bool every_node) {
  const Graph& graph = *graph_;
  log_ = std::make_shared<Log>(graph.edge_count_with_roots() + graph.ports());
  if (is_another_pass_running()) return;
  is_attached_ = true;
  hooked_.resize(graph.size());
  const auto prepare = [&](ProbeHook& hook, uint32_t v) {
    hook.log = log_;
    hook.first_port_key = graph.edge_count_with_roots() + graph[v].first_port;
    return graph.end_port(v) - graph[v].first_port;
  };
  for (uint32_t v = 0; v < graph.size(); ++v) {
    Node& node = *graph[v].node;
    if (graph.next_edges(v).empty()) continue;
    has_inner_hooks_ |= has_hooks(node);
    if (graph.role(v) == FunctionRole::Compiled) {
      hooked_[v] = Hooked::AtReceivers;
      receivers_.push_back(v);
      for (const Graph::EdgeEntry& edge : graph.next_edges(v)) receivers_.push_back(edge.node_nr);
      continue;
    }
    const bool is_plain = !every_node && !has_hooks(node) && !graph.is_opaque(v);
    if (is_plain && hands_on_all_it_gets(*graph[v].type)) continue;
    if (is_plain && is_sparing_ && keeps_finite_in_backward(graph, v)) {
      hooked_[v] = Hooked::Spared;
      continue;
    }
    const bool notes_inputs = !is_plain || is_sparing_;
    hooked_[v] = notes_inputs ? Hooked::AfterWithInputs : Hooked::After;
    auto hook = std::make_unique<AfterNode>();
    const uint32_t input_count = prepare(*hook, v);
    hook->noted_inputs = notes_inputs ? input_count : 0;
    // A custom backward may write its results over the gradients that it is given.
    hook->may_write_inputs = graph.is_opaque(v);
    if (hook->may_write_inputs) {
      auto before = std::make_unique<BeforeNode>();
      before->ports = prepare(*before, v);
      node.add_pre_hook(std::move(before));
      hook->noted_inputs = 0;
    }
    hook->edges.assign(graph.next_edges(v).begin(), graph.next_edges(v).end());
    hook->first_edge = graph.index(graph.next_edges(v)[0]);
    node.add_post_hook(std::move(hook));
  }
  std::sort(receivers_.begin(), receivers_.end());
  receivers_.erase(std::unique(receivers_.begin(), receivers_.end()), receivers_.end());
  for (const uint32_t v : receivers_) {
    auto hook = std::make_unique<BeforeNode>();
    hook->ports = prepare(*hook, v);
    auto& hooks = graph[v].node->tensor_pre_hooks();
    hooks.insert(hooks.begin(), std::move(hook));
  }
}

void EdgeProbe::finish(bool may_read_grads) {
  log_->is_open = false;
  if (is_attached_ && may_read_grads) check_grads();
  if (!std::exchange(is_attached_, false) || is_another_pass_running()) return;
  for (uint32_t v = 0; v < graph_->size(); ++v) {
    if (hooked_[v] < Hooked::After) continue;
    remove_idle<AfterNode>((*graph_)[v].node->post_hooks());
    remove_idle<BeforeNode>((*graph_)[v].node->pre_hooks());
  }
  for (const uint32_t v : receivers_)
    remove_idle<BeforeNode>((*graph_)[v].node->tensor_pre_hooks());
}

void EdgeProbe::check_grads() {
  const Graph& graph = *graph_;
  std::vector<KeyedTensor> grads;
  for (uint32_t v = 0; v < graph.size(); ++v) {
    if (graph[v].type->kind != Kind::Accumulator || (!is_sparing_ && has_no_hooks(v))) continue;
    const at::Tensor& grad = internals::accumulated_leaf(*graph[v].node).grad();
    // What a compiled region has handed to a leaf is known already.
    const uint32_t key = graph.edge_count_with_roots() + graph[v].first_port;
    if (!grad.defined() || log_->types[key] != Log::NoTensor) continue;
    hooked_[v] = Hooked::InGrad;
    log_->types[key] = Log::Other;
    grads.push_back({key, grad});
  }
  log_->checks.check_together(grads);
}

bool EdgeProbe::has_no_hooks(uint32_t node_nr) const {
  return !has_hooks(*(*graph_)[node_nr].node);
}

std::shared_ptr<ValueChecks> EdgeProbe::checks() const {
  return {log_, &log_->checks};
}

const Cancellation& EdgeProbe::cancellation() const {
  TORCH_CHECK(log_->cancellation, "this probe is of a pass of the program's");
  return *log_->cancellation;
}

bool EdgeProbe::has_seen_pass() const {
  return !hooked_.empty() && !log_->is_mixed;
}

EdgeProbe::Traffic EdgeProbe::traffic() const {
  const Graph& graph = *graph_;
  const Carried unread{Seen::Values};
  Traffic all{std::vector(graph.edge_count_with_roots(), unread),
              std::vector(graph.size(), unread)};
  if (!has_seen_pass()) return all;
  std::vector<NonFinite> results = log_->checks.results();
  results.resize(log_->types.size(), ValueChecks::kUnchecked);
  const auto noted = [&](uint32_t key) {
    if (log_->types[key] == Log::NoTensor) return Carried{};
    const Seen seen = log_->checks.is_nonzero(key).value_or(true) ? Seen::Values : Seen::Zeros;
    return Carried{seen, results[key], log_->types[key] == Log::Half};
  };

  std::fill(all.into.begin(), all.into.end(), Carried{});
  for (const Graph::EdgeEntry& root : graph.roots()) all.into[root.node_nr] = unread;
  for (const uint32_t v : graph.order()) {
    Carried& into = all.into[v];
    if (hooked_[v] >= Hooked::AfterWithInputs || hooked_[v] == Hooked::InGrad) {
      into = {};
      for (uint32_t port = graph[v].first_port; port < graph.end_port(v); ++port)
        merge(into, noted(graph.edge_count_with_roots() + port));
    }
    for (const Graph::EdgeEntry& edge : graph.next_edges(v)) {
      const size_t index = graph.index(edge);
      if (hooked_[v] == Hooked::AtReceivers) {
        all.along[index] = noted(graph.edge_count_with_roots() + edge.port);
      } else if (hooked_[v] < Hooked::After || log_->types[index] == Log::AsGiven) {
        all.along[index] = into;
      } else {
        all.along[index] = noted(index);
      }
      merge(all.into[edge.node_nr], all.along[index]);
    }
  }
  return all;
}

std::vector<Delivery> EdgeProbe::deliveries() const {
  const Traffic seen = traffic();
  std::vector<Delivery> by_edge(graph_->edge_count_with_roots(), Delivery::AsExpected);
  for (uint32_t v = 0; v < graph_->size(); ++v) {
    if (!graph_->is_opaque(v)) continue;
    for (const Graph::EdgeEntry& edge : graph_->next_edges(v)) {
      const Seen gave = seen.along[graph_->index(edge)].seen;
      if (gave < seen.into[v].seen)
        by_edge[graph_->index(edge)] = gave == Seen::Zeros ? Delivery::Zeros : Delivery::Nothing;
    }
  }
  return by_edge;
}

}  // namespace gradwalk
