/// Hears of every call of the engine, however it is made, and adds no frame to Python's stack.
///
/// A frame would move the line of each warning that is raised during the pass.
#pragma once

#include <pybind11/pybind11.h>

namespace gradwalk {

/// `listener(args, kwargs)` is called before each pass that is not part of another. What it returns
/// is called afterwards, with the error or None. Pass None to take the hook off. Needs the GIL.
void listen_to_engine(pybind11::object listener);

/// On another thread, and as far as the hook has heard. Needs the GIL.
bool is_another_pass_running();

}  // namespace gradwalk
