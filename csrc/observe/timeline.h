/// Keeps what has been observed of one tensor over a whole run, in constant space.
#pragma once

#include <array>
#include <cmath>
#include <deque>

#include "../record/pin.h"
#include "../tape/tape.h"
#include "norms.h"

namespace gradwalk {

/// What may hold of a weight at a step. Condition in gradwalk/_debug/log/log.py describes each.
enum Condition : uint8_t {
  kFrozen,
  kFed,
  kUnreached,
  kMissed,
  kEmpty,
  kStill,
  kStale,
  kNoRate,
  kNegativeRate,
  kExploding,
  kIdle,
  kUnapplied,
  kConditions,
};

/// The steps in a row for which a condition has held up to now.
struct Streak {
  uint64_t length = 0;
  uint64_t longest = 0;  ///< of the earlier streaks, except one that the run began with
  uint64_t times = 0;    ///< the number of steps in all streaks together
  uint64_t first_step = 0;
  bool is_first = true;       ///< the condition has held from the start
  bool is_explained = false;  ///< a step of this streak has been traced and judged

  /// Extends the streak if the condition holds at this step, and ends it otherwise.
  void mark(bool holds, uint64_t step) {
    if (!holds) return end();
    if (length++ == 0) first_step = step;
    ++times;
  }
  void end() {
    if (!is_first) longest = std::max(longest, length);
    length = 0;
    is_first = is_explained = false;
  }
  /// Returns whether the streak is unexplained, and over twice as long as any earlier one. A
  /// condition that merely comes and goes is part of a schedule.
  bool is_unusual() const { return length > 2 * longest && !is_explained; }
};

/// The usual size of a positive quantity, and since when it has been far above that.
struct Level {
  static constexpr double kRisen = 10, kExploded = 1000;
  static constexpr uint64_t kFirstValues = 4;

  double last = 0;
  double at_start = 0;      ///< the largest of the first values
  double usual = 0;         ///< the geometric mean
  uint64_t count = 0;       ///< of the values in that mean
  uint64_t risen_step = 0;  ///< 0 unless it is above kRisen times the usual size

  /// Records the value at one step, unless it is not positive or not finite.
  void add(double value, uint64_t step) {
    if (!(value > 0 && std::isfinite(value))) return;
    last = value;
    if (count < kFirstValues) at_start = std::max(at_start, value);
    if (count < kFirstValues || value <= kRisen * usual) {
      risen_step = 0;
    } else if (!risen_step) {
      risen_step = step;
    }
    if (risen_step && value > kExploded * usual) return;
    // Capping each value keeps the mean from following an explosion that builds up slowly.
    const double capped = risen_step ? kRisen * usual : value;
    usual = ++count == 1 ? value : usual * std::pow(capped / usual, 1.0 / count);
  }
};

/// Tells whether a .grad has been replaced or written to, except through .data.
struct GradVersion {
  const void* tensor = nullptr;
  uint32_t version = 0;

  GradVersion() = default;
  explicit GradVersion(const at::Tensor& grad) {
    if (!grad.defined()) return;
    tensor = grad.unsafeGetTensorImpl();
    version = internals::version_of(grad.unsafeGetTensorImpl());
  }
  bool operator==(const GradVersion& other) const {
    return tensor == other.tensor && version == other.version;
  }
};

/// The record of one tensor. Its streaks count the steps of the tensor's optimizer or, until it has
/// one, the passes that reach it.
struct Timeline {
  trace::Pin<c10::TensorImpl> tensor;
  std::array<Streak, kConditions> streaks;
  bool is_known = false;  ///< it has been part of a pass or step that was traced and judged

  // These are set as a hook runs.
  uint64_t first_step = 0;     ///< the step that was under way when a pass first reached it
  uint64_t first_pass = 0;     ///< the first pass that reached it, or 0
  uint64_t last_pass = 0;      ///< the last pass that reached it, or 0
  uint64_t steps = 0;          ///< the number of its last step
  uint64_t stepped_after = 0;  ///< the last pass before that step
  unsigned long thread = 0;    ///< the thread that took that step
  int running_passes = 0;      ///< how many passes that reach it are running now
  bool steps_in_backward = false;
  bool is_hidden = false;   ///< its .grad is filled though no graph shows it, as under FSDP
  bool is_carried = false;  ///< nothing but backward has written its .grad since its last step
  bool needs_window = true, has_norm_from_pass = false;
  double peak_rate = 0;
  GradVersion left_by_step, left_by_pass;  ///< its .grad after the last step and the last pass
  trace::Id frozen_at = trace::kNoId;      ///< the site that last turned requires_grad off

  // These are set when the values arrive, which from a device is later.
  uint64_t ticks = 0;  ///< how many steps, or passes, the streaks have counted
  double norm = Norms::kUnread, norm_at_step = Norms::kUnread, carried_norm = Norms::kUnread;
  double window = Norms::kUnread;  ///< the norm of a few of its elements
  bool has_old_values = false, was_added_to = false, is_unmoved = false;
  uint64_t history_step = 0;  ///< the step of the History in which it was last stepped
  double stepped_norm = 0;    ///< what `norm` was then
  bool has_new_norm = false;  ///< a pass has set `norm` during that History's present step
  Level own;                  ///< of its gradient's norm
  Level total, loss;          ///< of its optimizer, if this is that optimizer's first tensor
  /// On request, the norm of its window at each of the last steps, with the step.
  std::optional<std::deque<std::pair<uint64_t, double>>> windows;

  Streak& operator[](Condition condition) { return streaks[condition]; }
};

}  // namespace gradwalk
