/// Takes and releases the GIL in a way that is safe for a thread that outlives the interpreter.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace gradwalk {

/// Note [Threads at exit]
/// Once it is shutting down, Python ends any other thread that asks for the GIL by unwinding its
/// stack. Through a destructor, that aborts the process. So the thread sleeps here until the
/// process ends, as it does by itself from Python 3.14.
template <class Take>
auto take_gil(Take take) noexcept {
  try {
    return take();
  } catch (...) {
    for (;;) pause();
  }
}

/// Holds the GIL for as long as this object lives.
class WithGil {
 public:
  WithGil() : before_(take_gil(PyGILState_Ensure)) {}
  ~WithGil() { PyGILState_Release(before_); }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;

 private:
  PyGILState_STATE before_;
};

/// Releases the GIL for as long as this object lives.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    take_gil([&] { PyEval_RestoreThread(thread_); });
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* thread_;
};

}  // namespace gradwalk
