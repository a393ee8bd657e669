"""Make ops on meta tensors save what their CUDA kernels would.

On the meta device torch composes attention, dropout and RMS norm from plain ops, which keep far
more for backward than a GPU's fused kernels do. The kernels are those that this version of torch
chooses on a card of compute capability 9.0, as an H100 or an H200 is.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
_lock = threading.RLock()  # the kernels hold for the whole process
_assumed: dict[str, None] = {}

CARD = "a CUDA GPU of compute capability 9.0 or more, such as an H100"
HAS_FUSED_RMS_NORM = hasattr(_aten, "_fused_rms_norm_backward")
_MASK_ALIGNMENT = 8


@contextlib.contextmanager
def assumed(is_wanted: bool) -> Iterator[dict[str, None]]:
    """Gives the names of the kernels that have stood in, which grow until the block ends."""
    global _assumed
    if not is_wanted:
        yield {}
        return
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
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), float("-inf"))
    kernel = _attention_kernel(query, key, value, attn_mask)
    _assumed[f"{kernel} attention"] = None
    if kernel == "math":
        return _aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if attn_mask is not None:
        attn_mask = _aligned(attn_mask).expand(*query.shape[:3], key.shape[2])
    # The fused kernels all save their arguments, their result and one float32 for each query.
    if query.shape[1] != key.shape[1]:  # the efficient op's backward takes no grouped queries
        return _aten._scaled_dot_product_cudnn_attention(
            query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
        )[0]
    return _aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
    )[0]


def _aligned(mask: Tensor) -> Tensor:
    """A mask whose rows are not aligned is padded, and so copied, at every call."""
    *outer, inner = mask.stride()
    if inner == 1 and not any(stride % _MASK_ALIGNMENT for stride in outer):
        return mask
    length = mask.shape[-1]
    padding = _MASK_ALIGNMENT - length % _MASK_ALIGNMENT
    return torch.nn.functional.pad(mask, (0, padding))[..., :length]


def _attention_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str:
    """As torch chooses on such a card, within what sdpa_kernel() allows."""
    backends, widths = torch.backends.cuda, (query.shape[-1], value.shape[-1])
    if any(each.dim() != 4 or each.stride(-1) != 1 for each in (query, key, value)):
        return "math"
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    if is_half and max(widths) <= 256 and not (mask is not None and mask.requires_grad):
        if backends.cudnn_sdp_enabled() and not any(width % 8 for width in widths):
            return "cuDNN"
        if backends.flash_sdp_enabled() and mask is None and widths[0] == widths[1]:
            return "flash"
    is_aligned = not any(width % (8 if is_half else 4) for width in widths)
    fits = is_aligned and query.shape[1] == key.shape[1] and query.dtype != torch.float64
    return "memory-efficient" if fits and backends.mem_efficient_sdp_enabled() else "math"


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    if not train or p == 0:
        return input
    _assumed["fused dropout"] = None
    return torch.native_dropout(input, p, train)[0]


class _FusedRmsNorm(torch.autograd.Function):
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
    if weight is not None and weight.dtype != input.dtype:  # which the fused kernel does not take
        return _aten.rms_norm.default.decompose(input, normalized_shape, weight, eps)
    _assumed["fused RMS norm"] = None
    return _FusedRmsNorm.apply(input.contiguous(), weight, len(normalized_shape))  # type: ignore[no-untyped-call]
