/// The part of gradwalk._C that explains passes which go wrong. gradwalk/_C.pyi documents it.
#include <pybind11/stl.h>

#include "../bindings.h"
#include "../core/arguments.h"
#include "../core/missing_formulas.h"
#include "../graph/held_graph.h"
#include "fault_search.h"

namespace gradwalk {
namespace {

using namespace trace;

void bind_obstacles(py::module_& module) {
  py::enum_<ObstacleKind>(module, "ObstacleKind", py::module_local())
      .value("MODIFIED", ObstacleKind::Modified)
      .value("FREED", ObstacleKind::Freed)
      .value("NO_FORMULA", ObstacleKind::NoFormula)
      .value("EVAL_MODE", ObstacleKind::EvalMode);
  py::enum_<Demand>(module, "Demand", py::module_local())
      .value("EVERYTHING", Demand::Everything)
      .value("GRAD_OF_INPUTS", Demand::GradOfInputs)
      .value("FILLING_INPUTS", Demand::FillingInputs);
  py::class_<Obstacle>(module, "Obstacle", py::module_local())
      .def_readonly("kind", &Obstacle::kind)
      .def_readonly("node", &Obstacle::node)
      .def_readonly("is_certain", &Obstacle::is_certain)
      .def_readonly("error", &Obstacle::error)
      .def_readonly("shape", &Obstacle::shape)
      .def_readonly("counter", &Obstacle::counter)
      .def_readonly("is_output", &Obstacle::is_output);
  py::class_<FaultyWrite>(module, "Write", py::module_local())
      .def_readonly("op", &FaultyWrite::op)
      .def_readonly("is_view", &FaultyWrite::is_view)
      .def_readonly("is_weight", &FaultyWrite::is_weight);
  py::class_<Reuse>(module, "Reuse", py::module_local())
      .def_readonly("made", &Reuse::made)
      .def_readonly("used", &Reuse::used)
      .def_readonly("pass_site", &Reuse::pass_site)
      .def_readonly("is_root", &Reuse::is_root)
      .def_readonly("made_again", &Reuse::made_again)
      .def_readonly("used_before", &Reuse::used_before)
      .def_readonly("weights_changed", &Reuse::weights_changed);
  py::class_<Fault>(module, "Fault", py::module_local())
      .def_readonly("obstacle", &Fault::obstacle)
      .def_readonly("op", &Fault::op)
      .def_readonly("forward_op", &Fault::forward_op)
      .def_readonly("write", &Fault::write)
      .def_readonly("reuse", &Fault::reuse)
      .def_readonly("carried", &Fault::carried)
      .def_readonly("inputs", &Fault::inputs);
  py::class_<Obstacles>(module, "Obstacles", py::module_local())
      .def(py::init([](const py::list& outputs, const py::list& inputs, Demand demand) {
        return new Obstacles(roots_of(outputs), targets_of(inputs, py::none()), demand);
      }))
      .def("__bool__", [](const Obstacles& self) { return !self.all().empty(); })
      .def("faults", &find_faults);
  module.def("edges_without_formula",
             [](const std::string& node) { return edges_without_formula(node); });
  module.def("version_counter", [](py::handle tensor) {
    return internals::version_counter_of(internals::unpack(tensor).unsafeGetTensorImpl());
  });
}

void bind_finiteness(py::module_& module) {
  py::class_<ValueOrigin>(module, "ValueOrigin", py::module_local())
      .def_readonly("op", &ValueOrigin::op)
      .def_readonly("made", &ValueOrigin::made)
      .def_readonly("is_exact", &ValueOrigin::is_exact)
      .def_readonly("is_ambiguous", &ValueOrigin::is_ambiguous)
      .def_readonly("use", &ValueOrigin::use)
      .def_readonly("nan_maker", &ValueOrigin::nan_maker)
      .def_readonly("nan_maker_got", &ValueOrigin::nan_maker_got);
}

void bind_warnings(py::module_& module) {
  py::class_<IdleTerm>(module, "IdleTerm", py::module_local())
      .def_readonly("value", &IdleTerm::value)
      .def_readonly("added", &IdleTerm::added)
      .def_readonly("made_at", &IdleTerm::made_at)
      .def_readonly("added_at", &IdleTerm::added_at)
      .def_readonly("gradient", &IdleTerm::gradient)
      .def_readonly("escape", &IdleTerm::escape)
      .def_readonly("zeroed_by", &IdleTerm::zeroed_by)
      .def_readonly("is_subtracted", &IdleTerm::is_subtracted);
  py::class_<TermSearch>(module, "TermSearch", py::module_local())
      .def_readonly("terms", &TermSearch::terms)
      .def_readonly("may_hide_number", &TermSearch::may_hide_number)
      .def("feeds_trained_term", &TermSearch::feeds_trained_term);
  module.def("has_grad_fn", [](py::handle tensor) {
    try {
      return internals::unpack(tensor).grad_fn() != nullptr;
    } catch (const c10::Error&) {  // a view whose base has changed, as FSDP's do
      return false;
    }
  });
  py::class_<HeldGraph>(module, "HeldGraph", py::module_local())
      .def(py::init([](const py::list& tensors) { return measure_held_graph(roots_of(tensors)); }))
      .def_readonly("nodes", &HeldGraph::nodes)
      .def_readonly("bytes", &HeldGraph::bytes)
      .def_readonly("oldest", &HeldGraph::oldest)
      .def_readonly("is_spent", &HeldGraph::is_spent);
}

}  // namespace

void bind_failures(py::module_& module) {
  bind_obstacles(module);
  bind_finiteness(module);
  bind_warnings(module);
}

}  // namespace gradwalk
