#include "torch_nodes.h"

#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstring>
#include <optional>

namespace gradwalk::internals {
namespace {

namespace autograd = torch::autograd;
namespace generated = torch::autograd::generated;

// Older releases keep a PyNode's object in a field, and point back at the node weakly.
template <class T>
auto context_of(const T& node, int) -> std::decay_t<decltype(node.obj)> {
  return node.obj;
}
template <class T>
PyObject* context_of(const T& node, long) {
  return node.pyobj();
}
template <class T>
auto owning(const std::weak_ptr<T>& node) {
  return node.lock();
}
template <class T>
auto owning(const c10::intrusive_ptr<T>& node) {
  return node;
}
template <class T>
auto owning(const c10::weak_intrusive_ptr<T>& node) {
  return node.lock();
}

THPFunction* context(const Node& node) {
  return reinterpret_cast<THPFunction*>(context_of(static_cast<const autograd::PyNode&>(node), 0));
}

/// Gives access to a protected field of TensorImpl. It is never instantiated.
struct TensorFields : c10::TensorImpl {
  static constexpr auto keys = &TensorFields::key_set_;
};

}  // namespace

bool is_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

bool is_parameter(py::handle object) {
  return ParameterClass &&
         PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(ParameterClass));
}

const at::Tensor& unpack(py::handle tensor) {
  if (!is_tensor(tensor)) throw py::type_error("expected a torch.Tensor");
  return THPVariable_Unpack(tensor.ptr());
}

py::object wrap(const at::Tensor& tensor) {
  PyObject* object = THPVariable_Wrap(tensor);
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

Edge edge_into(py::handle grad_fn, uint32_t input_nr) {
  if (autograd::THPCppFunction_Check(grad_fn.ptr())) {
    return {reinterpret_cast<autograd::THPCppFunction*>(grad_fn.ptr())->cdata, input_nr};
  }
  if (PyObject_TypeCheck(grad_fn.ptr(), &THPFunctionType)) {
    return {owning(reinterpret_cast<THPFunction*>(grad_fn.ptr())->cdata), input_nr};
  }
  return {};
}

Edge gradient_edge(const at::Tensor& tensor, bool accumulate) {
  // A view whose base changed in place rebuilds its node when asked, by replaying the view. With
  // grad mode off the replay would leave it without one.
  std::optional<c10::InferenceMode> replay;
  if (!c10::GradMode::is_enabled() && tensor.is_view()) replay.emplace(false);
  if (const auto& grad_fn = tensor.grad_fn()) {
    return {grad_fn, static_cast<uint32_t>(tensor.output_nr())};
  }
  return {accumulate ? autograd::impl::grad_accumulator(tensor)
                     : autograd::impl::try_get_grad_accumulator(tensor),
          0};
}

void prefetch_gradient_edges(c10::ArrayRef<PyObject*> objects) {
  // Each loop follows one pointer further, so that the cache misses of all the objects overlap.
  c10::SmallVector<const c10::TensorImpl*, 64> tensors;
  for (PyObject* object : objects) load_line(&object->ob_type);
  for (PyObject* object : objects) {
    if (is_tensor(object)) tensors.push_back(THPVariable_Unpack(object).unsafeGetTensorImpl());
  }
  for (const c10::TensorImpl* tensor : tensors) {
    load_line(tensor);
    load_line(&(tensor->*TensorFields::keys));
  }
  c10::SmallVector<const autograd::AutogradMeta*, 64> metas;
  for (const c10::TensorImpl* tensor : tensors) {
    if (const auto* meta = tensor->autograd_meta())
      metas.push_back(static_cast<const autograd::AutogradMeta*>(meta));
  }
  for (const autograd::AutogradMeta* meta : metas) {
    load_line(meta);
    load_line(&meta->grad_accumulator_);
    load_line(&meta->requires_grad_);
  }
  for (const autograd::AutogradMeta* meta : metas) {
    // A weak pointer does not give its address without first reading its reference counts. Its last
    // word points to those counts, both in torch's own kind and in the standard library's.
    const void* counts;
    std::memcpy(&counts,
                reinterpret_cast<const char*>(&meta->grad_accumulator_ + 1) - sizeof(counts),
                sizeof(counts));
    prefetch_line(counts);
  }
}

const Node* stored_grad_fn(const c10::TensorImpl* tensor) {
  const auto* meta = static_cast<const autograd::AutogradMeta*>(tensor->autograd_meta());
  return meta ? meta->grad_fn_.get() : nullptr;
}

bool is_opaque_wrapper(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet wrappers{c10::DispatchKey::FuncTorchBatched,
                                         c10::DispatchKey::Batched};
  const auto keys = tensor.key_set();
  // Lazy backends functionalize below autograd, and so have an ordinary graph.
  return keys.has_any(wrappers) ||
         (keys.has(c10::DispatchKey::Functionalize) && !tensor.requires_grad() &&
          !tensor.is_xla() && !tensor.is_lazy());
}

int64_t grad_transform_level(const at::Tensor& tensor) {
  if (!tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper)) return 0;
  // Through Python, since the wrapper's header needs a library that torch's wheels leave out.
  const py::object level = py::module_::import("torch._C._functorch").attr("maybe_get_level");
  return std::max<int64_t>(level(wrap(tensor)).cast<int64_t>(), 0);
}

