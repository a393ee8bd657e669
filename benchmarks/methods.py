"""The ways to tell which leaves an output reaches. Each is handed the same question."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gradwalk
from benchmarks.measure import native
from gradwalk._walk.benchmark import python_walk

#: One leaf, a list of leaves, or a module, which stands for its parameters by name.
Question = Tensor | list[Tensor] | nn.Module


class Reply(NamedTuple):
    answer: Any
    #: What the method has allocated. It is freed after the clock has stopped.
    leftovers: object = None


def _ddp(out: Tensor, leaves: list[Tensor]) -> Reply:
    search = native("baselines").DdpSearch(out, leaves)
    return Reply(search.answers, search)


def _flat_set(out: Tensor, leaves: list[Tensor]) -> Reply:
    search = native("baselines").FlatSearch(out, leaves)
    return Reply(search.answers, search)


def _python(out: Tensor, leaves: list[Tensor]) -> Reply:
    return Reply(python_walk([out], leaves))


def _engine(out: Tensor, leaves: list[Tensor]) -> Reply:
    gradients = torch.autograd.grad(out, leaves, allow_unused=True, retain_graph=True)
    return Reply([gradient is not None for gradient in gradients], gradients)


def _in_any_form(
    method: Callable[[Tensor, list[Tensor]], Reply], out: Tensor, question: Question
) -> Reply:
    if isinstance(question, list):
        return method(out, question)
    if isinstance(question, Tensor):
        reply = method(out, [question])
        return Reply(reply.answer[0], reply)
    named = dict(question.named_parameters(remove_duplicate=False))
    reply = method(out, list(named.values()))
    return Reply(dict(zip(named, reply.answer, strict=True)), reply)


METHODS: dict[str, Callable[[Tensor, Question], Reply]] = {
    "gradwalk": lambda out, question: Reply(gradwalk.reachable(out, question)),
    "flat set": functools.partial(_in_any_form, _flat_set),
    "DDP's method": functools.partial(_in_any_form, _ddp),
    "Python walk": functools.partial(_in_any_form, _python),
    "autograd.grad": functools.partial(_in_any_form, _engine),
}


def floors(out: Tensor) -> dict[tuple[str, str], Callable[[], object]]:
    """Ways to read a graph that is known beforehand, by what they show. The fastest counts."""
    floor = native("baselines").Floor(out)
    shown_by = {"rolling": "floor", "batched": "floor", "typed": "with types"}
    ways: dict[tuple[str, str], Callable[[], object]] = {
        (kind, f"{way} {distance}"): functools.partial(getattr(floor, way), distance)
        for way, kind in shown_by.items()
        for distance in (16, 64)
    }
    return ways | {("one path", "chase"): floor.chase}
