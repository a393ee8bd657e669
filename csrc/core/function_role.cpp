#include "function_role.h"

#include <cstring>

#include "names.h"
#include "torch_nodes.h"

namespace gradwalk {
namespace {

py::object attribute(py::handle object, py::handle name) {
  return py::getattr(object, name, py::none());
}

/// Returns the Function's class, given either that class or the class of its node.
py::object function_of(PyTypeObject* type) {
  const py::handle given(reinterpret_cast<PyObject*>(type));
  return py::getattr(given, "_forward_cls", given);
}

/// Calls the function named `question` in gradwalk._walk.functions on a Function's class.
py::object ask(const char* question, const py::object& function) {
  return py::module_::import("gradwalk._walk.functions").attr(question)(function);
}

}  // namespace

FunctionRole role_of(PyTypeObject* type) {
  const py::object function = function_of(type);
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
  return ask("is_reentrant", function).cast<bool>() ? FunctionRole::Reentrant
                                                    : FunctionRole::Custom;
}

bool reads_saved_tensors(PyTypeObject* node_class) {
  return ask("reads_saved_tensors", function_of(node_class)).cast<bool>();
}

bool refuses_second_derivative(const PyTypeObject* node_class) {
  return std::strcmp(node_class->tp_name, "CompiledFunctionBackwardBackward") == 0;
}

bool is_ddp_sink(const PyTypeObject* node_class) {
  return std::strcmp(node_class->tp_name, "_DDPSinkBackward") == 0;
}

}  // namespace gradwalk
