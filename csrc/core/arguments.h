/// Python's tensors and GradientEdges as edges. The Python layer has already flattened them.
#pragma once

#include <vector>

#include "walk.h"

namespace gradwalk {

/// Quicker than a loop in Python, which would wait for each object in turn to load.
bool are_tensors(const py::list& objects);

/// One edge for each output; an invalid one where it does not require grad.
edge_list roots_of(const py::list& outputs);

/// `names` is a list of the inputs' names, or None; it only serves error messages.
std::vector<Target> targets_of(const py::list& inputs, py::handle names);

/// Raises unless the inputs' graphs are those that the outputs are part of.
void check_same_transform(const py::list& outputs, const py::list& inputs, py::handle names);

}  // namespace gradwalk
