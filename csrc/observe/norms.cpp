#include "norms.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <map>

#include "../values/value_checks.h"

namespace gradwalk {
namespace {

/// The number of elements in a window: see Norms::Of::Window.
constexpr int64_t kWindow = 256;
/// A foreach op takes scratch memory for each tensor, in proportion to the largest.
constexpr int64_t kLargestInForeach = 1 << 24;
/// Below this many elements in all, waking torch's threads costs more than they save.
constexpr int64_t kLeastForThreads = 1 << 18;

/// Returns the sum of the squares, added up in the type `Sum`. The independent lanes let the
/// compiler use vector instructions.
template <class Sum, class Element>
[[gnu::always_inline]] inline double add_squares(const Element* data, int64_t count) {
  constexpr int64_t kLanes = 32;
  Sum lanes[kLanes] = {};
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
#pragma GCC unroll 32
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const auto value = static_cast<Sum>(data[done + lane]);
      lanes[lane] += value * value;
    }
  }
  double sum = 0;
  for (; done < count; ++done) sum += std::pow(static_cast<double>(data[done]), 2);
  for (const Sum lane : lanes) sum += lane;
  return sum;
}

#ifdef __x86_64__
template <class Element>
[[gnu::target("avx2,fma")]] double add_squares_by_avx2(const Element* data, int64_t count) {
  return add_squares<float>(data, count);
}
#endif

/// Returns the sum of the squares, added up in float, with AVX2 if the processor has it.
template <class Element>
double add_squares_quickly(const Element* data, int64_t count) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return add_squares_by_avx2(data, count);
#endif
  return add_squares<float>(data, count);
}

/// Returns the sum of the squares of contiguous elements. For Of::Start, it stops after the first
/// block that is not all zeros.
template <class Element>
double squares_in_run(const Element* data, int64_t count, Norms::Of part) {
  const int64_t block = part == Norms::Of::Start ? kWindow : 1 << 16;
  double sum = 0;
  for (int64_t first = 0; first < count; first += block) {
    const int64_t size = std::min(block, count - first);
    const bool is_exact = part == Norms::Of::Window || std::is_same_v<Element, double>;
    double own = is_exact ? 0 : add_squares_quickly(data + first, size);
    // In float, the squares of finite values may overflow or vanish.
    if (!std::isnormal(static_cast<float>(own))) own = add_squares<double>(data + first, size);
    sum += own;
    if (part == Norms::Of::Start && sum != 0) break;
  }
  return sum;
}

/// Returns the sum of the squares of strided elements. The outermost dimension comes last.
template <class Element>
double squares_in(const Element* data, c10::ArrayRef<std::pair<int64_t, int64_t>> dimensions,
                  Norms::Of part) {
  if (dimensions.empty()) return squares_in_run(data, 1, part);
  const auto [size, stride] = dimensions.back();
  if (dimensions.size() == 1 && stride == 1) return squares_in_run(data, size, part);
  double sum = 0;
  for (int64_t i = 0; i < size; ++i)
    sum += squares_in(data + i * stride, dimensions.slice(0, dimensions.size() - 1), part);
  return sum;
}

/// Returns the offset and the length of the window, within the tensor's innermost run of elements.
std::pair<int64_t, int64_t> window_of(const Readable& values) {
  const auto [size, stride] = values.dimensions.front();
  const int64_t length = stride == 1 ? std::min(size, kWindow) : 1;
  return {(size - length) / 2 * stride, length};
}

template <class Element>
double read_on_cpu(const Readable& values, Norms::Of part) {
  const auto* data = static_cast<const Element*>(values.tensor.const_data_ptr());
  if (part == Norms::Of::Scalar) return static_cast<double>(*data);
  if (part != Norms::Of::Window) return std::sqrt(squares_in(data, values.dimensions, part));
  const auto [offset, length] = window_of(values);
  return std::sqrt(squares_in_run(data + offset, length, part));
}

double norm_on_cpu(const Readable& values, Norms::Of part) {
  switch (values.tensor.scalar_type()) {
    case at::kHalf:
      return read_on_cpu<c10::Half>(values, part);
    case at::kBFloat16:
      return read_on_cpu<c10::BFloat16>(values, part);
    case at::kFloat:
      return read_on_cpu<float>(values, part);
    default:
      return read_on_cpu<double>(values, part);
  }
}

/// Returns a view of the elements that are asked for. It launches no kernel.
at::Tensor view_of(const Readable& values, Norms::Of part) {
  if (part != Norms::Of::Window) return values.in_memory_order();
  const auto [offset, length] = window_of(values);
  return values.tensor.as_strided({length}, {1}, values.tensor.storage_offset() + offset);
}

}  // namespace

