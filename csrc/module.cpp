/// Defines gradwalk._C, the tracer's binary. gradwalk/_C.pyi documents it.
#include "bindings.h"

PYBIND11_MODULE(_C, module) {
  gradwalk::bind_graph(module);
  gradwalk::bind_values(module);
  gradwalk::bind_probes(module);
  gradwalk::bind_observer(module);
  gradwalk::bind_recording(module);
  gradwalk::bind_interpreter(module);
  gradwalk::bind_queries(module);
  gradwalk::bind_failures(module);
  gradwalk::bind_memory(module);
}
