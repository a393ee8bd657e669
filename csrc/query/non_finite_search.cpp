#include "non_finite_search.h"

#include <c10/util/flat_hash_map.h>

#include "../arithmetic.h"

namespace gradwalk::trace {
namespace {

constexpr NonFinite kNotChecked = ValueChecks::kUnchecked;

}  // namespace

NonFiniteSearch::NonFiniteSearch(const Tape& tape, const ValueChecks& by_value)
    : tape_(tape), results_(by_value.results()), spared_(by_value.spared()) {
  spared_.resize(tape.values.size());
  results_.resize(tape.values.size(), kNotChecked);
  for (Id value = results_.size(); value-- > 0;) {
    if (results_[value] % kNotChecked == 0 || !only_moves(tape.values[value].op)) continue;
    const Values sources = sources_of(value);
    if (sources.size() == 1 && results_[sources[0]] == kNotChecked)
      results_[sources[0]] = results_[value];
  }
  may_hold_ = results_;
  for (Id value = 0; value < results_.size(); ++value) {
    const bool lacks_sign = spared_[value] && results_[value] == kPlusInf;
    if (results_[value] != kNotChecked && !lacks_sign) continue;
    NonFinite got = 0;
    for (const Id source : sources_of(value)) got |= may_hold_[source];
    if (lacks_sign && got == kMinusInf) results_[value] = got;
    may_hold_[value] = lacks_sign ? results_[value] : got;
  }
}

/// Returns the values from which a NaN or Inf may have come into `value`, the likeliest first.
NonFiniteSearch::Values NonFiniteSearch::sources_of(Id value) const {
  Values sources;
  const Value& made = tape_.values[value];
  // torch.tensor() fills empty memory without an op.
  if (made.discrete || tape_.ops[made.op].kind == OpKind::Lift) return sources;
  // A Function may take a tensor subclass apart and build another, as DTensor's do, without an op.
  if (const Op& op = tape_.ops[made.op]; op.kind == OpKind::Result && op.call != kNoId) {
    for (const Read& read : tape_.reads_of(op.call)) {
      if (results_[read.value()] % kNotChecked) sources.push_back(read.value());
    }
  }
  if (made.continues) sources.push_back(made.previous);
  for (const Read& read : tape_.reads_of(made.op)) {
    if (read.role() != ReadRole::Structure && !tape_.values[read.value()].discrete)
      sources.push_back(read.value());
  }
  return sources;
}

/// Returns whether the op only moves elements, and so cannot make a NaN or Inf.
bool NonFiniteSearch::only_moves(Id number) const {
  const Op& op = tape_.ops[number];
  const std::string& name = tape_.names[op.name];
  if (op.kind == OpKind::Compute) return moves_by_index(name);
  return op.kind != OpKind::Region && op.kind != OpKind::Collective && !is_cast(name);
}

/// Returns the value that may hold the worst, or kNoId if all are finite. NaN counts for more than
/// +Inf, and that for more than -Inf, which masks hold on purpose.
Id NonFiniteSearch::worst_of(const Values& values) const {
  Id worst = kNoId;
  for (const Id value : values) {
    if (may_hold_[value] > (worst == kNoId ? 0 : may_hold_[worst])) worst = value;
  }
  return worst;
}

ValueOrigin NonFiniteSearch::from_value(Id value, NonFinite holds) const {
  return follow(value, {kNoId, holds, true});
}

std::optional<ValueOrigin> NonFiniteSearch::from_op(Id op) const {
  Values made, read;
  for (Id value = tape_.ops[op].first_value; value < tape_.end_value(op); ++value) {
    if (results_[value] != kNotChecked) made.push_back(value);
    if (read.empty()) read = sources_of(value);
  }
  const Id result = worst_of(made), source = worst_of(read);
  if (source == kNoId) {
    return result == kNoId ? std::nullopt : std::optional(from_value(result, results_[result]));
  }
  ValueOrigin origin{kNoId, may_hold_[source], true, op};
  if (!(origin.made & kNan)) {
    origin.nan_maker = op;
    origin.nan_maker_got = origin.made;
  }
  return follow(source, origin);
}

std::optional<ValueOrigin> NonFiniteSearch::from_ops(Id begin, Id end) const {
  if (begin >= end) return std::nullopt;
  for (Id value = tape_.end_value(end - 1); value-- > tape_.ops[begin].first_value;) {
    if (results_[value] % kNotChecked == 0) continue;
    const ValueOrigin origin = from_value(value, results_[value]);
    if (origin.op >= begin && tape_.ops[origin.op].computes()) return origin;
  }
  return std::nullopt;
}

std::optional<ValueOrigin> NonFiniteSearch::from_dropped_value(
    c10::function_ref<bool(Id)> test) const {
  std::vector<bool> goes_on(results_.size());
  Id first = kNoId;
  for (Id value = results_.size(); value-- > 0;) {
    const Value& made = tape_.values[value];
    if (!made.grad || tape_.ops[made.op].engine) continue;
    for (const Id source : sources_of(value)) goes_on[source] = true;
    if ((results_[value] & (kNan | kPlusInf)) && !goes_on[value] && test(made.op)) first = value;
  }
  return first == kNoId ? std::nullopt : std::optional(from_value(first, results_[first]));
}

/// Follows `origin.made` back from `value` to the op that made it, and returns the completed
/// origin.
ValueOrigin NonFiniteSearch::follow(Id value, ValueOrigin origin) const {
  for (;;) {
    origin.op = tape_.values[value].op;
    const Values sources = sources_of(value);
    const Id worst = worst_of(sources);
    const NonFinite got = worst == kNoId ? 0 : may_hold_[worst];
    const bool explains = origin.made & kNan ? got & kNan : got & (kPlusInf | kMinusInf);
    const auto unchecked = std::find_if(sources.begin(), sources.end(),
                                        [&](Id source) { return results_[source] == kNotChecked; });
    const bool moves = only_moves(origin.op);
    const auto is_spared = [&](Id source) {
      return spared_[source] && results_[source] == kNotChecked;
    };
    const bool has_spared = std::any_of(sources.begin(), sources.end(), is_spared);
    if (explains) {
      value = worst;
      origin.made = origin.made & kNan ? kNan : got & ~kNan;
    } else if (has_spared && !got) {
      return among_spared(value, origin);
    } else if (has_spared) {
      value = follow_spared_infinity(worst, origin);
    } else if (unchecked != sources.end()) {
      origin.is_exact = moves;
      if (!moves) return origin;
      value = *unchecked;
    } else if ((origin.made & kNan) && got) {  // as Inf - Inf and 0 * Inf are
      origin.nan_maker = origin.op;
      origin.made = origin.nan_maker_got = got;
      value = worst;
    } else {
      return origin;
    }
    if (tape_.ops[origin.op].ran_in_torch()) origin.use = origin.op;
  }
}

/// Returns whether the op keeps moderate values finite, but may overflow on large ones.
bool NonFiniteSearch::is_product(Id op) const {
  return tape_.ops[op].keeps_finite &&
         arithmetic_of(tape_.names[tape_.ops[op].name]) != Arithmetic::Sum;
}

/// Goes back through spared values to the checked one that holds an infinity, and returns it. That
/// infinity has turned into NaN on the way to `origin.op`: in the first product, or where it met
/// another. `origin` is updated to name that op.
Id NonFiniteSearch::follow_spared_infinity(Id value, ValueOrigin& origin) const {
  while (results_[value] == kNotChecked) {
    const Id op = tape_.values[value].op;
    const Values sources = sources_of(value);
    const auto is_bad = [&](Id source) { return may_hold_[source] != 0; };
    const bool meets = std::count_if(sources.begin(), sources.end(), is_bad) > 1;
    const bool multiplies = is_product(op) && !is_cast(tape_.names[tape_.ops[op].name]);
    if (multiplies || (meets && !only_moves(op) && !is_product(origin.op))) origin.op = op;
    value = worst_of(sources);
  }
  origin.nan_maker = origin.op;
  origin.made = origin.nan_maker_got = results_[value];
  return value;
}

/// Returns the origin of a NaN or Inf that one of the spared ops made. All that was checked before
/// `value` is finite, so a product has overflowed since, or a weight that only a lookup reads was
/// bad.
ValueOrigin NonFiniteSearch::among_spared(Id value, ValueOrigin origin) const {
  std::vector<Id> products, weights, stack{value};
  ska::flat_hash_set<Id> seen;
  while (!stack.empty()) {
    const Id next = stack.back(), op = tape_.values[next].op;
    stack.pop_back();
    if (is_product(op)) products.push_back(op);
    if (tape_.ops[op].kind == OpKind::Source) weights.push_back(op);
    for (const Id source : sources_of(next)) {
      if (results_[source] == kNotChecked && seen.insert(source).second) stack.push_back(source);
    }
  }
  const bool is_in_weight = !weights.empty() && (products.empty() || origin.made & kNan);
  origin.is_ambiguous = !is_in_weight && products.size() != 1;
  if (origin.is_ambiguous) return origin;
  const Id seen_at = std::exchange(origin.op, is_in_weight ? weights[0] : products[0]);
  if (origin.op != seen_at) origin.use = seen_at;
  return origin;
}

}  // namespace gradwalk::trace
