#include "delivery_probe.h"

#include <ATen/record_function.h>

namespace gradwalk {
namespace {

/// Each flag takes a kernel and a block of device memory.
constexpr size_t kMaxFlaggedArcs = 50'000;

/// Undefined where that cannot be told without communicating or waiting.
at::Tensor flag_for(const at::Tensor& gradient) {
  if (!gradient.defined() || gradient.layout() != at::kStrided || gradient.is_nested() ||
      gradient.is_meta() || internals::is_distributed_or_fake(gradient)) {
    return {};
  }
  try {
    return gradient.any();
  } catch (const std::exception&) {
    return {};
  }
}

class DeliveryHook : public torch::autograd::FunctionPostHook {
 public:
  DeliveryHook(c10::ArrayRef<Graph::Arc> arcs, std::shared_ptr<DeliveryProbe::Log> log, bool flags)
      : arcs_(arcs.vec()), log_(std::move(log)), makes_flags_(flags) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& outputs,
                                            const torch::autograd::variable_list& inputs) override {
    if (std::exchange(log_->has_run, true)) return outputs;
    const at::DisableRecordFunctionGuard not_the_programs_ops;
    const c10::AutoGradMode no_grad(false);
    for (const at::Tensor& input : inputs) {
      if (!input.defined()) continue;
      log_->got_tensor = true;
      log_->got.push_back(makes_flags_ ? flag_for(input) : at::Tensor());
    }
    for (const Graph::Arc& arc : arcs_) {
      const at::Tensor given = arc.slot < outputs.size() ? outputs[arc.slot] : at::Tensor();
      log_->gave_tensor.push_back(given.defined());
      log_->gave.push_back(makes_flags_ ? flag_for(given) : at::Tensor());
    }
    return outputs;
  }

 private:
  std::vector<Graph::Arc> arcs_;
  std::shared_ptr<DeliveryProbe::Log> log_;
  bool makes_flags_;
};

}  // namespace

DeliveryProbe::DeliveryProbe(std::shared_ptr<const Graph> graph, bool makes_flags)
    : graph_(std::move(graph)) {
  size_t arcs = 0;
  for (const uint32_t v : graph_->order()) {
    if (!graph_->is_opaque(v)) continue;
    arcs += graph_->arcs(v).size();
    auto log = std::make_shared<Log>();
    auto hook = std::make_unique<DeliveryHook>(graph_->arcs(v), log,
                                               makes_flags && arcs <= kMaxFlaggedArcs);
    hooked_.push_back({v, (*graph_)[v].node->add_post_hook(std::move(hook)), std::move(log)});
  }
}

std::vector<at::Tensor> DeliveryProbe::finish() {
  std::vector<at::Tensor> flags;
  for (Hooked& hooked : hooked_) {
    if (hooked.key) (*graph_)[hooked.vertex].node->del_post_hook(std::exchange(hooked.key, 0));
    for (const auto* list : {&hooked.log->got, &hooked.log->gave}) {
      for (const at::Tensor& flag : *list) {
        if (flag.defined()) flags.push_back(flag);
      }
    }
  }
  return flags;
}

std::vector<Delivery> DeliveryProbe::deliveries(const std::vector<bool>& flags) const {
  std::vector<Delivery> by_arc(graph_->arc_count(), Delivery::AsExpected);
  size_t next = 0;
  const auto may_have_values = [&](const at::Tensor& flag) {
    return !flag.defined() || flags.at(next++);
  };
  for (const Hooked& hooked : hooked_) {
    const Log& log = *hooked.log;
    bool got_values = false;
    for (const at::Tensor& flag : log.got) got_values |= may_have_values(flag);
    for (size_t i = 0; i < log.gave.size(); ++i) {
      Delivery& delivery = by_arc[graph_->index(graph_->arcs(hooked.vertex)[i])];
      if (!may_have_values(log.gave[i]) && got_values) delivery = Delivery::Zeros;
      if (!log.gave_tensor[i] && log.got_tensor) delivery = Delivery::Nothing;
    }
  }
  return by_arc;
}

}  // namespace gradwalk
