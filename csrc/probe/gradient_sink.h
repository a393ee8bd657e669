/// Lets a pass that gradwalk runs itself drop each leaf's gradient as soon as it has been read.
#pragma once

#include <torch/csrc/autograd/function_hook.h>

#include "../core/gil.h"
#include "../core/walk.h"

namespace gradwalk {

/// Diverts the gradients of some leaves to a callback. `autograd.grad` keeps every gradient until
/// it returns, which takes as much memory as the weights. Until `finish`, it gets zeros that take
/// no memory, and `callback(position, gradient)` gets the real gradients.
class GradientSink {
 public:
  GradientSink(const std::vector<Target>& targets, py::function callback)
      : callback_(std::move(callback)) {
    for (size_t i = 0; i < targets.size(); ++i) {
      const at::Tensor& leaf = targets[i].leaf;
      if (!leaf.defined()) continue;
      auto& hooks = torch::autograd::impl::hooks(leaf);
      hooks.push_back(std::make_unique<SinkHook>(callback_, i));
      hooked_.emplace_back(leaf, hooks.back().get());
    }
  }
  ~GradientSink() { finish(); }
  GradientSink(const GradientSink&) = delete;
  GradientSink& operator=(const GradientSink&) = delete;

  /// Takes the hooks off the leaves.
  void finish() {
    for (const auto& [leaf, own] : hooked_) {
      auto& hooks = torch::autograd::impl::hooks(leaf);
      const auto is_own = [own = own](const auto& hook) { return hook.get() == own; };
      hooks.erase(std::remove_if(hooks.begin(), hooks.end(), is_own), hooks.end());
    }
    hooked_.clear();
  }

 private:
  using Gradients = torch::autograd::variable_list;

  struct SinkHook : torch::autograd::FunctionPreHook {
    SinkHook(py::handle callback, size_t position) : callback(callback), position(position) {}

    Gradients operator()(const Gradients& gradients) override {
      const at::Tensor& gradient = gradients.at(0);
      // The model may be training on another thread, whose gradients are none of ours.
      const bool is_ours = internals::backward_only_returns_gradients();
      if (!is_ours || !gradient.defined() || !internals::has_plain_floats(gradient))
        return gradients;
      {
        const WithGil gil;
        callback(position, internals::wrap(gradient));
      }
      return {gradient.new_zeros({}).expand_as(gradient)};
    }

    py::handle callback;
    size_t position;
  };

  py::function callback_;
  std::vector<std::pair<at::Tensor, const torch::autograd::FunctionPreHook*>> hooked_;
};

}  // namespace gradwalk
