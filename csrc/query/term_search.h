/// Takes a loss apart into its summands, and finds those that train nothing.
#pragma once

#include <optional>
#include <vector>

#include "cut_search.h"

namespace gradwalk::trace {

/// A summand of the loss that trains nothing. gradwalk/_C.pyi says what each field means.
struct IdleTerm {
  Id value;
  Id added;
  std::optional<Id> made_at, added_at;  // sites
  std::optional<Id> gradient, escape, zeroed_by;
  bool is_subtracted = false;
};

/// Finds the idle summands of a loss. A summand is *idle* if its value depends on the parameters,
/// and it sends them no gradient.
class TermSearch {
 public:
  /// Runs the search. `parameters` are the values that the parameters hold now. If `links` is not
  /// null, numbers that left torch come back where that search says.
  TermSearch(const Tape& tape, const Sites& sites, const std::vector<Id>& roots,
             const std::vector<Id>& parameters, const CutSearch* links);

  /// The idle summands. It is empty unless some summand does train the parameters, since otherwise
  /// the loss is meant for other parameters.
  std::vector<IdleTerm> terms;
  /// Whether a Python number is added to the loss after a number that depends on the parameters has
  /// left torch.
  bool may_hide_number = false;

  /// Returns whether a result of this op also goes into a summand that trains.
  bool feeds_trained_term(Id op) const;

 private:
  /// What is known of one value, as bits.
  enum Flag : uint8_t {
    kParameter = 1,
    kDepends = 2,   ///< it depends on the value of a parameter
    kTrains = 4,    ///< a gradient goes from here to a parameter
    kSlope = 8,     ///< it is a smooth function of a gradient that was taken without create_graph
    kSummand = 16,  ///< it is a summand of the loss, and has a gradient
    kSeen = 32,
    kFeedsTrained = 64,
    kFeedsEstimator = 128,
  };
  using Values = c10::SmallVector<Id, 4>;
  /// A summand that is waiting to be taken apart. `added` is the op at which it joins the part of
  /// the loss that trains, or kNoId.
  struct PendingSummand {
    Id value;
    Id added;
    bool is_subtracted;
  };

  /// Returns whether the value has any of these flags.
  bool has(Id value, uint8_t flags) const {
    return value >= first_ && flags_[value - first_] & flags;
  }
  void set(Id value, uint8_t flags) { flags_[value - first_] |= flags; }
  const std::string& name_of(const Op& op) const { return tape_.names[op.name]; }

  void spread(Id op);
  bool keeps_slope(Id op) const;
  void link_number(Id escape);
  Values sources_of(Id value) const;
  std::optional<Values> summands_of(Id value) const;
  void take_apart(const std::vector<Id>& roots);
  void add_term(const PendingSummand& visit, Id escape = kNoId);
  void add_gradients(const PendingSummand& visit);
  Id twin_of(Id constant) const;
  bool is_hard_part(Id constant) const;
  void spread_back(Flag flag);
  void drop_straight_through();

  const Tape& tape_;
  const Sites& sites_;
  const CutSearch* links_;
  Id first_ = kNoId;  ///< no earlier value can depend on a parameter
  Id first_escape_ = kNoId;
  std::vector<uint8_t> flags_;
  std::vector<std::pair<Id, Id>> added_numbers_;  // a sum, and the op at which its number left
  std::vector<Id> trained_terms_;
};

}  // namespace gradwalk::trace
