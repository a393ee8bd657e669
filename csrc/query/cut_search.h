/// For every value on a tape, its best path to the outputs.
#pragma once

#include <tuple>
#include <vector>

#include "step.h"

namespace gradwalk::trace {

/// A *cut* is a step that values took and no edge of the graph followed. The best path has the
/// fewest cuts, so that a harmless detach with a sound path around it is never blamed; among those,
/// the fewest guesses, and then the earliest first cut.
struct Path {
  uint32_t cuts = UINT32_MAX;
  uint32_t guesses = 0;   ///< steps that values may not really have taken
  Id next = kNoId;        ///< the next value on it
  Id before_cut = kNoId;  ///< the value that its first cut leads from
  Id after_cut = kNoId;   ///< ... and the one that it leads to
  Id other_cut = kNoId;   ///< `after_cut` of a path that is as good, if that is on another line

  bool exists() const { return cuts != UINT32_MAX; }
  bool beats(const Path& other) const {
    return std::tie(cuts, guesses, after_cut, next) <
           std::tie(other.cuts, other.guesses, other.after_cut, other.next);
  }
};

class CutSearch {
 public:
  CutSearch(const Tape& tape, const Sites& sites)
      : tape_(tape), sites_(sites), paths_(tape.values.size()) {}

  const Path& operator[](Id value) const { return paths_[value]; }

  void add_output(Id value) { paths_[value].cuts = 0; }
  void follow(const TapeLink& step);
  /// Lets a number that left torch go on as the value `entry`, if that is a better path.
  void link(Id number, Id entry, uint32_t guesses);

 private:
  bool is_weight_update(const TapeLink& step) const;
  void offer(Path& best, Path path) const;

  const Tape& tape_;
  const Sites& sites_;
  std::vector<Path> paths_;
};

}  // namespace gradwalk::trace
