/// Keeps the loss and the gradients' norms over a whole run, in constant space.
#pragma once

#include <map>
#include <memory>

#include "timeline.h"

namespace gradwalk {

/// One value for each step, kept as at most kMostPoints points of `stride` steps each.
class Series {
 public:
  static constexpr uint64_t kMostPoints = 256;

  /// Records the value of one step. A point is the largest value of its steps, where NaN counts as
  /// Inf. A point is NaN if none of its steps had a value. `stride` may only double from call to
  /// call.
  void add(uint64_t step, uint64_t stride, double value);
  /// Returns the points that cover the first `steps` steps.
  std::vector<float> points(uint64_t steps, uint64_t stride);

 private:
  /// Merges neighbouring points until each covers `stride` steps.
  void coarsen_to(uint64_t stride);

  std::vector<float> points_;
  uint64_t stride_ = 1;
};

/// Note [Steps of a history]
/// A step of the run may span several optimizers. It is over when as many tensors have been stepped
/// as in the step before, or else when one of them is stepped again.
///
/// Everything here needs the GIL.
class History {
 public:
  /// A module that owns parameters.
  struct ModuleSeries {
    py::object key;  ///< the key of its norm in `rows`
    std::vector<std::shared_ptr<Timeline>> weights;
    Series norms;
  };

  /// Gives a module its weights, in the place of any that it had under that number.
  void set_module(size_t number, py::object key, std::vector<std::shared_ptr<Timeline>> weights);
  /// Begins an optimizer's step, once its values have arrived. `first` is its first tensor.
  void before_step(const Timeline& first);
  /// Counts one tensor of that optimizer, and the norm of its gradient.
  void add_stepped(Timeline& timeline);
  /// Ends an optimizer's step, and also the step of the run if enough tensors have been stepped.
  void after_step(std::optional<double> loss);
  /// Counts a backward pass as a whole step, if `counts_passes` is set.
  void after_pass(std::optional<double> loss);
  /// Ends the step that is under way, if any is.
  void end_step();
  /// Returns the steps, the loss, the whole gradient's norm, and each module's norm by its number.
  py::tuple points();

  bool counts_passes = false;  ///< the loop has no optimizer, so each pass is a step
  bool keeps_rows = false;
  /// With `keeps_rows`, the steps that have ended: each as its number and a dict of its values.
  py::list rows;

 private:
  std::optional<double> squares_of(const ModuleSeries& module) const;
  size_t trainable_weights() const;

  std::map<size_t, ModuleSeries> modules_;
  std::vector<ModuleSeries*> alive_;
  Series loss_, total_;
  uint64_t steps_ = 0, stride_ = 1;
  size_t stepped_ = 0, stepped_before_ = 0;  // tensors, in this step and in the last
  std::optional<double> last_loss_;
  double stepped_squares_ = 0;
  bool is_under_way_ = false;
  bool has_own_steps_ = false;  // an optimizer steps the modules' weights, and not copies of them
};

}  // namespace gradwalk
