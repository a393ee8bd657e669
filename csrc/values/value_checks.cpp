#include "value_checks.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/stack.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/bit_cast.h>

#include <cmath>
#include <cstring>
#include <map>

namespace gradwalk {
namespace {

// What a result may be besides NonFinite.
constexpr uint8_t kWaiting = 16;  ///< to be read from its device
constexpr uint8_t kAllZeros = 32;
constexpr uint8_t kEmpty = 64;  ///< as a rank's share of a tensor may be
/// A foreach op takes scratch memory for each tensor, in proportion to the largest.
constexpr int64_t kLargestTogether = 1 << 24;
/// A value beyond this magnitude sets `has_large`.
constexpr double kLarge = 1e9;
/// Each waiting result takes two blocks of device memory, so this many are packed into one tensor.
constexpr size_t kMaxWaiting = 2048;

/// Returns how many elements, counted from the first, are surely finite. A float is NaN or Inf if
/// all the bits of its exponent are set, and adding one to those then carries into the sign bit.
template <size_t kBytes, class Bits>
[[gnu::always_inline]] inline int64_t count_finite(const char* data, int64_t count, Bits exponent) {
  typedef Bits Lanes __attribute__((vector_size(kBytes)));
  constexpr int64_t kLanes = kBytes / sizeof(Bits), kBlock = 4 * kLanes;
  const Bits one = exponent & -exponent;
  Lanes carries = {};
  int64_t done = 0;
  for (; done + kBlock <= count; done += kBlock) {
#pragma GCC unroll 4
    for (int64_t at = 0; at < kBlock; at += kLanes) {
      Lanes lanes;
      std::memcpy(&lanes, data + (done + at) * sizeof(Bits), kBytes);
      carries |= (lanes & exponent) + one;
    }
  }
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    if (carries[lane] >> (8 * sizeof(Bits) - 1)) return 0;
  }
  return done;
}

#ifdef __x86_64__
template <class Bits>
[[gnu::target("avx2")]] int64_t count_finite_by_avx2(const char* data, int64_t count,
                                                     Bits exponent) {
  return count_finite<32>(data, count, exponent);
}
#endif

template <class Bits>
int64_t count_finite_quickly(const char* data, int64_t count, Bits exponent) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return count_finite_by_avx2(data, count, exponent);
#endif
  return count_finite<16>(data, count, exponent);
}

/// Returns the kinds of non-finite value among `count` evenly spaced elements. `exponent` is the
/// mask of the exponent bits of their type.
template <class Bits>
NonFinite scan_run(const char* data, int64_t count, int64_t stride, Bits exponent) {
  constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
  const int64_t first = stride == 1 ? count_finite_quickly(data, count, exponent) : 0;
  NonFinite found = 0;
  for (int64_t i = first; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, data + i * stride * sizeof(Bits), sizeof(Bits));
    const Bits size = bits & ~kSign;
    found |= (size > exponent) * kNan | (bits == exponent) * kPlusInf |
             (bits == (exponent | kSign)) * kMinusInf;
  }
  return found;
}

/// Returns the kinds of non-finite value among strided elements of any number of dimensions.
template <class Bits>
NonFinite scan(const char* data, c10::ArrayRef<std::pair<int64_t, int64_t>> dimensions,
               Bits exponent) {
  const auto [size, stride] = dimensions.back();
  if (dimensions.size() == 1) return scan_run(data, size, stride, exponent);
  NonFinite found = 0;
  for (int64_t i = 0; i < size; ++i)
    found |= scan(data + i * stride * sizeof(Bits), dimensions.slice(0, dimensions.size() - 1),
                  exponent);
  return found;
}

/// Returns whether torch's threads are likely to have written the tensor. They must not be started
/// for a tensor that the program made without them, since a child that it forks later would hang in
/// OpenMP.
bool was_made_by_threads(const at::Tensor& tensor) {
  if (tensor.numel() < at::internal::GRAIN_SIZE) return false;
  const c10::TensorImpl* root = internals::view_root(tensor.unsafeGetTensorImpl());
  return internals::running_backward() != -1 || internals::stored_grad_fn(root);
}

/// Scans the tensor on torch's threads. It is split as torch's kernels split it, so that each
/// thread reads what is in its own cache.
template <class Bits>
NonFinite scan_by_threads(const at::Tensor& tensor, Bits exponent) {
  std::atomic<NonFinite> found = 0;
  at::TensorIteratorConfig().add_const_input(tensor).build().for_each(
      [&](char** data, const int64_t* strides, int64_t count) {
        found |= scan_run(data[0], count, strides[0] / sizeof(Bits), exponent);
      });
  return found;
}

