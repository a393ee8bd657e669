#include "arguments.h"

#include <algorithm>

namespace gradwalk {
namespace {

/// Names an argument in an error message. The text is built only once there is an error.
struct Label {
  const char* argument;
  py::handle names;
  size_t index;
  size_t count;

  std::string operator+(const std::string& rest) const {
    std::string text = argument;
    if (names && !names.is_none()) {
      text += "[" + std::string(py::repr(names[py::int_(index)])) + "]";
    } else if (count > 1) {
      text += "[" + std::to_string(index) + "]";
    }
    return text + rest;
  }
};

/// Converts a Python GradientEdge, and raises if its node or its output_nr is not valid.
Edge edge_of_gradient_edge(py::handle object, const Label& label) {
  const std::string remedy = ". Make it with torch.autograd.graph.get_gradient_edge(tensor).";
  const py::object node = object.attr("node"), output_nr = object.attr("output_nr");
  Edge edge = internals::edge_into(node, 0);
  if (!edge.is_valid()) {
    throw py::type_error(label + (" is a GradientEdge whose node (" +
                                  std::string(Py_TYPE(node.ptr())->tp_name) +
                                  ") is not a node of a live autograd graph" + remedy));
  }
  if (!PyLong_Check(output_nr.ptr())) {
    throw py::type_error(label + (" is a GradientEdge whose output_nr is not an int" + remedy));
  }
  const uint32_t count = edge.function->num_inputs();
  if (output_nr < py::int_(0) || output_nr >= py::int_(count)) {
    throw py::value_error(label +
                          (" is a GradientEdge whose output_nr, " +
                           std::string(py::str(output_nr)) + ", is out of range: its node has " +
                           std::to_string(count) + (count == 1 ? " output" : " outputs") + remedy));
  }
  edge.input_nr = output_nr.cast<uint32_t>();
  return edge;
}

/// Returns the edge at which the tensor's gradient arrives, or an invalid edge if there is none.
/// Raises if autograd's graph cannot show the tensor.
Edge edge_of_tensor(const at::Tensor& tensor, bool is_output, const Label& label) {
  if (internals::is_opaque_wrapper(tensor)) {
    throw py::value_error(label +
                          " belongs to a running vmap or functionalize, which hides its graph. "
                          "Ask about the transform's arguments and results, outside it.");
  }
  if (!tensor.requires_grad()) return {};
  try {
    return internals::gradient_edge(tensor, /*accumulate=*/is_output);
  } catch (const c10::Error& error) {
    throw py::value_error(label +
                          (" is a view that autograd can no longer follow. Clone it before its "
                           "base changes in place. torch says: " +
                           std::string(error.what_without_backtrace())));
  }
}

Edge root_of(py::handle output, const Label& label) {
  return internals::is_tensor(output) ? edge_of_tensor(internals::unpack(output), true, label)
                                      : edge_of_gradient_edge(output, label);
}

Target target_of(py::handle input, const Label& label) {
  if (!internals::is_tensor(input)) return {edge_of_gradient_edge(input, label), {}};
  const at::Tensor& tensor = internals::unpack(input);
  Target target{edge_of_tensor(tensor, false, label), {}};
  if (!internals::stored_grad_fn(tensor.unsafeGetTensorImpl()) && tensor.requires_grad())
    target.leaf = tensor;
  return target;
}

/// Returns the level of the torch.func.grad that owns the object's graph, or 0.
int64_t level_of(py::handle object) {
  return internals::is_tensor(object) ? internals::grad_transform_level(internals::unpack(object))
                                      : 0;
}

}  // namespace

bool are_tensors(const py::list& objects) {
  for (const py::handle object : objects) internals::prefetch_line(object.ptr());
  return std::all_of(objects.begin(), objects.end(), internals::is_tensor);
}

edge_list roots_of(const py::list& outputs) {
  edge_list roots;
  roots.reserve(outputs.size());
  for (const py::handle output : outputs) {
    roots.push_back(root_of(output, {"outputs", {}, roots.size(), outputs.size()}));
  }
  return roots;
}

std::vector<Target> targets_of(const py::list& inputs, py::handle names) {
  constexpr size_t kBatch = 64;
  std::vector<Target> targets;
  targets.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    PyObject** input = PySequence_Fast_ITEMS(inputs.ptr()) + i;
    if (i % kBatch == 0 && inputs.size() > 1)
      internals::prefetch_gradient_edges({input, std::min(kBatch, inputs.size() - i)});
    targets.push_back(target_of(*input, {"inputs", names, i, inputs.size()}));
  }
  return targets;
}

void check_same_transform(const py::list& outputs, const py::list& inputs, py::handle names) {
  int64_t level = 0;
  for (const py::handle output : outputs) level = std::max(level, level_of(output));
  if (level == 0) return;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const py::handle input = inputs[i];
    if (!internals::is_tensor(input) || level_of(input) == level) continue;
    if (!internals::unpack(input).requires_grad()) continue;
    throw py::value_error(
        Label{"inputs", names, i, inputs.size()} +
        " comes from outside the running torch.func transform, whose graph cannot "
        "show it. Pass it as an argument of the transform, or ask outside it.");
  }
}

}  // namespace gradwalk
