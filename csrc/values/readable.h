/// Gets at the numbers in a tensor without the program noticing.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/record_function.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <atomic>

#include "../torch_internals.h"

namespace gradwalk {

/// Hides ops from the Python dispatch modes that are on, such as a selective checkpoint's.
class WithoutModes {
  using Modes = c10::impl::TorchDispatchModeTLS;

 public:
  WithoutModes() {
    if (!Modes::any_modes_set()) return;
    modes_ = Modes::get_state();
    Modes::set_state({});
  }
  ~WithoutModes() {
    if (modes_) Modes::set_state(*modes_);
  }

 private:
  std::optional<Modes> modes_;
};

/// Keeps gradwalk's own ops out of the graph, of traces, of modes and of profiles.
struct OwnOps {
  WithoutModes without_modes;
  at::DisableRecordFunctionGuard unrecorded;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard without_autocast{c10::autocast_dispatch_keyset};
};

/// Set while a CUDA graph is captured, which would run our kernels at every replay.
inline std::atomic<bool> are_kernels_banned = false;

/// Returns whether gradwalk may run ops of its own now, without their being captured or
/// transformed.
inline bool may_run_ops() {
  return !are_kernels_banned && !internals::is_under_transform();
}

/// A tensor's elements as (size, stride) pairs, in as few and as long runs as its memory allows.
using Dimensions = c10::SmallVector<std::pair<int64_t, int64_t>, 6>;

/// Returns the tensor's dimensions, innermost first. Dimensions of size 1 and broadcast ones are
/// left out, but the list is never empty.
inline Dimensions dimensions_of(const c10::TensorImpl& tensor) {
  Dimensions all, merged;
  for (size_t i = 0; i < tensor.sizes_default().size(); ++i) {
    const int64_t size = tensor.sizes_default()[i], stride = tensor.strides_default()[i];
    if (size > 1 && stride > 0) all.push_back({size, stride});
  }
  std::sort(all.begin(), all.end(), [](auto a, auto b) { return a.second < b.second; });
  for (const auto& [size, stride] : all) {
    if (!merged.empty() && merged.back().first * merged.back().second == stride) {
      merged.back().first *= size;
    } else {
      merged.push_back({size, stride});
    }
  }
  if (merged.empty()) merged.push_back({1, 1});
  return merged;
}

/// Returns a view of the floats' bits as integers of the same size. It launches no kernel.
inline at::Tensor as_integers(const at::Tensor& floats) {
  const size_t size = floats.element_size();
  if (size == 2) return floats.view(at::kShort);
  if (size == 4) return floats.view(at::kInt);
  return floats.view(at::kLong);
}

/// A tensor that holds real floats in strided memory, and that is safe to read.
struct Readable {
  at::Tensor tensor;
  Dimensions dimensions;

  /// Returns a view in the order of the tensor's memory, since a kernel would copy a tensor that is
  /// not contiguous.
  at::Tensor in_memory_order() const {
    if (tensor.is_contiguous()) return tensor;
    c10::SmallVector<int64_t, 6> sizes, strides;
    for (auto next = dimensions.rbegin(); next != dimensions.rend(); ++next) {
      sizes.push_back(next->first);
      strides.push_back(next->second);
    }
    return tensor.as_strided(sizes, strides);
  }
};

/// Returns the numbers that this process holds of a dense, sparse or complex tensor, or of a
/// DTensor. Returns nothing if they cannot be read harmlessly. It may take the GIL, so the caller
/// must hold no lock.
inline std::optional<Readable> readable(const at::Tensor& given) {
  constexpr int kMostWrappers = 4;
  at::Tensor tensor = given;
  for (int i = 0; i < kMostWrappers && tensor.defined() && !internals::has_plain_floats(tensor);
       ++i)
    tensor = internals::stored_values(tensor);
  if (tensor.defined() && tensor.is_complex() && may_run_ops()) {
    const OwnOps guard;
    tensor = at::view_as_real(tensor.is_conj() ? tensor.conj() : tensor);
  }
  if (!internals::has_plain_floats(tensor)) return std::nullopt;
  Dimensions dimensions = dimensions_of(*tensor.unsafeGetTensorImpl());
  // FSDP takes the memory away from tensors that are still in use.
  int64_t last = tensor.unsafeGetTensorImpl()->storage_offset_default();
  for (const auto& [size, stride] : dimensions) last += (size - 1) * stride;
  const auto bytes = tensor.storage().sym_nbytes().maybe_as_int();
  if (tensor.numel() && !(bytes && (last + 1) * tensor.element_size() <= *bytes))
    return std::nullopt;
  return Readable{std::move(tensor), std::move(dimensions)};
}

}  // namespace gradwalk
