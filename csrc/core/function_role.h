/// What a torch.autograd.Function is for, as far as that changes where gradients go.
#pragma once

#include <Python.h>

#include <cstdint>

namespace gradwalk {

enum class FunctionRole : uint8_t {
  Custom,
  /// Its backward runs a backward pass of its own, as a reentrant checkpoint's does, and so fills
  /// the .grad of tensors that it has no edge to.
  Reentrant,
  Compiled,  ///< AOTAutograd made it, for a region of torch.compile
  // torch's own, whose backward is known.
  DdpSink,       ///< output i is tensor argument i
  BackwardHook,  ///< of a module's full backward hook
  FsdpHook,
  Replicate,  ///< nn.DataParallel's Broadcast: output i is a copy of argument i modulo their count
  Transfer,   ///< nn.DataParallel's Scatter and Gather
};

/// Takes the Function's class or that of its node. A class of the user's is judged by what its
/// backward calls, never by its name. Needs the GIL.
FunctionRole role_of(PyTypeObject* function);

/// Whether its backward, or a helper that it names, reads `ctx.saved_tensors`. Needs the GIL.
bool reads_saved_tensors(PyTypeObject* node_class);

// These go by the name of a class of torch's, and need no GIL.
bool is_ddp_sink(const PyTypeObject* node_class);
/// AOTAutograd puts such a node behind the gradients of a compiled region.
bool refuses_second_derivative(const PyTypeObject* node_class);

}  // namespace gradwalk
