/// Follows values through a kernel that runs outside torch, on raw pointers.
#pragma once

#include <vector>

#include "tensor_tables.h"

namespace gradwalk::trace {

/// Infers a kernel's launch from calls of data_ptr().
///
/// Triton, CuPy, Numba and ctypes all take the address of each argument just before they launch. So
/// the tensors whose addresses are taken, with no computation between, count as one launch. Those
/// that could be its outputs are taken to be written from all the others.
class KernelLaunch {
 public:
  /// Adds an argument to the launch. `op` took the tensor's address, and made the value `address`.
  void add(TensorTables& tables, const TapeWriter& writer, const Op& op, const TensorImpl* tensor,
           Id address, bool may_be_output);
  /// Ends the launch, so that the next address begins a new one.
  void end() {
    addresses_.clear();
    outputs_.clear();
  }

 private:
  /// The size of a launch is limited, because each argument is linked to each output.
  static constexpr size_t kMaxArguments = 64;

  std::vector<Id> addresses_;
  std::vector<const StorageImpl*> outputs_;  // addresses only: one may die before the launch ends
};

}  // namespace gradwalk::trace
