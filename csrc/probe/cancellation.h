/// Finds the tensors at which several gradients meet and leave nothing but rounding noise.
#pragma once

#include <mutex>

#include "../core/graph.h"
#include "../values/readable.h"

namespace gradwalk {

/// Adds up the gradients that arrive at each port with several edges into it. It ignores what
/// cancels inside one op's backward, as the gradient of a bias before a norm does, since that is
/// the ordinary working of the op.
class Cancellation {
 public:
  /// Prepares for one backward pass. With no `suspects`, it reads a sample of each gradient, which
  /// is cheap and clears nearly every port. A second pass, given the ports that the first found as
  /// `suspects`, reads their gradients in full.
  Cancellation(const Graph& graph, const std::vector<uint32_t>& suspects)
      : samples_(suspects.empty()) {
    std::vector<uint32_t> edges_into(graph.ports());
    for (uint32_t v = 0; v < graph.size(); ++v) {
      for (const Graph::EdgeEntry& edge : graph.next_edges(v)) ++edges_into[edge.port];
    }
    // The probe cannot see the gradient from a root or a compiled region apart from the others.
    for (const Graph::EdgeEntry& root : graph.roots()) edges_into[root.port] = 0;
    for (uint32_t v = 0; v < graph.size(); ++v) {
      if (graph.role(v) != FunctionRole::Compiled) continue;
      for (const Graph::EdgeEntry& edge : graph.next_edges(v)) edges_into[edge.port] = 0;
    }
    for (const uint32_t port : suspects) sums_[port].awaited = edges_into.at(port);
    for (uint32_t port = 0; samples_ && port < edges_into.size(); ++port) {
      if (edges_into[port] > 1) sums_[port].awaited = edges_into[port];
    }
  }

  /// Adds one edge's gradient, which may be undefined. Each device calls this on its own thread.
  void add(uint32_t port, const at::Tensor& gradient) {
    const OwnOps guard;
    const std::lock_guard held(mutex_);
    const auto found = sums_.find(port);
    if (found == sums_.end() || found->second.awaited == 0) return;
    Sum& sum = found->second;
    if (gradient.defined()) sum.add(gradient, samples_);
    if (--sum.awaited == 0) sum.settle();
  }

  /// Returns the ports at which every element that was read has cancelled.
  std::vector<uint32_t> cancelled() const {
    const OwnOps guard;
    const std::lock_guard held(mutex_);
    std::vector<uint32_t> ports;
    for (auto& [port, sum] : sums_) {
      sum.settle();
      if (sum.is_noise.defined() && sum.is_noise.item<bool>()) ports.push_back(port);
    }
    return ports;
  }

  /// Returns the node to blame for each port that is reached only through cancelled ports, and
  /// kNone for the others. The blame goes to the last op that read the tensor, such as the division
  /// in `x / x.sum()`.
  std::vector<uint32_t> blame(const Graph& graph) const {
    std::vector<bool> is_cancelled(graph.ports()), is_live(graph.ports());
    for (const uint32_t port : cancelled()) is_cancelled[port] = true;
    for (const Graph::EdgeEntry& root : graph.roots()) is_live[root.port] = true;
    std::vector<uint32_t> blamed(graph.ports(), kNone);
    for (const uint32_t v : graph.order()) {
      bool passes_values = false;
      uint32_t inherited = kNone;
      for (uint32_t port = graph[v].first_port; port < graph.end_port(v); ++port) {
        passes_values |= is_live[port];
        inherited = std::min(inherited, blamed[port]);
      }
      for (const Graph::EdgeEntry& edge : graph.next_edges(v)) {
        uint32_t& culprit = blamed[edge.port];
        if (!passes_values) {
          if (culprit == kNone) culprit = inherited;
        } else if (!is_cancelled[edge.port]) {
          is_live[edge.port] = true;
        } else if (culprit == kNone ||
                   graph[v].node->sequence_nr() > graph[culprit].node->sequence_nr()) {
          culprit = v;
        }
      }
    }
    for (uint32_t port = 0; port < graph.ports(); ++port) {
      if (is_live[port]) blamed[port] = kNone;
    }
    return blamed;
  }

 private:
  static constexpr int64_t kSampleSize = 1024;

  /// The gradients that have come to one port, added up with and without their signs.
  struct Sum {
    uint32_t awaited = 0;
    bool is_unreadable = false;
    double tolerance = 0;
    at::Tensor with_signs, without_signs, is_noise;

    /// Returns the relative size of rounding noise, which is a few units in the last place. The
    /// 16-bit types have so few digits that only one unit can be allowed.
    static double tolerance_for(at::ScalarType type) {
      if (type == at::kDouble) return 0x1p-49;
      if (type == at::kFloat) return 0x1p-20;
      if (type == at::kHalf) return 0x1p-10;
      return 0x1p-7;
    }

    void add(const at::Tensor& gradient, bool samples) {
      is_unreadable |= !internals::has_plain_floats(gradient);
      if (is_unreadable) return;
      at::Tensor part = gradient.reshape({-1});
      if (samples) part = part.slice(0, 0, part.numel(), part.numel() / kSampleSize | 1);
      const at::ScalarType type = part.scalar_type();
      part = part.to(type == at::kDouble ? at::kDouble : at::kFloat);
      tolerance = tolerance_for(type);
      with_signs = with_signs.defined() ? with_signs.add(part) : part.clone();
      without_signs = without_signs.defined() ? without_signs.add(part.abs()) : part.abs();
    }

    /// Decides whether the sum is only noise, without waiting for a device, and frees both sums.
    void settle() {
      if (with_signs.defined() && !is_unreadable) {
        // Inf less Inf is NaN, which fails the comparison, as it should.
        const at::Tensor excess = with_signs.abs().sub(without_signs, tolerance);
        is_noise = excess.le(0).all().logical_and(without_signs.any());
      }
      with_signs = without_signs = at::Tensor();
    }
  };

  const bool samples_;
  mutable std::mutex mutex_;
  mutable ska::flat_hash_map<uint32_t, Sum> sums_;  ///< by port
};

}  // namespace gradwalk
