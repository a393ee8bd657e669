/// Binds the part of gradwalk._C that reads the numbers in tensors. gradwalk/_C.pyi documents it.
#include "../bindings.h"

#include <pybind11/stl.h>

#include "checksums.h"
#include "value_checks.h"

namespace gradwalk {
namespace {

/// Unpacks a list of objects. One that is not a tensor becomes an undefined tensor.
std::vector<at::Tensor> tensors_in(const py::list& objects) {
  std::vector<at::Tensor> tensors;
  for (const py::handle object : objects)
    tensors.push_back(internals::is_tensor(object) ? internals::unpack(object) : at::Tensor());
  return tensors;
}

/// Returns the reader's results that are still on devices, as Python tensors.
template <class Reader>
py::list unread_of(Reader& reader) {
  py::list tensors;
  for (const at::Tensor& each : reader.unread()) tensors.append(internals::wrap(each));
  return tensors;
}

}  // namespace

void bind_values(py::module_& module) {
  py::class_<ValueChecks, std::shared_ptr<ValueChecks>>(module, "ValueChecks", py::module_local())
      .def(py::init([](const py::list& objects) {
        auto checks = std::make_shared<ValueChecks>();
        const std::vector<at::Tensor> tensors = tensors_in(objects);
        for (size_t i = 0; i < tensors.size(); ++i) checks->check(i, tensors[i]);
        return checks;
      }))
      .def("unread", &unread_of<ValueChecks>)
      .def("resolve", &ValueChecks::resolve)
      .def("found", &ValueChecks::found)
      .def("has_large", &ValueChecks::has_large)
      .def("is_nonzero", &ValueChecks::is_nonzero)
      .def("non_finite", [](const ValueChecks& self) {
        py::dict found;
        const auto results = self.found() ? self.results() : std::vector<NonFinite>();
        for (size_t key = 0; key < results.size(); ++key) {
          if (results[key] % ValueChecks::kUnchecked) found[py::int_(key)] = results[key];
        }
        return found;
      });
  py::class_<Checksums>(module, "Checksums", py::module_local())
      .def(py::init([](const py::list& objects) { return Checksums(tensors_in(objects)); }))
      .def("unread", &unread_of<Checksums>)
      .def("resolve", &Checksums::resolve)
      .def_readonly("results", &Checksums::results);
  module.attr("CHECKSUM_OF_NOTHING") = Checksums::kOfNothing;
  module.def("ban_kernels", [](bool is_banned) { are_kernels_banned = is_banned; });
  module.def("may_run_ops",
             [] { return may_run_ops() && !c10::impl::TorchDispatchModeTLS::any_modes_set(); });
  module.def("local_values", [](py::handle object) -> py::object {
    if (!internals::is_tensor(object)) return py::none();
    const std::optional<Readable> values = readable(internals::unpack(object));
    return values ? internals::wrap(values->tensor) : py::none();
  });
}

}  // namespace gradwalk
