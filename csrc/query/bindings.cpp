/// The part of gradwalk._C that reads traces. gradwalk/_C.pyi documents it.
#include "../bindings.h"

#include <pybind11/stl.h>

#include "trace_query.h"

namespace gradwalk {
namespace {

using namespace trace;

void bind_enums(py::module_& module) {
  py::enum_<OpKind>(module, "OpKind", py::module_local())
      .value("COMPUTE", OpKind::Compute)
      .value("REARRANGE", OpKind::Rearrange)
      .value("DETACH", OpKind::Detach)
      .value("ESCAPE", OpKind::Escape)
      .value("BLANK", OpKind::Blank)
      .value("LIFT", OpKind::Lift)
      .value("COLLECTIVE", OpKind::Collective)
      .value("SOURCE", OpKind::Source)
      .value("UNTRACED", OpKind::Untraced)
      .value("OTHER_THREAD", OpKind::OtherThread)
      .value("ALIAS", OpKind::Alias)
      .value("STORE", OpKind::Store)
      .value("REFRESH", OpKind::Refresh)
      .value("FREEZE", OpKind::Freeze)
      .value("ENABLE", OpKind::Enable)
      .value("SWAP", OpKind::Swap)
      .value("CALL", OpKind::Call)
      .value("RESULT", OpKind::Result)
      .value("REPLICA", OpKind::Replica)
      .value("REGION", OpKind::Region);
  py::enum_<Context>(module, "Context", py::module_local())
      .value("PLAIN", Context::Plain)
      .value("FUNCTION", Context::Function)
      .value("CHECKPOINT", Context::Checkpoint)
      .value("DEAD_CHECKPOINT", Context::DeadCheckpoint);
  py::enum_<TraceGap>(module, "TraceGap", py::module_local())
      .value("TRUNCATED", TraceGap::Truncated)
      .value("COMPILED", TraceGap::Compiled)
      .value("TRANSFORM", TraceGap::Transform)
      .value("KERNEL", TraceGap::Kernel)
      .value("OTHER_THREAD", TraceGap::OtherThread)
      .value("OUTPUTS", TraceGap::Outputs)
      .value("UNTRACED", TraceGap::Untraced);
}

void bind_places(py::module_& module) {
  py::class_<Frame>(module, "Frame", py::module_local())
      .def_readonly("code", &Frame::code)
      .def_readonly("offset", &Frame::offset)
      .def_readonly("line", &Frame::line)
      .def_readonly("owner", &Frame::owner);
  py::class_<Site> site(module, "Site", py::module_local());
  site.def_property_readonly("callers", [](const Site& self) {
    return std::vector(self.callers.begin(),
                       std::find(self.callers.begin(), self.callers.end(), kNoId));
  });
  for (const auto& [name, field] :
       {std::pair("inner", &Site::inner), std::pair("via", &Site::via),
        std::pair("near", &Site::near), std::pair("user", &Site::user),
        std::pair("module", &Site::module), std::pair("library_caller", &Site::library_caller)}) {
    site.def_property_readonly(name,
                               [field = field](const Site& self) { return maybe(self.*field); });
  }
}

void bind_facts(py::module_& module) {
  py::class_<GradModeOffInfo>(module, "GradModeOff", py::module_local())
      .def_readonly("site", &GradModeOffInfo::site)
      .def_readonly("is_bare", &GradModeOffInfo::is_bare)
      .def_readonly("lasted", &GradModeOffInfo::lasted);
  py::class_<OpInfo>(module, "Op", py::module_local())
      .def_readonly("number", &OpInfo::number)
      .def_readonly("name", &OpInfo::name)
      .def_readonly("kind", &OpInfo::kind)
      .def_readonly("context", &OpInfo::context)
      .def_readonly("site", &OpInfo::site)
      .def_readonly("call", &OpInfo::call)
      .def_readonly("grad_off", &OpInfo::grad_off)
      .def_readonly("inference", &OpInfo::inference)
      .def_readonly("engine", &OpInfo::engine)
      .def_readonly("is_discrete", &OpInfo::is_discrete)
      .def_readonly("is_boolean", &OpInfo::is_boolean)
      .def_readonly("is_cut", &OpInfo::is_cut)
      .def_readonly("creates_graph", &OpInfo::creates_graph)
      .def_readonly("has_zero_derivative", &OpInfo::has_zero_derivative)
      .def_readonly("grad_mode_off", &OpInfo::grad_mode_off);
  py::class_<EarlyUse>(module, "EarlyUse", py::module_local())
      .def_readonly("use", &EarlyUse::use)
      .def_readonly("enabled", &EarlyUse::enabled)
      .def_readonly("before_cut", &EarlyUse::before_cut);
  py::class_<SwapFacts>(module, "Swap", py::module_local())
      .def_readonly("op", &SwapFacts::op)
      .def_readonly("other_use", &SwapFacts::other_use)
      .def_readonly("other_used_in_module", &SwapFacts::other_used_in_module)
      .def_readonly("own_used_in_same_module", &SwapFacts::own_used_in_same_module)
      .def_readonly("own_has_result", &SwapFacts::own_has_result);
  py::class_<InputHistory>(module, "InputHistory", py::module_local())
      .def_readonly("was_seen", &InputHistory::was_seen)
      .def_readonly("gets_gradient", &InputHistory::gets_gradient)
      .def_readonly("through_checkpoint", &InputHistory::through_checkpoint)
      .def_readonly("gets_values", &InputHistory::gets_values)
      .def_readonly("has_uncut_path", &InputHistory::has_uncut_path)
      .def_readonly("before_cut", &InputHistory::before_cut)
      .def_readonly("other_cut", &InputHistory::other_cut)
      .def_readonly("cut", &InputHistory::cut)
      .def_readonly("made", &InputHistory::made)
      .def_readonly("first_step", &InputHistory::first_step)
      .def_readonly("first_use", &InputHistory::first_use)
      .def_readonly("last_result", &InputHistory::last_result)
      .def_readonly("escape", &InputHistory::escape)
      .def_readonly("lost_grad", &InputHistory::lost_grad)
      .def_readonly("source_use", &InputHistory::source_use)
      .def_readonly("changed_after_use", &InputHistory::changed_after_use)
      .def_readonly("zeroed_by", &InputHistory::zeroed_by)
      .def_readonly("early_use", &InputHistory::early_use)
      .def_readonly("swapped_out", &InputHistory::swapped_out)
      .def_readonly("swapped_in", &InputHistory::swapped_in);
}

}  // namespace

void bind_queries(py::module_& module) {
  bind_enums(module);
  bind_places(module);
  bind_facts(module);

  py::class_<TraceQuery>(module, "TraceQuery", py::module_local())
      .def(py::init<std::shared_ptr<Recorder>, const py::list&, const py::list&>())
      .def("follow_numbers", &TraceQuery::follow_numbers)
      .def("about", &TraceQuery::about)
      .def("site_of_grad_change", &TraceQuery::site_of_grad_change)
      .def("ops_named", &TraceQuery::ops_named)
      .def("sources", &TraceQuery::sources)
      .def("readers", &TraceQuery::readers)
      .def("failed_op", &TraceQuery::failed_op)
      .def("last_differentiated", &TraceQuery::last_differentiated)
      .def("cuts", &TraceQuery::cuts)
      .def("partings", &TraceQuery::partings)
      .def("focus", &TraceQuery::focus)
      .def("inputs_behind_outputs", &TraceQuery::inputs_behind_outputs)
      .def("forward_op", &TraceQuery::forward_op)
      .def("origin_of_output", &TraceQuery::origin_of_output)
      .def("origin_of_dropped_loss", &TraceQuery::origin_of_dropped_loss)
      .def("origin_in_backward", &TraceQuery::origin_in_backward)
      .def("site_of_freeing_pass", &TraceQuery::site_of_freeing_pass)
      .def("origin_at_op", &TraceQuery::origin_at_op)
      .def("search_terms", &TraceQuery::search_terms, py::keep_alive<0, 1>())
      .def("frames", &TraceQuery::frames, py::arg("of_escapes"))
      .def("histories", &TraceQuery::histories)
      .def("path", &TraceQuery::path)
      .def("next_cut", &TraceQuery::next_cut)
      .def("op", &TraceQuery::op)
      .def("maker", &TraceQuery::maker)
      .def("op_of_node", &TraceQuery::op_of_node)
      .def("site", [](const TraceQuery& self, Id number) { return self.sites()[number]; })
      .def("frame",
           [](const TraceQuery& self, Id number) { return self.sites().frames.at(number); })
      .def("caller_of",
           [](const TraceQuery& self, Id module) { return maybe(self.sites().callers.at(module)); })
      .def("gap", &TraceQuery::gap)
      .def("last_number_entry",
           [](const TraceQuery& self) { return maybe(self.feeders().last_number_entry); })
      .def("is_differentiated", &TraceQuery::is_differentiated);
}

}  // namespace gradwalk
