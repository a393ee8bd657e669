/// Hears of every call of the engine, however it is made, and adds no frame to Python's stack.
///
/// A frame would move the line of each warning that is raised during the pass.
#pragma once

#include <pybind11/pybind11.h>

namespace gradwalk {

/// Has `listener(args, kwargs)` called before each pass that is not part of another. What the
/// listener returns is called after the pass, with the error or None. Pass None to take the hook
/// off. Needs the GIL.
void listen_to_engine(pybind11::object listener);

/// Returns whether another thread is in a backward pass, as far as the hook has heard. Needs the
/// GIL.
bool is_another_pass_running();

}  // namespace gradwalk
