/// All that the walker reads past torch's documented interface.
///
/// Everything that differs between torch releases, or that reads a field which torch does not
/// offer, is behind a function here. A new release that breaks the build should break it here.
#pragma once

#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/version.h>

#include <cstdint>
#include <mutex>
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

/// As `prefetch_line`, for memory that may be read. A processor drops prefetches that come faster
/// than it can serve them, but never a load. Loads that nothing waits for still overlap.
inline void load_line(const void* address) {
  (void)*static_cast<const volatile char*>(address);
}

/// Starts loading the parts of a node that a walk reads: its type, and both ends of its edges.
inline void prefetch(const Node* node) {
  const auto* edges = reinterpret_cast<const char*>(&(node->*NodeFields::edges));
  prefetch_line(node);
  prefetch_line(edges);
  prefetch_line(edges + sizeof(void*));
}

// Python objects. These need the GIL.

bool is_tensor(py::handle object);
bool is_parameter(py::handle object);
const at::Tensor& unpack(py::handle tensor);
py::object wrap(const at::Tensor& tensor);
/// The edge into a `grad_fn` object; an invalid edge if it is not one, or if its node is gone.
Edge edge_into(py::handle grad_fn, uint32_t input_nr);

// Tensors.

/// Where a tensor's gradient arrives; an invalid edge for a leaf that is in no graph.
/// With `accumulate`, such a leaf gets an accumulator that lasts as long as the result.
Edge gradient_edge(const at::Tensor& tensor, bool accumulate);
/// The stored grad_fn. Unlike Tensor::grad_fn(), takes no lock and never rebuilds a view's node.
const Node* stored_grad_fn(const c10::TensorImpl* tensor);
/// Starts loading what `gradient_edge` reads of these objects, which need not all be tensors.
void prefetch_gradient_edges(c10::ArrayRef<PyObject*> objects);
/// Whether vmap or functionalize hides this tensor's graph.
bool is_opaque_wrapper(const at::Tensor& tensor);
/// The level of the running torch.func.grad that owns this tensor's graph, or 0. Needs the GIL.
int64_t grad_transform_level(const at::Tensor& tensor);

/// A member of a generated node type: one saved tensor, or a list of them.
struct SavedField {
  const PyGetSetDef* getter;
  uint32_t offset = 0;  ///< from the start of the node; 0 until it has been learnt
  bool is_list = false;
};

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
bool is_whole_power(const Node& pow_by_scalar);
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

}  // namespace internals
}  // namespace gradwalk
