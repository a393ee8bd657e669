/// Finds the best path to the outputs for every value on a tape.
#pragma once

#include <tuple>
#include <vector>

#include "tape_link.h"

namespace gradwalk::trace {

/// A summary of one path from a value to the outputs.
///
/// A *cut* is a link that values took and no edge of the graph followed. The best path has the
/// fewest cuts, so that a harmless detach with a sound path around it is never blamed; among those,
/// the fewest guesses, and then the earliest first cut.
struct Path {
  uint32_t cuts = UINT32_MAX;
  uint32_t guesses = 0;   ///< links that values may not really have taken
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

/// Keeps the best path of each value, as a BackwardScan passes it the links.
class CutSearch {
 public:
  CutSearch(const Tape& tape, const Sites& sites)
      : tape_(tape), sites_(sites), paths_(tape.values.size()) {}

  const Path& operator[](Id value) const { return paths_[value]; }

  void add_output(Id value) { paths_[value].cuts = 0; }
  /// Extends the best path of `link.to` back to `link.from`, and keeps it if it is better.
  void follow(const TapeLink& link);
  /// Lets a number that left torch go on as the value `entry`, if that is a better path.
  void link_number(Id number, Id entry, uint32_t guesses);

 private:
  bool is_weight_update(const TapeLink& link) const;
  void keep_better(Path& best, Path path) const;

  const Tape& tape_;
  const Sites& sites_;
  std::vector<Path> paths_;
};

}  // namespace gradwalk::trace
