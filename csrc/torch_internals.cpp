#include "torch_internals.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/util/Backtrace.h>
#include <c10/util/thread_name.h>
#include <pthread.h>
#include <torch/csrc/autograd/graph_task.h>

#include <mutex>

#include "core/gil.h"
#include "core/names.h"

namespace gradwalk::internals {
namespace {

namespace autograd = torch::autograd;

}  // namespace

PyObject* tensor_descriptor(const char* name) {
  return py::object(py::module_::import("torch._C").attr("TensorBase").attr(name)).ptr();
}

std::array<PyObject*, 2> dlpack_exporters() {
  const auto torch = py::module_::import("torch._C");
  return {py::getattr(torch, "_to_dlpack", py::none()).ptr(),
          py::getattr(torch, "_to_dlpack_versioned", py::none()).ptr()};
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

bool is_under_transform() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet modes{Key::FuncTorchDynamicLayerFrontMode, Key::Tracer,
                                      Key::Functionalize, Key::VmapMode, Key::PreDispatch};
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

const Node* running_node() {
  return autograd::get_current_node().get();
}

bool backward_keeps_graph() {
  return autograd::get_current_graph_task_keep_graph();
}

bool backward_only_returns_gradients() {
  const auto* plans = autograd::get_current_graph_task_exec_info();
  if (!plans) return false;
  const auto plan = plans->find(autograd::get_current_node().get());
  return plan != plans->end() && plan->second.captures_;
}

bool is_collective_worker() {
  // Before torch 2.11 these threads have no name, and only their stack identifies them.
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

/// Mirrors the first fields of a thread's LocalCallbackManager, which torch declares in no header.
/// The dispatcher consults the list of the first scope.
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

/// Returns the calling thread's list of callbacks for operators. Returns null unless the memory at
/// the expected place looks like such a list, and torch really answers from it.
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

at::CallbackHandle handle_of_callback(at::RecordFunctionCallback::StartCallback start) {
  for (const auto& entry : at::get_record_function_tls_().sorted_tls_callbacks_) {
    if (entry.callback_.start() == start) return entry.handle_;
  }
  return at::INVALID_CALLBACK_HANDLE;
}

bool announces_operators() {
  return at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
}

bool is_compiled_kernel_call(const at::RecordFunction& record) {
  return std::strstr(record.name(), "Call CompiledFxGraph");
}

}  // namespace gradwalk::internals
