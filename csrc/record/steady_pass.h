/// Spares a steady backward pass the cost of announcing its ops.
#pragma once

#include <ATen/record_function.h>

namespace gradwalk::trace {

/// Note [A steady pass announces only its nodes]
/// For anyone who listens to ops, the engine formats a title for each node, which takes longer than
/// most nodes of a small model do. A node also announces itself, in a scope of its own and for much
/// less. So if all of a thread's traces pass over nodes, it listens to that scope instead, for as
/// long as this object lives.
///
/// A node whose ops matter switches back. The engine undoes that when the node has run; see
/// Note [Following threads].
class SteadyPass {
 public:
  SteadyPass();
  ~SteadyPass();
  SteadyPass(const SteadyPass&) = delete;
  SteadyPass& operator=(const SteadyPass&) = delete;

  /// Returns whether the calling thread is in a steady pass, and has not switched back to ops.
  static bool is_running();

 private:
  bool has_switched_ = false;
};

}  // namespace gradwalk::trace
