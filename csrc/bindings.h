/// Declares the functions that each add one part of gradwalk._C to the Python module.
#pragma once

#include <pybind11/pybind11.h>

namespace gradwalk {

void bind_graph(pybind11::module_& module);
void bind_values(pybind11::module_& module);
void bind_probes(pybind11::module_& module);
void bind_observer(pybind11::module_& module);
void bind_recording(pybind11::module_& module);
void bind_interpreter(pybind11::module_& module);
void bind_queries(pybind11::module_& module);
void bind_memory(pybind11::module_& module);
void bind_failures(pybind11::module_& module);

}  // namespace gradwalk
