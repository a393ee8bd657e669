/// Converts the tensors and GradientEdges that Python has already flattened to edges.
#pragma once

#include <vector>

#include "walk.h"

namespace gradwalk {

/// Returns whether every object is a tensor. This is quicker than a loop in Python, which would
/// wait for each object in turn to load from memory.
bool are_tensors(const py::list& objects);

/// Returns one edge for each output. The edge is invalid if the output does not require grad.
edge_list roots_of(const py::list& outputs);

/// Returns one Target for each input. `names` lists the inputs' names, or is None. It is used only
/// in error messages.
std::vector<Target> targets_of(const py::list& inputs, py::handle names);

/// Raises ValueError if the outputs belong to a running torch.func transform, and an input that
/// requires grad comes from outside it.
void check_same_transform(const py::list& outputs, const py::list& inputs, py::handle names);

}  // namespace gradwalk
