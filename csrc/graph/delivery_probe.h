/// Sees what custom Functions and compiled regions hand on in the program's own backward pass.
#pragma once

#include <memory>
#include <vector>

#include "routing.h"

namespace gradwalk {

/// It never waits for a device. Whether a gradient holds anything but zeros is computed there, as a
/// flag, and the caller reads all the flags at once.
class DeliveryProbe {
 public:
  /// Without `makes_flags`, it only tells None from a tensor, and launches no kernel.
  DeliveryProbe(std::shared_ptr<const Graph> graph, bool makes_flags);
  ~DeliveryProbe() { finish(); }
  DeliveryProbe(const DeliveryProbe&) = delete;
  DeliveryProbe& operator=(const DeliveryProbe&) = delete;

  /// Takes the hooks off, and returns the flags.
  std::vector<at::Tensor> finish();
  /// By arc, given the values of the flags. An arc is blamed only if its node got more than it
  /// gave.
  std::vector<Delivery> deliveries(const std::vector<bool>& flags) const;

  /// What one node saw. Each is written by the one thread that runs its node.
  struct Log {
    bool has_run = false;
    std::vector<at::Tensor> got, gave;  // flags; `gave` by arc
    std::vector<bool> gave_tensor;      // by arc
    bool got_tensor = false;
  };

 private:
  struct Hooked {
    uint32_t vertex;
    uintptr_t key;
    std::shared_ptr<Log> log;
  };

  std::shared_ptr<const Graph> graph_;
  std::vector<Hooked> hooked_;
};

}  // namespace gradwalk
