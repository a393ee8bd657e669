#include "saved_variables.h"

#include <c10/util/Type.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_saved_variable_hooks.h>

#include "core/names.h"
#include "foreach_nodes.h"

namespace gradwalk::internals {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::PySavedVariableHooks;
using torch::autograd::SavedVariable;
using Hooks = std::unique_ptr<torch::autograd::SavedVariableHooks>;
using SavedList = std::vector<SavedVariable>;

// An explicit instantiation may name a private member, and this one hands it to a function.
#define GRADWALK_PRIVATE(Class, Type, field)            \
  Type Class::* field##of();                            \
  template <Type Class::* member>                       \
  struct field##access {                                \
    friend Type Class::* field##of() { return member; } \
  };                                                    \
  template struct field##access<&Class::field>

GRADWALK_PRIVATE(SavedVariable, at::Tensor, data_);
GRADWALK_PRIVATE(SavedVariable, uint32_t, saved_version_);
GRADWALK_PRIVATE(SavedVariable, bool, was_default_constructed_);
GRADWALK_PRIVATE(SavedVariable, bool, is_output_);
GRADWALK_PRIVATE(AutogradContext, SavedList, saved_variables_);
GRADWALK_PRIVATE(AutogradContext, bool, has_freed_buffers_);
GRADWALK_PRIVATE(SavedVariable, Hooks, hooks_);
namespace python_hooks {
// The type of these two differs between torch's releases, and is deduced.
#define GRADWALK_PRIVATE_OBJECT(field)                              \
  PyObject* field##of(const PySavedVariableHooks&);                 \
  template <auto member>                                            \
  struct field##access {                                            \
    friend PyObject* field##of(const PySavedVariableHooks& hooks) { \
      return object_in(hooks.*member);                              \
    }                                                               \
  };                                                                \
  template struct field##access<&PySavedVariableHooks::field>

template <class Held>
PyObject* object_in(const Held& held) {
  if constexpr (std::is_pointer_v<Held>) {
    return held;
  } else {
    return held ? held->ptr(getPyInterpreter()) : nullptr;
  }
}

GRADWALK_PRIVATE_OBJECT(data_);
GRADWALK_PRIVATE_OBJECT(unpack_hook_);
#undef GRADWALK_PRIVATE_OBJECT
}  // namespace python_hooks
#undef GRADWALK_PRIVATE

/// Describes a tensor that a pack hook has replaced. Only Python hooks reveal what they packed.
SavedState packed_by(const torch::autograd::SavedVariableHooks& hooks) {
  SavedState state{SavedState::Packed};
  if (std::strstr(typeid(hooks).name(), "20PySavedVariableHooks")) {
    const auto& own = static_cast<const PySavedVariableHooks&>(hooks);
    state.packed = python_hooks::data_of(own);
    state.unpack_hook = python_hooks::unpack_hook_of(own);
  }
  return state;
}

/// Passes the state of one SavedVariable to `visit`, unless it stands for None.
void report(const SavedVariable& saved, SavedVisitor visit) {
  if (saved.*was_default_constructed_of()) return;
  if (saved.has_hooks()) return visit(packed_by(*(saved.*hooks_of())));
  const at::Tensor& data = saved.*data_of();
  if (!data.defined()) return visit({SavedState::Freed});
  visit({SavedState::Tensor, &data, data.unsafeGetTensorImpl(), saved.*saved_version_of(),
         saved.*is_output_of()});
}

/// Passes each member of a list to `visit`. A freed list is reported once, as a whole.
void report(const SavedList& list, bool is_freed, SavedVisitor visit) {
  if (is_freed) return visit({SavedState::Freed});
  for (const SavedVariable& saved : list) report(saved, visit);
}

/// Mirrors the way in which torch's code generator lays out a list of saved tensors.
struct GeneratedList {
  SavedList list;
  bool is_freed;
};

/// Mirrors the fields with which every CppNode<T> begins. It is never instantiated.
struct AnyCppNode : Node {
  AutogradContext context;
};

/// Returns the address of the SavedVariable behind a Python SavedTensor. It relies on the layout
/// and not on a cast, since torch may have been built with another pybind11.
const char* address_behind(py::handle saved_tensor) {
  const auto* instance = reinterpret_cast<py::detail::instance*>(saved_tensor.ptr());
  return static_cast<const char*>(instance->simple_value_holder[0]);
}

