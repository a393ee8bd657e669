/// With saved_variables.h, what the rest needs past torch's documented interface, beyond
/// core/torch_nodes.h. A new release that breaks the build should break it in one of the three.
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

/// The engine holds it while it runs the node, and while it frees the node's saved tensors.
inline std::mutex& mutex_of(Node& node) {
  return node.*NodeFields::mutex;
}

/// What a tensor shares with its views and detached aliases, and with no other; or 0.
inline uintptr_t version_counter_of(const c10::TensorImpl* tensor) {
  static_assert(sizeof(c10::VariableVersion) == sizeof(uintptr_t), "it is one pointer");
  uintptr_t counter;
  std::memcpy(&counter, &tensor->version_counter(), sizeof(counter));
  return counter;
}

/// How often it has been written in place. An inference tensor keeps no count.
inline uint32_t version_of(const c10::TensorImpl* tensor) {
  return version_counter_of(tensor) ? tensor->version_counter().current_version() : 0;
}

inline void prefetch_counter_field(const c10::TensorImpl* tensor) {
  if (tensor) prefetch_line(&tensor->version_counter());
}

inline void prefetch_version(const c10::TensorImpl* tensor) {
  if (tensor) prefetch_line(reinterpret_cast<const void*>(version_counter_of(tensor)));
}

// Python objects. These need the GIL.

/// What stands for an attribute in the C base class of Tensor, which holds it for good.
PyObject* tensor_descriptor(const char* name);
/// The functions that hand a tensor to DLPack, plain and versioned; None for one that is missing.
std::array<PyObject*, 2> dlpack_exporters();
// Tensors.

uint32_t output_nr(const c10::TensorImpl* tensor);
/// The tensor whose history a view shares, or the tensor itself.
const c10::TensorImpl* view_root(const c10::TensorImpl* tensor);
/// Whether it belongs to any torch.func transform.
bool is_transform_wrapper(const c10::TensorImpl* tensor);
/// The plain tensor that holds the values of a sparse, nested or wrapping one; a complex one
/// itself; else undefined. Runs no op and none of the program's code, but may take the GIL.
at::Tensor stored_values(const at::Tensor& tensor);

/// Whether it holds real floats in strided memory, and an op on it would run no code but a kernel.
bool has_plain_floats(const at::Tensor& tensor);
/// Whether an op would be traced or transformed, as by torch.func, torch.jit.trace or export.
bool is_under_transform();

// Storages.

/// Before 2.10, a weak reference to a storage keeps its Python object after it has died. Reviving
/// that object through a weakref.ref would crash the process.
constexpr bool kStoragesCanBePinned = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10;
/// A number that no other storage has had, or 0 for one whose data torch has taken away.
uint64_t serial_number(const c10::StorageImpl* storage);

/// The newest torch.autograd.Function of this name, or null. Needs the GIL.
PyTypeObject* function_named(const char* name);

// The engine.

/// The method through which Python starts every pass. Its class holds it for good. Needs the GIL.
PyObject* engine_method();
/// The id of the backward pass that this thread is working on, or -1.
int running_backward();
/// The node that it is running, or null.
const Node* running_node();
bool backward_keeps_graph();
/// Whether that pass is one of autograd.grad.
bool backward_only_returns_gradients();
/// Whether this is one of gloo's threads, which inherit the callbacks of a collective's caller.
bool is_collective_worker();

/// If the record announces that the engine is about to run a node, that node; else null.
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
  /// Call on the same thread.
  void end();

 private:
  bool has_looked_ = false;
  at::StepCallbacks* list_ = nullptr;  // stays null if it was not found
  at::StepCallbacks::StartEndPair muted_{};
  uint64_t thread_ = 0;  // 0 unless muted
};

/// Whether torch would announce an operator that the calling thread ran now, to any callback.
bool announces_operators();
/// That of the calling thread's callback which begins with `start`, or the invalid one, which is 0.
at::CallbackHandle handle_of_callback(at::RecordFunctionCallback::StartCallback start);

// The compiler.

/// Whether the record announces code that Inductor generated.
bool is_compiled_kernel_call(const at::RecordFunction& record);

}  // namespace internals
}  // namespace gradwalk
