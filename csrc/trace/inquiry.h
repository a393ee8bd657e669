/// One question put to a trace: these outputs, these inputs. Python calls this Inquiry.
#pragma once

#include <memory>
#include <optional>

#include "lead.h"
#include "recorder.h"

namespace gradwalk::trace {

/// A copy of an op, with what the wording needs from around it.
struct OpInfo {
  Op op;
  Id number;
  std::string name;
  bool discrete;     ///< on a way: the value that it made there is integer or boolean
  bool cut = false;  ///< on a way: the step through it is a cut
  std::optional<Switch> grad_switch;  ///< what last turned grad mode off
  bool switch_stayed = false;         ///< ... and it was still off when the outputs were made
};

/// Every function needs the GIL.
class Inquiry {
 public:
  Inquiry(std::shared_ptr<Recorder> recorder, const py::list& outputs, const py::list& inputs);

  /// Searches again, letting numbers that left torch come back as `links` and the tape suggest.
  void follow_numbers(const Links& links);
  /// The frames at which values left torch, and those of all other ops.
  std::pair<std::vector<Id>, std::vector<Id>> escapes_and_entries() const;

  std::vector<Lead> leads();
  /// The ops on the best way from a value on, `count` at most.
  std::vector<OpInfo> way(Id value, size_t count) const;
  /// The value before the next cut after the one at `value`, skipping those on the same line.
  std::optional<Id> next_cut(Id value) const;
  OpInfo op(Id number) const;
  OpInfo maker(Id value) const;
  std::optional<Id> op_of_node(uint64_t sequence_nr, uint64_t thread_id) const;

  /// Why the trace may lack part of the forward pass, or "".
  std::string gap() const;
  std::optional<Id> last_entry() const;
  std::optional<Id> first_engine_op() const;

 private:
  void add_output(py::handle output, const Edge& root);
  Id value_at(const Edge& edge);
  OpInfo describe(Id number) const;

  std::shared_ptr<Recorder> recorder_;
  std::vector<Id> outputs_;
  std::vector<std::pair<Id, bool>> inputs_;  // value, is_leaf
  std::vector<bool> lost_;
  bool outputs_seen_ = true;
  std::optional<Flow> flow_;
};

}  // namespace gradwalk::trace
