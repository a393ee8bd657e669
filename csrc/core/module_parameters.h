/// Lists the parameters of an nn.Module and of all the modules inside it.
#pragma once

#include "torch_nodes.h"

namespace gradwalk {

/// Returns three lists: the names and the parameters, both in the order of
/// `named_parameters(remove_duplicate=False)`, and the classes of the modules.
///
/// It reads `_parameters` and `_modules` directly, so the caller must check that no class overrides
/// the methods that list them. If a module contains one of its own ancestors, the cycle is not
/// followed. Needs the GIL.
py::tuple parameters_of(py::handle module);

}  // namespace gradwalk