/// Returns whether every element is zero. It stops at the first that is not, which is usually the
/// very first.
template <class Bits>
bool is_all_zeros(const char* data, c10::ArrayRef<std::pair<int64_t, int64_t>> dimensions) {
  if (dimensions.empty()) {
    Bits bits;
    std::memcpy(&bits, data, sizeof(Bits));
    return static_cast<Bits>(bits << 1) == 0;
  }
  const auto [size, stride] = dimensions.back();
  const auto inner = dimensions.slice(0, dimensions.size() - 1);
  for (int64_t i = 0; i < size; ++i) {
    if (!is_all_zeros<Bits>(data + i * stride * sizeof(Bits), inner)) return false;
  }
  return true;
}

template <class Bits>
uint8_t read_on_cpu(const Readable& values, Bits exponent) {
  const auto* data = static_cast<const char*>(values.tensor.const_data_ptr());
  if (is_all_zeros<Bits>(data, values.dimensions)) return kAllZeros;
  if (values.tensor.is_non_overlapping_and_dense() && was_made_by_threads(values.tensor))
    return scan_by_threads(values.tensor, exponent);
  return scan(data, values.dimensions, exponent);
}

/// Returns kAllZeros, or else the kinds of non-finite value in a CPU tensor.
uint8_t read_on_cpu(const Readable& values) {
  switch (values.tensor.scalar_type()) {
    case at::kHalf:
      return read_on_cpu<uint16_t>(values, 0x7C00);
    case at::kBFloat16:
      return read_on_cpu<uint16_t>(values, 0x7F80);
    case at::kFloat:
      return read_on_cpu<uint32_t>(values, 0x7F800000);
    default:
      return read_on_cpu<uint64_t>(values, 0x7FF0000000000000);
  }
}

/// Returns the float of this type that has these bits.
double from_bits(int64_t bits, at::ScalarType type) {
  if (type == at::kHalf) return c10::Half(bits, c10::Half::from_bits());
  if (type == at::kBFloat16) return c10::BFloat16(bits, c10::BFloat16::from_bits());
  return type == at::kFloat ? c10::bit_cast<float>(static_cast<int32_t>(bits))
                            : c10::bit_cast<double>(bits);
}

/// Returns what a tensor holds, given its least and its greatest element.
uint8_t result_of(double least, double greatest) {
  if (least == 0 && greatest == 0) return kAllZeros;
  return (least == -INFINITY) * kMinusInf | (greatest == INFINITY) * kPlusInf |
         std::isnan(greatest) * kNan;
}

/// Makes the current stream wait for another one, without blocking the host.
void wait_for(c10::Stream stream) {
  const c10::Stream current = current_stream(stream.device());
  if (stream == current) return;
  c10::Event event(stream.device_type());
  event.record(stream);
  event.block(current);
}

}  // namespace

void ValueChecks::check(uint32_t key, const at::Tensor& tensor) {
  try {
    const std::optional<Readable> values = readable(tensor);
    if (!values) return;
    if (values->tensor.numel() == 0 || values->tensor.is_cpu()) {
      const uint8_t result = values->tensor.numel() ? read_on_cpu(*values) : kEmpty;
      const std::lock_guard<std::mutex> lock(mutex_);
      return set(key, result);
    }
    if (!may_run_ops()) return;
    const OwnOps guard;
    auto [least, greatest] = values->in_memory_order().aminmax();
    const c10::Stream stream = current_stream(least.device());
    await({key, std::move(least), std::move(greatest), stream});
  } catch (const c10::Error&) {
    // This device lacks the kernel, or the memory for it. The tensor stays unchecked.
  }
}

void ValueChecks::check_together(c10::ArrayRef<KeyedTensor> tensors) {
  struct ForeachGroup {
    std::vector<uint32_t> keys;
    std::vector<at::Tensor> tensors;
  };
  std::map<std::tuple<at::DeviceType, at::DeviceIndex, at::ScalarType>, ForeachGroup> alike;
  for (const auto& [key, tensor] : tensors) {
    if (key == KeyedTensor::kNoKey || was_checked(key)) continue;
    const std::optional<Readable> values = readable(tensor);
    if (!values) continue;
    const at::Tensor& own = values->tensor;
    const bool fits = own.numel() > 0 && own.numel() <= kLargestTogether;
    if (own.is_cpu() || !fits || !own.is_non_overlapping_and_dense()) {
      check(key, own);
      continue;
    }
    ForeachGroup& group = alike[{own.device().type(), own.device().index(), own.scalar_type()}];
    group.keys.push_back(key);
    group.tensors.push_back(own);
  }
  if (!may_run_ops()) return;
  const OwnOps guard;
  for (const auto& [kind, group] : alike) {
    try {
      const c10::Stream stream = current_stream(group.tensors[0].device());
      const std::vector<at::Tensor> largest = at::_foreach_norm(group.tensors, INFINITY);
      for (size_t i = 0; i < largest.size(); ++i)
        await({group.keys[i], largest[i], largest[i], stream});
    } catch (const c10::Error&) {
      for (size_t i = 0; i < group.keys.size(); ++i) check(group.keys[i], group.tensors[i]);
    }
  }
}

