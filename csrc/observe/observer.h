/// Observes every pass and step of a training loop, and tells when something has changed.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "../record/site_locator.h"
#include "../record/tensor_hooks.h"
#include "history.h"
#include "outline.h"
#include "timeline.h"

namespace gradwalk {

using Timelines = std::vector<std::shared_ptr<Timeline>>;

/// A NaN or Inf in a loss, in the gradients of `timelines`, or in their weights.
struct NonFiniteEvent {
  enum Where : uint8_t { InLoss, InGradients, InWeights };
  Where where;
  uint64_t step;
  Timelines timelines;
};

/// Note [Values arrive late]
/// Each hook notes at once what needs no value, and starts one kernel for the norms that it wants.
/// The rest of its work is a closure, which runs when those have arrived: at once for the CPU, and
/// for a device at a later hook. The closures run in order, so both see the same history.
///
/// It keeps no tensor alive. Everything here needs the GIL.
class Observer : trace::FreezeListener {
 public:
  /// A change is a Condition, kNewGraph, or the hash of what new weights were seen to do.
  static constexpr size_t kNewGraph = kConditions;
  /// Maps each change to whether it is urgent. It is urgent if it is the first of its kind for a
  /// weight, or if it has lasted.
  using Changes = ska::flat_hash_map<size_t, bool>;

  /// The arguments of one call of backward() or autograd.grad().
  struct EngineCall {
    py::list outputs, inputs;
    bool fills_grad;
  };
  struct ObservedStep {
    uint64_t number;
    uint64_t since;  ///< the number of the last pass before the previous step
  };

  explicit Observer(trace::Owners owners);
  ~Observer() override { close(); }
  /// Lets go of every tensor. The timelines stay as they are.
  void close();
  /// Returns every observer that has not been closed.
  static std::vector<Observer*>& all();

  /// Records a backward pass that is about to run. Returns false if the pass trains none of the
  /// loop's weights. With `adopts`, new parameters join the loop; otherwise the loop has only the
  /// tensors that already have a timeline.
  bool before_pass(const EngineCall& pass, bool adopts);
  /// Ends this thread's pass and, if it succeeded, starts reading the gradients that it left.
  void after_pass(bool has_succeeded);
  /// Records an optimizer step that is about to run. `groups` are the optimizer's param_groups.
  /// Returns nothing if the optimizer is not part of the loop.
  std::optional<ObservedStep> step(const py::list& groups, bool adopts);
  /// Records the state in which this thread's step has left each .grad.
  void after_step();
  /// Runs the closures whose values have arrived or, with `wait`, all of them. Returns whether
  /// none is left.
  bool catch_up(bool wait);

  /// Notes that the last pass has been traced and judged, so what it showed is no longer a change.
  void explain_pass();
  /// Notes the same of the last step.
  void explain_step();
  /// Forgets every graph but the last, so that any other graph counts as a change from now on.
  void forget_other_graphs();
  uint64_t passes() const { return passes_; }

  /// Returns the tensor's timeline. If it has none, makes one with `adopts`, and else returns null.
  std::shared_ptr<Timeline> timeline_of(const at::Tensor& tensor, bool adopts);
  /// Drops the weak reference to a tensor, for torch.utils.swap_tensors. Returns its timeline, or
  /// null if it has none.
  std::shared_ptr<Timeline> release(const c10::TensorImpl* tensor);
  /// Attaches a timeline to a tensor, such as the one that has taken a released tensor's place.
  void adopt(const c10::TensorImpl* tensor, std::shared_ptr<Timeline> timeline);
  const trace::Sites& sites() const { return locator_.sites(); }

  History history;
  Changes changes;                         ///< what the last hook has found
  std::vector<NonFiniteEvent> non_finite;  ///< since Python last took them
  bool is_scaled = false;                  ///< a product at the root of a graph is a loss scale
  bool has_bad_loss = false;               ///< the coming pass has a non-finite loss on the CPU
  size_t signature = 0;                    ///< of the last graph
  uint64_t first_step_of_graph = 0;        ///< the step at which that signature was first seen

 private:
  static constexpr size_t kNoReading = SIZE_MAX;

