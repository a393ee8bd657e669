/// Tells what a torch.autograd.Function is for, as far as that changes where gradients go.
#pragma once

#include <Python.h>

#include <cstdint>

namespace gradwalk {

enum class FunctionRole : uint8_t {
  Custom,  ///< any Function that has none of the roles below
  /// Its backward runs a backward pass of its own, as a reentrant checkpoint's does, and so fills
  /// the .grad of tensors that it has no edge to.
  Reentrant,
  Compiled,  ///< AOTAutograd made it, for a region of torch.compile
  // torch's own, whose backward is known.
  DdpSink,       ///< output i is tensor argument i
  BackwardHook,  ///< runs a module's full backward hook
  FsdpHook,      ///< FSDP's RegisterPostBackwardFunction
  Replicate,  ///< nn.DataParallel's Broadcast: output i is a copy of argument i modulo their count
  Transfer,   ///< nn.DataParallel's Scatter and Gather
};

/// Returns the role of a Function, given its class or the class of its node. A user's class is
/// judged by what its backward calls, never by its name. Needs the GIL.
FunctionRole role_of(PyTypeObject* function);

/// Returns whether the Function's backward, or a helper that it names, reads `ctx.saved_tensors`.
/// Needs the GIL.
bool reads_saved_tensors(PyTypeObject* node_class);

// The next two compare the name of one of torch's classes, and need no GIL.

/// Returns whether this is the node that DistributedDataParallel puts behind a model's outputs.
bool is_ddp_sink(const PyTypeObject* node_class);
/// Returns whether this is the node that AOTAutograd puts behind the gradients of a compiled
/// region, which raises when it runs.
bool refuses_second_derivative(const PyTypeObject* node_class);

}  // namespace gradwalk
