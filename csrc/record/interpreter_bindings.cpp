/// Bindings for what Python cannot do without the program noticing. gradwalk/_C.pyi documents them.
#include <csignal>
#include <ctime>

#include "../bindings.h"
#include "python_stack.h"
#include "threads.h"

namespace gradwalk {
namespace {

#ifdef __linux__
timer_t deadline;
itimerspec grace;
void (*pythons_handler)(int);

/// Starts the timer that sends a second SIGTERM, and then calls Python's handler.
void on_sigterm(int number) {
  timer_settime(deadline, 0, &grace, nullptr);
  pythons_handler(number);
}

/// Makes the process die within `seconds` of a SIGTERM, even if Python's handler never runs. Python
/// runs a handler only between two instructions, and a thread that hangs never gets there.
void limit_sigterm(int seconds) {
  struct sigaction action;
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGTERM;
  if (sigaction(SIGTERM, nullptr, &action) || action.sa_handler == on_sigterm) return;
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  if (action.sa_flags & SA_SIGINFO || timer_create(CLOCK_MONOTONIC, &event, &deadline)) return;
  grace.it_value.tv_sec = seconds;
  pythons_handler = std::exchange(action.sa_handler, on_sigterm);
  action.sa_flags |= SA_RESETHAND;
  sigaction(SIGTERM, &action, nullptr);
}
#else
void limit_sigterm(int) {}
#endif

}  // namespace

void bind_interpreter(pybind11::module_& module) {
  namespace py = pybind11;
  using namespace trace;
  module.def("limit_sigterm", &limit_sigterm);
  module.def("attributes_of", [](py::handle object) -> py::object {
    PyObject* attributes = PyObject_GenericGetDict(object.ptr(), nullptr);
    if (attributes) return py::reinterpret_steal<py::object>(attributes);
    PyErr_Clear();
    return py::dict();
  });
  module.def("frame_variables", [](py::handle frame) {
    if (!PyFrame_Check(frame.ptr())) throw py::type_error("expected a frame");
    return variables_of(reinterpret_cast<PyFrameObject*>(frame.ptr()));
  });
  module.def("call_then", [](const py::function& function, const py::function& then,
                             const py::args& arguments, const py::kwargs& keywords) {
    py::object result = function(*arguments, **keywords);
    then(arguments[0]);
    return result;
  });
  module.def("as_method", [](py::handle callable) {
    return py::reinterpret_steal<py::object>(PyInstanceMethod_New(callable.ptr()));
  });
  module.def("call_unseen", [](const py::function& function, const py::args& arguments) {
    const NotProfiled unprofiled;
    const Pause untraced;
    return function(*arguments);
  });
}

}  // namespace gradwalk
