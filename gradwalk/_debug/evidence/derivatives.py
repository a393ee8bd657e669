"""Compare a custom Function's backward with central differences of its forward, on copies.

gradcheck would not serve: it raises at the first kink, and knows no surrogate from a mistake.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradwalk._walk.engine import random_state_kept

_STEPS = (1e-6, 1e-7)
#: Leaves room for a backward that keeps its input in 16 bits.
_TOLERANCE = 0.02
#: The backward of such code acts: it runs the engine, talks to other ranks, or fills a buffer.
_ACTS = {"distributed", "dist", "main_grad", "backward"}
_VALUES = (int, float, str, tuple, type(None), torch.dtype, torch.device)

NOT_ALONE = "it cannot be run on copies of its arguments alone, in float64"
_SURROGATE = "it hands its values or its gradient straight on, as a surrogate does"
_FLAT = "its result does not change with a small change to an argument"
_ROUGH = "its forward is not smooth at these arguments"


class Result(NamedTuple):
    """What the comparison has shown of the gradient for one argument."""

    error: float = 0.0  # relative
    ignores_incoming: bool = False
    unverified: str = ""  # why it could not be compared

    @property
    def is_wrong(self) -> bool:
        return self.error > _TOLERANCE


def is_varied(argument: object) -> bool:
    return isinstance(argument, Tensor) and argument.requires_grad and argument.is_floating_point()


def compare(function: Any, arguments: Sequence[object]) -> dict[int, Result]:
    """Return a result for the position of each argument that requires grad."""
    positions = [index for index, each in enumerate(arguments) if is_varied(each)]
    if not _can_run_alone(function, arguments):
        return dict.fromkeys(positions, Result(unverified=NOT_ALONE))
    # A checkpoint around the call must not count what these calls save.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        try:
            return {index: _Trial(function, arguments, index).result() for index in positions}
        except Exception:  # it may refuse float64, or anything else
            return dict.fromkeys(positions, Result(unverified=NOT_ALONE))


def _can_run_alone(function: Any, arguments: Sequence[object]) -> bool:
    """An object, a module or a list may be changed by the call, and a subclass may do anything."""
    codes = (inspect.unwrap(each).__code__ for each in (function.forward, function.backward))
    is_plain = all(type(a) in (Tensor, nn.Parameter) or isinstance(a, _VALUES) for a in arguments)
    return is_plain and all(_ACTS.isdisjoint(code.co_names) for code in codes)


class _Trial:
    """Calls of a Function in which one argument is varied."""

    def __init__(self, function: Any, arguments: Sequence[object], index: int) -> None:
        self._function, self._arguments, self._index = function, arguments, index
        self._own = _copied(arguments[index])
        self._generator = torch.Generator().manual_seed(0)

    def result(self) -> Result:
        own, values = self._own, self._forward(self._own).detach()
        incoming = self._noise(values)
        gradient = self._backward(incoming)
        if gradient is None:
            return Result()  # the watch of the pass itself tells of that
        others = (each for each in self._arguments if isinstance(each, Tensor) and is_varied(each))
        # One that hands an argument on may attach an auxiliary loss to it, with a fixed weight.
        if _are_equal(incoming, gradient) or any(_are_equal(values, each) for each in others):
            return Result(unverified=_SURROGATE)
        for_opposite = self._backward(-2 * incoming)
        if gradient.any() and for_opposite is not None and for_opposite.equal(gradient):
            return Result(ignores_incoming=True)
        errors = []
        for direction in (gradient / (gradient.abs().mean() + 1e-300), self._noise(own)):
            coarse, fine = (self._slope(direction, step, incoming) for step in _STEPS)
            if not abs(coarse - fine) <= 1e-3 * abs(fine):
                return Result(unverified=_ROUGH)
            if fine:
                scale = max(abs(fine), float(gradient.norm() * direction.abs().mean()))
                errors.append(abs(float((gradient * direction).sum()) - fine) / scale)
        return Result(max(errors)) if errors else Result(unverified=_FLAT * bool(gradient.any()))

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, dtype=torch.float64).to(like)

    def _forward(self, value: Tensor) -> Tensor:
        given = list(map(_copied, self._arguments))
        given[self._index] = value.clone()
        with random_state_kept({value.device}):
            results = tree_leaves(self._function.apply(*given))
        return torch.cat([each.flatten() for each in results if is_varied(each)])

    def _backward(self, incoming: Tensor) -> Tensor | None:
        """It is given a copy, and a forward pass of its own, since it may write over either."""
        result = self._forward(self._own)
        with random_state_kept({self._own.device}):
            found = torch.autograd.grad(result, self._own, incoming.clone(), allow_unused=True)
        gradient: Tensor | None = found[0]
        return gradient

    def _slope(self, direction: Tensor, step: float, incoming: Tensor) -> float:
        step *= float(self._own.detach().abs().mean()) or 1.0
        ahead, behind = (self._forward(self._own + sign * step * direction) for sign in (1, -1))
        return float((ahead - behind).detach() @ incoming) / (2 * step)


def _are_equal(flat: Tensor, other: Tensor) -> bool:
    return flat.numel() == other.numel() and flat.equal(other.detach().flatten().to(flat))


def _copied(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    dtype = torch.float64 if argument.is_floating_point() else argument.dtype
    return argument.detach().to(dtype, copy=True).requires_grad_(argument.requires_grad)
