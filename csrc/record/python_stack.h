/// Reads a thread's Python stack without running Python. The differences between Python's releases
/// are handled here.
#pragma once

#include <pybind11/pybind11.h>

#include <frameobject.h>

// 3.11 exposes a frame's variables only by copying all of them into a dict, which is slow and keeps
// the tensors among them alive. Its own frames have them, and need no objects made for them.
#if PY_MINOR_VERSION == 11
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#endif

namespace gradwalk::trace {

/// One frame of a running function. It owns nothing: use it only while the GIL is held.
class StackFrame {
 public:
  StackFrame() = default;
  explicit operator bool() const { return frame_; }
  bool operator==(const StackFrame& other) const { return frame_ == other.frame_; }

#if PY_MINOR_VERSION == 11
  explicit StackFrame(PyFrameObject* frame) : frame_(frame ? frame->f_frame : nullptr) {}
  static StackFrame current() { return StackFrame(PyThreadState_Get()->cframe->current_frame); }
  StackFrame caller() const { return StackFrame(frame_->previous); }
  PyCodeObject* code() const { return frame_->f_code; }
  int offset() const { return _PyInterpreterFrame_LASTI(frame_) * sizeof(_Py_CODEUNIT); }
#else
  explicit StackFrame(PyFrameObject* frame) : frame_(frame) {}
  static StackFrame current() { return StackFrame(PyEval_GetFrame()); }
  StackFrame caller() const { return StackFrame(borrowed(PyFrame_GetBack(frame_))); }
  PyCodeObject* code() const { return borrowed(PyFrame_GetCode(frame_)); }
#if PY_MINOR_VERSION == 10
  int offset() const { return frame_->f_lasti * sizeof(_Py_CODEUNIT); }
#else
  int offset() const { return PyFrame_GetLasti(frame_); }
#endif
#endif

  /// Returns the function's first argument, which should be called `name`, or a null object.
  pybind11::object first_argument([[maybe_unused]] const char* name) const {
    if (!frame_ || code()->co_argcount == 0) return {};
#if PY_MINOR_VERSION >= 12
    PyObject* argument = PyFrame_GetVarString(frame_, name);
    if (!argument) PyErr_Clear();
    return pybind11::reinterpret_steal<pybind11::object>(argument);
#else
#if PY_MINOR_VERSION == 11
    PyObject* argument = frame_->localsplus[0];
#else
    PyObject* argument = frame_->f_localsplus[0];
#endif
    if (argument && PyCell_Check(argument)) argument = PyCell_GET(argument);
    return pybind11::reinterpret_borrow<pybind11::object>(argument);
#endif
  }

 private:
#if PY_MINOR_VERSION == 11
  explicit StackFrame(_PyInterpreterFrame* frame) : frame_(frame) {
    while (frame_ && _PyFrame_IsIncomplete(frame_)) frame_ = frame_->previous;
  }

  _PyInterpreterFrame* frame_ = nullptr;
#else
  /// Turns a new reference into a borrowed one. That is safe because the interpreter holds a
  /// running function's frame and code.
  template <class T>
  static T* borrowed(T* object) {
    Py_XDECREF(object);
    return object;
  }

  PyFrameObject* frame_ = nullptr;
#endif
};

/// Returns a frame's variables by name. Before 3.13, reading `f_locals` instead would leave a copy
/// of them in the frame, which keeps every tensor among them alive until the function returns.
inline pybind11::dict variables_of(PyFrameObject* frame) {
  namespace py = pybind11;
  const py::object code = py::handle(reinterpret_cast<PyObject*>(frame)).attr("f_code");
  py::list names(code.attr("co_varnames"));
  const size_t plain = names.size();
  const py::tuple cells = code.attr("co_cellvars");
  for (const py::handle name : cells) {
    // From 3.11, an argument that is also a cell has one slot, not two.
    if (PY_MINOR_VERSION == 10 || !names.contains(name)) names.append(name);
  }
  for (const py::handle name : code.attr("co_freevars")) names.append(name);

  py::dict variables;
  for (size_t i = 0; i < names.size(); ++i) {
    const py::object name = names[i];
#if PY_MINOR_VERSION >= 12
    (void)plain;
    const auto value = py::reinterpret_steal<py::object>(PyFrame_GetVar(frame, name.ptr()));
    // To word the error for an unbound name, Python may run a signal's handler, which may raise.
    if (!value && !PyErr_ExceptionMatches(PyExc_NameError)) throw py::error_already_set();
    if (!value) PyErr_Clear();
#else
#if PY_MINOR_VERSION == 11
    // A frame that has been cleared says so by the height of its stack; a running one has -1 there.
    PyObject* slot = frame->f_frame->stacktop == 0 ? nullptr : frame->f_frame->localsplus[i];
#else
    PyObject* slot = frame->f_localsplus[i];
#endif
    if (slot && PyCell_Check(slot) && (i >= plain || cells.contains(name))) slot = PyCell_GET(slot);
    const auto value = py::reinterpret_borrow<py::object>(slot);
#endif
    if (value) variables[name] = value;
  }
  return variables;
}

/// Hides the calling thread from profilers and debuggers for as long as it exists.
class NotProfiled {
 public:
#if PY_MINOR_VERSION == 10
  NotProfiled() { ++PyThreadState_Get()->tracing; }
  ~NotProfiled() {
    PyThreadState* thread = PyThreadState_Get();
    --thread->tracing;
    thread->cframe->use_tracing = thread->c_tracefunc || thread->c_profilefunc;
  }
#else
  NotProfiled() { PyThreadState_EnterTracing(PyThreadState_Get()); }
  ~NotProfiled() { PyThreadState_LeaveTracing(PyThreadState_Get()); }
#endif
  NotProfiled(const NotProfiled&) = delete;
  NotProfiled& operator=(const NotProfiled&) = delete;
};

}  // namespace gradwalk::trace
