#include "history.h"

#include <pybind11/stl.h>

namespace gradwalk {

void Series::add(uint64_t step, uint64_t stride, double value) {
  coarsen_to(stride);
  const uint64_t point = (step - 1) / stride;
  if (points_.size() <= point) points_.resize(point + 1, NAN);
  points_[point] = std::fmax(points_[point], std::isnan(value) ? INFINITY : value);
}

std::vector<float> Series::points(uint64_t steps, uint64_t stride) {
  coarsen_to(stride);
  std::vector<float> all = points_;
  all.resize((steps + stride - 1) / stride, NAN);
  return all;
}

void Series::coarsen_to(uint64_t stride) {
  for (; stride_ < stride; stride_ *= 2) {
    points_.resize(points_.size() + points_.size() % 2, NAN);
    for (size_t i = 0; i < points_.size(); i += 2)
      points_[i / 2] = std::fmax(points_[i], points_[i + 1]);
    points_.resize(points_.size() / 2);
  }
}

void History::set_module(size_t number, py::object key,
                         std::vector<std::shared_ptr<Timeline>> weights) {
  ModuleSeries& module = modules_[number];
  if (module.weights.empty() && !weights.empty()) alive_.push_back(&module);
  module.key = std::move(key);
  if (!weights.empty()) module.weights = std::move(weights);
}

void History::before_step(const Timeline& first) {
  if (std::exchange(counts_passes, false)) {  // there was an optimizer after all
    for (auto& [number, module] : modules_) module.norms = {};
    loss_ = total_ = {};
    steps_ = 0;
    stride_ = 1;
  }
  if (first.history_step > steps_) end_step();
  is_under_way_ = true;
}

void History::add_stepped(Timeline& timeline) {
  timeline.history_step = steps_ + 1;
  timeline.stepped_norm = timeline.norm;
  if (timeline.norm != Norms::kUnread) stepped_squares_ += timeline.norm * timeline.norm;
  ++stepped_;
}

void History::after_step(std::optional<double> loss) {
  last_loss_ = loss;
  if (stepped_ >= (steps_ ? stepped_before_ : trainable_weights())) end_step();
}

void History::after_pass(std::optional<double> loss) {
  if (!counts_passes) return;
  last_loss_ = loss;
  is_under_way_ = true;
  end_step();
}

size_t History::trainable_weights() const {
  size_t count = 0;
  for (const ModuleSeries* module : alive_) {
    for (const auto& weight : module->weights) {
      const auto tensor = weight->tensor.lock();
      count += tensor && tensor->requires_grad();
    }
  }
  return count;
}

/// Returns the squared norm of the module's gradient in this step. Returns nothing if a gradient
/// has arrived that could not be read, as under ZeRO.
std::optional<double> History::squares_of(const ModuleSeries& module) const {
  double squares = 0;
  for (const auto& weight : module.weights) {
    double norm = 0;
    if (weight->history_step > steps_) {
      norm = weight->stepped_norm;
    } else if (!weight->history_step && weight->has_new_norm) {  // no optimizer steps it itself
      norm = weight->norm;
    }
    if (norm == Norms::kUnread) return std::nullopt;
    squares += norm * norm;
  }
  return squares;
}

void History::end_step() {
  if (!std::exchange(is_under_way_, false)) return;
  const uint64_t step = steps_ + 1;
  if (step > Series::kMostPoints * stride_) stride_ *= 2;
  const py::object row = keeps_rows ? py::dict() : py::object();
  const auto add = [&](Series& series, py::handle key, double value) {
    series.add(step, stride_, value);
    if (row) row[key] = value;
  };
  static const py::handle loss_key = py::str("loss").release();
  static const py::handle total_key = py::str("gradient_norm").release();
  if (last_loss_) add(loss_, loss_key, *last_loss_);

  double unstepped_squares = 0;
  bool is_all_read = true;
  size_t still_alive = 0;
  for (ModuleSeries* module : alive_) {
    const std::optional<double> squares = squares_of(*module);
    if (squares) add(module->norms, module->key, std::sqrt(*squares));
    is_all_read &= squares.has_value();
    if (squares && !module->weights[0]->history_step) unstepped_squares += *squares;
    has_own_steps_ |= module->weights[0]->history_step > 0;
    for (const auto& weight : module->weights) weight->has_new_norm = false;
    if (module->weights[0]->tensor.expired()) {
      module->weights.clear();
    } else {
      alive_[still_alive++] = module;
    }
  }
  alive_.resize(still_alive);
  // Where an optimizer steps only copies, the model's own gradients are those from before clipping.
  const bool is_by_copies = !has_own_steps_ && is_all_read && unstepped_squares != 0;
  add(total_, total_key, std::sqrt(is_by_copies ? unstepped_squares : stepped_squares_));

  if (row) rows.append(py::make_tuple(step, row));
  steps_ = step;
  stepped_before_ = std::exchange(stepped_, 0);
  stepped_squares_ = 0;
}

py::tuple History::points() {
  std::vector<uint64_t> steps;
  for (uint64_t first = 0; first < steps_; first += stride_)
    steps.push_back(std::min(first + stride_, steps_));
  py::dict norms;
  for (auto& [number, module] : modules_)
    norms[py::int_(number)] = module.norms.points(steps_, stride_);
  return py::make_tuple(steps, loss_.points(steps_, stride_), total_.points(steps_, stride_),
                        norms);
}

}  // namespace gradwalk
