"""Make ops on meta tensors save what CUDA's kernels would, and cast as its autocast does.

On the meta device torch composes attention, dropout and RMS norm from plain ops, which keep far
more for backward than a GPU's fused kernels do. The kernels are those that this version of torch
chooses on a card of compute capability 9.0, as an H100 or an H200 is.

The casts are kernels under the dispatch key of a device that is not in use, so they also reach the
ops inside composite ones. The CPU's autocast state switches them on and off, since a checkpoint
restores that state when it runs its function again.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
_lock = threading.RLock()  # the kernels hold for the whole process
_assumed: dict[str, None] = {}

HAS_FUSED_RMS_NORM = hasattr(_aten, "_fused_rms_norm_backward")
_MASK_ALIGNMENT = 8


@contextlib.contextmanager
def assumed() -> Iterator[dict[str, None]]:
    """Make meta tensors use stand-ins for CUDA's fused kernels inside the block.

    Yield a dict whose keys name the kernels that were used. It grows until the block ends.
    """
    global _assumed
    with _lock, torch.library._scoped_library("aten", "IMPL") as library:
        _assumed = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of every kernel that is overridden
            library.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
            library.impl("dropout", _dropout, "AutogradMeta")
            if HAS_FUSED_RMS_NORM:
                library.impl("rms_norm", _rms_norm, "AutogradMeta")
        yield _assumed


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Run scaled_dot_product_attention so that it saves what the kernel on CUDA would."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), float("-inf"))
    kernel = _attention_kernel(query, key, value, attn_mask)
    _assumed[f"{kernel} attention"] = None
    if kernel == "math":
        return _aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if attn_mask is not None:
        if kernel == "memory-efficient":
            attn_mask = _aligned(attn_mask)
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    # The fused kernels all save their arguments, their result and one float32 for each query.
    if query.shape[1] != key.shape[1]:  # the efficient op's backward takes no grouped queries
        return _aten._scaled_dot_product_cudnn_attention(
            query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
        )[0]
    return _aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
    )[0]


def _aligned(mask: Tensor) -> Tensor:
    """Return the mask with aligned rows, as the memory-efficient kernel needs.

    A mask whose rows are not aligned is padded, and so copied, at every call.
    """
    *outer, inner = mask.stride()
    if inner == 1 and not any(stride % _MASK_ALIGNMENT for stride in outer):
        return mask
    length = mask.shape[-1]
    padding = _MASK_ALIGNMENT - length % _MASK_ALIGNMENT
    return torch.nn.functional.pad(mask, (0, padding))[..., :length]


def _attention_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str:
    """Return the name of the kernel that torch would choose on compute capability 9.0.

    Only those that sdpa_kernel() allows are considered.
    """
    backends, widths = torch.backends.cuda, (query.shape[-1], value.shape[-1])
    if any(each.dim() != 4 or each.stride(-1) != 1 for each in (query, key, value)):
        return "math"
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    if is_half and max(widths) <= 256 and not (mask is not None and mask.requires_grad):
        if backends.cudnn_sdp_enabled() and not any(width % 8 for width in widths):
            return "cuDNN"
        if backends.flash_sdp_enabled() and mask is None and widths[0] == widths[1]:
            return "flash"
    alignment = 8 if is_half else 4
    is_aligned = not any(width % alignment for width in widths)
    fits = is_aligned and query.shape[1] == key.shape[1] and query.dtype != torch.float64
    return "memory-efficient" if fits and backends.mem_efficient_sdp_enabled() else "math"


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """Run dropout as CUDA's fused kernel does, which saves a mask of bools."""
    if not train or p == 0:
        return input
    _assumed["fused dropout"] = None
    return torch.native_dropout(input, p, train)[0]


