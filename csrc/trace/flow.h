/// The search for cuts: for every value on a tape, its best way to the outputs.
///
/// A *cut* is a step that values took and no edge of the graph followed. The best way has the
/// fewest cuts, so that a harmless detach with a sound way around it is never blamed; among those,
/// the fewest inferred steps, and then the earliest first cut. One pass from the end of the tape
/// finds all of them, so each input then costs next to nothing.
#pragma once

#include <unordered_map>
#include <vector>

#include "sites.h"
#include "tape.h"

namespace gradwalk::trace {

/// For a frame at which Python data entered torch, the frames at which it may have left.
using Links = std::unordered_map<Id, std::vector<Id>>;

class Flow {
 public:
  struct Way {
    uint32_t cuts = UINT32_MAX;
    uint32_t doubts = 0;
    Id next = kNoId;       ///< the next value on it
    Id first_cut = kNoId;  ///< the value that its first cut leads to
    Id cut_from = kNoId;   ///< ... and the one that it leads from
    Id rival_cut = kNoId;  ///< `first_cut` of a way with as few cuts, if that is on another line

    bool exists() const { return cuts != UINT32_MAX; }
    bool beats(const Way& other) const;
  };
  struct Fate {
    Way way;
    Id first_use = kNoId;  ///< the first op that reads it and feeds the outputs
    Id end = kNoId;        ///< the op that made the last result computed from it
    Id last_use = kNoId;   ///< the last op that a module ran on it, or that joined it with others
    Id escape = kNoId;     ///< the first op at which something computed from it left torch
    bool linked = false;   ///< the graph leads here
    bool fed = false;      ///< `.backward()` brings a tensor here, be it zeros
    bool hidden = false;   ///< ... through a reentrant checkpoint
    bool read = false;
    bool kept = false;  ///< read by more than its own line's logging
  };

  Flow(const Tape& tape, const Sites& sites, const std::vector<Id>& outputs, const Links* links);

  size_t size() const { return fates_.size(); }
  const Fate& operator[](Id value) const { return fates_.at(value); }
  /// A value that the trace did not see computed feeds the outputs.
  bool has_unseen_source() const { return has_unseen_source_; }
  bool has_source_abroad() const { return has_source_abroad_; }
  /// Memory that no op wrote feeds the outputs.
  bool has_unseen_kernel() const { return has_unseen_kernel_; }
  /// The last op that feeds the outputs and took a number from Python, or kNoId.
  Id last_entry() const { return last_entry_; }
  /// The first op of a backward pass that feeds the outputs, or kNoId.
  Id first_engine_op() const { return first_engine_op_; }
  /// The op at which the value, or what it came from, stopped requiring grad; or kNoId.
  Id lost_grad_at(Id value);

 private:
  bool is_cut(Id from, Role role, Id to) const;
  bool is_update(Id from, Id to) const;
  bool is_cut_in_place(Id to) const;
  void offer(Way& best, Way way) const;
  void pass(Id from, Id to, bool cut, bool by_use);
  void visit(Id op);
  void link(Id op, const Links& links);

  const Tape& tape_;
  const Sites& sites_;
  std::vector<Fate> fates_;
  std::vector<Id> lost_;
  bool has_unseen_source_ = false;
  bool has_source_abroad_ = false;
  bool has_unseen_kernel_ = false;
  Id last_entry_ = kNoId;
  Id first_engine_op_ = kNoId;
  // While the pass runs: the next value on the tape that Python data became.
  std::unordered_map<Id, Id> entry_by_frame_;
  std::unordered_map<float, Id> entry_by_number_;
  Id entry_in_call_ = kNoId;
  Id call_frame_ = kNoId;
  size_t next_number_;
};

}  // namespace gradwalk::trace
