// See graph_unit.cpp.
#include "../torch_internals.cpp"
