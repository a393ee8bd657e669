// Parsing torch's headers is most of a build, so the sources are compiled as one unit for each core
// of a small machine.
#include "../graph/arguments.cpp"
#include "../graph/bindings.cpp"
#include "../graph/facts.cpp"
#include "../graph/graph.cpp"
#include "../graph/node_type.cpp"
#include "../graph/rehearsal.cpp"
#include "../graph/survey.cpp"
#include "../graph/walk.cpp"
#include "../module.cpp"
#include "../torch_internals.cpp"