const at::Tensor& accumulated_leaf(const Node& accumulator) {
  return static_cast<const autograd::AccumulateGrad&>(accumulator).variable;
}

PyTypeObject* python_class(const Node& node) {
  return Py_TYPE(reinterpret_cast<PyObject*>(context(node)));
}

py::handle python_context(const Node& node) {
  return reinterpret_cast<PyObject*>(context(node));
}

bool materializes_gradients(const Node& python_node) {
  return context(python_node)->materialize_grads;
}

size_t argument_position(const Node& python_node, size_t slot) {
  const auto& is_tensor = context(python_node)->is_variable_input;
  size_t position = 0;
  while (position < is_tensor.size() && (!is_tensor[position] || slot-- > 0)) ++position;
  return position;
}

bool rounds_quotient(const Node& div, bool by_scalar) {
  return by_scalar ? static_cast<const generated::DivBackward3&>(div).rounding_mode.has_value()
                   : static_cast<const generated::DivBackward2&>(div).rounding_mode.has_value();
}

bool counts_nonzeros(const Node& vector_norm) {
  return static_cast<const generated::LinalgVectorNormBackward0&>(vector_norm).ord.equal(0);
}

bool is_whole_power(const Node& pow_by_scalar) {
  const at::Scalar& exponent = static_cast<const generated::PowBackward0&>(pow_by_scalar).exponent;
  if (exponent.isComplex() || exponent.isSymbolic()) return false;
  return exponent.toDouble() >= 1 && std::fmod(exponent.toDouble(), 1) == 0;
}

bool normalizes_one_element(const Node& softmax, bool log) {
  const auto& metadata = softmax.input_metadata(0);
  if (metadata.is_nested_tensor()) return false;
  const auto shape = metadata.shape_as_dim_vector();
  int64_t dim = log ? static_cast<const generated::LogSoftmaxBackward0&>(softmax).dim
                    : static_cast<const generated::SoftmaxBackward0&>(softmax).dim;
  if (dim < 0) dim += static_cast<int64_t>(shape.size());
  return shape.empty() || shape[dim].maybe_as_int() == 1;
}

bool centers_one_element(const Node& norm, bool by_group) {
  if (by_group) {
    const auto& node = static_cast<const generated::NativeGroupNormBackward0&>(norm);
    return node.HxW.maybe_as_int() == 1 && node.C.maybe_as_int() == node.group;
  }
  const auto& shape =
      static_cast<const generated::NativeLayerNormBackward0&>(norm).normalized_shape;
  return std::all_of(shape.begin(), shape.end(),
                     [](const c10::SymInt& size) { return size.maybe_as_int() == 1; });
}

bool samples_nearest(const Node& grid_sampler, bool in_3d) {
  constexpr int64_t kNearest = 1;
  if (in_3d) {
    const auto& node = static_cast<const generated::GridSampler3DBackward0&>(grid_sampler);
    return node.interpolation_mode == kNearest;
  }
  const auto& node = static_cast<const generated::GridSampler2DBackward0&>(grid_sampler);
  return node.interpolation_mode == kNearest;
}

bool is_in_training_mode(const Node& rnn, bool miopen) {
  return miopen ? static_cast<const generated::MiopenRnnBackward0&>(rnn).train
                : static_cast<const generated::CudnnRnnBackward0&>(rnn).train;
}

const std::string& error_of(const Node& node) {
  return static_cast<const autograd::Error&>(node).msg;
}

Node* node_of_view_write(const Node& copy_slices) {
  return static_cast<const autograd::CopySlices&>(copy_slices).fn.get();
}

bool differentiates_group_statistics() {
  return TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR > 13;
}

}  // namespace gradwalk::internals
