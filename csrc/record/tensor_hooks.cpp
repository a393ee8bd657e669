#include "tensor_hooks.h"

#include <opcode.h>

#include "../method_hook.h"
#include "threads.h"

namespace gradwalk::trace {
namespace {

Hook<PyGetSetDef> data_hook, requires_grad_hook, grad_hook;
Hook<PyMethodDef> requires_grad_method_hook, tolist_hook, numpy_hook, storage_hook, data_ptr_hook;
Hook<PyMethodDef> dlpack_hooks[2];
std::vector<FreezeListener*>& freeze_listeners = *new std::vector<FreezeListener*>;
bool has_tensor_hooks = false;

/// Runs `call`, which is torch's own function, and returns its result. Each listening trace is
/// passed to `before`, and to `after` unless the call raised. No C++ exception may escape into the
/// interpreter.
template <class Before, class Call, class After>
auto observe(Before before, Call call, After after) {
  const auto recorders = listeners();
  if (recorders.empty()) return call();
  Pause pause;
  const auto report = [&](auto&& action) {
    for (const auto& recorder : recorders) recorder->guarded([&] { action(*recorder); });
  };
  report(before);
  const auto result = call();
  if (!PyErr_Occurred()) report([&](Recorder& recorder) { after(recorder, result); });
  return result;
}

void nothing(Recorder&) {}

const TensorImpl* impl_of(PyObject* tensor) {
  return internals::unpack(tensor).unsafeGetTensorImpl();
}

PyObject* get_data(PyObject* self, void* closure) {
  return observe(
      nothing, [&] { return data_hook.original->get(self, closure); },
      [&](Recorder& recorder, PyObject* result) {
        if (!internals::is_tensor(result)) return;
        recorder.note_detach("data", impl_of(self), impl_of(result), Access::Reads);
      });
}

int set_data(PyObject* self, PyObject* value, void* closure) {
  return observe([&](Recorder& recorder) { recorder.note_tensor(impl_of(self)); },
                 [&] { return data_hook.original->set(self, value, closure); },
                 [&](Recorder& recorder, int) {
                   if (self == value || !internals::is_tensor(value)) return;
                   recorder.note_detach("data", impl_of(value), impl_of(self), Access::Rebinds);
                 });
}

PyObject* empty_grad_listener = nullptr;

/// Gets Tensor.grad, and tells the listener if a traced thread finds None on a plain tensor.
PyObject* get_grad(PyObject* self, void* closure) {
  PyObject* grad = grad_hook.original->get(self, closure);
  if (grad != Py_None || !empty_grad_listener || std::strcmp(Py_TYPE(self)->tp_name, "Tensor") ||
      listeners().empty()) {
    return grad;
  }
  PyObject* listener = Py_NewRef(empty_grad_listener);
  PyObject* answer = PyObject_CallOneArg(listener, self);
  Py_DECREF(listener);
  Py_XDECREF(answer);
  if (!answer) Py_CLEAR(grad);  // as when a signal's handler has raised
  return grad;
}

int set_grad(PyObject* self, PyObject* value, void* closure) {
  return observe(
      nothing, [&] { return grad_hook.original->set(self, value, closure); },
      [&](Recorder& recorder, int) { recorder.note_grad_set(impl_of(self)); });
}

/// Runs a call that sets requires_grad. Reports it to the traces and, if it has turned the flag
/// off, to the freeze listeners.
template <class Call>
auto observe_requires_grad(PyObject* self, Call call) {
  const bool was_trainable = impl_of(self)->requires_grad();
  const auto result =
      observe([&](Recorder& recorder) { recorder.note_tensor(impl_of(self)); }, call,
              [&](Recorder& recorder, auto) { recorder.note_requires_grad(impl_of(self)); });
  if (!was_trainable || PyErr_Occurred() || impl_of(self)->requires_grad()) return result;
  try {
    for (size_t i = 0; i < freeze_listeners.size(); ++i)
      freeze_listeners[i]->note_frozen(impl_of(self));
  } catch (const std::exception&) {
    // Only the line is lost.
  }
  return result;
}

/// Runs a call that takes the tensor's values out of torch, and records it under `name`.
template <class Call>
PyObject* observe_escape(PyObject* self, const char* name, Call call) {
  return observe(nothing, call,
                 [&](Recorder& recorder, PyObject*) { recorder.note_escape(name, impl_of(self)); });
}

int set_requires_grad(PyObject* self, PyObject* value, void* closure) {
  return observe_requires_grad(
      self, [&] { return requires_grad_hook.original->set(self, value, closure); });
}

PyObject* call_requires_grad(PyObject* self, PyObject* args, PyObject* kwargs) {
  return observe_requires_grad(
      self, [&] { return call_with_keywords(requires_grad_method_hook, self, args, kwargs); });
}

PyObject* call_numpy(PyObject* self, PyObject* args, PyObject* kwargs) {
  return observe_escape(self, "numpy",
                        [&] { return call_with_keywords(numpy_hook, self, args, kwargs); });
}

PyObject* call_tolist(PyObject* self, PyObject* unused) {
  return observe_escape(self, "tolist",
                        [&] { return tolist_hook.original->ml_meth(self, unused); });
}

/// Returns whether a __reduce_ex__ is among the nearest callers. Pickling, as by torch.save, takes
/// a tensor's values out through its storage.
bool is_being_pickled() {
  StackFrame frame = StackFrame::current();
  for (int depth = 0; frame && depth < 4; ++depth, frame = frame.caller()) {
    if (PyUnicode_CompareWithASCIIString(frame.code()->co_name, "__reduce_ex__") == 0) return true;
  }
  return false;
}

PyObject* call_untyped_storage(PyObject* self, PyObject* unused) {
  const auto call = [&] { return storage_hook.original->ml_meth(self, unused); };
  if (has_callback() && is_being_pickled()) return observe_escape(self, "pickle", call);
  return observe([&](Recorder& recorder) { recorder.note_tensor(impl_of(self)); }, call,
                 [](Recorder&, PyObject*) {});
}

/// Returns whether the result of the frame's current call is compared, or put into a set or dict,
/// as checks for tied weights and for alignment do with an address. It reads the bytecode ahead.
bool goes_on_to_compare(StackFrame frame) {
  constexpr size_t kFurthest = 256;  // bytes of code
  const std::string bytes =
      py::bytes(py::handle(reinterpret_cast<PyObject*>(frame.code())).attr("co_code"));
  const auto byte = [&](size_t at) { return static_cast<unsigned char>(bytes[at]); };
  size_t at = frame.offset() + 2;
#if PY_MINOR_VERSION == 11
  // A call may run at its PRECALL, before its CALL.
  if (byte(frame.offset()) == PRECALL) at += 4;
#endif
  // `depth` counts the address, or what has been computed from it, and all above it on the stack.
  int depth = 1;
  for (const size_t end = std::min(bytes.size(), at + kFurthest); at < end; at += 2) {
    const int opcode = byte(at);
    if (opcode == 0) continue;  // the cache of an instruction
    if (opcode == COMPARE_OP || opcode == CONTAINS_OP || opcode == MAP_ADD) {
      if (depth <= 2) return true;
    } else if (opcode == SET_ADD || opcode == BUILD_SET) {
      if (depth <= (opcode == SET_ADD ? 1 : byte(at + 1))) return true;
    }
    const int effect = PyCompile_OpcodeStackEffect(opcode, byte(at + 1));
    if (effect == PY_INVALID_STACK_EFFECT) return false;
    depth += effect;
    if (opcode == BUILD_TUPLE) depth = std::max(depth, 1);
    if (depth == 0 && effect == -1) {
      // The address has been stored. In an assert that pytest has rewritten, the same line compares
      // it later.
      const int line = PyCode_Addr2Line(frame.code(), at);
      while ((at += 2) < bytes.size() && PyCode_Addr2Line(frame.code(), at) == line) {
        if (byte(at) == COMPARE_OP || byte(at) == CONTAINS_OP) return true;
      }
    }
    if (depth < 1) return false;
  }
  return false;
}

/// Returns whether the caller of data_ptr() may be about to launch a kernel. torch itself never is,
/// except where it hands the address to CuPy or Numba.
bool may_launch_kernel(Recorder& recorder) {
  const StackFrame frame = StackFrame::current();
  if (!frame) return false;
  if (PyUnicode_CompareWithASCIIString(frame.code()->co_name, "__cuda_array_interface__") == 0)
    return true;
  const Owner owner = recorder.owner_of(frame.code());
  return (owner == Owner::User || owner == Owner::Library) && !goes_on_to_compare(frame);
}

PyObject* call_data_ptr(PyObject* self, PyObject* unused) {
  return observe(
      nothing, [&] { return data_ptr_hook.original->ml_meth(self, unused); },
      [&](Recorder& recorder, PyObject*) {
        if (may_launch_kernel(recorder))
          recorder.note_address_taken(impl_of(self), internals::is_parameter(self));
      });
}

template <int i>
PyObject* call_to_dlpack(PyObject* module, PyObject* args, PyObject* kwargs) {
  const auto call = [&] { return call_with_keywords(dlpack_hooks[i], module, args, kwargs); };
  PyObject* tensor = PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, 0) : Py_None;
  return internals::is_tensor(tensor) ? observe_escape(tensor, "to_dlpack", call) : call();
}

/// Does what call_to_dlpack does, for older releases of torch, where it takes a single argument.
PyObject* call_to_dlpack_with_one(PyObject* module, PyObject* tensor) {
  const auto call = [&] { return dlpack_hooks[0].original->ml_meth(module, tensor); };
  return internals::is_tensor(tensor) ? observe_escape(tensor, "to_dlpack", call) : call();
}

/// Hooks a property of Tensor, and returns the definition in which to replace its getter and
/// setter. Returns null if it is not a C property.
PyGetSetDef* hook_property(Hook<PyGetSetDef>& hook, const char* name) {
  PyObject* property = internals::tensor_descriptor(name);
  if (!Py_IS_TYPE(property, &PyGetSetDescr_Type)) return nullptr;
  return &hook.install(&reinterpret_cast<PyGetSetDescrObject*>(property)->d_getset);
}

void hook_requires_grad() {
  if (PyGetSetDef* flag = hook_property(requires_grad_hook, "requires_grad"))
    flag->set = set_requires_grad;
  hook_call(requires_grad_method_hook, internals::tensor_descriptor("requires_grad_"),
            METH_VARARGS | METH_KEYWORDS, call_requires_grad);
}

void unhook_requires_grad_if_unused() {
  if (has_tensor_hooks || !freeze_listeners.empty()) return;
  requires_grad_hook.remove();
  requires_grad_method_hook.remove();
}

}  // namespace

