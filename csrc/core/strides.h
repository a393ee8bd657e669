/// Prefetches nodes whose addresses can be guessed.
#pragma once

#include <array>
#include <utility>

#include "node_type.h"

namespace gradwalk {

/// Speeds up the walk over a narrow graph, which has few loads to overlap. A loop made such a
/// graph, so nodes of one type tend to recur at even distances in memory. Where they do, this class
/// prefetches the node that is some iterations ahead.
class Strides {
 public:
  /// Records the node's address, and prefetches ahead if the distance is the same as last time.
  void guess_ahead(const Node& node, const NodeType& type) {
    Track& track = tracks_[(reinterpret_cast<uintptr_t>(&type) * 0x9E3779B97F4A7C15ull) >> 57];
    const auto here = reinterpret_cast<uintptr_t>(&node);
    const uintptr_t leap = here - std::exchange(track.past[track.next], here);
    track.next = track.next + 1 == kLookBack ? 0 : track.next + 1;
    if (std::exchange(track.leap, leap) != leap) return;
    internals::prefetch(reinterpret_cast<const Node*>(here + leap));
    const auto edges = reinterpret_cast<uintptr_t>(node.next_edges().data());
    internals::prefetch_line(reinterpret_cast<const void*>(edges + leap));
  }

 private:
  /// The distance is measured over this many nodes of a type. That is a whole number of iterations
  /// if the type occurs 1, 2, 3, 4, 6 or 12 times in each.
  static constexpr size_t kLookBack = 12;

  /// The last addresses of one type of node, as a ring, and the last distance that was measured.
  struct Track {
    uintptr_t leap;
    size_t next;
    uintptr_t past[kLookBack];
  };
  std::array<Track, 128> tracks_{};
};

}  // namespace gradwalk