size_t Norms::add(const at::Tensor& tensor, Of part) {
  const size_t position = results_.size();
  results_.push_back(kUnread);
  std::optional<Readable> values = readable(tensor);
  if (!values || values->tensor.numel() == 0) return position;
  if (!values->tensor.is_cpu()) {
    on_devices_.push_back({position, std::move(*values), part});
  } else if (part == Of::Whole) {
    on_cpu_.push_back({position, std::move(*values), part});
  } else {
    results_[position] = norm_on_cpu(*values, part);
  }
  return position;
}

void Norms::launch() {
  compute_on_cpu();
  while (!on_devices_.empty() && may_run_ops()) launch_on(on_devices_[0].values.tensor.device());
  on_devices_.clear();
}

void Norms::compute_on_cpu() {
  const std::vector<NormRequest> requests = std::move(on_cpu_);
  int64_t total = 0, largest = 0;
  for (const NormRequest& request : requests) {
    total += request.values.tensor.numel();
    largest = std::max(largest, request.values.tensor.numel());
  }
  std::atomic<size_t> next = 0;
  const auto compute = [&] {
    for (size_t i; (i = next++) < requests.size();)
      results_[requests[i].position] = norm_on_cpu(requests[i].values, Of::Whole);
  };
  // Threads must not be started in a program whose own ops are too small for them, since a child
  // that it forks later would hang in OpenMP.
  if (total < kLeastForThreads || largest <= at::internal::GRAIN_SIZE || !may_run_ops())
    return compute();
  // An iterator is the way to torch's threads for code that is compiled without OpenMP.
  const OwnOps guard;
  const at::Tensor tasks = at::empty({static_cast<int64_t>(requests.size())}, at::kByte);
  at::TensorIteratorConfig().add_const_input(tasks).build().for_each(
      [&](char**, const int64_t*, int64_t) { compute(); }, /*grain_size=*/1);
}

void Norms::launch_on(at::Device device) {
  const auto is_elsewhere = [&](const NormRequest& each) {
    return each.values.tensor.device() != device;
  };
  const auto first = std::stable_partition(on_devices_.begin(), on_devices_.end(), is_elsewhere);
  const std::vector<NormRequest> requests(first, on_devices_.end());
  on_devices_.erase(first, on_devices_.end());
  try {
    const OwnOps guard;
    Transfer transfer{{}, {}, c10::Event(device.type())};
    std::vector<at::Tensor> results;
    std::map<std::pair<at::ScalarType, bool>, std::vector<const NormRequest*>> alike;
    for (const NormRequest& request : requests) {
      const at::Tensor& tensor = request.values.tensor;
      if (request.part != Of::Scalar) {
        const bool is_large = request.part != Of::Window && tensor.numel() > kLargestInForeach;
        alike[{tensor.scalar_type(), is_large}].push_back(&request);
        continue;
      }
      results.push_back(tensor.view(at::IntArrayRef{}).to(at::kFloat));
      transfer.positions.push_back(request.position);
    }
    for (const auto& [kind, members] : alike) {
      std::vector<at::Tensor> views;
      for (const NormRequest* member : members) {
        views.push_back(view_of(member->values, member->part));
        transfer.positions.push_back(member->position);
      }
      const at::ScalarType type = kind.first == at::kDouble ? at::kDouble : at::kFloat;
      for (at::Tensor& norm : at::_foreach_norm(views, 2, type)) results.push_back(std::move(norm));
    }
    const at::Tensor stacked = at::stack(results);
    const bool can_pin = device.is_cuda() || device.is_xpu();
    transfer.on_host =
        at::empty(stacked.sizes(), at::dtype(stacked.scalar_type()).pinned_memory(can_pin));
    transfer.on_host.copy_(stacked, /*non_blocking=*/true);
    transfer.done.record(current_stream(device));
    transfers_.push_back(std::move(transfer));
  } catch (const c10::Error&) {
    // This device lacks a kernel, or the memory for it. The tensors stay unread.
  }
}

bool Norms::have_arrived(bool wait) {
  for (; !transfers_.empty(); transfers_.pop_back()) {
    const Transfer& transfer = transfers_.back();
    if (!transfer.done.query()) {
      if (!wait) return false;
      transfer.done.synchronize();
    }
    const at::Tensor& host = transfer.on_host;
    for (size_t i = 0; i < transfer.positions.size(); ++i) {
      results_[transfer.positions[i]] = host.scalar_type() == at::kDouble
                                            ? host.const_data_ptr<double>()[i]
                                            : host.const_data_ptr<float>()[i];
    }
  }
  return true;
}

}  // namespace gradwalk
