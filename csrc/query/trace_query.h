/// Answers questions about a trace, for one set of outputs and one set of inputs.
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

/// A view of the trace as it was when the query was made. Every function needs the GIL.
class TraceQuery {
 public:
  TraceQuery(std::shared_ptr<const Recorder> recorder, const py::list& outputs,
             const py::list& inputs);

  /// Returns a query with the same outputs and these leaves as its inputs. They are looked up as
  /// they were when this query was made.
  std::unique_ptr<TraceQuery> about(const py::list& leaves) const;
  /// Returns the site at which a leaf's .grad was last filled with zeros or, failing that, assigned
  /// to.
  std::optional<Id> site_of_grad_change(py::handle leaf) const;
  /// Searches again, letting numbers that left torch come back as `links` and the tape suggest.
  void follow_numbers(const NumberLinks& links);
  /// Makes this one value take the place of the outputs from now on.
  void focus(Id value);
  /// Returns the frames at which values left torch or, with false, those of all other ops. Backward
  /// passes are left out.
  std::vector<Id> frames(bool of_escapes) const;

  /// Returns the history of each input, in order.
  std::vector<InputHistory> histories() const;
  /// Returns the first ops, `count` at most, on the best path from a value to the outputs.
  std::vector<OpInfo> path(Id value, size_t count) const;
  /// Returns the value before the next cut on the best path, after the cut at `value`.
  std::optional<Id> next_cut(Id value) const;
  OpInfo op(Id number) const;
  /// Returns the op that made a value.
  OpInfo maker(Id value) const;
  /// Returns the op that made an autograd node, if it was recorded.
  std::optional<OpInfo> op_of_node(const NodeInfo& node) const;
  /// Returns the forward op whose derivative an op of a backward pass is part of.
  std::optional<OpInfo> forward_op(Id op) const;
  const Sites& sites() const { return recorder_->sites(); }

  /// Returns the first reason why the trace may lack part of the forward pass, if there is any.
  std::optional<TraceGap> gap() const;
  Feeders feeders() const;
  /// Returns whether the outputs are made from a gradient whose pass went through this op.
  bool is_differentiated(Id op) const;

  /// Returns where the NaN or Inf in an output came from, or nullopt if the trace never met it.
  std::optional<ValueOrigin> origin_of_output(size_t output, NonFinite holds) const;
  /// Returns the origin of a NaN or Inf that this op read or made, if there is one.
  std::optional<ValueOrigin> origin_at_op(Id op) const;
  /// Returns the origin of a NaN or Inf among the ops that this node's backward last ran.
  std::optional<ValueOrigin> origin_in_backward(const NodeInfo& node) const;
  /// Returns the origin for a loss that was NaN or +Inf, and so got no backward pass. A value
  /// counts as a loss if it was made on the line of one that had a pass or, if the program
  /// `has_died`, at any time since the last pass.
  std::optional<ValueOrigin> origin_of_dropped_loss(bool has_died) const;
  /// Returns, for each output, the positions of the inputs whose values reach it, through cuts or
  /// not.
  std::vector<std::vector<size_t>> inputs_behind_outputs() const;
  /// Searches the outputs for idle summands, taking the inputs at these positions as the
  /// parameters.
  std::unique_ptr<TermSearch> search_terms(const std::vector<size_t>& inputs) const;

  // These are defined in op_search.cpp and recomputation.cpp. gradwalk/_C.pyi documents them.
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

  /// Returns the scan of the tape, which runs on first need. Hold the lock.
  const BackwardScan& scan() const;
  Id op_number_of(NodeId node, uintptr_t address) const;
  /// Returns `value`, or throws if the tape has no such value.
  Id checked_value(Id value) const;
  /// Returns a copy of an op for Python, or throws if the tape has no such op.
  OpInfo describe(Id number) const;
  OpInfo origin_of_value(Id value) const;
  /// Returns the run of the node that an op of a backward pass is part of; null for any other op.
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
