/// The recording part of gradwalk._C. gradwalk/_C.pyi documents it.
#include "../bindings.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <pybind11/stl.h>

#include "../core/arguments.h"
#include "compiled_region.h"
#include "tensor_hooks.h"
#include "threads.h"

namespace gradwalk {
namespace {

using namespace trace;
using SharedRecorder = std::shared_ptr<Recorder>;

const TensorImpl* impl(py::handle tensor) {
  return internals::unpack(tensor).unsafeGetTensorImpl();
}

Tensors impls(const py::list& tensors) {
  Tensors found;
  for (const py::handle tensor : tensors) found.push_back(impl(tensor));
  return found;
}

py::list to_list(const Recorders& recorders) {
  py::list list;
  for (const SharedRecorder& recorder : recorders) list.append(recorder);
  return list;
}

/// Creates a recorder, and starts recording the calling thread.
SharedRecorder open_trace(const py::dict& owners_by_key, std::vector<std::string> frameworks,
                          size_t max_ops, py::object on_full) {
  Owners owners = Owners::from(owners_by_key);
  owners.frameworks = std::move(frameworks);
  SharedRecorder recorder = Recorder::make({std::move(owners), max_ops, std::move(on_full)});
  join(recorder);
  return recorder;
}

/// Calls `swap` on two tensors with their pins taken off. torch refuses to swap tensors that have a
/// weak reference, which every pin is, even in a closed trace. Each Python object keeps its history
/// across the swap.
void swap_unpinned(py::handle first, py::handle second, const py::function& swap) {
  for (const SharedRecorder& recorder : listeners()) {
    for (const py::handle tensor : {first, second}) recorder->note_tensor(impl(tensor));
  }
  std::vector<std::tuple<SharedRecorder, py::handle, TensorState>> released;
  for (const SharedRecorder& recorder : Recorder::all()) {
    for (const py::handle tensor : {first, second}) {
      if (const auto state = recorder->release(impl(tensor)))
        released.emplace_back(recorder, tensor, *state);
    }
  }
  const auto pin_again = c10::make_scope_exit([&] {
    for (const auto& [recorder, tensor, state] : released) recorder->adopt(impl(tensor), state);
  });
  swap(first, second);
}

/// Calls `action` on each trace that the calling thread reports to. A failure truncates that trace.
template <class Action>
void tell_listeners(Action action) {
  for (const SharedRecorder& recorder : listeners()) recorder->guarded([&] { action(*recorder); });
}

void bind_recorder(py::module_& module) {
  py::enum_<Owner>(module, "Owner", py::module_local())
      .value("USER", Owner::User)
      .value("LIBRARY", Owner::Library)
      .value("PLUMBING", Owner::Plumbing)
      .value("GRADWALK", Owner::Gradwalk)
      .value("MODULE_CALL", Owner::ModuleCall)
      .value("BOUNDARY", Owner::Boundary)
      .value("COMPILER", Owner::Compiler);

  py::enum_<Recorder::Checking>(module, "Checking", py::module_local())
      .value("NOTHING", Recorder::Checking::Nothing)
      .value("EXCEPT_UPDATES", Recorder::Checking::ExceptUpdates)
      .value("EVERYTHING", Recorder::Checking::Everything);

  py::class_<Recorder, SharedRecorder>(module, "Recorder", py::module_local())
      .def(py::init(&open_trace))
      .def("join", &join)
      .def("close",
           [](const SharedRecorder& self, std::optional<SharedRecorder> successor) {
             if (successor) self->hand_over_to(*successor);
             close_everywhere(self);
           })
      .def("note_step",
           [](Recorder& self, const py::list& tensors) { self.note_step(impls(tensors)); })
      .def("set_checking", &Recorder::set_checking)
      .def("set_sparing", &Recorder::set_sparing)
      .def("set_passing_over_nodes", &Recorder::set_passing_over_nodes)
      .def("site_of_first_nan",
           [](const Recorder& self) { return maybe(self.site_of_first_nan()); })
      .def("has_recomputed", &Recorder::has_recomputed)
      .def("check_spared", &Recorder::check_spared)
      .def("call_after", &Recorder::call_after)
      .def("lines",
           [](const Recorder& self, size_t start) {
             const auto& frames = self.sites().frames;
             std::vector<size_t> numbers;
             for (size_t i = start; i < frames.size(); ++i)
               numbers.push_back(c10::get_hash(frames[i].code.ptr(), frames[i].line));
             return numbers;
           })
      .def("take_fingerprints", &Recorder::take_fingerprints)
      .def("checks", &Recorder::checks)
      .def("ops", &Recorder::ops)
      .def("ops_of_first_thread", &Recorder::ops_of_first_thread)
      .def("is_truncated", &Recorder::is_truncated)
      .def("has_run",
           [](const Recorder& self, const std::string& op) {
             const Recorder::Lock held = self.lock();
             const auto& names = self.tables().tape.names;
             for (size_t i = 0; i < names.size(); ++i) {
               if (names[i] == op) return true;
             }
             return false;
           })
      .def("has_regions", &Recorder::has_regions)
      .def(
          "modules",
          [](const Recorder& self, size_t start) {
            const auto& all = self.sites().modules;
            return std::vector(all.begin() + std::min(start, all.size()), all.end());
          },
          py::arg("start") = 0);
  module.def("listen_to_empty_grads", &listen_to_empty_grads);
}

void bind_regions(py::module_& module) {
  using Call = CompiledRegion::Call;
  py::class_<CompiledRegion>(module, "CompiledRegion", py::module_local())
      .def(py::init([](SharedRecorder fake_run, const py::list& inputs) {
        return CompiledRegion(std::move(fake_run), impls(inputs));
      }))
      .def("finish", [](CompiledRegion& self, const py::list& inputs, const py::list& outputs) {
        self.finish(impls(inputs), impls(outputs), Graph(roots_of(outputs)));
      });
  py::class_<Call>(module, "RegionCall", py::module_local())
      .def(py::init([](const SharedRecorder& recorder, const py::list& inputs) {
        Call call;
        recorder->guarded([&] { call = CompiledRegion::enter(recorder, impls(inputs)); });
        return call;
      }))
      .def("leave", [](const Call& self, const CompiledRegion* region, const py::list& inputs,
                       const py::list& outputs) {
        if (!self.is_recorded) return;
        self.recorder->guarded(
            [&] { CompiledRegion::leave(self, region, impls(inputs), impls(outputs)); });
      });
}

}  // namespace

void bind_recording(py::module_& module) {
  bind_recorder(module);
  bind_regions(module);

  module.def("listeners", [] { return to_list(listeners()); });
  module.def("traces_of_thread", [] { return to_list(traces_of_thread()); });
  module.def("set_traces_of_thread", [](const std::vector<SharedRecorder>& recorders) {
    return to_list(set_traces_of_thread({recorders.begin(), recorders.end()}));
  });
  module.def("has_callback", &has_callback);
  module.def("announces_operators", &internals::announces_operators);
  module.def("abandon_traces", &abandon_all);
  module.def("pause", &change_pauses);
  module.def("swap_unpinned", &swap_unpinned);

  module.def("note_swap", [](py::handle old, py::handle fresh, py::handle owner) {
    tell_listeners([&](Recorder& trace) { trace.note_swap(impl(old), impl(fresh), owner); });
  });
  module.def("note_replica", [](py::handle replica, py::handle original) {
    tell_listeners([&](Recorder& trace) { trace.note_replica(replica, original); });
  });
  module.def("note_grad_mode_off", [](bool bare) {
    tell_listeners([&](Recorder& trace) { trace.note_grad_mode_off(bare); });
  });
  module.def("note_no_grad_block", [](int change) {
    tell_listeners([&](Recorder& trace) { trace.note_no_grad_block(change); });
  });
}

}  // namespace gradwalk
