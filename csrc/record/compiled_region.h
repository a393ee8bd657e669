/// Puts the ops of a compiled region on a tape, though the compiled code announces none of them.
#pragma once

#include "../core/graph.h"
#include "recorder.h"

namespace gradwalk::trace {

/// Note [Compiled regions]
/// Python runs the region's FX graph once, on fake tensors and under a trace of its own. Whenever
/// the real region has run, that trace's ops are copied to the real tape, between the real inputs
/// and outputs. The search for cuts then need not know that anything was compiled.
///
/// Everything here needs the GIL.
class CompiledRegion {
 public:
  /// One call of the real, compiled region.
  struct Call {
    std::shared_ptr<Recorder> recorder;
    Id site = kNoId;
    Reads inputs;
    bool is_recorded = false;
  };

  /// Notes the fake inputs. Call it on the thread that `fake_run` records, before the FX graph
  /// runs.
  CompiledRegion(std::shared_ptr<Recorder> fake_run, const Tensors& inputs);
  /// Notes the fake outputs, and the ops whose derivative is zero. Call it when the FX graph has
  /// run.
  void finish(const Tensors& inputs, const Tensors& outputs, const Graph& fake_graph);

  /// Records the start of a real call. Call it before the region runs, and keep the region's own
  /// ops out of the trace.
  static Call enter(std::shared_ptr<Recorder> recorder, const Tensors& inputs);
  /// Copies the region's ops to the tape after a real call. Without a `region`, each output counts
  /// as made from all the inputs.
  static void leave(const Call& call, const CompiledRegion* region, const Tensors& inputs,
                    const Tensors& outputs);

 private:
  std::vector<Id> values_of(const Tensors& tensors) const;
  void copy_into(const Call& call, const std::vector<Id>& sites, const Tensors& inputs,
                 const Tensors& outputs) const;

  std::shared_ptr<Recorder> fake_run_;
  std::vector<Id> inputs_before_, inputs_after_, outputs_;
  ska::flat_hash_set<Id> zeroing_ops_;
  Id first_op_ = 0;  ///< those before it only introduce the inputs
};

}  // namespace gradwalk::trace
