/// Finds the tensors at which gradients meet, and leave nothing but rounding noise.
#pragma once

#include <mutex>

#include "../core/graph.h"
#include "../values/readable.h"

namespace gradwalk {

/// Only a port with several edges into it is looked at. What cancels inside one op's backward, as
/// the gradient of a bias before a norm does, is the ordinary working of that op.
class Cancellation {
 public:
  /// The first pass over a graph reads a sample of each gradient, which is cheap and clears nearly
  /// every port. A second one, given the `suspects` of the first, reads all of those.
  Cancellation(const Graph& graph, const std::vector<uint32_t>& suspects)
      : samples_(suspects.empty()) {
    std::vector<uint32_t> edges_into(graph.ports());
    for (uint32_t v = 0; v < graph.size(); ++v) {
      for (const Graph::EdgeEntry& edge : graph.next_edges(v)) ++edges_into[edge.port];
    }
    // What comes from a root or a compiled region is not seen by itself.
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

  /// One edge's gradient, which may be undefined. Each device calls this on a thread of its own.
  void add(uint32_t port, const at::Tensor& gradient) {
    const OwnOps guard;
    const std::lock_guard held(mutex_);
    const auto found = sums_.find(port);
    if (found == sums_.end() || found->second.awaited == 0) return;
    Sum& sum = found->second;
    if (gradient.defined()) sum.add(gradient, samples_);
    if (--sum.awaited == 0) sum.settle();
  }

  /// The ports at which all that was read has cancelled.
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

  /// For each port that is reached only through cancelled ones, the node to blame; else kNone.
  /// That is the last op to have read the tensor, as the division in `x / x.sum()`.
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

    void add(const at::Tensor& gradient, bool samples) {
      is_unreadable |= !internals::has_plain_floats(gradient);
      if (is_unreadable) return;
      at::Tensor part = gradient.reshape({-1});
      if (samples) part = part.slice(0, 0, part.numel(), part.numel() / kSampleSize | 1);
      const at::ScalarType type = part.scalar_type();
      part = part.to(type == at::kDouble ? at::kDouble : at::kFloat);
      // A few units in the last place. The short types have so few that only one can be allowed.
      tolerance = type == at::kDouble  ? 0x1p-49
                  : type == at::kFloat ? 0x1p-20
                  : type == at::kHalf  ? 0x1p-10
                                       : 0x1p-7;
      with_signs = with_signs.defined() ? with_signs.add(part) : part.clone();
      without_signs = without_signs.defined() ? without_signs.add(part.abs()) : part.abs();
    }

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
