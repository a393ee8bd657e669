/// Wraps everything that the walker reads beyond torch's documented interface.
///
/// Everything that differs between torch releases, or that reads a field which torch does not
/// expose, is behind a function here. A new release that breaks the build should break it here.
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

/// Gives access to Node's protected fields. It is never instantiated.
struct NodeFields : Node {
  static constexpr auto topological = &NodeFields::topological_nr_;
  static constexpr auto edges = &NodeFields::next_edges_;
  static constexpr auto mutex = &NodeFields::mutex_;
};

/// Returns the node's topological number. Node::topological_nr() would also mark the node as having
/// a parent.
inline uint64_t topological_nr(const Node& node) {
  return node.*NodeFields::topological;
}

/// Starts loading a cache line. Never faults, whatever the address.
inline void prefetch_line(const void* address) {
  __builtin_prefetch(address);
  // GCC takes a function that only prefetches to have no effect, and drops the calls of it.
  asm volatile("");
}

/// Starts loading a cache line, whose address must be readable. A processor drops prefetches that
/// come faster than it can serve them, but never a load. Loads that nothing waits for still
/// overlap.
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
/// Returns the C++ tensor inside a Python tensor. Raises TypeError for any other object.
const at::Tensor& unpack(py::handle tensor);
/// Returns the Python object of a C++ tensor.
py::object wrap(const at::Tensor& tensor);
/// Returns the edge into a `grad_fn` object. The edge is invalid if the object is not a grad_fn, or
/// if its node is gone.
Edge edge_into(py::handle grad_fn, uint32_t input_nr);

// Tensors.

/// Returns the edge at which a tensor's gradient arrives. It is invalid for a leaf that is in no
/// graph, unless `accumulate` is set: the leaf then gets an accumulator that lasts as long as the
/// result.
Edge gradient_edge(const at::Tensor& tensor, bool accumulate);
/// Returns the stored grad_fn, or null. Unlike Tensor::grad_fn(), it takes no lock and never
/// rebuilds a view's node.
const Node* stored_grad_fn(const c10::TensorImpl* tensor);
/// Starts loading what `gradient_edge` reads of these objects, which need not all be tensors.
void prefetch_gradient_edges(c10::ArrayRef<PyObject*> objects);
/// Returns whether vmap or functionalize hides this tensor's graph.
bool is_opaque_wrapper(const at::Tensor& tensor);
/// Returns the level of the running torch.func.grad that owns this tensor's graph, or 0. Needs the
/// GIL.
int64_t grad_transform_level(const at::Tensor& tensor);

/// A member of a generated node type: one saved tensor, or a list of them.
struct SavedField {
  const PyGetSetDef* getter;
  uint32_t offset = 0;  ///< from the start of the node; 0 until it has been learnt
  bool is_list = false;
};

// Nodes of known type. The caller has checked the type.

/// Returns the leaf whose .grad an AccumulateGrad node fills.
const at::Tensor& accumulated_leaf(const Node& accumulator);
/// Returns the class of a Python Function's node. Needs no GIL, since the node owns the object.
PyTypeObject* python_class(const Node& node);
/// Returns the `ctx` of a Python Function's node. Needs the GIL.
py::handle python_context(const Node& node);
/// Returns whether a Python Function's backward gets zeros in the place of a missing gradient.
bool materializes_gradients(const Node& python_node);
/// Returns the position, among the arguments of `apply`, of the tensor that edge `slot` leads to.
size_t argument_position(const Node& python_node, size_t slot);
/// Returns whether a division has a rounding_mode.
bool rounds_quotient(const Node& div, bool by_scalar);
/// Returns whether a vector norm has ord=0.
bool counts_nonzeros(const Node& vector_norm);
/// Returns whether the exponent is a whole number of at least 1.
bool is_whole_power(const Node& pow_by_scalar);
/// Returns whether a softmax or log_softmax runs over a single element.
bool normalizes_one_element(const Node& softmax, bool log);
/// Returns whether a layer norm or group norm takes each mean over a single element.
bool centers_one_element(const Node& norm, bool by_group);
/// Returns whether a grid_sample has mode="nearest".
bool samples_nearest(const Node& grid_sampler, bool in_3d);
/// Returns whether a cuDNN or MIOpen RNN ran in training mode.
bool is_in_training_mode(const Node& rnn, bool miopen);
/// Returns the message that a NotImplemented or Error node would raise.
const std::string& error_of(const Node& node);
/// Returns the node inside a CopySlices, or null once that has been freed.
Node* node_of_view_write(const Node& copy_slices);

/// Returns whether native_group_norm's mean and rstd have a derivative in this torch.
bool differentiates_group_statistics();

}  // namespace internals
}  // namespace gradwalk