class _FusedRmsNorm(torch.autograd.Function):
    """A stand-in that saves what CUDA's fused RMS norm does, and computes only shapes."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, dimensions: int) -> Tensor:
        inverse_deviations = input.new_empty(input.shape[:-dimensions], dtype=torch.float32)
        ctx.save_for_backward(input, weight, inverse_deviations)
        return torch.empty_like(input)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, _ = ctx.saved_tensors
        return torch.empty_like(input), None if weight is None else torch.empty_like(weight), None


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: Any = None
) -> Any:
    """Run RMS norm through the fused stand-in, where CUDA would use its fused kernel."""
    if weight is not None and weight.dtype != input.dtype:  # The fused kernel needs one dtype.
        return _aten.rms_norm.default.decompose(input, normalized_shape, weight, eps)
    _assumed["fused RMS norm"] = None
    return _FusedRmsNorm.apply(input.contiguous(), weight, len(normalized_shape))  # type: ignore[no-untyped-call]


_KEY = torch._C.DispatchKey.AutocastXPU

_IN_LOW_PRECISION = """
    linear matmul mm mv bmm addmm addmv addr addbmm baddbmm einsum linalg_vecdot linalg_multi_dot
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
"""
_IN_FLOAT32 = """
    softmax log_softmax logsumexp softplus layer_norm native_layer_norm group_norm rms_norm
    sum prod cumsum cumprod norm linalg_vector_norm linalg_matrix_norm renorm
    exp expm1 log log2 log10 log1p pow reciprocal rsqrt acos asin tan sinh cosh erfinv
    cosine_similarity dist cdist pdist
    nll_loss nll_loss2d mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss
    binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss soft_margin_loss
    margin_ranking_loss multi_margin_loss multilabel_margin_loss triplet_margin_loss
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d
"""
_IN_THE_WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot"
)


class Autocast:
    """An imitation of CUDA's autocast for meta tensors."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._copies: dict[tuple[Tensor, bool], Tensor] | None = None

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Cast the ops of a forward pass inside the block.

        As under torch's autocast, the cast copy of a trained weight is kept until the block ends.
        """
        self._copies = {}
        try:
            with self.backward(), torch.autocast("cpu", self._dtype):
                yield
        finally:
            self._copies = None

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Install the casting kernels inside the block, without switching them on.

        In a backward pass, only the ops that a checkpoint runs again are then cast.
        """
        policies = {
            _IN_LOW_PRECISION: self._dtype,
            _IN_FLOAT32: torch.float32,
            _IN_THE_WIDEST: None,
        }
        with (
            torch.library._scoped_library("aten", "IMPL") as library,
            torch._C._IncludeDispatchKeyGuard(_KEY),
            torch._C._SetExcludeDispatchKeyGuard(_KEY, False),
        ):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns of every kernel that is overridden
                for names, dtype in policies.items():
                    for op in _overloads(names):
                        library.impl(op, self._kernel(op, dtype), _KEY.name)
            yield

    def _kernel(self, op: Any, dtype: torch.dtype | None) -> Callable[..., Any]:
        """Return a kernel that casts the op's arguments to `dtype`, or to the widest if None."""

        def kernel(*args: Any, **kwargs: Any) -> Any:
            with torch._C._SetExcludeDispatchKeyGuard(_KEY, True):
                has_dtype = any(isinstance(a, torch.dtype) for a in (*args, *kwargs.values()))
                if has_dtype or not torch.is_autocast_enabled("cpu"):
                    return op(*args, **kwargs)
                is_wide = any(_is_castable(a) and a.dtype == torch.float32 for a in args)
                target = dtype
                if target is None:
                    target = torch.float32 if is_wide else self._dtype
                return op(*(self._cast(each, target) for each in args), **kwargs)

        return kernel

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        """Cast a tensor or a list of tensors, reusing the copy of a trained weight."""
        if isinstance(value, list):
            return [self._cast(each, dtype) for each in value]
        if not _is_castable(value) or value.dtype == dtype:
            return value
        is_trained = value.is_leaf and value.requires_grad and value.dtype == torch.float32
        if self._copies is None or not is_trained:
            return value.to(dtype)
        key = value, torch.is_grad_enabled()
        if key not in self._copies:
            self._copies[key] = value.to(dtype)
        return self._copies[key]


def _is_castable(value: Any) -> bool:
    """Return whether autocast applies to the value: a floating meta tensor, but not float64."""
    is_meta = isinstance(value, Tensor) and value.is_meta
    return is_meta and value.is_floating_point() and value.dtype != torch.float64


@functools.cache
def _overloads(names: str) -> list[Any]:
    """Return the overloads of the named ops that this version of torch autocasts on CUDA.

    Some of the other overloads exist only in TorchScript.
    """
    packets = [getattr(torch.ops.aten, name) for name in names.split()]
    ops = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [
        op
        for op in ops
        if torch._C._dispatch_has_kernel(op.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "AutocastCUDA")
    ]
