"""CUDA's autocast, for meta tensors, which torch's own leaves alone.

The casts are kernels under the dispatch key of a device that is not in use, so they also reach the
ops inside composite ones. The CPU's autocast state switches them on and off, since a checkpoint
restores that state when it runs its function again.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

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
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._copies: dict[tuple[Tensor, bool], Tensor] | None = None

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """As under torch's, the copy of a trained weight is kept until the block ends."""
        self._copies = {}
        try:
            with self.backward(), torch.autocast("cpu", self._dtype):
                yield
        finally:
            self._copies = None

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Only what a checkpoint runs again is cast."""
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
        def kernel(*args: Any, **kwargs: Any) -> Any:
            with torch._C._SetExcludeDispatchKeyGuard(_KEY, True):
                has_dtype = any(isinstance(a, torch.dtype) for a in (*args, *kwargs.values()))
                if has_dtype or not torch.is_autocast_enabled("cpu"):
                    return op(*args, **kwargs)
                is_wide = any(_is_cast(a) and a.dtype == torch.float32 for a in args)
                target = dtype or (torch.float32 if is_wide else self._dtype)
                return op(*(self._cast(each, target) for each in args), **kwargs)

        return kernel

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, list):
            return [self._cast(each, dtype) for each in value]
        if not _is_cast(value) or value.dtype == dtype:
            return value
        is_trained = value.is_leaf and value.requires_grad and value.dtype == torch.float32
        if self._copies is None or not is_trained:
            return value.to(dtype)
        key = value, torch.is_grad_enabled()
        if key not in self._copies:
            self._copies[key] = value.to(dtype)
        return self._copies[key]


def _is_cast(value: Any) -> bool:
    is_meta = isinstance(value, Tensor) and value.is_meta
    return is_meta and value.is_floating_point() and value.dtype != torch.float64


@functools.cache
def _overloads(names: str) -> list[Any]:
    """Those that this torch casts on CUDA. Some of the others only TorchScript has."""
    packets = [getattr(torch.ops.aten, name) for name in names.split()]
    ops = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [
        op
        for op in ops
        if torch._C._dispatch_has_kernel(op.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "AutocastCUDA")
    ]