  /// What a hook has seen of one tensor. `grad`, `window` and `rate_tensor` are positions in a
  /// Norms, whose values may arrive later.
  struct Reading {
    std::shared_ptr<Timeline> timeline;
    size_t grad = kNoReading, window = kNoReading, rate_tensor = kNoReading;
    bool is_trainable = true, is_reached = false, has_grad = false, is_written = false;
    bool is_from_pass = false;  ///< backward has left a norm for this step
    bool is_first = false;      ///< no optimizer has stepped it before
    bool lacks_step = false;    ///< it was never stepped, or its optimizer seems to have stopped
    bool is_carried = false;
    double rate = NAN;
  };
  /// What `before_pass` keeps for `after_pass`.
  struct RunningPass {
    unsigned long thread;
    uint64_t step;
    bool fills_grad;
    Timelines reached;
    Norms norms;
    size_t loss = kNoReading, scale = kNoReading;
  };
  /// Work that waits for norms from a device.
  struct Deferred {
    Norms norms;
    std::function<void(const Norms&)> then;
  };
  struct KnownGraph {
    uint64_t first_step;
    bool is_explained = false;
  };

  /// Records the site at which a tensor's requires_grad is being turned off.
  void note_frozen(const c10::TensorImpl* tensor) override;
  /// Launches the norms, and runs `then` once they have arrived and all earlier closures have run.
  void defer(Norms norms, std::function<void(const Norms&)> then);
  /// Records the signature of a pass's graph, which is a change until it has been explained.
  void note_graph(size_t new_signature);
  /// Updates the timeline of a tensor that the current pass reaches.
  void note_reached(Timeline& timeline, const EngineCall& pass);
  Timelines hidden_on_this_thread();
  void check_carried_gradients(const Timelines& reached);
  void find_idle();
  /// Adds a change for each condition from `first` to `last` whose streak is unusual.
  void add_changes(Timeline& timeline, Condition first, Condition last);
  void add_new_weights(const Timelines& timelines, bool is_step);
  /// Asks for the norm of the .grad that a pass has left and, if one is due, for a window.
  Reading read_after_pass(const std::shared_ptr<Timeline>& timeline, Norms& norms);
  /// Notes the state of a tensor at its step, and asks for the norms that are not yet known.
  Reading read_at_step(const std::shared_ptr<Timeline>& timeline, const at::Tensor& tensor,
                       Norms& norms);

  // These run when the values have arrived.

  /// Stores the gradients' norms, and updates the streaks of tensors that no optimizer steps.
  void count_pass(const std::vector<Reading>& readings, const Norms& norms, uint64_t step);
  /// Decides which conditions hold of each tensor at this step, and updates its streaks.
  void count_step(const std::vector<Reading>& readings, const Norms& norms, uint64_t step);
  /// Compares a tensor's window with the last one, to tell whether the tensor has moved.
  void count_window(const Reading& reading, const Norms& norms, uint64_t step);
  /// Tracks an optimizer's gradient norm and the loss, and marks whether they are exploding. They
  /// are kept in the timeline of its `first` tensor.
  void count_levels(Timeline& first, double norm, uint64_t step);
  /// Records a NaN or Inf, in one event for each place and step. `of` may be null.
  void note_non_finite(NonFiniteEvent::Where where, uint64_t step, std::shared_ptr<Timeline> of);
  /// Returns whether the loss has fallen to a millionth of its first value.
  bool is_loss_zero() const;
  std::optional<double> loss() const { return has_loss_ ? std::optional(loss_) : std::nullopt; }

  trace::SiteLocator locator_;
  ska::flat_hash_map<const c10::TensorImpl*, std::shared_ptr<Timeline>> timelines_;
  ska::flat_hash_map<size_t, KnownGraph> graphs_;
  std::list<RunningPass> running_;  // at most one for each thread
  std::deque<Deferred> deferred_;
  ska::flat_hash_map<unsigned long, Timelines> stepping_;  // by thread, during its step
  Timelines last_reached_, last_stepped_, idle_, hidden_;
  uint64_t passes_ = 0, steps_ = 0, next_search_for_idle_ = 0;
  size_t size_for_sweep_ = 64, new_leaves_ = 0;

  // These are set when the values arrive.
  double loss_ = NAN, first_loss_ = NAN, scale_ = 1;  ///< `loss_` is summed over a step's passes
  bool has_stepped_on_loss_ = true, has_loss_ = false;
};

}  // namespace gradwalk
