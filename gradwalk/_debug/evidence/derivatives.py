"""Compare a custom Function's backward with central differences of its forward, on copies.

torch's gradcheck would not serve. It raises at the first kink, and cannot tell a surrogate gradient
from a mistake.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradwalk._walk.engine import random_state_kept

#: The coarse and the fine step of the differences, relative to the argument's mean magnitude.
_STEPS = (1e-6, 1e-7)
#: The relative error that is allowed. It leaves room for a backward that saves 16-bit inputs.
_TOLERANCE = 0.02
#: Code that uses one of these names runs the engine, talks to other ranks, or fills a buffer.
_SIDE_EFFECT_NAMES = {"distributed", "dist", "main_grad", "backward"}
_IMMUTABLE_TYPES = (int, float, str, tuple, type(None), torch.dtype, torch.device)

NOT_ALONE = "it cannot be run on copies of its arguments alone, in float64"
_SURROGATE = "its forward or its backward is the identity, as in a straight-through estimator"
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
    """Return whether this is a floating-point tensor that requires grad, and so is checked."""
    return isinstance(argument, Tensor) and argument.requires_grad and argument.is_floating_point()


def compare(function: Any, arguments: Sequence[object]) -> dict[int, Result]:
    """Check the gradient of each argument that requires grad, and return results by position."""
    positions = [index for index, each in enumerate(arguments) if is_varied(each)]
    if not _can_run_alone(function, arguments):
        return dict.fromkeys(positions, Result(unverified=NOT_ALONE))
    # A checkpoint around the call must not count what these calls save.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        try:
            return {index: _Trial(function, arguments, index).result() for index in positions}
        except Exception:  # the Function may refuse float64, or fail in any other way
            return dict.fromkeys(positions, Result(unverified=NOT_ALONE))


def _can_run_alone(function: Any, arguments: Sequence[object]) -> bool:
    """Return whether extra calls of the Function can be expected to have no side effects.

    A call may change an object, a module or a list, and a tensor subclass may do anything.
    """
    codes = (inspect.unwrap(each).__code__ for each in (function.forward, function.backward))
    is_plain = all(
        type(a) in (Tensor, nn.Parameter) or isinstance(a, _IMMUTABLE_TYPES) for a in arguments
    )
    return is_plain and all(_SIDE_EFFECT_NAMES.isdisjoint(code.co_names) for code in codes)


class _Trial:
    """Checks the gradient of one argument, by calling the Function with that argument varied."""

    def __init__(self, function: Any, arguments: Sequence[object], index: int) -> None:
        self._function, self._arguments, self._index = function, arguments, index
        self._varied = _copied(arguments[index])
        self._generator = torch.Generator().manual_seed(0)

    def result(self) -> Result:
        """Compare the backward with the forward's slope, along the gradient and along noise."""
        varied = self._varied
        values = self._forward(varied).detach()
        incoming = self._noise(values)
        gradient = self._backward(incoming)
        if gradient is None:
            return Result()  # watching the real backward pass reports a missing gradient
        others = (each for each in self._arguments if isinstance(each, Tensor) and is_varied(each))
        # A Function that returns an argument may attach an auxiliary loss, with a fixed weight.
        if _are_equal(incoming, gradient) or any(_are_equal(values, each) for each in others):
            return Result(unverified=_SURROGATE)
        for_opposite = self._backward(-2 * incoming)
        if gradient.any() and for_opposite is not None and for_opposite.equal(gradient):
            return Result(ignores_incoming=True)
        errors = []
        for direction in (gradient / (gradient.abs().mean() + 1e-300), self._noise(varied)):
            coarse, fine = (self._slope(direction, step, incoming) for step in _STEPS)
            if not abs(coarse - fine) <= 1e-3 * abs(fine):
                return Result(unverified=_ROUGH)
            if fine:
                scale = max(abs(fine), float(gradient.norm() * direction.abs().mean()))
                errors.append(abs(float((gradient * direction).sum()) - fine) / scale)
        if errors:
            return Result(max(errors))
        # The forward is flat here, which agrees only with a gradient of zeros.
        return Result(unverified=_FLAT) if gradient.any() else Result()

    def _noise(self, like: Tensor) -> Tensor:
        """Return reproducible normal noise with the shape, dtype and device of `like`."""
        return torch.randn(like.shape, generator=self._generator, dtype=torch.float64).to(like)

    def _forward(self, value: Tensor) -> Tensor:
        """Call the Function with `value` as the argument, and join its differentiable results."""
        given = list(map(_copied, self._arguments))
        given[self._index] = value.clone()
        with random_state_kept({value.device}):
            results = tree_leaves(self._function.apply(*given))
        return torch.cat([each.flatten() for each in results if is_varied(each)])

    def _backward(self, incoming: Tensor) -> Tensor | None:
        """Return the gradient that the Function's backward computes from `incoming`.

        The backward gets a copy of `incoming` and a fresh forward pass, since it may overwrite
        either.
        """
        result = self._forward(self._varied)
        with random_state_kept({self._varied.device}):
            found = torch.autograd.grad(result, self._varied, incoming.clone(), allow_unused=True)
        gradient: Tensor | None = found[0]
        return gradient

    def _slope(self, direction: Tensor, step: float, incoming: Tensor) -> float:
        """Return the central difference of `forward @ incoming` along `direction`."""
        magnitude = float(self._varied.detach().abs().mean())
        if magnitude:
            step *= magnitude
        ahead, behind = (self._forward(self._varied + sign * step * direction) for sign in (1, -1))
        return float((ahead - behind).detach() @ incoming) / (2 * step)


def _are_equal(flat: Tensor, other: Tensor) -> bool:
    """Return whether `other`, once flattened, has the same values as `flat`."""
    return flat.numel() == other.numel() and flat.equal(other.detach().flatten().to(flat))


def _copied(argument: Any) -> Any:
    """Return a detached copy of a tensor, in float64 if it holds floats. Leave others alone."""
    if not isinstance(argument, Tensor):
        return argument
    dtype = torch.float64 if argument.is_floating_point() else argument.dtype
    return argument.detach().to(dtype, copy=True).requires_grad_(argument.requires_grad)