void ValueChecks::await(Extremes extremes) {
  std::unique_lock<std::mutex> lock(mutex_);
  has_seen_device_ = true;
  set(extremes.key, kWaiting);
  waiting_.push_back(std::move(extremes));
  if (waiting_.size() < kMaxWaiting) return;
  lock.unlock();
  pack();
}

bool ValueChecks::spare(uint32_t key) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (key >= spared_.size()) spared_.resize(key + 1);
  if (spared_[key] || (key < results_.size() && results_[key] != kUnchecked)) return false;
  return spared_[key] = true;
}

std::vector<bool> ValueChecks::spared() const {
  const std::lock_guard<std::mutex> lock(mutex_);
  return spared_;
}

std::optional<bool> ValueChecks::is_nonzero(uint32_t key) const {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (key >= results_.size() || results_[key] & (kUnchecked | kWaiting | kEmpty))
    return std::nullopt;
  return results_[key] != kAllZeros;
}

void ValueChecks::read_now() {
  const OwnOps guard;
  std::vector<int64_t> elements;
  for (const at::Tensor& each : unread()) {
    const at::Tensor here = each.cpu().to(at::kLong);
    const int64_t* data = here.const_data_ptr<int64_t>();
    elements.insert(elements.end(), data, data + here.numel());
  }
  resolve(elements);
}

void ValueChecks::set(uint32_t key, NonFinite result) {
  if (key >= results_.size()) results_.resize(key + 1, kUnchecked);
  results_[key] = result;
  if (result >= kUnchecked) return;
  const bool is_spared = key < spared_.size() && spared_[key];
  found_ |= is_spared ? result & kNan : result;
}

bool ValueChecks::was_checked(uint32_t key) const {
  const std::lock_guard<std::mutex> lock(mutex_);
  return key < results_.size() && results_[key] != kUnchecked;
}

void ValueChecks::pack() {
  std::vector<Extremes> waiting;
  {
    const std::lock_guard<std::mutex> lock(mutex_);
    waiting.swap(waiting_);
  }
  std::map<std::pair<uint64_t, at::ScalarType>, std::vector<const Extremes*>> alike;
  for (const Extremes& each : waiting) {
    alike[{each.stream.hash(), each.least.scalar_type()}].push_back(&each);
  }
  const OwnOps guard;
  for (const auto& [kind, members] : alike) {
    Packed packed{{}, kind.second, {}, members[0]->stream};
    c10::OptionalStreamGuard on_their_stream;
    if (packed.stream != current_stream(packed.stream.device()))
      on_their_stream.reset_stream(packed.stream);
    std::vector<at::Tensor> extremes;
    for (const Extremes* each : members) {
      packed.keys.push_back(each->key);
      extremes.insert(extremes.end(), {each->least, each->greatest});
    }
    packed.bits = as_integers(at::stack(extremes));
    const std::lock_guard<std::mutex> lock(mutex_);
    packed_.push_back(std::move(packed));
  }
}

std::vector<at::Tensor> ValueChecks::unread() {
  pack();
  const std::lock_guard<std::mutex> lock(mutex_);
  std::vector<at::Tensor> tensors;
  being_read_.clear();
  for (Packed& packed : packed_) {
    for (const uint32_t key : packed.keys) being_read_.emplace_back(key, packed.type);
    wait_for(packed.stream);
    tensors.push_back(std::move(packed.bits));
  }
  packed_.clear();
  return tensors;
}

void ValueChecks::resolve(const std::vector<int64_t>& elements) {
  const std::lock_guard<std::mutex> lock(mutex_);
  TORCH_CHECK(elements.size() == 2 * being_read_.size(), "these are not the unread results");
  for (size_t i = 0; i < being_read_.size(); ++i) {
    const auto [key, type] = being_read_[i];
    const double least = from_bits(elements[2 * i], type);
    const double greatest = from_bits(elements[2 * i + 1], type);
    set(key, result_of(least, greatest));
    if (std::max(-least, greatest) > kLarge) has_large_ = true;
  }
  being_read_.clear();
}

std::vector<NonFinite> ValueChecks::results() const {
  const std::lock_guard<std::mutex> lock(mutex_);
  std::vector<NonFinite> results = results_;
  for (NonFinite& each : results) each = each == kWaiting ? kUnchecked : each % kWaiting;
  return results;
}

}  // namespace gradwalk
