#include "torch_internals.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/Backtrace.h>
#include <c10/util/thread_name.h>
#include <pthread.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <mutex>

#include "gil.h"
#include "names.h"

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

template <class T>
void prefetch_object(const T* object) {
  const auto* bytes = reinterpret_cast<const char*>(object);
  for (size_t offset = 0; offset < sizeof(T); offset += 64) prefetch_line(bytes + offset);
  prefetch_line(bytes + sizeof(T) - 1);
}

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

PyObject* tensor_descriptor(const char* name) {
  return py::object(py::module_::import("torch._C").attr("TensorBase").attr(name)).ptr();
}

std::array<PyObject*, 2> dlpack_exporters() {
  const auto torch = py::module_::import("torch._C");
  return {py::getattr(torch, "_to_dlpack", py::none()).ptr(),
          py::getattr(torch, "_to_dlpack_versioned", py::none()).ptr()};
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
  for (PyObject* object : objects) prefetch_line(object);
  c10::SmallVector<const c10::TensorImpl*, 64> tensors;
  for (PyObject* object : objects) {
    if (is_tensor(object)) tensors.push_back(THPVariable_Unpack(object).unsafeGetTensorImpl());
  }
  for (const c10::TensorImpl* tensor : tensors) prefetch_object(tensor);
  c10::SmallVector<const autograd::AutogradMeta*, 64> metas;
  for (const c10::TensorImpl* tensor : tensors) {
    if (const auto* meta = tensor->autograd_meta())
      metas.push_back(static_cast<const autograd::AutogradMeta*>(meta));
  }
  for (const autograd::AutogradMeta* meta : metas) {
    prefetch_line(meta);
    prefetch_line(&meta->grad_fn_);
    prefetch_line(&meta->grad_accumulator_);
    prefetch_line(&meta->requires_grad_);
  }
  for (const autograd::AutogradMeta* meta : metas) {
    // A weak pointer does not offer its address without first reading the counts behind it. Those
    // lie behind its last word, be it torch's own kind or the standard library's.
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

uint32_t output_nr(const c10::TensorImpl* tensor) {
  const auto* meta = static_cast<const autograd::AutogradMeta*>(tensor->autograd_meta());
  return meta ? meta->output_nr_ : 0;
}

const c10::TensorImpl* view_root(const c10::TensorImpl* tensor) {
  const auto* meta = static_cast<const autograd::AutogradMeta*>(tensor->autograd_meta());
  if (!meta || !meta->is_view_) return tensor;
  const auto* view = static_cast<const autograd::DifferentiableViewMeta*>(meta);
  return view->has_bw_view() ? view->get_backward_view().base_.unsafeGetTensorImpl() : tensor;
}

bool is_transform_wrapper(const c10::TensorImpl* tensor) {
  constexpr c10::DispatchKeySet wrappers{c10::DispatchKey::FuncTorchBatched,
                                         c10::DispatchKey::FuncTorchGradWrapper,
                                         c10::DispatchKey::Functionalize};
  return tensor->key_set().has_any(wrappers);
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

at::Tensor stored_values(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (!tensor.defined() || is_transform_wrapper(impl) || is_opaque_wrapper(tensor)) return {};
  if (!impl->is_python_dispatch()) {
    if (impl->is_sparse()) return static_cast<const at::SparseTensorImpl*>(impl)->values();
    if (impl->is_sparse_compressed())
      return static_cast<const at::SparseCsrTensorImpl*>(impl)->values();
    if (impl->is_nested())
      return static_cast<const at::native::NestedTensorImpl*>(impl)->get_unsafe_storage_as_tensor();
    return tensor.is_complex() ? tensor : at::Tensor();
  }
  if (!tensor.is_floating_point()) return {};
  const WithGil gil;
  const py::object object = wrap(tensor);
  const auto own = [&](const char* name) {
    PyObject* found = PyObject_GenericGetAttr(object.ptr(), py::str(name).ptr());
    if (!found) PyErr_Clear();
    return py::reinterpret_steal<py::object>(found);
  };
  const std::string_view kind = Py_TYPE(object.ptr())->tp_name;
  py::object inner;
  if (kind == "DTensor" || kind == "NestedTensor") {
    inner = own(kind == "DTensor" ? "_local_tensor" : "_values");
  } else if (const py::object attributes = own("__dict__")) {
    // With a second tensor, such as a mask or a scale, the first does not tell what it holds.
    for (const auto& [name, value] : py::reinterpret_borrow<py::dict>(attributes)) {
      if (!is_tensor(value)) continue;
      if (inner || unpack(value).scalar_type() != tensor.scalar_type()) return {};
      inner = py::reinterpret_borrow<py::object>(value);
    }
  }
  return inner && is_tensor(inner) ? unpack(inner) : at::Tensor();
}

bool has_plain_floats(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (!tensor.defined() || !impl->unsafe_storage() || is_transform_wrapper(impl)) return false;
  // A subclass may do anything, except on a device that is itself defined in Python.
  if (impl->is_python_dispatch() &&
      !impl->key_set().has_backend(c10::BackendComponent::PrivateUse1Bit))
    return false;
  const at::ScalarType type = tensor.scalar_type();
  const bool is_float =
      type == at::kFloat || type == at::kHalf || type == at::kBFloat16 || type == at::kDouble;
  return is_float && !impl->is_nested() && !impl->has_symbolic_sizes_strides() &&
         !impl->is_meta() && !impl->_is_zerotensor() && !is_opaque_wrapper(tensor) &&
         impl->layout() == at::kStrided;
}

bool is_under_dispatch_mode() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet modes{Key::Python,   Key::FuncTorchDynamicLayerFrontMode,
                                      Key::Tracer,   Key::Functionalize,
                                      Key::VmapMode, Key::PreDispatch};
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(modes);
}

uint64_t serial_number(const c10::StorageImpl* storage) {
  static std::mutex mutex;  // traces on several threads may share a model
  static const auto unlock = [] { mutex.unlock(); };
  [[maybe_unused]] static const int for_forks =
      pthread_atfork([] { mutex.lock(); }, unlock, unlock);
  static uint64_t last = 0;
  std::lock_guard<std::mutex> lock(mutex);
  // A spare field: torch reads it only after putting a message of its own there.
  auto& text = const_cast<c10::StorageImpl*>(storage)->get_extra_meta().custom_data_ptr_error_msg_;
  if (!text) text = std::to_string(++last);
  return std::strtoull(text->c_str(), nullptr, 10);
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
  return kNearest == (in_3d ? static_cast<const generated::GridSampler3DBackward0&>(grid_sampler)
                                  .interpolation_mode
                            : static_cast<const generated::GridSampler2DBackward0&>(grid_sampler)
                                  .interpolation_mode);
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

PyTypeObject* function_named(const char* name) {
  const py::object root = py::module_::import("torch.autograd").attr("Function");
  std::vector<py::object> classes{root};
  PyTypeObject* newest = nullptr;
  for (size_t i = 0; i < classes.size(); ++i) {
    auto* type = reinterpret_cast<PyTypeObject*>(classes[i].ptr());
    if (std::strcmp(type->tp_name, name) == 0) newest = type;
    for (const py::handle child : classes[i].attr("__subclasses__")()) {
      classes.push_back(py::reinterpret_borrow<py::object>(child));
    }
  }
  return newest;
}

PyObject* engine_method() {
  const py::object type = py::module_::import("torch._C").attr("_ImperativeEngine");
  return py::object(type.attr("run_backward")).ptr();
}

int running_backward() {
  return autograd::get_current_graph_task_id();
}

bool backward_keeps_graph() {
  return autograd::get_current_graph_task_keep_graph();
}

bool backward_only_returns_gradients() {
  const auto* plans = autograd::get_current_graph_task_exec_info();
  const auto plan =
      plans ? plans->find(autograd::get_current_node().get()) : decltype(plans->end()){};
  return plans && plan != plans->end() && plan->second.captures_;
}

bool is_collective_worker() {
  // Before 2.11 they have no name, and only their stack tells.
  thread_local const bool is_worker =
      TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 11
          ? c10::get_backtrace(0, 256).find("ProcessGroupGloo::runLoop") != std::string::npos
          : c10::getThreadName() == "pt_gloo_runloop";
  return is_worker;
}

const Node* announced_node(const at::RecordFunction& record) {
  if (!starts_with(record.name(), "autograd::engine::evaluate_function")) return nullptr;
  Node* node = autograd::get_current_node().get();  // which the engine holds meanwhile
  // It also announces a node whose incoming gradient it only hands to autograd.grad.
  const auto* plans = autograd::get_current_graph_task_exec_info();
  if (!plans || plans->empty()) return node;
  const auto plan = plans->find(node);
  return plan != plans->end() && plan->second.needed_ ? node : nullptr;
}

namespace {

/// How a thread's LocalCallbackManager begins, which torch declares in no header. The list that the
/// dispatcher consults is that of the first scope.
struct CallbackManagerFields {
  struct Sampled {
    at::RecordFunctionCallback callback;
    int tries_left;
  };
  at::RecordFunctionTLS registered;
  size_t global_version;
  void* generator;
  c10::SmallVector<Sampled, at::kSoftLimitCallbacks> callbacks;
  at::RecordScope scope;
  at::StepCallbacks active;
};
static_assert(static_cast<int>(at::RecordScope::FUNCTION) == 0);

/// Only where the layout is known is it safe even to read what lies behind `registered`.
constexpr bool kKnowsCallbackManager = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR <= 16;

/// The calling thread's list. Null unless what lies there is such a list, and the one that torch
/// answers from.
at::StepCallbacks* operator_callbacks() {
  if (!kKnowsCallbackManager) return nullptr;
  const auto consulted = [] { return at::getStepCallbacks(at::RecordScope::FUNCTION).thread_id_; };
  const uint64_t thread = consulted();
  auto& registered = const_cast<at::RecordFunctionTLS&>(at::get_record_function_tls_());
  at::StepCallbacks& list = reinterpret_cast<CallbackManagerFields&>(registered).active;
  // A short list keeps its items inside itself.
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(list.callbacks_.data()) - reinterpret_cast<uintptr_t>(&list);
  if (offset >= sizeof(list.callbacks_) || list.thread_id_ != thread) return nullptr;
  list.thread_id_ = 0;
  const bool is_consulted = consulted() == 0;
  list.thread_id_ = thread;
  return is_consulted ? &list : nullptr;
}

}  // namespace

void CallbackMute::begin(at::RecordFunctionCallback::StartCallback start) {
  if (!std::exchange(has_looked_, true)) list_ = operator_callbacks();
  if (!list_ || list_->callbacks_.size() != 1 || list_->callbacks_[0].start_ != start) return;
  muted_ = list_->callbacks_.pop_back_val();
  // No thread has the id 0, so `end` can tell whether torch has rebuilt the list.
  thread_ = std::exchange(list_->thread_id_, 0);
}

void CallbackMute::end() {
  const uint64_t thread = std::exchange(thread_, 0);
  if (!thread || list_->thread_id_) return;
  list_->thread_id_ = thread;
  list_->callbacks_.push_back(muted_);
}

bool announces_operators() {
  return at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
}

bool is_compiled_kernel_call(const at::RecordFunction& record) {
  return std::strstr(record.name(), "Call CompiledFxGraph");
}

}  // namespace gradwalk::internals
