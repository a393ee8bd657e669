/// With saved_variables.h, the one place that reaches past torch's documented interface.
///
/// Everything that differs between torch releases, or that reads a field which torch does not
/// offer, is behind a function here. A new release that breaks the build should break it here.
#pragma once

#include <ATen/record_function.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/version.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <optional>
#include <string>

namespace gradwalk {

namespace py = pybind11;
using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;

namespace internals {

/// Names Node's protected fields. Never instantiated.
struct NodeFields : Node {
  static constexpr auto topological = &NodeFields::topological_nr_;
  static constexpr auto edges = &NodeFields::next_edges_;
  static constexpr auto mutex = &NodeFields::mutex_;
};

/// Node::topological_nr() also marks the node as having a parent; this only reads.
inline uint64_t topological_nr(const Node& node) {
  return node.*NodeFields::topological;
}

/// Starts loading a cache line. Never faults, whatever the address.
inline void prefetch_line(const void* address) {
  __builtin_prefetch(address);
  // GCC takes a function that only prefetches to have no effect, and drops the calls of it.
  asm volatile("");
}

/// Starts loading the parts of a node that a walk reads: its type, and both ends of its edges.
inline void prefetch(const Node* node) {
  const auto* edges = reinterpret_cast<const char*>(&(node->*NodeFields::edges));
  prefetch_line(node);
  prefetch_line(edges);
  prefetch_line(edges + sizeof(void*));
}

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

bool is_tensor(py::handle object);
bool is_parameter(py::handle object);
const at::Tensor& unpack(py::handle tensor);
py::object wrap(const at::Tensor& tensor);
/// What stands for an attribute in the C base class of Tensor, which holds it for good.
PyObject* tensor_descriptor(const char* name);
/// The functions that hand a tensor to DLPack, plain and versioned; None for one that is missing.
std::array<PyObject*, 2> dlpack_exporters();
/// The edge into a `grad_fn` object; an invalid edge if it is not one, or if its node is gone.
Edge edge_into(py::handle grad_fn, uint32_t input_nr);

// Tensors.

/// Where a tensor's gradient arrives; an invalid edge for a leaf that is in no graph.
/// With `accumulate`, such a leaf gets an accumulator that lasts as long as the result.
Edge gradient_edge(const at::Tensor& tensor, bool accumulate);
/// The stored grad_fn. Unlike Tensor::grad_fn(), takes no lock and never rebuilds a view's node.
const Node* stored_grad_fn(const c10::TensorImpl* tensor);
uint32_t output_nr(const c10::TensorImpl* tensor);
/// Starts loading what `gradient_edge` reads of these objects, which need not all be tensors.
void prefetch_gradient_edges(c10::ArrayRef<PyObject*> objects);
/// The tensor whose history a view shares, or the tensor itself.
const c10::TensorImpl* view_root(const c10::TensorImpl* tensor);
/// Whether it belongs to any torch.func transform.
bool is_transform_wrapper(const c10::TensorImpl* tensor);
/// Whether vmap or functionalize hides this tensor's graph.
bool is_opaque_wrapper(const at::Tensor& tensor);
/// The level of the running torch.func.grad that owns this tensor's graph, or 0. Needs the GIL.
int64_t grad_transform_level(const at::Tensor& tensor);

/// The plain tensor that holds the values of a sparse, nested or wrapping one; a complex one
/// itself; else undefined. Runs no op and none of the program's code, but may take the GIL.
at::Tensor stored_values(const at::Tensor& tensor);

/// Whether it holds real floats in strided memory, and an op on it would run no code but a kernel.
bool has_plain_floats(const at::Tensor& tensor);
/// Whether a mode, a transform or a tracer would see the ops of the calling thread.
bool is_under_dispatch_mode();

// Storages.

/// Before 2.10, a weak reference to a storage keeps its Python object after it has died. Reviving
/// that object through a weakref.ref would crash the process.
constexpr bool kStoragesCanBePinned = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10;
/// A number that no other storage has had, or 0 for one whose data torch has taken away.
uint64_t serial_number(const c10::StorageImpl* storage);

// Nodes of known type. The caller has checked the type.

const at::Tensor& accumulated_leaf(const Node& accumulator);
/// The class of a Python Function's node. Needs no GIL: the node owns the object.
PyTypeObject* python_class(const Node& node);
/// The `ctx` of a Python Function's node. Needs the GIL.
py::handle python_context(const Node& node);
bool materializes_gradients(const Node& python_node);
/// The position, among the arguments of `apply`, of the tensor that an edge leads to.
size_t argument_position(const Node& python_node, size_t slot);
bool rounds_quotient(const Node& div, bool by_scalar);
bool counts_nonzeros(const Node& vector_norm);
bool normalizes_one_element(const Node& softmax, bool log);
bool centers_one_element(const Node& norm, bool by_group);
bool samples_nearest(const Node& grid_sampler, bool in_3d);
bool is_in_training_mode(const Node& rnn, bool miopen);
/// Of a NotImplemented or Error node.
const std::string& error_of(const Node& node);
/// The node inside a CopySlices, or null once that has been freed.
Node* node_of_view_write(const Node& copy_slices);

/// Whether native_group_norm's mean and rstd have a derivative.
bool differentiates_group_statistics();
/// The newest torch.autograd.Function of this name, or null. Needs the GIL.
PyTypeObject* function_named(const char* name);

// The engine.

/// The method through which Python starts every pass. Its class holds it for good. Needs the GIL.
PyObject* engine_method();
/// The id of the backward pass that this thread is working on, or -1.
int running_backward();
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

// The compiler.

/// Whether the record announces code that Inductor generated.
bool is_compiled_kernel_call(const at::RecordFunction& record);

}  // namespace internals
}  // namespace gradwalk
