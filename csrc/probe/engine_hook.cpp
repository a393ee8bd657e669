#include "engine_hook.h"

#include "../method_hook.h"
#include "../record/steady_pass.h"
#include "../torch_internals.h"

namespace gradwalk {
namespace {

// Guarded by the GIL.
Hook<PyMethodDef> engine_hook;
PyObject* engine_listener = nullptr;
int running_passes = 0;

thread_local int own_passes = 0;

/// Calls `ending` with the pass's error or None, and returns the pass's result. If `ending` raises,
/// as a signal handler may make it do, that error takes the place of the result.
PyObject* after_pass(PyObject* ending, PyObject* result) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (error && traceback) PyException_SetTraceback(error, traceback);
  if (PyObject* answer = PyObject_CallOneArg(ending, error ? error : Py_None)) {
    Py_DECREF(answer);
    PyErr_Restore(type, error, traceback);
    return result;
  }
  for (PyObject* dropped : {type, error, traceback, result}) Py_XDECREF(dropped);
  return nullptr;
}

// Stands in for the engine's run_backward. References are counted by hand, because a thread that
// Python ends at exit unwinds through here without the GIL. See Note [Threads at exit].
PyObject* run_backward(PyObject* engine, PyObject* args, PyObject* kwargs) {
  if (!engine_listener || internals::running_backward() != -1)
    return call_with_keywords(engine_hook, engine, args, kwargs);
  ++running_passes, ++own_passes;
  PyObject* listener = Py_NewRef(engine_listener);
  PyObject* ending =
      PyObject_CallFunctionObjArgs(listener, args, kwargs ? kwargs : Py_None, nullptr);
  Py_DECREF(listener);
  const auto run = [&] {
    const trace::SteadyPass if_steady;
    return call_with_keywords(engine_hook, engine, args, kwargs);
  };
  PyObject* result = ending ? after_pass(ending, run()) : nullptr;
  Py_XDECREF(ending);
  --running_passes, --own_passes;
  return result;
}

}  // namespace

void listen_to_engine(py::object listener) {
  Py_XSETREF(engine_listener, listener.is_none() ? nullptr : listener.release().ptr());
  if (!engine_listener) return engine_hook.remove();
  hook_call(engine_hook, internals::engine_method(), METH_VARARGS | METH_KEYWORDS, run_backward);
}

bool is_another_pass_running() {
  return running_passes > own_passes;
}

}  // namespace gradwalk
