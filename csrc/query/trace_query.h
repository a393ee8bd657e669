/// One question put to a trace: these outputs, these inputs.
#pragma once

#include <memory>
#include <optional>

#include "../graph/graph_query.h"
#include "../record/recorder.h"
#include "input_history.h"

namespace gradwalk::trace {

/// Why a trace may lack part of the forward pass.
enum class Gap : uint8_t { Truncated, Compiled, Transform, Kernel, OtherThread, Outputs, Untraced };

/// What last turned grad mode off before an op, on the op's thread.
struct GradModeOffInfo {
  std::optional<Id> site;
  bool is_bare;
  bool lasted;  ///< it was still off when an output was made
};

/// A copy of an op. gradwalk/_C.pyi says what each field means.
struct OpInfo {
  Id number;
  std::string name;
  OpKind kind;
  Context context;
  std::optional<Id> site, call;
  bool grad_off, inference, engine, is_discrete, is_cut = false;
  std::optional<GradModeOffInfo> grad_mode_off;
};

/// It sees the trace as it was when the query was made. Every function needs the GIL.
class TraceQuery {
 public:
  TraceQuery(std::shared_ptr<const Recorder> recorder, const py::list& outputs,
             const py::list& inputs);

  /// Searches again, letting numbers that left torch come back as `links` and the tape suggest.
  void follow_numbers(const NumberLinks& links);
  /// The frames at which values left torch or, with false, those of all other ops.
  std::vector<Id> frames(bool of_escapes) const;

  std::vector<InputHistory> histories() const;
  /// The ops on the best path from a value on, `count` at most.
  std::vector<OpInfo> path(Id value, size_t count) const;
  /// The value before the next cut after the one at `value`, skipping those on the same line.
  std::optional<Id> next_cut(Id value) const;
  OpInfo op(Id number) const;
  OpInfo maker(Id value) const;
  std::optional<OpInfo> op_of_node(const NodeInfo& node) const;
  const Sites& sites() const { return recorder_->sites(); }

  std::optional<Gap> gap() const;
  const Feeders& feeders() const { return scan_->feeders; }

 private:
  struct Input {
    Id value;
    bool is_leaf;
  };

  Id checked_value(Id value) const;
  OpInfo describe(Id number) const;
  std::optional<GradModeOffInfo> grad_mode_off_before(Id number) const;

  std::shared_ptr<const Recorder> recorder_;
  Tape tape_;  ///< see Note [Queries only read]
  Id recorded_ops_;
  std::vector<Id> outputs_;
  std::vector<Input> inputs_;
  bool outputs_are_whole_ = true;
  std::optional<BackwardScan> scan_;
};

}  // namespace gradwalk::trace
