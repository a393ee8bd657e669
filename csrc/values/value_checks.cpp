#include "value_checks.h"

#include <ATen/ops/stack.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <cstring>
#include <map>

namespace gradwalk {
namespace {

// What a result may be besides NonFinite.
constexpr uint8_t kWaiting = 16;  ///< to be read from its device
constexpr uint8_t kAllZeros = 32;
constexpr uint8_t kEmpty = 64;  ///< as a rank's share of a tensor may be
/// Each takes two blocks of device memory, so this many are packed into one tensor.
constexpr size_t kMaxWaiting = 2048;

/// A float is NaN or Inf if all the bits of its exponent are set, and adding one to those then
/// carries into the place of the sign. Returns how many elements from the first are surely finite.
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

/// It stops at the first that is not, which is mostly the first of all.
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
  return scan(data, values.dimensions, exponent);
}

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

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// Makes the current stream wait for another. The host does not.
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
    const at::Device tensor_device = least.device();
    std::unique_lock<std::mutex> lock(mutex_);
    set(key, kWaiting);
    waiting_.push_back({key, std::move(least), std::move(greatest), current_stream(tensor_device)});
    if (waiting_.size() < kMaxWaiting) return;
    lock.unlock();
    pack();
  } catch (const c10::Error&) {
    // This device lacks the kernel, or the memory for it. The tensor stays unchecked.
  }
}

std::optional<bool> ValueChecks::is_nonzero(uint32_t key) const {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (key >= results_.size() || results_[key] & (kUnchecked | kWaiting | kEmpty))
    return std::nullopt;
  return results_[key] != kAllZeros;
}

void ValueChecks::read_now() {
  const OwnOps guard;
  std::vector<int> elements;
  for (const at::Tensor& each : unread()) {
    const at::Tensor here = each.cpu();
    const uint8_t* data = here.const_data_ptr<uint8_t>();
    elements.insert(elements.end(), data, data + here.numel());
  }
  resolve(elements);
}

void ValueChecks::set(uint32_t key, NonFinite result) {
  if (key >= results_.size()) results_.resize(key + 1, kUnchecked);
  results_[key] = result;
  if (result && result < kUnchecked) found_ |= result;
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
    Packed packed{{}, {}, members[0]->stream};
    c10::OptionalStreamGuard on_their_stream;
    if (packed.stream != current_stream(packed.stream.device()))
      on_their_stream.reset_stream(packed.stream);
    std::vector<at::Tensor> leasts, greatests;
    for (const Extremes* each : members) {
      packed.keys.push_back(each->key);
      leasts.push_back(each->least);
      greatests.push_back(each->greatest);
    }
    const at::Tensor least = at::stack(leasts), greatest = at::stack(greatests);
    packed.results = least.isneginf()
                         .to(at::kByte)
                         .add(greatest.isposinf().to(at::kByte), kPlusInf)
                         .add(greatest.isnan().to(at::kByte), kNan)
                         .add(least.logical_or(greatest).logical_not().to(at::kByte), kAllZeros);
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
    being_read_.insert(being_read_.end(), packed.keys.begin(), packed.keys.end());
    wait_for(packed.stream);
    tensors.push_back(std::move(packed.results));
  }
  packed_.clear();
  return tensors;
}

void ValueChecks::resolve(const std::vector<int>& elements) {
  const std::lock_guard<std::mutex> lock(mutex_);
  TORCH_CHECK(elements.size() == being_read_.size(), "these are not the results that were unread");
  for (size_t i = 0; i < elements.size(); ++i) set(being_read_[i], elements[i]);
  being_read_.clear();
}

std::vector<NonFinite> ValueChecks::results() const {
  const std::lock_guard<std::mutex> lock(mutex_);
  std::vector<NonFinite> results = results_;
  for (NonFinite& each : results) each = each == kWaiting ? kUnchecked : each % kWaiting;
  return results;
}

}  // namespace gradwalk
