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
  /// By change, whether it is urgent: the first of its kind for a weight, or one that has lasted.
  using Changes = ska::flat_hash_map<size_t, bool>;

  struct EngineCall {
    py::list outputs, inputs;
    bool fills_grad;
  };
  struct ObservedStep {
    uint64_t number;
    uint64_t since;  ///< the pass that the step before followed
  };

  explicit Observer(trace::Owners owners);
  ~Observer() override { close(); }
  /// Lets go of every tensor. The timelines stay as they are.
  void close();
  /// Every observer that has not been closed.
  static std::vector<Observer*>& all();

  /// Returns false for a call of the engine that trains nothing of the loop's. Unless it `adopts`
  /// new weights, the loop has only those that have a timeline.
  bool before_pass(const EngineCall& pass, bool adopts);
  void after_pass(bool has_succeeded);
  /// `groups` are the optimizer's param_groups. Returns nothing if it is not the loop's.
  std::optional<ObservedStep> step(const py::list& groups, bool adopts);
  void after_step();
  /// Runs the closures whose values have arrived or, with `wait`, all of them. Returns whether
  /// none is left.
  bool catch_up(bool wait);

  /// The last pass, or the last step, has been traced and judged, so what it showed is no change.
  void explain_pass();
  void explain_step();
  /// From now on, any graph but the last is a change.
  void forget_other_graphs();
  uint64_t passes() const { return passes_; }

  std::shared_ptr<Timeline> timeline_of(const at::Tensor& tensor, bool adopts);
  /// Unpins a tensor for torch.utils.swap_tensors; `adopt` pins its successor.
  std::shared_ptr<Timeline> release(const c10::TensorImpl* tensor);
  void adopt(const c10::TensorImpl* tensor, std::shared_ptr<Timeline> timeline);
  const trace::Sites& sites() const { return locator_.sites(); }

  History history;
  Changes changes;                         ///< that the last hook has found
  std::vector<NonFiniteEvent> non_finite;  ///< since Python last took them
  bool is_scaled = false;                  ///< a product at the root of a graph is a loss scale
  bool has_bad_loss = false;               ///< the pass that is about to run; known only on the CPU
  size_t signature = 0;                    ///< of the last graph
  uint64_t first_step_of_graph = 0;        ///< at which that signature was first seen

 private:
  static constexpr size_t kNoReading = SIZE_MAX;

  /// A timeline, with the positions of its readings in some Norms.
  struct Reading {
    std::shared_ptr<Timeline> timeline;
    size_t grad = kNoReading, window = kNoReading, rate_tensor = kNoReading;
    bool is_trainable = true, is_reached = false, has_grad = false, is_written = false;
    bool is_from_pass = false;  ///< backward has left a norm for this step
    bool is_first = false;      ///< no optimizer has stepped it before
    bool lacks_step = false;    ///< that, or its optimizer seems to have stopped
    bool is_carried = false;
    double rate = NAN;
  };
  struct RunningPass {
    unsigned long thread;
    uint64_t step;
    bool fills_grad;
    Timelines reached;
    Norms norms;
    size_t loss = kNoReading, scale = kNoReading;
  };
  struct Deferred {
    Norms norms;
    std::function<void(const Norms&)> then;
  };
  struct KnownGraph {
    uint64_t first_step;
    bool is_explained = false;
  };

  void note_frozen(const c10::TensorImpl* tensor) override;
  void defer(Norms norms, std::function<void(const Norms&)> then);
  void note_graph(size_t new_signature);
  void note_reached(Timeline& timeline, const EngineCall& pass);
  Timelines hidden_on_this_thread();
  void check_carried_gradients(const Timelines& reached);
  void find_idle();
  void add_changes(Timeline& timeline, Condition first, Condition last);
  void add_new_weights(const Timelines& timelines, bool is_step);
  Reading read_after_pass(const std::shared_ptr<Timeline>& timeline, Norms& norms);
  Reading read_at_step(const std::shared_ptr<Timeline>& timeline, const at::Tensor& tensor,
                       Norms& norms);

  // These run when the values have arrived.
  void count_pass(const std::vector<Reading>& readings, const Norms& norms, uint64_t step);
  void count_step(const std::vector<Reading>& readings, const Norms& norms, uint64_t step);
  void count_window(const Reading& reading, const Norms& norms, uint64_t step);
  void count_levels(Timeline& first, double norm, uint64_t step);
  void note_non_finite(NonFiniteEvent::Where where, uint64_t step, std::shared_ptr<Timeline> of);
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
  double loss_ = NAN, first_loss_ = NAN, scale_ = 1;  // the first is summed over a step's passes
  bool has_stepped_on_loss_ = true, has_loss_ = false;
};

}  // namespace gradwalk
