#include "observer.h"

#include "../graph/saved_tensors.h"
#include "../probe/engine_hook.h"

namespace gradwalk {
namespace {

using Of = Norms::Of;

/// A streak this long is urgent, however often others of its kind have been examined.
constexpr uint64_t kLongStreak = 32;
/// New weights that do just what earlier ones did are traced and named once they live this long.
constexpr uint64_t kLongLife = 64;
/// A rate this far below its peak moves nothing. ReduceLROnPlateau stops short of it.
constexpr double kVanishedRate = 5e-8;
constexpr size_t kMostGraphs = 4096, kMostEvents = 8, kMostDeferred = 1024, kMostWindows = 512;

/// Returns the timeline's tensor, which is undefined if it no longer exists.
at::Tensor locked(const Timeline& timeline) {
  auto tensor = timeline.tensor.lock();
  return tensor ? at::Tensor(std::move(tensor)) : at::Tensor();
}

/// Returns the tensor's stored .grad, which is undefined if there is none.
at::Tensor grad_of(const at::Tensor& tensor) {
  const auto* meta = tensor.defined() ? torch::autograd::impl::get_autograd_meta(tensor) : nullptr;
  return meta ? meta->grad_ : at::Tensor();
}

/// Returns whether it is safe to read the tensor's .grad. The engine replaces a .grad without the
/// GIL, so it must not be read while another pass may be writing it.
bool may_read_grad(const Timeline& timeline) {
  const int own_passes = internals::running_backward() != -1;
  return timeline.running_passes <= own_passes &&
         (timeline.last_pass || !is_another_pass_running());
}

bool is_read(double value) {
  return value != Norms::kUnread;
}

/// Returns a group's learning rate as (number, SIZE_MAX) or, if it is a tensor, as (NaN, the
/// position of its value in `norms`). An unknown rate is (NaN, SIZE_MAX).
std::pair<double, size_t> rate_of(py::handle group, Norms& norms) {
  static PyObject* const key = PyUnicode_InternFromString("lr");
  PyObject* rate = PyDict_GetItem(group.ptr(), key);
  if (rate && (PyFloat_Check(rate) || PyLong_CheckExact(rate)))
    return {PyFloat_AsDouble(rate), SIZE_MAX};
  if (!rate || !internals::is_tensor(rate) || internals::unpack(rate).numel() != 1)
    return {NAN, SIZE_MAX};
  return {NAN, norms.add(internals::unpack(rate), Of::Scalar)};
}

/// Returns the "params" of a param group.
py::list tensors_of(py::handle group) {
  static PyObject* const key = PyUnicode_InternFromString("params");
  PyObject* tensors = PyDict_GetItem(group.ptr(), key);
  return tensors ? py::list(py::reinterpret_borrow<py::object>(tensors)) : py::list();
}

/// Returns the leaves among the `inputs` of a call of the engine, which may be given as edges.
ska::flat_hash_set<const c10::TensorImpl*> leaves_among(const py::list& inputs) {
  ska::flat_hash_set<const c10::TensorImpl*> leaves;
  for (const Target& target : targets_of(inputs, py::none())) {
    const Node* node = target.edge.function.get();
    if (target.leaf.defined()) {
      leaves.insert(target.leaf.unsafeGetTensorImpl());
    } else if (node && type_of(*node).kind == Kind::Accumulator) {
      leaves.insert(internals::accumulated_leaf(*node).unsafeGetTensorImpl());
    }
  }
  return leaves;
}

/// Returns the constant by which the root multiplies the loss, or an undefined tensor.
at::Tensor factor_at(const Edge& root) {
  at::Tensor factor;
  if (!root.is_valid() || type_of(*root.function).name != "MulBackward0") return factor;
  const TypedNode node{root.function.get(), &type_of(*root.function)};
  if (node.node->next_edge(0).is_valid() && node.node->next_edge(1).is_valid()) return factor;
  SavedTensorReader().read(node, [&](const SavedTensor& saved) {
    if (saved.state.data && saved.state.data->numel() == 1) factor = *saved.state.data;
  });
  return factor;
}

}  // namespace

Observer::Observer(trace::Owners owners) : locator_(std::move(owners)) {
  all().push_back(this);
  trace::add_freeze_listener(this);
}

std::vector<Observer*>& Observer::all() {
  static auto* observers = new std::vector<Observer*>;
  return *observers;
}

void Observer::close() {
  all().erase(std::remove(all().begin(), all().end(), this), all().end());
  trace::remove_freeze_listener(this);
  for (auto& [tensor, timeline] : timelines_) timeline->tensor = {};
  timelines_.clear();
  running_.clear();
  deferred_.clear();
}

// Timelines.

std::shared_ptr<Timeline> Observer::timeline_of(const at::Tensor& tensor, bool adopts) {
  const auto found = timelines_.find(tensor.unsafeGetTensorImpl());
  if (found != timelines_.end()) return found->second;
  if (!adopts) return nullptr;
  if (timelines_.size() >= size_for_sweep_) {
    for (auto each = timelines_.begin(); each != timelines_.end();)
      each = each->second->tensor.expired() ? timelines_.erase(each) : std::next(each);
    size_for_sweep_ = 2 * timelines_.size() + 64;
  }
  const auto timeline = std::make_shared<Timeline>();
  adopt(tensor.unsafeGetTensorImpl(), timeline);
  return timeline;
}

std::shared_ptr<Timeline> Observer::release(const c10::TensorImpl* tensor) {
  const auto found = timelines_.find(tensor);
  if (found == timelines_.end()) return nullptr;
  std::shared_ptr<Timeline> timeline = std::move(found->second);
  timelines_.erase(found);
  timeline->tensor = {};
  return timeline;
}

void Observer::adopt(const c10::TensorImpl* tensor, std::shared_ptr<Timeline> timeline) {
  timeline->tensor = trace::Pin(tensor);
  timelines_[tensor] = std::move(timeline);
}

void Observer::note_frozen(const c10::TensorImpl* tensor) {
  const auto found = timelines_.find(tensor);
  if (found == timelines_.end()) return;
  const std::shared_ptr<Timeline> timeline = found->second;
  const trace::Id site = locator_.locate(trace::StackFrame::current());
  timeline->frozen_at = site == trace::SiteLocator::kCompiling ? trace::kNoId : site;
}

// Values. See Note [Values arrive late].

void Observer::defer(Norms norms, std::function<void(const Norms&)> then) {
  norms.launch();
  if (deferred_.empty() && !norms.is_on_device()) return then(norms);
  deferred_.push_back({std::move(norms), std::move(then)});
}

bool Observer::catch_up(bool wait) {
  // Even asking whether an event is over would ruin a CUDA graph's capture.
  if (are_kernels_banned) return deferred_.empty();
  while (!deferred_.empty() &&
         deferred_.front().norms.have_arrived(wait || deferred_.size() > kMostDeferred)) {
    const Deferred first = std::move(deferred_.front());
    deferred_.pop_front();
    first.then(first.norms);
  }
  return deferred_.empty();
}

void Observer::note_non_finite(NonFiniteEvent::Where where, uint64_t step,
                               std::shared_ptr<Timeline> of) {
  if (non_finite.empty() || non_finite.back().where != where || non_finite.back().step != step) {
    if (non_finite.size() == kMostEvents) return;
    non_finite.push_back({where, step, {}});
  }
  if (of) non_finite.back().timelines.push_back(std::move(of));
}

bool Observer::is_loss_zero() const {
  return std::abs(loss_) <= 1e-6 * std::abs(first_loss_) && first_loss_ != 0;
}

// Passes.

bool Observer::before_pass(const EngineCall& pass, bool adopts) {
  after_pass(false);  // in case a signal's handler has raised in the last hook
  const auto chosen = leaves_among(pass.inputs);
  if (!pass.fills_grad && chosen.empty()) return false;
  const edge_list roots = roots_of(pass.outputs);
  const Outline outline(roots);
  RunningPass running{PyThread_get_thread_ident(), 0, pass.fills_grad};
  for (const at::Tensor& leaf : outline.leaves) {
    if (!pass.inputs.empty() && !chosen.count(leaf.unsafeGetTensorImpl())) continue;
    std::shared_ptr<Timeline> timeline = timeline_of(leaf, false);
    if (!timeline && adopts && internals::is_parameter(internals::wrap(leaf)))
      timeline = timeline_of(leaf, true);
    if (timeline) running.reached.push_back(std::move(timeline));
  }
  if (running.reached.empty() && !(adopts && pass.fills_grad)) return false;

  catch_up(false);
  ++passes_;
  for (const auto& timeline : running.reached)
    running.step = std::max(running.step, timeline->steps);
  running.step = (running.step ? running.step : steps_) + 1;
  for (const auto& timeline : running.reached) note_reached(*timeline, pass);
  note_graph(outline.signature);
  add_new_weights(running.reached, false);
  find_idle();
  check_carried_gradients(running.reached);

  if (!pass.outputs.empty() && internals::is_tensor(pass.outputs[0])) {
    const at::Tensor& loss = internals::unpack(pass.outputs[0]);
    if (!loss.is_nested() && loss.numel() == 1) {
      running.loss = running.norms.add(loss, Of::Scalar);
      has_bad_loss = !std::isfinite(running.norms[running.loss]);
      if (is_scaled) running.scale = running.norms.add(factor_at(roots[0]), Of::Scalar);
    }
  }
  last_reached_ = running.reached;
  for (const auto& timeline : running.reached) ++timeline->running_passes;
  running_.push_back(std::move(running));
  return true;
}

void Observer::note_reached(Timeline& timeline, const EngineCall& pass) {
  Streak& idle = timeline[kIdle];
  if (timeline.last_pass) idle.length = passes_ - timeline.last_pass - 1;
  idle.end();
  idle.first_step = steps_ + 2;
  timeline.last_pass = passes_;
  if (!timeline.first_pass) {
    timeline.first_pass = passes_;
    timeline.first_step = steps_ + 1;
  }
  if (!timeline.steps || timeline.steps_in_backward)
    next_search_for_idle_ = std::min(next_search_for_idle_, passes_ + 2 * idle.longest + 1);
  if (pass.fills_grad) timeline[kUnapplied].mark(true, timeline.steps + 1);
  if (timeline.steps) {
    add_changes(timeline, kUnapplied, kUnapplied);
  } else {
    add_changes(timeline, kEmpty, kStill);
  }
}

void Observer::note_graph(size_t new_signature) {
  signature = new_signature;
  if (graphs_.size() > kMostGraphs) graphs_.clear();
  const KnownGraph& known = graphs_.emplace(signature, KnownGraph{steps_ + 1}).first->second;
  first_step_of_graph = known.first_step;
  if (!known.is_explained) changes[kNewGraph] = false;
}

/// Finds the tensors that passes have stopped reaching, among those whose misses no step would
/// reveal: they have no optimizer, or one that steps inside backward.
void Observer::find_idle() {
  if (passes_ < next_search_for_idle_) return;
  next_search_for_idle_ = UINT64_MAX;
  idle_.clear();
  for (const auto& [tensor, timeline] : timelines_) {
    const bool is_stepped = timeline->steps && !timeline->steps_in_backward;
    if (is_stepped || !timeline->is_known || !timeline->last_pass || timeline->tensor.expired())
      continue;
    Streak& idle = (*timeline)[kIdle];
    idle.length = passes_ - timeline->last_pass;
    if (idle.is_unusual()) idle_.push_back(timeline);
    add_changes(*timeline, kIdle, kIdle);
    const uint64_t due = timeline->last_pass + 2 * idle.longest + 1;
    if (!idle.is_explained) next_search_for_idle_ = std::min(next_search_for_idle_, due);
  }
}

/// Returns the tensors that this thread steps, and whose .grad is filled though no graph shows it.
/// Those of other threads are left out, since such a thread may be freeing their .grad.
Timelines Observer::hidden_on_this_thread() {
  const auto has_left = [](const std::shared_ptr<Timeline>& timeline) {
    timeline->is_hidden &= !timeline->last_pass && !timeline->tensor.expired();
    return !timeline->is_hidden;
  };
  hidden_.erase(std::remove_if(hidden_.begin(), hidden_.end(), has_left), hidden_.end());
  Timelines own;
  for (const auto& timeline : hidden_) {
    if (timeline->thread == PyThread_get_thread_ident()) own.push_back(timeline);
  }
  return own;
}

/// Checks whether each .grad still holds what the last step applied. A write through .data leaves
/// the version alone, so the norm must be unchanged too.
void Observer::check_carried_gradients(const Timelines& reached) {
  Norms norms;
  std::vector<Reading> readings;
  const auto check = [&](const std::shared_ptr<Timeline>& timeline) {
    if (!timeline->is_carried) return;
    const at::Tensor grad = may_read_grad(*timeline) ? grad_of(locked(*timeline)) : at::Tensor();
    timeline->is_carried = grad.defined() && GradVersion(grad) == timeline->left_by_pass;
    if (timeline->is_carried) readings.push_back({timeline, norms.add(grad, Of::Whole)});
  };
  for (const auto& timeline : reached) check(timeline);
  for (const auto& timeline : hidden_on_this_thread()) check(timeline);
  if (readings.empty()) return;
  defer(std::move(norms), [readings = std::move(readings)](const Norms& norms) {
    for (const Reading& reading : readings) {
      Timeline& timeline = *reading.timeline;
      const double norm = norms[reading.grad], before = timeline.carried_norm;
      timeline.has_old_values &= norm > 0 && (norm == before || !is_read(before));
    }
  });
}

void Observer::after_pass(bool has_succeeded) {
  changes.clear();
  has_bad_loss = false;
  const auto own = std::find_if(running_.begin(), running_.end(), [](const RunningPass& each) {
    return each.thread == PyThread_get_thread_ident();
  });
  if (own == running_.end()) return;
  RunningPass pass = std::move(*own);
  running_.erase(own);
  for (const auto& timeline : pass.reached) --timeline->running_passes;
  if (!has_succeeded) return;

  std::vector<Reading> readings;
  if (pass.fills_grad) {
    readings.reserve(pass.reached.size());
    for (const auto& timeline : pass.reached) {
      if (may_read_grad(*timeline)) readings.push_back(read_after_pass(timeline, pass.norms));
    }
    for (const auto& timeline : hidden_on_this_thread()) {
      if (may_read_grad(*timeline) &&
          !(GradVersion(grad_of(locked(*timeline))) == timeline->left_by_pass))
        readings.push_back(read_after_pass(timeline, pass.norms));
    }
  }
  defer(std::move(pass.norms), [this, readings = std::move(readings), step = pass.step,
                                loss = pass.loss, scale = pass.scale](const Norms& norms) {
    if (scale != kNoReading && norms[scale] > 0) scale_ = norms[scale];
    if (loss != kNoReading && is_read(norms[loss])) {
      if (!std::isfinite(norms[loss])) note_non_finite(NonFiniteEvent::InLoss, step, nullptr);
      const bool is_first =
          std::exchange(has_stepped_on_loss_, history.counts_passes) || !std::isfinite(loss_);
      loss_ = norms[loss] / scale_ + (is_first ? 0 : loss_);
      has_loss_ = true;
      if (std::isnan(first_loss_)) first_loss_ = loss_;
    }
    count_pass(readings, norms, step);
    if (!readings.empty()) history.after_pass(this->loss());
  });
}

Observer::Reading Observer::read_after_pass(const std::shared_ptr<Timeline>& timeline,
                                            Norms& norms) {
  const at::Tensor tensor = locked(*timeline), grad = grad_of(tensor);
  Reading reading{timeline, norms.add(grad, Of::Whole)};
  reading.has_grad = grad.defined();
  reading.is_first = !timeline->steps;
  const Streak& unapplied = (*timeline)[kUnapplied];
  reading.lacks_step = !timeline->steps || unapplied.length > 2 * unapplied.longest;
  if (std::exchange(timeline->needs_window, false) || reading.lacks_step)
    reading.window = norms.add(tensor, Of::Window);
  timeline->left_by_pass = GradVersion(grad);
  timeline->has_norm_from_pass = grad.defined();
  return reading;
}

void Observer::count_pass(const std::vector<Reading>& readings, const Norms& norms, uint64_t step) {
  for (const Reading& reading : readings) count_window(reading, norms, step);
  for (const Reading& reading : readings) {
    Timeline& timeline = *reading.timeline;
    const double norm = timeline.carried_norm = norms[reading.grad];
    timeline.norm = is_read(norm) ? norm / scale_ : norm;
    timeline.was_added_to = timeline.has_new_norm = true;
    if (!std::isfinite(norm)) {
      note_non_finite(NonFiniteEvent::InGradients, step, reading.timeline);
      has_stepped_on_loss_ |= is_scaled;  // a scaler skips this step
    }
    if (reading.lacks_step) timeline[kStill].mark(timeline.is_unmoved && norm != 0, step);
    if (!reading.is_first) continue;
    // No optimizer has stepped it, so its streaks count passes.
    ++timeline.ticks;
    timeline[kEmpty].mark(!reading.has_grad || (norm == 0 && !is_loss_zero()), step);
  }
}

void Observer::count_window(const Reading& reading, const Norms& norms, uint64_t step) {
  if (reading.window == kNoReading) return;
  Timeline& timeline = *reading.timeline;
  const double window = norms[reading.window];
  timeline.is_unmoved = is_read(window) && window == timeline.window;
  if (std::isnan(window) && !std::isnan(timeline.window))
    note_non_finite(NonFiniteEvent::InWeights, step, reading.timeline);
  timeline.window = window;
  if (!timeline.windows || !is_read(window)) return;
  timeline.windows->emplace_back(step, window);
  if (timeline.windows->size() > kMostWindows) timeline.windows->pop_front();
}

// Steps.

std::optional<Observer::ObservedStep> Observer::step(const py::list& groups, bool adopts) {
  changes.clear();
  if (!adopts) {  // the optimizer is still part of the loop if any of its tensors has a timeline
    for (const py::handle group : groups) {
      for (const py::handle tensor : tensors_of(group))
        adopts |= internals::is_tensor(tensor) && timeline_of(internals::unpack(tensor), false);
    }
  }
  if (!adopts || !passes_) return std::nullopt;

  catch_up(false);
  Norms norms;
  std::vector<Reading> readings;
  Timelines stepped;
  ObservedStep step{1, 0};
  for (const py::handle group : groups) {
    const auto rate = rate_of(group, norms);
    for (const py::handle object : tensors_of(group)) {
      if (!internals::is_tensor(object)) continue;
      const at::Tensor& tensor = internals::unpack(object);
      const std::shared_ptr<Timeline> timeline = timeline_of(tensor, true);
      step = {std::max(step.number, timeline->steps + 1),
              std::max(step.since, timeline->stepped_after)};
      readings.push_back(read_at_step(timeline, tensor, norms));
      std::tie(readings.back().rate, readings.back().rate_tensor) = rate;
      stepped.push_back(timeline);
    }
  }
  if (readings.empty()) return std::nullopt;
  steps_ = step.number;
  const bool is_in_backward = internals::running_backward() != -1;
  for (const auto& timeline : stepped) {
    (*timeline)[kUnapplied].is_first = false;  // the passes before its first step count too
    timeline->steps = step.number;
    timeline->thread = PyThread_get_thread_ident();
    timeline->stepped_after = passes_;
    timeline->steps_in_backward = is_in_backward;
    (*timeline)[kUnapplied].end();
  }
  defer(std::move(norms), [this, readings = std::move(readings), step](const Norms& norms) {
    count_step(readings, norms, step.number);
  });
  for (const auto& timeline : stepped) add_changes(*timeline, kFrozen, kNegativeRate);
  add_new_weights(stepped, true);
  stepping_[PyThread_get_thread_ident()] = std::move(stepped);
  return step;
}

Observer::Reading Observer::read_at_step(const std::shared_ptr<Timeline>& timeline,
                                         const at::Tensor& tensor, Norms& norms) {
  Reading reading{timeline};
  reading.is_trainable = tensor.requires_grad();
  reading.is_reached = timeline->last_pass > timeline->stepped_after;
  reading.is_first = !timeline->steps;
  if (!may_read_grad(*timeline)) {
    reading.has_grad = reading.is_trainable;
    reading.grad = norms.add(at::Tensor(), Of::Whole);
    return reading;
  }
  const at::Tensor grad = grad_of(tensor);
  const GradVersion version(grad);
  reading.has_grad = grad.defined();
  reading.is_written = !(version == timeline->left_by_step);
  reading.is_from_pass = std::exchange(timeline->has_norm_from_pass, false);
  reading.is_carried = timeline->is_carried && version.tensor == timeline->left_by_pass.tensor;
  if (grad.defined() && !(reading.is_from_pass && version == timeline->left_by_pass))
    reading.grad = norms.add(grad, reading.is_from_pass ? Of::Start : Of::Whole);
  if (grad.defined() && timeline->needs_window) reading.window = norms.add(tensor, Of::Window);
  if (grad.defined() && !timeline->last_pass && !std::exchange(timeline->is_hidden, true))
    hidden_.push_back(timeline);
  timeline->needs_window = true;
  return reading;
}

void Observer::count_step(const std::vector<Reading>& readings, const Norms& norms, uint64_t step) {
  double squares = 0;
  history.before_step(*readings[0].timeline);
  for (const Reading& reading : readings) {
    Timeline& timeline = *reading.timeline;
    if (reading.is_first) {  // what was counted in passes says nothing of its steps
      timeline.ticks = 0;
      timeline[kEmpty] = timeline[kStill] = {};
    }
    count_window(reading, norms, step);
    double now = 0;
    if (reading.has_grad) now = reading.grad == kNoReading ? timeline.norm : norms[reading.grad];
    // A .grad that the last step has left, and that nothing has written since, is no gradient.
    const bool is_new = reading.is_written || now != timeline.norm_at_step || !is_read(now);
    const bool is_fed = now != 0 && (reading.is_reached || is_new);
    const bool is_starved = reading.is_trainable && !is_fed;
    timeline.norm_at_step = now;
    if (!reading.is_from_pass) timeline.norm = is_fed ? now : 0;
    const bool is_rate_read =
        reading.rate_tensor != kNoReading && is_read(norms[reading.rate_tensor]);
    const double rate = is_rate_read ? norms[reading.rate_tensor] : reading.rate;
    timeline.peak_rate = std::max(timeline.peak_rate, rate);

    ++timeline.ticks;
    timeline[kFrozen].mark(!reading.is_trainable && !is_fed, step);
    timeline[kFed].mark(is_fed, step);
    timeline[kUnreached].mark(reading.is_trainable && !reading.is_reached, step);
    timeline[kMissed].mark(is_starved && !reading.is_reached, step);
    timeline[kEmpty].mark(is_starved && reading.is_reached && !is_loss_zero(), step);
    timeline[kStill].mark(is_fed && timeline.is_unmoved, step - 1);
    timeline[kStale].mark(
        is_fed && reading.is_carried && timeline.has_old_values && timeline.was_added_to, step);
    timeline[kNoRate].mark(std::abs(rate) <= kVanishedRate * timeline.peak_rate, step);
    timeline[kNegativeRate].mark(rate < 0 && !timeline[kNoRate].length, step);
    timeline.has_old_values = true;
    timeline.was_added_to = timeline.is_unmoved = false;
    timeline.carried_norm = Norms::kUnread;
    history.add_stepped(timeline);
    if (is_read(timeline.norm)) {
      timeline.own.add(timeline.norm, step);
      squares += timeline.norm * timeline.norm;
    }
  }
  count_levels(*readings[0].timeline, std::sqrt(squares), step);
  history.after_step(loss());
  has_stepped_on_loss_ = true;
}

void Observer::count_levels(Timeline& first, double norm, uint64_t step) {
  const Level &total = first.total, &loss = first.loss;
  first.total.add(norm, step);
  first.loss.add(std::abs(loss_), step);
  const bool is_loss_up = !loss.count || loss.last > 1.5 * loss.usual;
  // A model that has converged may rightly return to the norms that it began with.
  const bool is_far_up =
      total.last > std::max(Level::kExploded * total.usual, 100 * total.at_start);
  Streak& exploding = first[kExploding];
  exploding.mark(total.risen_step && is_loss_up && (is_far_up || exploding.length), step);
}

void Observer::after_step() {
  Norms norms;
  std::vector<Reading> readings;
  const auto own = stepping_.find(PyThread_get_thread_ident());
  if (own == stepping_.end()) return;
  last_stepped_ = std::move(own->second);
  stepping_.erase(own);
  for (const auto& timeline : last_stepped_) {
    const at::Tensor grad = may_read_grad(*timeline) ? grad_of(locked(*timeline)) : at::Tensor();
    // Only a loop that has carried a gradient over before pays for its norm.
    if (timeline->is_carried) readings.push_back({timeline, norms.add(grad, Of::Whole)});
    timeline->left_by_step = timeline->left_by_pass = GradVersion(grad);
    timeline->is_carried = grad.defined();
  }
  if (readings.empty()) return;
  defer(std::move(norms), [readings = std::move(readings)](const Norms& norms) {
    for (const Reading& reading : readings) reading.timeline->carried_norm = norms[reading.grad];
  });
}

// Changes.

void Observer::add_changes(Timeline& timeline, Condition first, Condition last) {
  for (int condition = first; condition <= last && timeline.is_known; ++condition) {
    Streak& streak = timeline.streaks[condition];
    // Zeros behind a factor that starts at zero are judged again, once it has had time to move.
    if (condition == kEmpty && streak.length == kLongStreak) streak.is_explained = false;
    if (!streak.is_unusual() || (condition == kFed && streak.length < streak.times)) continue;
    // A weight that moves may keep its digest for one step by chance, above all in float32.
    if (condition == kStill && streak.length == 1) continue;
    // These three are common in healthy loops, and a finding can wait for them to last.
    const bool can_wait = condition == kUnreached || condition == kStill || condition == kUnapplied;
    const bool is_miss = condition == kUnreached || condition == kIdle;
    changes[is_miss ? kMissed : condition] |=
        streak.length >= kLongStreak || (!streak.longest && !can_wait);
  }
}

/// Adds a change if some of these weights have never been traced. The change is a hash of what they
/// do, so new weights that behave like earlier ones, as in each trial of a hyperparameter search,
/// count as the same change.
void Observer::add_new_weights(const Timelines& timelines, bool is_step) {
  size_t pattern = is_step ? c10::hash_combine(signature, new_leaves_) : signature, count = 0;
  bool has_lasted = false;
  for (const auto& timeline : timelines) {
    pattern = c10::hash_combine(pattern, timeline->is_known);
    if (timeline->is_known) continue;
    ++count;
    // With no optimizer, only a trace shows the weights that a pass has missed.
    has_lasted |= timeline->ticks >= (steps_ ? kLongLife : 1);
    for (int condition = kFrozen; is_step && condition <= kNegativeRate; ++condition)
      pattern = c10::hash_combine(pattern, timeline->streaks[condition].length > 0);
  }
  if (!is_step) new_leaves_ = count;
  if (count) changes[std::max(pattern, kNewGraph + 1)] = has_lasted;
}

void Observer::explain_pass() {
  graphs_[signature].is_explained = true;
  for (const auto& timeline : std::exchange(idle_, {})) (*timeline)[kIdle].is_explained = true;
  for (const auto& timeline : last_reached_) {
    (*timeline)[kUnapplied].is_explained |= (*timeline)[kUnapplied].is_unusual();
    timeline->is_known = true;
    if (timeline->steps) continue;
    for (const Condition condition : {kEmpty, kStill})
      (*timeline)[condition].is_explained = (*timeline)[condition].length;
  }
  next_search_for_idle_ = 0;
}

void Observer::forget_other_graphs() {
  const KnownGraph current = graphs_[signature];
  graphs_ = {{signature, current}};
}

void Observer::explain_step() {
  for (const auto& timeline : last_stepped_) {
    timeline->is_known = true;
    for (int condition = kFrozen; condition <= kNegativeRate; ++condition)
      timeline->streaks[condition].is_explained = timeline->streaks[condition].length;
  }
}

}  // namespace gradwalk
