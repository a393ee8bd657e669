/// Finds from the tape which values get a gradient. Unlike the graph, it sees into checkpoints.
#pragma once

#include <vector>

#include "tape_link.h"

namespace gradwalk::trace {

/// Passes gradients back from the outputs, as a BackwardScan passes it the links.
class GradientSearch {
 public:
  /// What a backward pass would bring to one value.
  struct TracedArrival {
    bool linked = false;  ///< edges of the graph lead here
    bool fed = false;     ///< `.backward()` brings a tensor here, even if it is zeros
    bool through_checkpoint = false;
    bool live = false;  ///< ... by a path with no op that is marked as giving zeros
  };

  explicit GradientSearch(const Tape& tape) : tape_(tape), arrivals_(tape.values.size()) {}

  const TracedArrival& operator[](Id value) const { return arrivals_[value]; }

  void add_output(Id value) {
    TracedArrival& arrival = arrivals_[value];
    arrival.linked = arrival.fed = arrival.live = tape_.values[value].grad;
  }

  /// Passes what arrives at `link.to` on to `link.from`, if the link carries a gradient.
  void follow(const TapeLink& link) {
    if (!link.carries_gradient) return;
    TracedArrival& arrival = arrivals_[link.from];
    const TracedArrival& later = arrivals_[link.to];
    // The engine runs every Function that the graph leads to, with zeros if nothing else arrives.
    const bool fed = link.op.kind == OpKind::Result ? later.linked : later.fed;
    arrival.linked |= later.linked;
    arrival.fed |= fed;
    arrival.live |= later.live && !link.op.zeroes;
    arrival.through_checkpoint |=
        fed && (later.through_checkpoint || link.op.context == Context::Checkpoint);
  }

  /// Follows an edge of the graph along which no value flows.
  void follow_edge(Id from, Id to) { arrivals_[from].linked |= arrivals_[to].linked; }

 private:
  const Tape& tape_;
  std::vector<TracedArrival> arrivals_;
};

}  // namespace gradwalk::trace
