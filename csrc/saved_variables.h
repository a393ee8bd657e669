/// Reads the private fields of torch's saved tensors. Only graph/saved_tensors should use this.
#pragma once

#include <c10/util/FunctionRef.h>

#include <typeinfo>
#include <vector>

#include "torch_internals.h"

namespace gradwalk::internals {

/// Describes what a SavedVariable holds. A SavedVariable that stands for None is never reported.
struct SavedState {
  enum Holds : uint8_t { Tensor, Packed, Freed };

  Holds holds;
  const at::Tensor* data = nullptr;         ///< null unless `holds` is Tensor
  const c10::TensorImpl* tensor = nullptr;  ///< the TensorImpl of `data`, or null
  uint32_t version = 0;                     ///< the tensor's version when it was saved
  bool is_output = false;                   ///< the tensor is a result of the op that saved it
  /// What a Python pack hook returned, and the hook that will unpack it. Both are borrowed.
  PyObject *packed = nullptr, *unpack_hook = nullptr;
};
using SavedVisitor = c10::function_ref<void(const SavedState&)>;

// These need the GIL. Hold the node's mutex too, unless it is a Python Function's.

/// Returns the fields in which a node type saves tensors. The list is empty for a type that torch
/// did not generate.
std::vector<SavedField> saved_fields(const std::type_info& type);
/// Visits what a generated node has saved in one field. Learns the field's offset on first use.
void saved_in_field(Node& node, SavedField& field, SavedVisitor visit);
/// Visits what the node of a torch.autograd.Function has saved.
void saved_by_python_function(const Node& node, SavedVisitor visit);
/// Visits what the node of a custom Function written in C++ has saved.
void saved_by_cpp_function(const Node& node, SavedVisitor visit);
/// Visits the object's content if it is a SavedTensor, and returns whether it is one. torch's
/// checkpoints keep their arguments in such objects.
bool saved_in_python_object(py::handle object, SavedVisitor visit);

}  // namespace gradwalk::internals
