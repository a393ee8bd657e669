/// Sees what each edge of a graph carries in one backward pass, without waiting for a device.
#pragma once

#include <memory>
#include <vector>

#include "../core/routing.h"
#include "../values/value_checks.h"
#include "cancellation.h"

namespace gradwalk {

/// What a gradient was seen to be. One that cannot be read counts as Values, so that it is never
/// blamed.
enum class Seen : uint8_t { Nothing, Zeros, Values };

/// Returns whether the node's backward makes no NaN or Inf out of moderate values. See
/// Note [Sparing a device].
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
  /// Probes one of the program's own passes. It puts no hook on nodes that only hand on what they
  /// are given, and `finish` reads the .grad of each leaf that has hooks.
  ///
  /// With `may_spare`, and leaves on a device, it also skips the nodes that keep values finite, and
  /// reads the .grad of every leaf. See Note [Sparing a device].
  EdgeProbe(std::shared_ptr<const Graph> graph, bool may_spare);
  /// Probes a pass that gradwalk runs itself. It skips no node, and also searches for cancellation.
  EdgeProbe(std::shared_ptr<const Graph> graph, std::unique_ptr<Cancellation> cancellation);
  ~EdgeProbe() { finish(false); }
  EdgeProbe(const EdgeProbe&) = delete;
  EdgeProbe& operator=(const EdgeProbe&) = delete;

  /// Takes the hooks off. Read the results of `checks` before asking any of the questions below.
  void finish(bool may_read_grads);
  /// Returns the checks of the gradients, whose results may still be on a device.
  std::shared_ptr<ValueChecks> checks() const;
  const Graph& graph() const { return *graph_; }
  /// Returns the search for cancellation. Raises unless the probe is of gradwalk's own pass.
  const Cancellation& cancellation() const;
  /// Returns whether the probe could attach its hooks, and they have not run in a second pass.
  bool has_seen_pass() const;
  bool is_sparing() const { return is_sparing_; }
  /// Returns whether the program has hooks that run before a node other than a leaf's.
  bool has_inner_hooks() const { return has_inner_hooks_; }
  /// Returns whether the probe checked this node, by a hook or by reading its leaf's .grad.
  bool has_checked(uint32_t node_nr) const { return hooked_[node_nr] >= Hooked::InGrad; }
  /// Returns whether the probe spared this node, and so assumes that it hands on what it is given.
  bool has_spared(uint32_t node_nr) const { return hooked_[node_nr] == Hooked::Spared; }
  /// Returns whether the node has no pre-hooks, so that only the graph's nodes lie between its
  /// check and the earlier checks.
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
  /// Returns what every edge carried and what every node was given.
  Traffic traffic() const;
  /// Returns what each edge delivered. An edge differs from AsExpected only if its node is opaque,
  /// and gave less than it got.
  std::vector<Delivery> deliveries() const;

  struct Log;

 private:
  /// How the probe observes a node. The order matters: a node is checked from InGrad on, and by a
  /// hook from After on.
  enum class Hooked : uint8_t { No, Spared, InGrad, After, AfterWithInputs, AtReceivers };

  /// Puts the hooks on the nodes, unless another thread is in a pass.
  void attach(bool every_node);
  /// Checks the .grad of the leaves that have hooks or, when sparing, of all leaves.
  void check_grads();

  std::shared_ptr<const Graph> graph_;
  std::shared_ptr<Log> log_;
  std::vector<Hooked> hooked_;  // by node; empty if it could not attach
  std::vector<uint32_t> receivers_;
  bool is_attached_ = false, is_sparing_ = false, has_inner_hooks_ = false;
};

}  // namespace gradwalk
