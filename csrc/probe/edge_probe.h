/// Sees what each edge of a graph carries in one backward pass, without waiting for a device.
#pragma once

#include <memory>
#include <vector>

#include "../core/routing.h"
#include "../values/value_checks.h"
#include "cancellation.h"

namespace gradwalk {

/// What cannot be read counts as Values: it must never be blamed.
enum class Seen : uint8_t { Nothing, Zeros, Values };

/// Whether its backward makes no NaN or Inf of moderate values. See Note [Sparing a device].
bool keeps_finite_in_backward(const Graph& graph, uint32_t node_nr);

/// Note [Hooks and threads]
/// The engine reads a node's hooks without a lock. So they are put in and taken out only while no
/// other thread is in a backward pass; the GIL keeps one from starting meanwhile. A probe that
/// cannot put them in sees nothing. One that cannot take them out leaves them idle, for the next.
///
/// Note [No post hook on a compiled region]
/// A node with a post hook cannot free its incoming gradients early, and CUDA graphs that were
/// recorded without one then refuse to replay. What such a node hands on is seen where it arrives.
class EdgeProbe {
 public:
  /// For a pass of the program's. It passes over the nodes that only hand on what they are given.
  /// In `finish` it reads the .grad of each leaf that has hooks.
  /// If it `may_spare`, and the leaves are on a device, it passes over tame nodes too, and reads
  /// that of every leaf. See Note [Sparing a device].
  EdgeProbe(std::shared_ptr<const Graph> graph, bool may_spare);
  /// For a pass of gradwalk's own.
  EdgeProbe(std::shared_ptr<const Graph> graph, std::unique_ptr<Cancellation> cancellation);
  ~EdgeProbe() { finish(false); }
  EdgeProbe(const EdgeProbe&) = delete;
  EdgeProbe& operator=(const EdgeProbe&) = delete;

  /// Takes the hooks off. Read `checks` before any of the questions below.
  void finish(bool may_read_grads);
  std::shared_ptr<ValueChecks> checks() const;
  const Graph& graph() const { return *graph_; }
  const Cancellation& cancellation() const;
  /// Whether it has seen its own pass, and no other.
  bool has_seen_pass() const;
  bool is_sparing() const { return is_sparing_; }
  /// Whether the program has hooks that run before a node other than a leaf's.
  bool has_inner_hooks() const { return has_inner_hooks_; }
  bool has_checked(uint32_t node_nr) const { return hooked_[node_nr] >= Hooked::InGrad; }
  /// Whether it has spared this node, and so takes it to hand on what it is given.
  bool has_spared(uint32_t node_nr) const { return hooked_[node_nr] == Hooked::Spared; }
  /// Whether nothing but the graph's nodes comes between a node's check and those before it.
  bool has_no_hooks(uint32_t node_nr) const;

  /// What an edge carried, or what a node was given once the program's hooks had run.
  struct Carried {
    Seen seen = Seen::Nothing;
    NonFinite holds = ValueChecks::kUnchecked;
    bool is_half = false;
  };
  struct Traffic {
    std::vector<Carried> along;  ///< by edge
    std::vector<Carried> into;   ///< by node
  };
  Traffic traffic() const;
  /// By edge. One is blamed only if its node is opaque, and got more than it gave.
  std::vector<Delivery> deliveries() const;

  struct Log;

 private:
  /// From InGrad on a node is checked, and from After on by a hook.
  enum class Hooked : uint8_t { No, Spared, InGrad, After, AfterWithInputs, AtReceivers };

  void attach(bool every_node);
  void check_grads();

  std::shared_ptr<const Graph> graph_;
  std::shared_ptr<Log> log_;
  std::vector<Hooked> hooked_;  // by node; empty if it could not attach
  std::vector<uint32_t> receivers_;
  bool is_attached_ = false, is_sparing_ = false, has_inner_hooks_ = false;
};

}  // namespace gradwalk