void add_freeze_listener(FreezeListener* listener) {
  freeze_listeners.push_back(listener);
  hook_requires_grad();
}

void remove_freeze_listener(FreezeListener* listener) {
  auto& all = freeze_listeners;
  all.erase(std::remove(all.begin(), all.end(), listener), all.end());
  unhook_requires_grad_if_unused();
}

void install_tensor_hooks() {
  if (PyGetSetDef* data = hook_property(data_hook, "data")) {
    data->get = get_data;
    data->set = set_data;
  }
  has_tensor_hooks = true;
  hook_requires_grad();
  if (PyGetSetDef* grad = hook_property(grad_hook, "grad")) {
    grad->get = get_grad;
    grad->set = set_grad;
  }
  constexpr int kKeywords = METH_VARARGS | METH_KEYWORDS;
  const auto method = internals::tensor_descriptor;
  hook_call(numpy_hook, method("numpy"), kKeywords, call_numpy);
  hook_call(tolist_hook, method("tolist"), METH_NOARGS, call_tolist);
  hook_call(storage_hook, method("untyped_storage"), METH_NOARGS, call_untyped_storage);
  hook_call(data_ptr_hook, method("data_ptr"), METH_NOARGS, call_data_ptr);
  const auto exporters = internals::dlpack_exporters();
  hook_call(dlpack_hooks[0], exporters[0], METH_O, call_to_dlpack_with_one);
  hook_call(dlpack_hooks[0], exporters[0], kKeywords, call_to_dlpack<0>);
  hook_call(dlpack_hooks[1], exporters[1], kKeywords, call_to_dlpack<1>);
}

void listen_to_empty_grads(py::object listener) {
  Py_XSETREF(empty_grad_listener, listener.is_none() ? nullptr : listener.release().ptr());
}

void remove_tensor_hooks() {
  has_tensor_hooks = false;
  unhook_requires_grad_if_unused();
  for (auto* hook : {&data_hook, &grad_hook}) hook->remove();
  for (auto* hook : {&numpy_hook, &tolist_hook, &storage_hook, &data_ptr_hook}) hook->remove();
  for (auto& hook : dlpack_hooks) hook.remove();
}

}  // namespace gradwalk::trace
