/// Binds the part of gradwalk._C that observes every step. gradwalk/_C.pyi documents it.
#include "../bindings.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>

#include "observer.h"
#include "untraced_nan.h"

namespace gradwalk {
namespace {

/// Calls `swap` with the observers' weak references to both tensors dropped, since torch refuses to
/// swap tensors that have one. Each timeline stays with its Python object.
void swap_unobserved(py::handle first, py::handle second, const py::function& swap) {
  const auto impl = [](py::handle tensor) {
    return internals::unpack(tensor).unsafeGetTensorImpl();
  };
  std::vector<std::tuple<Observer*, py::handle, std::shared_ptr<Timeline>>> released;
  for (Observer* observer : Observer::all()) {
    for (const py::handle tensor : {first, second}) {
      if (auto timeline = observer->release(impl(tensor)))
        released.emplace_back(observer, tensor, std::move(timeline));
    }
  }
  const auto pin_again = c10::make_scope_exit([&] {
    for (auto& [observer, tensor, timeline] : released) observer->adopt(impl(tensor), timeline);
  });
  swap();
}

/// Returns the user's frame, and the nearest frame in any library, at which the tensor was last
/// frozen.
std::vector<trace::Frame> frames_of_freezing(const Observer& observer, const Timeline& timeline) {
  const trace::Site site = observer.sites()[timeline.frozen_at];
  std::vector<trace::Frame> frames;
  if (site.user != trace::kNoId) frames.push_back(observer.sites().frames[site.user]);
  if (site.near != trace::kNoId && site.near != site.user)
    frames.push_back(observer.sites().frames[site.near]);
  return frames;
}

/// Returns the streaks of the conditions that have held of a tensor, as tuples by condition.
py::dict streaks_of(const Timeline& timeline) {
  py::dict streaks;
  for (int condition = 0; condition < kConditions; ++condition) {
    const Streak& streak = timeline.streaks[condition];
    // These hold of every healthy weight now and then, and matter only if they go on.
    const bool is_usual = condition == kIdle || condition == kUnapplied;
    if (!(is_usual ? streak.length : streak.times)) continue;
    streaks[py::int_(condition)] =
        py::make_tuple(streak.length, streak.longest, streak.times, streak.first_step);
  }
  return streaks;
}

void bind_timeline(py::module_& module) {
  py::class_<Level>(module, "Level", py::module_local())
      .def_readonly("last", &Level::last)
      .def_readonly("usual", &Level::usual)
      .def_readonly("risen_step", &Level::risen_step);
  py::class_<Timeline, std::shared_ptr<Timeline>>(module, "Timeline", py::module_local())
      .def_readonly("first_step", &Timeline::first_step)
      .def_readonly("first_pass", &Timeline::first_pass)
      .def_readonly("last_pass", &Timeline::last_pass)
      .def_readonly("steps", &Timeline::steps)
      .def_readonly("ticks", &Timeline::ticks)
      .def_readonly("norm", &Timeline::norm)
      .def_readonly("window", &Timeline::window)
      .def_readonly("own", &Timeline::own)
      .def_readonly("total", &Timeline::total)
      .def_readonly("loss", &Timeline::loss)
      .def("is_gone", [](const Timeline& self) { return self.tensor.expired(); })
      .def("streaks", &streaks_of)
      .def("windows", [](Timeline& self) {
        if (!self.windows) self.windows.emplace();
        return *self.windows;
      });
}

}  // namespace

void bind_observer(py::module_& module) {
  bind_timeline(module);
  py::class_<NonFiniteEvent> event(module, "NonFiniteEvent", py::module_local());
  event.def_readonly("where", &NonFiniteEvent::where)
      .def_readonly("step", &NonFiniteEvent::step)
      .def_readonly("timelines", &NonFiniteEvent::timelines);
  py::enum_<NonFiniteEvent::Where>(module, "Where", py::module_local())
      .value("IN_LOSS", NonFiniteEvent::InLoss)
      .value("IN_GRADIENTS", NonFiniteEvent::InGradients)
      .value("IN_WEIGHTS", NonFiniteEvent::InWeights);

  py::class_<History>(module, "History", py::module_local())
      .def("set_module", &History::set_module)
      .def("end_step", &History::end_step)
      .def("points", &History::points)
      .def_readwrite("counts_passes", &History::counts_passes)
      .def_readwrite("keeps_rows", &History::keeps_rows)
      .def_readonly("rows", &History::rows);

  module.attr("NEW_GRAPH") = Observer::kNewGraph;
  py::class_<Observer>(module, "Observer", py::module_local())
      .def(py::init(
          [](const py::dict& owners) { return new Observer(trace::Owners::from(owners)); }))
      .def("close", &Observer::close)
      .def("before_pass",
           [](Observer& self, py::object outputs, py::object inputs, bool fills_grad, bool adopts) {
             return self.before_pass({py::list(outputs), py::list(inputs), fills_grad}, adopts);
           })
      .def("after_pass", &Observer::after_pass)
      .def("step",
           [](Observer& self, const py::list& groups, bool adopts) -> py::object {
             const std::optional<Observer::ObservedStep> step = self.step(groups, adopts);
             if (!step) return py::none();
             return py::make_tuple(step->number, step->since);
           })
      .def("after_step", &Observer::after_step)
      .def("catch_up", &Observer::catch_up)
      .def("explain_pass", &Observer::explain_pass)
      .def("forget_other_graphs", &Observer::forget_other_graphs)
      .def("passes", &Observer::passes)
      .def("explain_step", &Observer::explain_step)
      .def("has_news",
           [](const Observer& self) {
             return !self.changes.empty() || !self.non_finite.empty() || self.has_bad_loss;
           })
      .def("changes",
           [](const Observer& self) {
             return std::vector<std::pair<size_t, bool>>(self.changes.begin(), self.changes.end());
           })
      .def("take_non_finite", [](Observer& self) { return std::exchange(self.non_finite, {}); })
      .def("timeline_of",
           [](Observer& self, py::handle tensor) {
             return self.timeline_of(internals::unpack(tensor), true);
           })
      .def("frames_of_freezing", &frames_of_freezing)
      .def_readonly("history", &Observer::history)
      .def_readwrite("is_scaled", &Observer::is_scaled)
      .def_readonly("has_bad_loss", &Observer::has_bad_loss)
      .def_readonly("signature", &Observer::signature)
      .def_readonly("first_step_of_graph", &Observer::first_step_of_graph);
  module.def("tensors_of", [](const Timelines& timelines) {
    py::list tensors;
    for (const auto& timeline : timelines) {
      if (auto tensor = timeline->tensor.lock())
        tensors.append(internals::wrap(at::Tensor(tensor)));
    }
    return tensors;
  });
  module.def("swap_unobserved", &swap_unobserved);

  py::class_<NanSuspects>(module, "NanSuspects", py::module_local())
      .def_readonly("seen_at", &NanSuspects::seen_at)
      .def_readonly("makers", &NanSuspects::makers)
      .def_readonly("is_in_data", &NanSuspects::is_in_data)
      .def_readonly("is_in_leaf", &NanSuspects::is_in_leaf)
      .def_readonly("nearest_leaf", &NanSuspects::nearest_leaf);
  module.def("suspects_for_loss", &suspects_for_loss);
  module.def("suspects_for_gradients", &suspects_for_gradients);
  py::class_<GraphShape>(module, "GraphShape", py::module_local())
      .def(py::init<const GraphQuery&>())
      .def("counterparts", &GraphShape::counterparts);
}

}  // namespace gradwalk
