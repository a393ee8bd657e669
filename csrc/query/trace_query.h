/// One question put to a trace: these outputs, these inputs.
#pragma once

#include <memory>
#include <optional>

#include "../graph/graph_query.h"
#include "../record/recorder.h"
#include "input_history.h"
#include "non_finite_search.h"
#include "term_search.h"

namespace gradwalk::trace {

/// Why a trace may lack part of the forward pass.
enum class TraceGap : uint8_t {
  Truncated,
  Compiled,
  Transform,
  Kernel,
  OtherThread,
  Outputs,
  Untraced
};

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
  bool has_zero_derivative = false;
  bool creates_graph = false;
  bool is_boolean = false;
};

/// It sees the trace as it was when the query was made. Every function needs the GIL.
class TraceQuery {
 public:
  TraceQuery(std::shared_ptr<const Recorder> recorder, const py::list& outputs,
             const py::list& inputs);

  /// The same question about other leaves, which are looked up as they were when it was first put.
  std::unique_ptr<TraceQuery> about(const py::list& leaves) const;
  /// Where the .grad of a leaf was last filled with zeros or, failing that, assigned to.
  std::optional<Id> site_of_grad_change(py::handle leaf) const;
  /// Searches again, letting numbers that left torch come back as `links` and the tape suggest.
  void follow_numbers(const NumberLinks& links);
  /// From now on, the question is about this one value in the place of the outputs.
  void focus(Id value);
  /// The frames at which values left torch or, with false, those of all other ops.
  std::vector<Id> frames(bool of_escapes) const;

  std::vector<InputHistory> histories() const;
  /// The ops on the best path from a value on, `count` at most.
  std::vector<OpInfo> path(Id value, size_t count) const;
  /// The value before the next cut after the one at `value`.
  std::optional<Id> next_cut(Id value) const;
  OpInfo op(Id number) const;
  OpInfo maker(Id value) const;
  std::optional<OpInfo> op_of_node(const NodeInfo& node) const;
  /// For an op of a backward pass, the op whose derivative it is part of.
  std::optional<OpInfo> forward_op(Id op) const;
  const Sites& sites() const { return recorder_->sites(); }

  std::optional<TraceGap> gap() const;
  Feeders feeders() const;
  /// Whether the outputs are made from a gradient whose pass went through this op.
  bool is_differentiated(Id op) const;

  /// Where the NaN or Inf in an output came from; nothing if the trace never met that output.
  std::optional<ValueOrigin> origin_of_output(size_t output, NonFinite holds) const;
  std::optional<ValueOrigin> origin_at_op(Id op) const;
  std::optional<ValueOrigin> origin_in_backward(const NodeInfo& node) const;
  /// For a loss that was NaN or +Inf, and so got no backward pass. A loss is what is made on the
  /// line of another that had one or, if the program `has_died`, anything since the last pass.
  std::optional<ValueOrigin> origin_of_dropped_loss(bool has_died) const;
  /// For each output, the positions of the inputs whose values reach it, through cuts or not.
  std::vector<std::vector<size_t>> inputs_behind_outputs() const;
  /// For the inputs at these positions, as parameters.
  std::unique_ptr<TermSearch> search_terms(const std::vector<size_t>& inputs) const;

  // In op_search.cpp and recomputation.cpp. gradwalk/_C.pyi says what each gives.
  using Failure = std::tuple<std::string, std::optional<Id>, std::vector<OpInfo>>;
  using Parting = std::tuple<OpInfo, OpInfo, bool>;
  std::vector<OpInfo> ops_named(const std::vector<std::string>& names) const;
  std::vector<OpInfo> sources(Id op) const;
  std::vector<OpInfo> readers(Id op) const;
  std::optional<Failure> failed_op() const;
  std::optional<OpInfo> last_differentiated() const;
  std::vector<Id> cuts() const;
  std::optional<Id> site_of_freeing_pass(Id value) const;
  std::vector<Parting> partings() const;

  // For other searches, which must hold `lock()`. These return kNoId where there is no op.
  Recorder::Lock lock() const { return recorder_->lock(); }
  const Tape& tape() const { return tape_; }
  Id op_number_of(const Node& node) const;
  Id forward_op_of(Id op) const;
  bool made_after_trace(const Node& node) const;

 private:
  TraceQuery(const TraceQuery& other);  // without its inputs

  struct Input {
    Id value;
    bool is_leaf;
  };

  /// Made on first need. Hold the lock.
  const BackwardScan& scan() const;
  Id op_number_of(NodeId node, uintptr_t address) const;
  Id checked_value(Id value) const;
  OpInfo describe(Id number) const;
  OpInfo origin_of_value(Id value) const;
  const NodeRun* run_of(Id op) const;
  std::optional<GradModeOffInfo> grad_mode_off_before(Id number) const;

  std::shared_ptr<const Recorder> recorder_;
  Tape tape_;  ///< see Note [Queries only read]
  Id recorded_ops_, recorded_values_;
  std::vector<Id> outputs_;
  std::vector<Input> inputs_;
  bool outputs_are_whole_ = true;
  std::vector<Id> value_of_output_;
  std::optional<NumberLinks> links_;
  mutable std::optional<BackwardScan> scan_;
  mutable std::optional<ska::flat_hash_set<Id>> differentiated_;
};

}  // namespace gradwalk::trace
