/// The trace's half of gradwalk._C. gradwalk/_C.pyi documents it.
#include "../bindings.h"

#include <pybind11/stl.h>

#include "inquiry.h"
#include "session.h"

namespace gradwalk {
namespace {

using namespace trace;
using Shared = std::shared_ptr<Recorder>;

// In the order of their enums.
constexpr const char* kKinds[] = {"compute",    "rearrange", "detach", "escape", "blank", "lift",
                                  "collective", "source",    "unseen", "abroad", "alias", "store",
                                  "refresh",    "freeze",    "enable", "swap",   "call",  "result"};
constexpr const char* kContexts[] = {"plain", "function", "checkpoint", "dead checkpoint"};
constexpr std::string_view kOwners[] = {"user",        "library",  "plumbing", "gradwalk",
                                        "module call", "boundary", "compiler"};

Owner owner_named(const std::string& name) {
  const auto found = std::find(std::begin(kOwners), std::end(kOwners), name);
  if (found == std::end(kOwners)) throw py::value_error("no such owner: " + name);
  return static_cast<Owner>(found - std::begin(kOwners));
}

Shared open_trace(const py::dict& owners_by_key, size_t max_ops) {
  Owners owners;
  for (const auto& [key, name] : owners_by_key) {
    const Owner owner = owner_named(py::str(name));
    if (PyCode_Check(key.ptr())) {
      owners.codes.emplace_back(py::reinterpret_borrow<py::object>(key), owner);
    } else {
      owners.prefixes.emplace_back(py::bytes(key.attr("encode")("utf-8", "replace")), owner);
    }
  }
  Shared recorder = Recorder::make(std::move(owners), max_ops);
  attach(recorder);
  return recorder;
}

py::object optional(Id id) {
  return id == kNoId ? py::none() : py::object(py::int_(id));
}

/// Plain tuples: a class for each of these would add seconds to the first-use build.
py::tuple tuple_of(const OpInfo& info) {
  const Op& op = info.op;
  const auto& change = info.grad_switch;
  return py::make_tuple(info.number, info.name, kKinds[static_cast<int>(op.kind)],
                        kContexts[static_cast<int>(op.context)], optional(op.site),
                        optional(op.call), bool(op.grad_off), bool(op.inference), bool(op.engine),
                        info.discrete, info.cut, optional(change ? change->site : kNoId),
                        change && change->bare, info.switch_stayed);
}

py::tuple tuple_of(const Lead& lead) {
  return py::make_tuple(lead.seen, lead.lost, lead.fed, lead.hidden, lead.uncut, lead.cut,
                        lead.rival_cut, lead.first_use, lead.made, lead.lost_grad, lead.early_use,
                        lead.enabled, lead.swap, lead.stale_use, lead.source_use, lead.changed,
                        lead.end, lead.escape);
}

template <class T>
py::list tuples_of(const std::vector<T>& items) {
  py::list list;
  for (const T& item : items) list.append(tuple_of(item));
  return list;
}

/// See Note [Pins outlive the block]. Each Python object keeps its history across the swap.
void swap_unpinned(py::handle first, py::handle second, const py::function& swap) {
  const auto impl = [](py::handle tensor) {
    return internals::unpack(tensor).unsafeGetTensorImpl();
  };
  const auto recorders = own_recorders();
  std::vector<std::pair<Id, Id>> values;
  for (const Shared& recorder : recorders) {
    std::lock_guard<std::mutex> lock(recorder->mutex);
    values.emplace_back(recorder->ledger.release(impl(first)),
                        recorder->ledger.release(impl(second)));
  }
  Pause pause;
  swap(first, second);
  for (size_t i = 0; i < recorders.size(); ++i) {
    std::lock_guard<std::mutex> lock(recorders[i]->mutex);
    recorders[i]->ledger.adopt(impl(first), values[i].first);
    recorders[i]->ledger.adopt(impl(second), values[i].second);
  }
}

}  // namespace

void bind_trace(py::module_& module) {
  py::class_<Recorder, Shared>(module, "Recorder", py::module_local())
      .def(py::init(&open_trace))
      .def("close", &detach)
      .def("forget",
           [](Recorder& self, py::handle tensor) {
             const TensorImpl* impl = internals::unpack(tensor).unsafeGetTensorImpl();
             std::lock_guard<std::mutex> lock(self.mutex);
             self.ledger.forget(impl);
           })
      .def("ops", &Recorder::ops)
      .def("truncated", &Recorder::truncated)
      .def("site",
           [](const Recorder& self, Id number) {
             const Site& site = self.sites[number];
             return py::make_tuple(optional(site.inner), optional(site.via), optional(site.near),
                                   optional(site.user), optional(site.module));
           })
      .def("frame",
           [](const Recorder& self, Id number) {
             const Frame& frame = self.sites.frame(number);
             return py::make_tuple(frame.code, frame.offset, frame.line,
                                   frame.owner == Owner::User);
           })
      .def("modules", [](const Recorder& self) { return self.sites.modules(); });

  py::class_<Inquiry>(module, "Inquiry", py::module_local())
      .def(py::init<Shared, const py::list&, const py::list&>())
      .def("follow_numbers", &Inquiry::follow_numbers)
      .def("escapes_and_entries", &Inquiry::escapes_and_entries)
      .def("leads", [](Inquiry& self) { return tuples_of(self.leads()); })
      .def("way", [](const Inquiry& self, Id value,
                     size_t count) { return tuples_of(self.way(value, count)); })
      .def("maker", [](const Inquiry& self, Id value) { return tuple_of(self.maker(value)); })
      .def("op", [](const Inquiry& self, Id number) { return tuple_of(self.op(number)); })
      .def("next_cut", &Inquiry::next_cut)
      .def("op_of_node", &Inquiry::op_of_node)
      .def("gap", &Inquiry::gap)
      .def("last_entry", &Inquiry::last_entry)
      .def("first_engine_op", &Inquiry::first_engine_op);

  module.def("abandon_traces", &abandon_all);
  module.def("pause", &change_pauses);
  module.def("swap_unpinned", &swap_unpinned);
  module.def("note_swap", [](py::handle old, py::handle fresh, py::handle owner) {
    for (const Shared& recorder : listeners()) {
      recorder->note_swap(internals::unpack(old), internals::unpack(fresh), owner);
    }
  });
  module.def("note_grad_off", [](bool bare) {
    for (const Shared& recorder : listeners()) recorder->note_grad_off(bare);
  });
  module.def("note_block", [](int change) {
    for (const Shared& recorder : listeners()) recorder->note_block(change);
  });
}

}  // namespace gradwalk
