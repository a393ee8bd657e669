/// Finds where a gradient turned to None or to zeros, in a probed pass.
#pragma once

#include "edge_probe.h"

namespace gradwalk {

/// The reason why one port got nothing or zeros.
struct Blame {
  uint32_t node_nr = kNone;  ///< where the gradient was last seen
  /// A factor that is zero now, but gets a gradient itself, is all that stands in the way.
  bool awaits_factor = false;
  bool is_own = true;  ///< only views and casts lie between that node and this port
};

/// Returns the reason for each port that got nothing or zeros. It may wait for a device.
std::vector<Blame> blame_endings(const EdgeProbe& probe);

}  // namespace gradwalk
