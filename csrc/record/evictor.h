/// Drops the table entries of tensors that can be found again by their autograd node.
#pragma once

#include <array>

#include "tensor_tables.h"

namespace gradwalk::trace {

/// Note [Eviction]
/// The graph keeps most activations alive until backward, and table entries for them all would be
/// most of a trace's memory. But a result that has a grad_fn, and its memory to itself, can be
/// found again through that node. So unless it is changed or aliased soon, its entries are dropped.
class Evictor {
 public:
  /// Returns the Value::port of a tensor that `op` has just made.
  static uint32_t port_for(const TensorTables& tables, const Op& op, const TensorImpl* tensor);
  /// Finds a tensor's value through its grad_fn, since its entries may have been dropped. Returns
  /// kNoId if that fails.
  static Id recall(const TensorTables& tables, const TensorImpl* tensor);

  /// Queues a new tensor, and drops the entries of the one that has waited longest, if it can.
  void queue(TensorTables& tables, const TensorImpl* tensor, Id value);

 private:
  /// A queued tensor. It holds only addresses, since the tensor may be dead when its turn comes.
  struct Candidate {
    const TensorImpl* tensor;
    const StorageImpl* storage;
    Id value;
  };

  std::array<Candidate, 64> waiting_{};
  size_t count_ = 0;
};

}  // namespace gradwalk::trace
