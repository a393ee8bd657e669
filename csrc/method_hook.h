/// Exchanges the C function behind one of torch's methods or properties.
#pragma once

#include <Python.h>

// Note [Hooks that Python cannot see]
// torch.compile and __torch_function__ recognise Tensor.data and its like by identity, so replacing
// those attributes would change what programs do. Each descriptor therefore stays, and only the C
// function that it points to is exchanged.

namespace gradwalk {

/// Replaces a PyMethodDef or PyGetSetDef with an editable copy, and remembers the original.
template <class Definition>
struct Hook {
  Definition** slot = nullptr;
  Definition* original = nullptr;
  Definition ours{};

  /// Puts a copy of the definition at `where` in its place, and returns the copy for editing.
  Definition& install(Definition** where) {
    if (*where != &ours) {
      original = *(slot = where);
      ours = *original;
      *slot = &ours;
    }
    return ours;
  }
  /// Puts the original back, unless someone else has replaced the copy in the meantime.
  void remove() {
    if (slot && *slot == &ours) *slot = original;
  }
};

/// Calls the original of a hooked method that takes positional and keyword arguments.
inline PyObject* call_with_keywords(const Hook<PyMethodDef>& hook, PyObject* self, PyObject* args,
                                    PyObject* kwargs) {
  const auto method = reinterpret_cast<void (*)()>(hook.original->ml_meth);
  return reinterpret_cast<PyCFunctionWithKeywords>(method)(self, args, kwargs);
}

/// Returns where a method or function written in C keeps its definition. Returns null for any other
/// callable.
inline PyMethodDef** definition_of(PyObject* callable) {
  if (Py_IS_TYPE(callable, &PyMethodDescr_Type))
    return &reinterpret_cast<PyMethodDescrObject*>(callable)->d_method;
  return PyCFunction_Check(callable) ? &reinterpret_cast<PyCFunctionObject*>(callable)->m_ml
                                     : nullptr;
}

/// Makes `callable` run `function`. Does nothing unless `callable` is written in C and has the
/// calling `convention` that `function` expects.
template <class Function>
void hook_call(Hook<PyMethodDef>& hook, PyObject* callable, int convention, Function function) {
  PyMethodDef** slot = definition_of(callable);
  if (!slot || (*slot)->ml_flags != convention) return;
  hook.install(slot).ml_meth =
      reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

}  // namespace gradwalk
