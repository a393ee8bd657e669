#include "function_role.h"

#include <cstring>

#include "../names.h"
#include "../torch_internals.h"

namespace gradwalk {
namespace {

py::object attribute(py::handle object, py::handle name) {
  return py::getattr(object, name, py::none());
}

py::object undecorated(py::object function) {
  for (int depth = 0; depth < 16 && py::hasattr(function, "__wrapped__"); ++depth)
    function = function.attr("__wrapped__");
  return PyMethod_Check(function.ptr()) ? function.attr("__func__") : function;
}

/// Whether a function starts a backward pass, itself or through the helpers that it names.
bool calls_backward(py::handle owner, const py::object& callable, int depth) {
  const py::object function = undecorated(callable);
  if (!PyFunction_Check(function.ptr())) return false;
  const py::object entry = py::module_::import("torch.autograd").attr("backward");
  if (function.is(entry)) return true;
  // torch's other functions that run the engine only return gradients.
  if (depth > 0 && starts_with(std::string(py::str(function.attr("__module__"))), "torch.autograd"))
    return false;

  const py::tuple names = function.attr("__code__").attr("co_names");
  if (names.contains("backward") && (names.contains("autograd") || names.contains("enable_grad")))
    return true;
  if (depth == 2) return false;
  const py::dict globals = function.attr("__globals__");
  for (const py::handle name : names) {
    const py::object helper = globals.contains(name) ? globals[name] : attribute(owner, name);
    if (calls_backward(owner, helper, depth + 1)) return true;
    if (!PyModule_Check(helper.ptr())) continue;
    const py::dict members = helper.attr("__dict__");
    for (const py::handle member : names) {
      if (members.contains(member) && PyFunction_Check(py::object(members[member]).ptr()) &&
          calls_backward(owner, members[member], depth + 1)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace

FunctionRole role_of(PyTypeObject* type) {
  const py::handle given(reinterpret_cast<PyObject*>(type));
  const py::object function = py::getattr(given, "_forward_cls", given);
  const std::string home = py::str(attribute(function, py::str("__module__")));
  const std::string name = py::str(attribute(function, py::str("__name__")));
  if (starts_with(home, "torch._functorch._aot_autograd")) return FunctionRole::Compiled;
  if (home == "torch.nn.parallel._functions") {
    if (name == "Broadcast") return FunctionRole::Replicate;
    if (one_of(name, {"Scatter", "Gather"})) return FunctionRole::Transfer;
  } else if (starts_with(home, "torch.")) {
    if (name == "_DDPSink") return FunctionRole::DdpSink;
    if (name == "BackwardHookFunction") return FunctionRole::BackwardHook;
    if (name == "RegisterPostBackwardFunction") return FunctionRole::FsdpHook;
  }
  try {
    if (calls_backward(function, attribute(function, py::str("backward")), 0))
      return FunctionRole::Reentrant;
  } catch (const py::error_already_set&) {
    // An object among its globals raises when it is looked at. Such an object is no helper.
  }
  return FunctionRole::Custom;
}

bool is_ddp_sink(const PyTypeObject* node_class) {
  return std::strcmp(node_class->tp_name, "_DDPSinkBackward") == 0;
}

}  // namespace gradwalk
