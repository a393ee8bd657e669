"""Questions that the graph answers without a backward pass."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn, overload

from torch import Tensor, nn

from gradwalk._walk.arguments import ENDPOINT, Endpoint, flatten_outputs, parse_inputs
from gradwalk._walk.compiler import uncompiled
from gradwalk._walk.load import W
from gradwalk._walk.parameters import any_in_fsdp


class HiddenGraphWarning(UserWarning):
    """`.backward()` may deliver a gradient that the graph does not show."""


class Step(NamedTuple):
    """A node on a path, and which of its incoming gradients the path arrives as."""

    op: str
    input_nr: int


@dataclasses.dataclass(frozen=True)
class Stats:
    """The size of a graph. `depth` counts the edges of its longest path."""

    nodes: int
    edges: int
    depth: int
    ops: dict[str, int]


def _ambiguous(_: object) -> NoReturn:
    raise TypeError(
        "The truth value of several answers is ambiguous. Use .all() or .any(), "
        "as in `assert reachable(loss, model).all()`."
    )


class Answers(list[bool]):
    """A list of answers that cannot pass for one answer."""

    __bool__ = _ambiguous

    def all(self) -> bool:
        return all(self)

    def any(self) -> bool:
        return any(self)


class NamedAnswers(dict[Any, bool]):
    """A dict of answers that cannot pass for one answer."""

    __bool__ = _ambiguous

    def all(self) -> bool:
        return all(self.values())

    def any(self) -> bool:
        return any(self.values())


_HIDDEN_BY = {
    "checkpoint": "the graph holds a reentrant checkpoint, which has no edge to the parameters "
    "inside it. Pass use_reentrant=False, or ask gradwalk.explain() under gradwalk.trace().",
    "stale accumulator": "a leaf got a new dtype or device after the forward pass. Convert it "
    "before.",
}
_HIDDEN_BY_FSDP = "FSDP computes with other tensors than model.parameters(). Ask gradwalk.audit()."


@overload
def reachable(outputs: object, inputs: Endpoint) -> bool: ...
@overload
def reachable(
    outputs: object, inputs: nn.Module | Mapping[Any, object] | Iterable[tuple[str, Endpoint]]
) -> NamedAnswers: ...
@overload
def reachable(outputs: object, inputs: Iterable[Endpoint]) -> Answers: ...
@uncompiled
def reachable(outputs: object, inputs: object) -> bool | Answers | NamedAnswers:
    """Tell whether a gradient from `outputs` will arrive at `inputs`, with no backward pass.

    The answer is True where `torch.autograd.grad(outputs, input, allow_unused=True)` would return
    a tensor, be it zeros. One input gives a bool, a sequence a list, and a mapping, (name, tensor)
    pairs or a module a dict. The list and the dict have `.all()` and `.any()`.

    >>> layer, x = torch.nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    >>> gradwalk.reachable(layer(x.detach()), x)
    False
    >>> gradwalk.reachable(layer(x), layer)
    {'weight': True, 'bias': True}

    A custom Function or compiled region counts as passing a gradient to each of its arguments.
    Where `.backward()` may deliver more than the graph shows, a False comes with a
    `HiddenGraphWarning`.
    """
    roots = flatten_outputs(outputs)
    values, names = parse_inputs(inputs)
    answers, hidden_by = W.reach(roots, values, names)
    if hidden_by is not None:
        _warn_if_hidden(hidden_by, values, answers)
    if names is not None:
        return NamedAnswers(zip(names, answers, strict=True))
    return answers[0] if isinstance(inputs, ENDPOINT) else Answers(answers)


def _warn_if_hidden(hidden_by: str, inputs: list[Endpoint], answers: list[bool]) -> None:
    missed = (x for x, hit in zip(inputs, answers, strict=True) if not hit)
    is_in_fsdp = any_in_fsdp(missed)
    if is_in_fsdp or hidden_by:
        reason = _HIDDEN_BY_FSDP if is_in_fsdp else _HIDDEN_BY[hidden_by]
        message = f".backward() may deliver a gradient that the graph does not show: {reason}"
        warnings.warn(message, HiddenGraphWarning, stacklevel=4)


@uncompiled
def leaves(outputs: object) -> list[Tensor]:
    """List the leaf tensors that `outputs` reach, nearest first, each once.

    >>> w = torch.ones(2, requires_grad=True)
    >>> gradwalk.leaves(w * w + torch.ones(2))
    [tensor([1., 1.], requires_grad=True)]

    Leaves inside a reentrant checkpoint are not in the graph, and so not in the list.
    """
    return W.Graph(flatten_outputs(outputs)).leaves()


@uncompiled
def path(outputs: object, input: Endpoint) -> tuple[Step, ...] | None:
    """Find a shortest chain of nodes from `outputs` to `input`, or None if there is none.

    >>> x = torch.ones(2, requires_grad=True)
    >>> gradwalk.path(x.exp(), x)
    (Step(op='ExpBackward0', input_nr=0), Step(op='AccumulateGrad', input_nr=0))
    """
    roots = flatten_outputs(outputs)
    if not isinstance(input, ENDPOINT):
        raise TypeError(
            f"input is of type {type(input).__name__}. Pass one tensor or GradientEdge; "
            "reachable() takes several."
        )
    answers, hidden_by = W.reach(roots, [input], None)
    if hidden_by is not None:
        _warn_if_hidden(hidden_by, [input], answers)
    return tuple(map(Step._make, W.Graph(roots).path([input]))) if answers[0] else None


@uncompiled
def stats(outputs: object) -> Stats:
    """Measure the graph behind `outputs`. Accumulators count as nodes.

    >>> x = torch.ones(2, requires_grad=True)
    >>> gradwalk.stats(x * x)
    Stats(nodes=2, edges=2, depth=1, ops={'AccumulateGrad': 1, 'MulBackward0': 1})
    """
    graph = W.Graph(flatten_outputs(outputs))
    by_count = sorted(graph.ops().items(), key=lambda item: -item[1])
    return Stats(*graph.size(), dict(by_count))
