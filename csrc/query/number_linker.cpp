#include "number_linker.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace gradwalk::trace {
namespace {

/// Returns whether the number is the logarithm, root or inverse of a whole number. Programs arrive
/// at those twice by chance: an untrained classifier's loss is the logarithm of the number of
/// classes.
bool is_familiar(double number) {
  const double size = std::abs(number);
  for (const double whole : {std::exp(size), size * size, 1 / size, 1 / (size * size)}) {
    if (whole < 1e5 && std::abs(whole - std::round(whole)) < 1e-6 * whole) return true;
  }
  return false;
}

}  // namespace

void NumberLinker::visit(Id number, CutSearch& paths) {
  const Op& op = tape_.ops[number];
  Numbers numbers;
  while (numbers_end_ > 0 && tape_.numbers[numbers_end_ - 1].op >= number)
    numbers.push_back(tape_.numbers[--numbers_end_].value);
  if (op.engine || op.context == Context::Function) return;

  const Id frame = sites_[op.site].near;
  if (op.ran_in_torch() && std::exchange(frame_of_call_, frame) != frame) entry_in_call_ = kNoId;
  if (op.kind == OpKind::Escape) return link_escape(op, frame, numbers, paths);
  if (!op.ran_in_torch() && op.kind != OpKind::Call) return;
  for (Id value = op.first_value; value < tape_.end_value(number); ++value) {
    if (paths[value].exists()) note_entry(op, value, frame, numbers);
  }
}

/// Links an Escape op to where its number came back. The less sure a link is, the more guesses it
/// adds to the path.
void NumberLinker::link_escape(const Op& op, Id frame, const Numbers& numbers, CutSearch& paths) {
  if (entry_in_call_ != kNoId) return paths.link_number(op.first_value, entry_in_call_, 0);
  const auto by_source = entry_by_frame_.find(frame);
  if (by_source != entry_by_frame_.end()) paths.link_number(op.first_value, by_source->second, 1);
  for (const float left : numbers) {
    const auto equal = entry_by_number_.find(left);
    if (equal != entry_by_number_.end() && !is_familiar(left))
      paths.link_number(op.first_value, equal->second, 2);
  }
}

/// Notes `value` as a place at which Python data may have entered torch. The earliest entry wins,
/// so that no cut is skipped which lies between it and a later one.
void NumberLinker::note_entry(const Op& op, Id value, Id frame, const Numbers& numbers) {
  if (const auto found = links_.find(frame); found != links_.end()) {
    for (const Id escape : found->second) entry_by_frame_[escape] = value;
  }
  if (op.takes_number && frame != kNoId && sites_[op.site].inner == kNoId) entry_in_call_ = value;
  for (const float entered : numbers) entry_by_number_[entered] = value;
}

}  // namespace gradwalk::trace
