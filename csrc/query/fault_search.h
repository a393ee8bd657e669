/// Groups obstacles by the lines that caused them, and finds those lines on a tape.
#pragma once

#include "../graph/obstacles.h"
#include "trace_query.h"

namespace gradwalk::trace {

/// The write that changed a saved tensor.
struct FaultyWrite {
  Id op;
  bool is_view, is_weight;
};

/// How a pass comes to a node that an earlier one has run.
struct Reuse {
  std::optional<Id> made, used;  // ops
  std::optional<Id> pass_site;
  bool is_root = false;
  bool made_again = false, used_before = false, weights_changed = false;
};

/// Obstacles that one edit removes. gradwalk/_C.pyi says what each field means.
struct Fault {
  Obstacle obstacle;
  std::optional<Id> op, forward_op;
  std::optional<FaultyWrite> write;
  std::optional<Reuse> reuse;
  std::vector<size_t> inputs;
  std::vector<Id> carried;  // ops
};

/// Groups the obstacles into faults. `query` may be null. With `spares_own_pass`, it is no fault
/// that a pass from these same roots has freed the graph. Needs the GIL.
std::vector<Fault> find_faults(const Obstacles& obstacles, const TraceQuery* query,
                               bool spares_own_pass);

}  // namespace gradwalk::trace
