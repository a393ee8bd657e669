/// Wraps the undocumented parts of torch that the tracer needs beyond core/torch_nodes.h and
/// saved_variables.h. A torch release that breaks the build should break it in one of these three.
#pragma once

#include <ATen/record_function.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <optional>
#include <string>

#include "core/torch_nodes.h"

namespace gradwalk {

namespace internals {

/// Returns the mutex that the engine holds while it runs the node or frees its saved tensors.
inline std::mutex& mutex_of(Node& node) {
  return node.*NodeFields::mutex;
}

/// Returns the address of the tensor's version counter, or 0 if it has none. A tensor shares the
/// counter with its views and detached aliases, and with no other tensor.
inline uintptr_t version_counter_of(const c10::TensorImpl* tensor) {
  static_assert(sizeof(c10::VariableVersion) == sizeof(uintptr_t), "it is one pointer");
  uintptr_t counter;
  std::memcpy(&counter, &tensor->version_counter(), sizeof(counter));
  return counter;
}

/// Returns how often the tensor has been written in place. An inference tensor always gives 0.
inline uint32_t version_of(const c10::TensorImpl* tensor) {
  return version_counter_of(tensor) ? tensor->version_counter().current_version() : 0;
}

/// Starts loading the tensor's pointer to its version counter. The tensor may be null.
inline void prefetch_counter_field(const c10::TensorImpl* tensor) {
  if (tensor) prefetch_line(&tensor->version_counter());
}

/// Starts loading the version counter itself. The tensor may be null.
inline void prefetch_version(const c10::TensorImpl* tensor) {
  if (tensor) prefetch_line(reinterpret_cast<const void*>(version_counter_of(tensor)));
}

// Python objects. These need the GIL.

/// Returns the descriptor of an attribute of Tensor's C base class, which keeps it alive for good.
PyObject* tensor_descriptor(const char* name);
/// Returns the plain and the versioned function that hand a tensor to DLPack. One that this torch
/// lacks is None.
std::array<PyObject*, 2> dlpack_exporters();

// Tensors.

/// Returns which output of its grad_fn the tensor is, or 0 if it has no autograd metadata.
uint32_t output_nr(const c10::TensorImpl* tensor);
/// Returns the base whose history a view shares, or the tensor itself if it is not such a view.
const c10::TensorImpl* view_root(const c10::TensorImpl* tensor);
/// Returns whether the tensor belongs to any torch.func transform.
bool is_transform_wrapper(const c10::TensorImpl* tensor);
/// Returns the inner tensor that holds the values of a sparse or nested tensor, or of a subclass
/// that wraps one. A complex tensor is returned as it is, and anything else gives an undefined
/// tensor. This runs no op and none of the program's code, but it may take the GIL.
at::Tensor stored_values(const at::Tensor& tensor);

/// Returns whether the tensor holds real floats in strided memory, and an op on it would run no
/// code other than a kernel.
bool has_plain_floats(const at::Tensor& tensor);
/// Returns whether an op would now be traced or transformed, as by torch.func, torch.jit.trace or
/// export.
bool is_under_transform();

// Storages.

/// Before 2.10, a weak reference to a storage keeps its Python object after it has died. Reviving
/// that object through a weakref.ref would crash the process.
constexpr bool kStoragesCanBePinned = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10;
/// Returns a number that no other storage has had, or 0 if torch has taken the storage's data away.
uint64_t serial_number(const c10::StorageImpl* storage);

/// Returns the newest torch.autograd.Function of this name, or null. Needs the GIL.
PyTypeObject* function_named(const char* name);

// The engine.

/// Returns the engine's method through which Python starts every backward pass. Its class keeps it
/// alive for good. Needs the GIL.
PyObject* engine_method();
/// Returns the id of the backward pass that this thread is working on, or -1.
int running_backward();
/// Returns the node that this thread is running, or null.
const Node* running_node();
/// Returns whether the running pass has retain_graph=True.
bool backward_keeps_graph();
/// Returns whether the running pass captures the current node's gradient, as autograd.grad does.
bool backward_only_returns_gradients();
/// Returns whether this is one of gloo's threads, which inherit the callbacks of the thread that
/// called a collective.
bool is_collective_worker();

/// Returns the node that the engine is about to run, if that is what the record announces. Returns
/// null otherwise.
const Node* announced_node(const at::RecordFunction& record);

// RecordFunction.

/// Note [Muting]
/// While a thread has a callback, torch boxes the arguments and results of every operator, even the
/// inner ones, which a trace ignores. at::disableCallback stops that, but costs as much as five
/// inner calls, since it rebuilds the list of callbacks that the dispatcher consults. This empties
/// that list in place. It is only a saving. Inner operators are announced as usual if the list is
/// not where it is expected, if it holds another callback, such as the profiler's, or if torch
/// rebuilds it meanwhile.
class CallbackMute {
 public:
  /// Mutes the calling thread's callback for operators, if it has no other than this one.
  void begin(at::RecordFunctionCallback::StartCallback start);
  /// Undoes `begin`. Call it on the same thread.
  void end();

 private:
  bool has_looked_ = false;
  at::StepCallbacks* list_ = nullptr;  // stays null if it was not found
  at::StepCallbacks::StartEndPair muted_{};
  uint64_t thread_ = 0;  // 0 unless muted
};

/// Returns whether any callback would hear of an operator that the calling thread ran now.
bool announces_operators();
/// Returns the handle of the calling thread's callback whose start function is `start`. Returns the
/// invalid handle, which is 0, if there is none.
at::CallbackHandle handle_of_callback(at::RecordFunctionCallback::StartCallback start);

// The compiler.

/// Returns whether the record announces code that Inductor generated.
bool is_compiled_kernel_call(const at::RecordFunction& record);

}  // namespace internals
}  // namespace gradwalk
