/// Follows NaN and Inf back over a tape, to the op that made them.
#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>
#include <vector>

#include "../tape/tape.h"
#include "../values/value_checks.h"

namespace gradwalk::trace {

/// Where a NaN or Inf was made. gradwalk/_C.pyi says what each field means.
struct ValueOrigin {
  Id op;
  NonFinite made;
  bool is_exact;
  std::optional<Id> use, nan_maker;
  NonFinite nan_maker_got = 0;
  bool is_ambiguous = false;
};

/// Note [Which values are checked]
/// A value is checked when an op first computes with it. A view, a slice or a lookup cannot make a
/// NaN, so what it reads is not checked: if its result is not finite, neither is its source.
class NonFiniteSearch {
 public:
  NonFiniteSearch(const Tape& tape, const ValueChecks& by_value);

  /// Returns the origin of `holds`, the NaN or Inf that `value` is known to hold.
  ValueOrigin from_value(Id value, NonFinite holds) const;
  /// Returns the origin for an op whose backward gave NaN or Inf, or nullopt if all that it read
  /// and made is finite.
  std::optional<ValueOrigin> from_op(Id op) const;
  /// Returns the origin among the ops [begin, end), which one node ran in a backward pass, or
  /// nullopt if none made a NaN or an Inf.
  std::optional<ValueOrigin> from_ops(Id begin, Id end) const;
  /// Returns the origin for a loss that the program inspected and dropped. That is the first NaN or
  /// +Inf that requires grad, that nothing with a gradient was computed from, and whose op passes
  /// `test`.
  std::optional<ValueOrigin> from_dropped_value(c10::function_ref<bool(Id op)> test) const;

 private:
  using Values = c10::SmallVector<Id, 4>;

  Values sources_of(Id value) const;
  bool only_moves(Id op) const;
  Id worst_of(const Values& values) const;
  ValueOrigin follow(Id value, ValueOrigin origin) const;
  bool is_product(Id op) const;
  Id follow_spared_infinity(Id value, ValueOrigin& origin) const;
  ValueOrigin among_spared(Id value, ValueOrigin origin) const;

  const Tape& tape_;
  std::vector<NonFinite> results_;
  std::vector<bool> spared_;  ///< see Note [Sparing a device]
  /// As `results_`, but an unchecked value has all that its sources have.
  std::vector<NonFinite> may_hold_;
};

}  // namespace gradwalk::trace
