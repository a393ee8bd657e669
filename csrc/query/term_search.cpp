#include "term_search.h"

#include <c10/util/flat_hash_map.h>

#include "../core/names.h"

namespace gradwalk::trace {
namespace {

bool subtracts(std::string_view name) {
  return one_of(plain(name), {"sub", "rsub", "subtract"});
}

bool adds(std::string_view name) {
  return plain(name) == "add" || subtracts(name);
}

bool multiplies(std::string_view name) {
  return one_of(plain(name), {"mul", "multiply"});
}

bool divides(std::string_view name) {
  return one_of(plain(name), {"div", "divide", "true_divide"});
}

}  // namespace

TermSearch::TermSearch(const Tape& tape, const Sites& sites, const std::vector<Id>& roots,
                       const std::vector<Id>& parameters, const CutSearch* links)
    : tape_(tape), sites_(sites), links_(links) {
  std::vector<Id> held;
  for (Id value : parameters) {
    for (; value != kNoId; value = tape.values[value].previous) {
      if (tape.values[value].grad) held.push_back(value);
    }
  }
  if (held.empty()) return;
  const Id first_op = tape.values[*std::min_element(held.begin(), held.end())].op;
  first_ = tape.ops[first_op].first_value;
  flags_.resize(tape.values.size() - first_);
  for (const Id value : held) set(value, kParameter | kDepends | kTrains);
  for (Id op = first_op; op < tape.ops.size(); ++op) spread(op);

  take_apart(roots);
  if (trained_terms_.empty()) terms.clear();
  if (terms.empty()) return;
  drop_straight_through();
  for (const Id value : trained_terms_) set(value, kFeedsTrained);
  spread_back(kFeedsTrained);
}

/// Returns whether the op's result keeps the kSlope flag of its arguments. A gradient that a layer
/// of the model is run on has become data, as an adversarial example is. One that is divided by, or
/// weights what is computed after it, has become a coefficient, as a clipping factor and a Fisher
/// matrix are.
bool TermSearch::keeps_slope(Id number) const {
  const Op& op = tape_.ops[number];
  if (op.grad_off || op.kind == OpKind::Detach || op.kind == OpKind::Escape) return false;
  if (op.kind == OpKind::Enable || has_zero_derivative(tape_, op)) return false;
  const std::string& name = name_of(op);
  const auto reads = tape_.reads_of(number);
  const bool is_divisor = plain(name) == "reciprocal" ||
                          (divides(name) && reads.size() == 2 && !has(reads[0].value(), kSlope));
  if (!op.engine && is_divisor) return false;
  if (!op.engine && multiplies(name) && reads.size() == 2) {
    const auto [older, newer] = std::minmax({reads[0].value(), reads[1].value()});
    if (has(newer, kTrains) && !has(newer, kSlope) && !has(older, kTrains)) return false;
  }
  if (op.engine || sites_[op.site].module == kNoId || adds(name) || multiplies(name)) return true;
  return std::none_of(reads.begin(), reads.end(),
                      [&](const Read& read) { return has(read.value(), kParameter); });
}

/// Sets the flags of an op's values from those of what it read.
void TermSearch::spread(Id number) {
  const Op& op = tape_.ops[number];
  for (Id to = op.first_value, end = tape_.end_value(number); to < end; ++to) {
    if (has(to, kParameter)) continue;
    const Value& value = tape_.values[to];
    // What is written into a tensor with grad mode off is state, as a target network's weights are.
    const bool is_state = op.grad_off && !op.engine && value.previous != kNoId;
    uint8_t got = 0;
    bool read_trained = false;
    const auto take = [&](Id from, bool cut) {
      if (from < first_) return;
      const uint8_t flags = flags_[from - first_];
      got |= flags & (kDepends | kSlope);
      read_trained |= (flags & kTrains) && (flags & kDepends);
      if ((flags & kTrains) && !cut && tape_.values[from].grad) got |= kTrains;
    };
    if (value.continues) take(value.previous, is_cut_in_place(tape_, to));
    for (const Read& read : tape_.reads_of(number)) {
      if (!is_state && read.role() != ReadRole::Structure && read.role() != ReadRole::Foreign)
        take(read.value(), is_cut(tape_, read.value(), read.role(), to));
    }
    if ((got & kTrains) && has_zero_derivative(tape_, op)) got &= ~kTrains;
    const bool is_cut_by_hook = op.kind == OpKind::Detach && sites_[op.site].inner == kNoId;
    const bool goes_on = op.engine && op.grad_off && !is_cut_by_hook;
    if ((got & kSlope) && (value.discrete || !(goes_on || keeps_slope(number)))) got &= ~kSlope;
    if (read_trained && op.engine && op.grad_off && !value.discrete) got |= kSlope;
    // The graph behind this one is unknown, and gets the benefit of the doubt.
    if (op.kind == OpKind::Untraced || op.kind == OpKind::OtherThread) got |= kTrains;
    set(to, got);
  }
  if (op.kind == OpKind::Escape && !op.engine && has(op.first_value, kDepends)) link_number(number);
}

/// Follows a number that depends on a parameter from its Escape op to where it comes back.
void TermSearch::link_number(Id escape) {
  first_escape_ = std::min(first_escape_, escape);
  const Id entry = links_ ? (*links_)[tape_.ops[escape].first_value].next : kNoId;
  if (entry == kNoId) return;
  const Op& op = tape_.maker(entry);
  // A number that is subtracted is a baseline, or a shift.
  if (op.takes_number && plain(name_of(op)) == "add") added_numbers_.emplace_back(entry, escape);
  // Otherwise it has become a tensor, unless an op only took it as a factor or a bound.
  if (op.kind != OpKind::Compute || tape_.reads_of(tape_.values[entry].op).empty())
    set(entry, kDepends);
}

/// Returns the sources of a value that may depend on a parameter, the tensor's own previous value
/// first.
TermSearch::Values TermSearch::sources_of(Id value) const {
  Values sources;
  const Value& made = tape_.values[value];
  if (made.continues && made.previous >= first_) sources.push_back(made.previous);
  for (const Read& read : tape_.reads_of(made.op)) {
    if (read.role() != ReadRole::Structure && read.value() >= first_)
      sources.push_back(read.value());
  }
  return sources;
}

/// Returns the summands of a value, or nullopt unless it is a weighted sum of the sources that it
/// depends on.
std::optional<TermSearch::Values> TermSearch::summands_of(Id value) const {
  if (has(value, kParameter)) return std::nullopt;
  const Op& op = tape_.maker(value);
  const std::string& name = name_of(op);
  Values all = sources_of(value), summands;
  for (const Id source : all) {
    const bool is_index =
        tape_.values[source].discrete && op.kind == OpKind::Rearrange && all.size() > 1;
    if (has(source, kDepends | kTrains) && !is_index) summands.push_back(source);
  }
  // A Function may attach a gradient to a value that was computed without one.
  if (op.kind == OpKind::Result && op.context == Context::Function && has(value, kTrains) &&
      !summands.empty() && !has(summands[0], kTrains)) {
    return std::nullopt;
  }
  // If ops show how a Function's result was made, its other arguments do not count.
  if (op.kind == OpKind::Result && summands.size() == 2) summands.pop_back();
  const auto is_discrete = [&](Id source) { return tape_.values[source].discrete; };
  if (op.engine || std::any_of(summands.begin(), summands.end(), is_discrete)) return std::nullopt;

  bool is_linear = false;
  switch (op.kind) {
    case OpKind::Compute:
      if (divides(name)) {
        const auto reads = tape_.reads_of(tape_.values[value].op);
        const bool has_divisor = reads.size() + tape_.values[value].continues > 1;
        is_linear = !has_divisor || !has(reads.back().value(), kDepends);
      } else if (multiplies(name)) {
        is_linear = summands.size() < 2;
      } else {
        is_linear = adds(name) ||
                    one_of(plain(name), {"neg", "negative", "sum", "mean", "nansum", "nanmean"});
      }
      break;
    default:  // a Function is as linear as what ran in it, such as a hook's detach()
      is_linear = op.kind == OpKind::Rearrange || op.kind == OpKind::Detach ||
                  op.kind == OpKind::Alias || op.kind == OpKind::Result;
  }
  return is_linear ? std::optional(summands) : std::nullopt;
}

/// Splits the roots into summands as far as they go, and sorts those into trained and idle terms.
void TermSearch::take_apart(const std::vector<Id>& roots) {
  std::vector<PendingSummand> stack;
  for (const Id root : roots) stack.push_back({root, kNoId, false});
  while (!stack.empty()) {
    PendingSummand visit = stack.back();
    stack.pop_back();
    const Id value = visit.value;
    if (value < first_ || has(value, kSeen)) continue;
    set(value, kSeen);
    const Id number = tape_.values[value].op;
    const Op& op = tape_.ops[number];
    const bool trains = has(value, kTrains), is_sum = adds(name_of(op));
    const std::optional<Values> summands = summands_of(value);
    if (trains) set(value, kSummand);

    may_hide_number |= number > first_escape_ && first_escape_ != kNoId && is_sum &&
                       (op.takes_number || summands.value_or(Values()).size() < 2);
    for (const auto& [sum, escape] : added_numbers_) {
      if (sum == value) add_term({value, number, false}, escape);
    }
    const auto is_trained = [&](Id source) { return has(source, kTrains); };
    const bool is_cut =
        !trains && summands &&
        (summands->empty() || std::any_of(summands->begin(), summands->end(), is_trained));
    if (!summands || is_cut) {
      if (trains) trained_terms_.push_back(value);
      if (has(value, kSlope)) {
        add_gradients(visit);
      } else if (!trains && has(value, kDepends)) {
        add_term(visit);
      }
      continue;
    }
    if (trains && (is_sum || summands->size() > 1)) visit.added = number;
    if (op.kind == OpKind::Compute) visit.is_subtracted = trains && subtracts(name_of(op));
    for (const Id summand : *summands) stack.push_back({summand, visit.added, visit.is_subtracted});
  }
}

/// Adds an idle term, unless the summand is never added to a part of the loss that trains.
void TermSearch::add_term(const PendingSummand& visit, Id escape) {
  if (visit.added == kNoId) return;
  IdleTerm& term = terms.emplace_back(IdleTerm{visit.value, visit.added});
  term.made_at = maybe(tape_.maker(visit.value).site);
  term.added_at = maybe(tape_.ops[visit.added].site);
  term.escape = maybe(escape);
  term.is_subtracted = visit.is_subtracted;
  // Find the nearest op on the way that lost a gradient, and note it if its derivative is zero.
  for (Id value = visit.value; escape == kNoId && !has(value, kTrains);) {
    const Values sources = sources_of(value);
    const auto trained =
        std::find_if(sources.begin(), sources.end(), [&](Id v) { return has(v, kTrains); });
    const auto next =
        std::find_if(sources.begin(), sources.end(), [&](Id v) { return has(v, kDepends); });
    if (trained != sources.end() && tape_.values[value].grad &&
        has_zero_derivative(tape_, tape_.maker(value)))
      term.zeroed_by = tape_.values[value].op;
    if (trained != sources.end() || next == sources.end()) break;
    value = *next;
  }
}

/// Adds one term for each call that took a gradient which this summand is made from.
void TermSearch::add_gradients(const PendingSummand& visit) {
  std::vector<Id> stack{visit.value};
  ska::flat_hash_set<Id> seen, calls;
  while (!stack.empty()) {
    const Id value = stack.back();
    stack.pop_back();
    const Op& op = tape_.maker(value);
    if (op.engine && op.grad_off) {
      if (!calls.insert(op.site).second) continue;
      IdleTerm term{value, visit.added == kNoId ? tape_.values[visit.value].op : visit.added};
      term.made_at = maybe(op.site);
      term.added_at = maybe(tape_.ops[term.added].site);
      term.gradient = tape_.values[value].op;
      terms.push_back(term);
      continue;
    }
    for (const Id source : sources_of(value)) {
      if (has(source, kSlope) && seen.insert(source).second) stack.push_back(source);
    }
  }
}

/// Returns the summand of the loss that this constant is a weighted sum of, or kNoId.
Id TermSearch::twin_of(Id constant) const {
  std::vector<Id> stack{constant};
  ska::flat_hash_set<Id> seen;
  while (!stack.empty() && !has(stack.back(), kSummand)) {
    const Id value = stack.back();
    stack.pop_back();
    for (const Id summand : summands_of(value).value_or(Values())) {
      if (seen.insert(summand).second) stack.push_back(summand);
    }
  }
  return stack.empty() ? kNoId : stack.back();
}

/// Returns whether a constant is made only from what a straight-through estimator is made from.
/// Everything is made from the parameters, so those count only for a step function of them.
bool TermSearch::is_hard_part(Id constant) const {
  std::vector<Id> stack{constant};
  ska::flat_hash_set<Id> seen;
  bool has_step = false, has_parameter = false;
  while (!stack.empty()) {
    const Id value = stack.back();
    stack.pop_back();
    if (has(value, kTrains)) {
      if (!has(value, kFeedsEstimator)) return false;
      has_parameter |= has(value, kParameter) && !has(value, kSummand);
      continue;
    }
    has_step |= tape_.values[value].discrete || has_zero_derivative(tape_, tape_.maker(value));
    for (const Id source : sources_of(value)) {
      if (has(source, kDepends) && seen.insert(source).second) stack.push_back(source);
    }
  }
  return has_step || !has_parameter;
}

/// Sets a flag on every value from which one that has the flag is computed.
void TermSearch::spread_back(Flag flag) {
  for (Id value = tape_.values.size(); value-- > first_;) {
    if (!has(value, flag)) continue;
    for (const Id source : sources_of(value)) set(source, flag);
  }
}

/// Drops the terms of straight-through estimators, and those that repeat another's sites. A summand
/// that stands in the loss both with its gradient and without is an estimator, as `soft` is in
/// `hard - soft.detach() + soft`. Both constants are then intended.
void TermSearch::drop_straight_through() {
  ska::flat_hash_set<Id> twins;
  for (const IdleTerm& term : terms) {
    const Id soft = term.gradient || term.escape ? kNoId : twin_of(term.value);
    if (soft == kNoId) continue;
    set(soft, kFeedsEstimator);
    twins.insert(term.value);
  }
  if (!twins.empty()) spread_back(kFeedsEstimator);
  const auto is_meant = [&](const IdleTerm& term) {
    if (twins.empty() || term.gradient || term.escape) return false;
    return twins.count(term.value) || is_hard_part(term.value);
  };
  terms.erase(std::remove_if(terms.begin(), terms.end(), is_meant), terms.end());

  ska::flat_hash_set<uint64_t> places;
  const auto is_repeated = [&](const IdleTerm& term) {
    const uint64_t made_at = term.made_at.value_or(kNoId);
    const uint64_t added_at = term.added_at.value_or(kNoId);
    return !places.insert(made_at << 32 | added_at).second;
  };
  terms.erase(std::remove_if(terms.begin(), terms.end(), is_repeated), terms.end());
}

bool TermSearch::feeds_trained_term(Id op) const {
  if (op >= tape_.ops.size()) throw std::out_of_range("the trace has no such op");
  for (Id value = tape_.ops[op].first_value; value < tape_.end_value(op); ++value) {
    if (has(value, kFeedsTrained)) return true;
  }
  return false;
}

}  // namespace gradwalk::trace
