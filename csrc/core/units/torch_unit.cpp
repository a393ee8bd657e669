// torch's headers for its nodes take as long to compile as all the rest, which runs beside them.
#include "../torch_nodes.cpp"
