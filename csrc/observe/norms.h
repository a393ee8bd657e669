/// The norms of many tensors, found with one kernel for each device and without waiting for it.
#pragma once

#include <c10/core/Event.h>

#include <limits>
#include <vector>

#include "../values/readable.h"

namespace gradwalk {

/// Add tensors, call `launch`, and read the results once they `have_arrived`. Needs the GIL.
class Norms {
 public:
  /// The result for a tensor that is empty, or that cannot be read harmlessly.
  static constexpr double kUnread = std::numeric_limits<double>::lowest();

  enum class Of : uint8_t {
    Whole,
    /// A few elements in the middle, which are enough to tell that a weight has moved.
    Window,
    /// As much as it takes to tell whether the tensor is all zeros.
    Start,
    /// A tensor with one element, whose value is given with its sign.
    Scalar,
  };

  /// Returns the position of the result. A scalar on the CPU can be read at once.
  size_t add(const at::Tensor& tensor, Of part);
  /// Computes what is on the CPU, starts the kernels for the rest, and lets go of the tensors.
  void launch();
  bool is_on_device() const { return !transfers_.empty(); }
  /// Whether the devices have delivered. With `wait` it synchronises, and so they have.
  bool have_arrived(bool wait);

  double operator[](size_t position) const { return results_[position]; }

 private:
  struct Request {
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

  void compute_on_cpu();
  void launch_on(at::Device device);

  std::vector<double> results_;
  std::vector<Request> on_cpu_, on_devices_;
  std::vector<Transfer> transfers_;
};

}  // namespace gradwalk
