/// The private fields of torch's saved tensors. Only graph/saved_tensors should use these.
#pragma once

#include <c10/util/FunctionRef.h>

#include <typeinfo>
#include <vector>

#include "torch_internals.h"

namespace gradwalk::internals {

/// What a SavedVariable holds. One that stands for None is never reported.
struct SavedState {
  enum Holds : uint8_t { Tensor, Packed, Freed };

  Holds holds;
  const at::Tensor* data = nullptr;         ///< these two only if it holds a tensor
  const c10::TensorImpl* tensor = nullptr;  ///< that of `data`
  uint32_t version = 0;                     ///< that the tensor had when it was saved
  bool is_output = false;                   ///< of the op that saved it
  /// What a Python pack hook returned, and the hook that will unpack it. Both are borrowed.
  PyObject *packed = nullptr, *unpack_hook = nullptr;
};
using SavedVisitor = c10::function_ref<void(const SavedState&)>;

// These need the GIL. Hold the node's mutex too, unless it is a Python Function's.

/// None for a type that torch did not generate.
std::vector<SavedField> saved_fields(const std::type_info& type);
void saved_in_field(Node& node, SavedField& field, SavedVisitor visit);
void saved_by_python_function(const Node& node, SavedVisitor visit);
void saved_by_cpp_function(const Node& node, SavedVisitor visit);
/// Returns whether the object is a SavedTensor, as torch's checkpoints keep their arguments in.
bool saved_in_python_object(py::handle object, SavedVisitor visit);

}  // namespace gradwalk::internals