/// Finds the field's offset in the node by calling its Python getter. A list reveals its offset
/// only while it holds something, so the offset may stay unknown.
void learn_offset(Node& node, SavedField& field, SavedVisitor visit) {
  // Not a real object: see Note [No Python objects for nodes]. The getters read only `cdata`.
  torch::autograd::THPCppFunction stand_in{};
  stand_in.cdata = node.getptr();
  const auto found = py::reinterpret_steal<py::object>(
      field.getter->get(reinterpret_cast<PyObject*>(&stand_in), nullptr));
  if (!found) {
    PyErr_Clear();
    return visit({SavedState::Freed});
  }
  constexpr size_t kLargestNode = 8192;
  const char* start = reinterpret_cast<const char*>(&node);
  size_t offset = sizeof(Node) / alignof(void*) * alignof(void*) - alignof(void*);
  if (!PyTuple_Check(found.ptr())) {
    offset = address_behind(found) - start;
  } else if (PyTuple_GET_SIZE(found.ptr()) > 0) {
    const char* first = address_behind(PyTuple_GET_ITEM(found.ptr(), 0));
    const char* last = first + PyTuple_GET_SIZE(found.ptr()) * sizeof(SavedVariable);
    const auto word = [&](size_t at) { return *reinterpret_cast<const char* const*>(start + at); };
    while (offset < kLargestNode &&
           !(word(offset) == first && word(offset + sizeof(void*)) == last))
      offset += alignof(void*);
    field.is_list = true;
  } else {
    return;
  }
  TORCH_CHECK(offset < kLargestNode, "this torch keeps its saved tensors in an unknown way");
  field.offset = offset;
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
/// Defines `add_<field><T>(fields, 0)`, which does nothing if T saves no tensor under that name.
#define GRADWALK_FIELD(field)                                   \
  template <class T, class Member = decltype(T::field)>         \
  void add_##field(std::vector<SavedField>& fields, int) {      \
    constexpr bool is_list = std::is_same_v<Member, SavedList>; \
    if (is_list || std::is_same_v<Member, SavedVariable>)       \
      fields.push_back({nullptr, offsetof(T, field), is_list}); \
  }                                                             \
  template <class T>                                            \
  void add_##field(std::vector<SavedField>&, long) {}
#define GRADWALK_FIELDS(X) \
  X(self_) X(other_) X(result_) X(tensor1_) X(tensor2_) X(tensors1_) X(weights_)
GRADWALK_FIELDS(GRADWALK_FIELD)
#pragma GCC diagnostic pop

/// Returns the fields of T that hold saved tensors, by trying each name in GRADWALK_FIELDS.
template <class T>
std::vector<SavedField> fields_by_name() {
  std::vector<SavedField> fields;
#define GRADWALK_ADD(field) add_##field<T>(fields, 0);
  GRADWALK_FIELDS(GRADWALK_ADD)
  return fields;
}

/// Returns the fields of the foreach node of this name, or none if foreach_nodes.h lacks it.
std::vector<SavedField> fields_of_foreach_node(std::string_view type) {
#define GRADWALK_TRY(name) \
  if (type == "Foreach" #name) return fields_by_name<torch::autograd::generated::Foreach##name>();
  GRADWALK_FOREACH_NODES(GRADWALK_TRY)
  return {};
}

}  // namespace

std::vector<SavedField> saved_fields(const std::type_info& type) {
  constexpr std::string_view kHome = "torch::autograd::generated::";
  const std::string name = c10::demangle(type.name());
  if (!starts_with(name, kHome)) return {};
  const py::object python_type = py::getattr(py::module_::import("torch._C").attr("_functions"),
                                             name.c_str() + kHome.size(), py::none());
  if (!PyType_Check(python_type.ptr())) return fields_of_foreach_node(name.c_str() + kHome.size());
  std::vector<SavedField> fields;
  const PyGetSetDef* getter = reinterpret_cast<PyTypeObject*>(python_type.ptr())->tp_getset;
  for (; getter && getter->name; ++getter) {
    if (starts_with(getter->name, "_raw_saved_")) fields.push_back({getter});
  }
  return fields;
}

void saved_in_field(Node& node, SavedField& field, SavedVisitor visit) {
  if (!field.offset) learn_offset(node, field, visit);
  if (!field.offset) return;
  const char* member = reinterpret_cast<const char*>(&node) + field.offset;
  if (!field.is_list) return report(*reinterpret_cast<const SavedVariable*>(member), visit);
  const auto& [list, is_freed] = *reinterpret_cast<const GeneratedList*>(member);
  report(list, is_freed, visit);
}

void saved_by_python_function(const Node& node, SavedVisitor visit) {
  const auto* context = reinterpret_cast<const THPFunction*>(python_context(node).ptr());
  report(context->saved_variables, context->has_freed_buffers, visit);
}

void saved_by_cpp_function(const Node& node, SavedVisitor visit) {
  const AutogradContext& context = static_cast<const AnyCppNode&>(node).context;
  report(context.*saved_variables_of(), context.*has_freed_buffers_of(), visit);
}

bool saved_in_python_object(py::handle object, SavedVisitor visit) {
  if (std::strcmp(Py_TYPE(object.ptr())->tp_name, "torch._C._autograd.SavedTensor") != 0)
    return false;
  report(*reinterpret_cast<const SavedVariable*>(address_behind(object)), visit);
  return true;
}

}  // namespace gradwalk::internals
