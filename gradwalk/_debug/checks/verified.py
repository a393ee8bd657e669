"""On request, compare each custom backward and each recomputation with its forward pass.

gradcheck would not serve: it raises at the first kink, and knows no surrogate from a mistake.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import errors
from gradwalk._debug.checks.check import Check, Hooks, Loop, Pass
from gradwalk._debug.evidence.trace import Recording, Site
from gradwalk._debug.log.log import Alarm, Log, Sighting, Warned
from gradwalk._debug.torch_ import frames, patches
from gradwalk._walk.engine import random_state_kept


@dataclasses.dataclass(frozen=True)
class Unverified(Sighting):
    function: str


@dataclasses.dataclass(frozen=True)
class Recomputed(Alarm):
    pass


class Verified(Check):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._tried: set[type] = set()

    def begin(self, hooks: Hooks) -> None:
        if self.loop.log.extras.verify:
            hooks.listen(patches.before_functions, self._before_function)

    def _before_function(self, function: Any, arguments: tuple[Any, ...]) -> Iterator[Sighting]:
        if function in self._tried or not is_checkable(function, arguments):
            return
        self._tried.add(function)
        try:
            found = wrong_gradients(function, arguments)
        except CannotCompare:
            yield Unverified(function.__name__)
            return
        site = Site.of_caller()
        for argument, error in list(found.items())[:1]:
            yield Warned(errors.wrong_gradient(function.__name__, argument, error, site))

    def after_pass(self, running: Pass) -> Iterator[Sighting]:
        evidence = running.evidence
        if self.loop.log.extras.verify and evidence.recorder and not self.loop.log.seen(Recomputed):
            for first, second, in_value in Recording(
                evidence.recorder, evidence.outputs
            ).partings():
                # Other ops may give the same result, as when the first run has filled a cache.
                if in_value:
                    verdict = errors.recomputed(first, second, in_value).stripped()
                    yield Recomputed(dataclasses.replace(verdict, raises=False))

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        draft.failures += (each.verdict for each in log.seen(Recomputed))
        if names := ", ".join(each.function for each in log.seen(Unverified)):
            draft.scope += (
                f" The backward of {names} was not verified, since it cannot be run on copies of "
                "its arguments alone, in float64."
            )


_STEPS = (1e-6, 1e-7)
#: Leaves room for a backward that keeps its input in 16 bits.
_TOLERANCE = 0.02
#: The backward of such code acts: it runs the engine, talks to other ranks, or fills a buffer.
_ACTS = {"distributed", "dist", "main_grad", "backward"}
_VALUES = (int, float, str, tuple, type(None), torch.dtype, torch.device)


class CannotCompare(Exception):
    pass


def is_checkable(function: Any, arguments: Sequence[object]) -> bool:
    """Whether it is the program's own, and this call of it will be differentiated."""
    codes = [
        getattr(inspect.unwrap(f), "__code__", None) for f in (function.forward, function.backward)
    ]
    if None in codes or function.__module__.startswith("torch.") or not torch.is_grad_enabled():
        return False
    is_frameworks = any(part in codes[0].co_filename for part in frames.FRAMEWORKS)  # type: ignore[union-attr]
    return not is_frameworks and any(map(_is_varied, arguments))


def wrong_gradients(function: Any, arguments: Sequence[object]) -> dict[int, float]:
    """The relative error, by argument. A surrogate has none: see `_error`."""
    codes = (inspect.unwrap(f).__code__ for f in (function.forward, function.backward))
    is_plain = all(type(a) in (Tensor, nn.Parameter) for a in arguments if isinstance(a, Tensor))
    # An object, a module or a list may be changed by the call.
    others = (a for a in arguments if not isinstance(a, Tensor))
    is_plain &= all(isinstance(a, _VALUES) for a in others)
    if not is_plain or any(_ACTS & {*code.co_names} for code in codes):
        raise CannotCompare
    # A checkpoint around the call must not count what these calls save.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        try:
            positions = (index for index, each in enumerate(arguments) if _is_varied(each))
            errors = {index: _error(function, arguments, index) for index in positions}
        except Exception as error:
            raise CannotCompare from error
    return {index: error for index, error in errors.items() if error > _TOLERANCE}


def _is_varied(argument: object) -> bool:
    return isinstance(argument, Tensor) and argument.requires_grad and argument.is_floating_point()


def _error(function: Any, arguments: Sequence[object], index: int) -> float:
    """Along the gradient that backward gives, and along a random direction."""
    own = _copied(arguments[index])
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, dtype=torch.float64).to(like)

    def forward(value: Tensor) -> Tensor:
        given = [value.clone() if i == index else _copied(a) for i, a in enumerate(arguments)]
        with random_state_kept({own.device}):
            results = tree_leaves(function.apply(*given))
        return torch.cat([r.flatten() for r in results if _is_varied(r)])

    result = forward(own)
    weights = noise(result)
    with random_state_kept({own.device}):
        [gradient] = torch.autograd.grad(result, own, weights, allow_unused=True)
    # What hands its values or its gradient straight on is a surrogate by design.
    pairs = ((result, own), (weights, gradient))
    if gradient is None or any(a.numel() == b.numel() and a.equal(b.flatten()) for a, b in pairs):
        return 0.0
    errors, size = [], float(own.detach().abs().mean()) or 1.0
    for direction in (gradient / (gradient.abs().mean() + 1e-300), noise(own)):
        steps = (direction * size * step for step in _STEPS)
        coarse, fine = (
            float((forward(own + s) - forward(own - s)).detach() @ weights) / (2 * size * step)
            for s, step in zip(steps, _STEPS, strict=True)
        )
        if not abs(coarse - fine) <= 1e-3 * abs(fine):
            raise CannotCompare
        # A step function has no derivative to compare with.
        scale = max(abs(fine), float(gradient.norm() * direction.abs().mean()))
        errors.append(abs(float((gradient * direction).sum()) - fine) / scale if fine else 0.0)
    return max(errors)


def _copied(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    dtype = torch.float64 if argument.is_floating_point() else argument.dtype
    return argument.detach().to(dtype, copy=True).requires_grad_(argument.requires_grad)
