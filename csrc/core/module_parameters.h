/// The parameters of an nn.Module and of all the modules inside it.
#pragma once

#include "torch_nodes.h"

namespace gradwalk {

/// Three lists: the names and the parameters, in the order of
/// `named_parameters(remove_duplicate=False)`, and the classes of the modules. It reads the tables
/// that nn.Module keeps, so the caller must check that no class overrides the way to them. A module
/// that holds one of the modules around it does not lead back there. Needs the GIL.
py::tuple parameters_of(py::handle module);

}  // namespace gradwalk
