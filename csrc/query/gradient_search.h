/// Which values get a gradient, by the tape. It sees into checkpoints, as the graph does not.
#pragma once

#include <vector>

#include "step.h"

namespace gradwalk::trace {

class GradientSearch {
 public:
  struct TracedArrival {
    bool linked = false;  ///< edges of the graph lead here
    bool fed = false;     ///< `.backward()` brings a tensor here, be it zeros
    bool through_checkpoint = false;
    bool live = false;  ///< ... by a path with no op that is marked as giving zeros
  };

  explicit GradientSearch(const Tape& tape) : tape_(tape), arrivals_(tape.values.size()) {}

  const TracedArrival& operator[](Id value) const { return arrivals_[value]; }

  void add_output(Id value) {
    TracedArrival& arrival = arrivals_[value];
    arrival.linked = arrival.fed = arrival.live = tape_.values[value].grad;
  }

  void follow(const TapeLink& step) {
    if (!step.carries_gradient) return;
    TracedArrival& arrival = arrivals_[step.from];
    const TracedArrival& later = arrivals_[step.to];
    // The engine runs every Function that the graph leads to, with zeros if nothing else arrives.
    const bool fed = step.op.kind == OpKind::Result ? later.linked : later.fed;
    arrival.linked |= later.linked;
    arrival.fed |= fed;
    arrival.live |= later.live && !step.op.zeroes;
    arrival.through_checkpoint |=
        fed && (later.through_checkpoint || step.op.context == Context::Checkpoint);
  }

  /// For an edge along which no value flows.
  void follow_edge(Id from, Id to) { arrivals_[from].linked |= arrivals_[to].linked; }

 private:
  const Tape& tape_;
  std::vector<TracedArrival> arrivals_;
};

}  // namespace gradwalk::trace
