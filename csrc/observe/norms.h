/// Computes the norms of many tensors with one kernel for each device, without waiting for it.
#pragma once

#include <c10/core/Event.h>

#include <limits>
#include <vector>

#include "../values/readable.h"

namespace gradwalk {

/// A batch of norms. `add` the tensors, call `launch`, and read the results once `have_arrived`
/// returns true. Needs the GIL.
class Norms {
 public:
  /// The result for a tensor that is empty, or that cannot be read harmlessly.
  static constexpr double kUnread = std::numeric_limits<double>::lowest();

  /// Which part of a tensor to read.
  enum class Of : uint8_t {
    Whole,
    /// A few elements in the middle, which are enough to tell that a weight has moved.
    Window,
    /// As much as it takes to tell whether the tensor is all zeros.
    Start,
    /// A tensor with one element, whose value is given with its sign.
    Scalar,
  };

  /// Asks for a norm, and returns the position of the result. A scalar on the CPU can be read at
  /// once.
  size_t add(const at::Tensor& tensor, Of part);
  /// Computes what is on the CPU, starts the kernels for the rest, and lets go of the tensors.
  void launch();
  /// Returns whether some results are still on their way from a device.
  bool is_on_device() const { return !transfers_.empty(); }
  /// Collects the results that the devices have delivered, and returns whether all are there. With
  /// `wait` it synchronises, and so always returns true.
  bool have_arrived(bool wait);

  double operator[](size_t position) const { return results_[position]; }

 private:
  struct NormRequest {
    size_t position;
    Readable values;
    Of part;
  };
  /// The results from one device, on their way into host memory.
  struct Transfer {
    std::vector<size_t> positions;
    at::Tensor on_host;
    c10::Event done;
  };

  /// Computes the norms of whole CPU tensors, on torch's threads if they are large enough.
  void compute_on_cpu();
  /// Starts the kernels for one device's requests, and the copy of their results to the host.
  void launch_on(at::Device device);

  std::vector<double> results_;
  std::vector<NormRequest> on_cpu_, on_devices_;
  std::vector<Transfer> transfers_;
};

}  // namespace gradwalk
