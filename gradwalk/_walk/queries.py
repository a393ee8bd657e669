"""Questions that the graph answers without a backward pass."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, overload

from torch import Tensor, nn

from gradwalk._walk.arguments import (
    ENDPOINT,
    Endpoint,
    flatten_outputs,
    parse_inputs,
    split_outputs,
)
from gradwalk._walk.compiler import uncompiled
from gradwalk._walk.load import W
from gradwalk._walk.parameters import any_in_fsdp, named_parameters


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
    """Raise, as the `__bool__` of a container of answers."""
    raise TypeError(
        "The truth value of several answers is ambiguous. Use .all() or .any(), "
        "as in `assert reachable(loss, model).all()`."
    )


def _flattened(answers: Iterable[Any]) -> Iterator[bool]:
    """Yield every single answer. Under `each=True`, an answer may itself be a list or a dict."""
    for answer in answers:
        if isinstance(answer, bool):
            yield answer
        elif isinstance(answer, dict):
            yield from answer.values()
        else:
            yield from answer


class Answers(list[Any]):
    """A list of answers. It refuses `bool()`, so that it cannot be mistaken for one answer."""

    __bool__ = _ambiguous

    def all(self) -> bool:
        """Return whether every answer is True."""
        return all(_flattened(self))

    def any(self) -> bool:
        """Return whether at least one answer is True."""
        return any(_flattened(self))


class NamedAnswers(dict[Any, Any]):
    """A dict of answers. It refuses `bool()`, so that it cannot be mistaken for one answer."""

    __bool__ = _ambiguous

    def all(self) -> bool:
        """Return whether every answer is True."""
        return all(_flattened(self.values()))

    def any(self) -> bool:
        """Return whether at least one answer is True."""
        return any(_flattened(self.values()))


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
@overload
def reachable(outputs: object, inputs: object, *, each: bool) -> Any: ...
@uncompiled
def reachable(outputs: object, inputs: object, *, each: bool = False) -> Any:
    """Tell whether a gradient from `outputs` will arrive at `inputs`, with no backward pass.

    The answer is True where `torch.autograd.grad(outputs, input, allow_unused=True)` would return
    a tensor, even one of zeros. One input gives a bool, and a sequence gives a list. A mapping,
    (name, tensor) pairs or a module give a dict. The list and the dict have `.all()` and `.any()`.

    >>> layer, x = torch.nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    >>> gradwalk.reachable(layer(x.detach()), x)
    False
    >>> gradwalk.reachable(layer(x), layer)
    {'weight': True, 'bias': True}

    `each=True` gives such an answer for each output, from one walk: a list of them for a sequence
    of outputs, and a dict for a mapping.

    >>> gradwalk.reachable({"task": layer(x), "decay": layer.weight.norm()}, layer.bias, each=True)
    {'task': True, 'decay': False}

    A custom Function or compiled region counts as passing a gradient to each of its arguments.
    Where `.backward()` may deliver more than the graph shows, a False comes with a
    `HiddenGraphWarning`.
    """
    if each is not False:
        return _for_each_output(outputs, inputs, each)
    roots = flatten_outputs(outputs)
    values, names = parse_inputs(inputs)
    answers, hidden_by = W.reach(roots, values, names)
    if hidden_by is not None:
        _warn_if_hidden(hidden_by, values, answers)
    if names is not None:
        return NamedAnswers(zip(names, answers, strict=True))
    return answers[0] if isinstance(inputs, ENDPOINT) else Answers(answers)


def _for_each_output(outputs: object, inputs: object, each: object) -> Answers | NamedAnswers:
    """Answer `reachable(..., each=True)` for all the outputs, with one walk."""
    if each is not True:
        raise TypeError(f"each is of type {type(each).__name__}. Pass True or False.")
    members, output_names = split_outputs(outputs)
    values, names = parse_inputs(inputs)
    roots = [root for own in members for root in own]
    output_of_root = [number for number, own in enumerate(members) for _ in own]
    changes, hidden_by = W.reach_each(roots, output_of_root, len(members), values, names)

    # Each answer is a copy of the one before, with the few inputs changed that differ.
    keys: Sequence[Any] = range(len(values)) if names is None else names
    current: Any = [False] * len(values) if names is None else dict.fromkeys(names, False)
    answers: list[Any] = []
    for changed in changes:
        for position in changed:
            current[keys[position]] ^= True
        if names is not None:
            answers.append(NamedAnswers(current))
        else:
            answers.append(current[0] if isinstance(inputs, ENDPOINT) else Answers(current))
    if hidden_by is not None:
        reason, is_always_reached = hidden_by
        _warn_if_hidden(reason, values, is_always_reached, stacklevel=5)
    if output_names is None:
        return Answers(answers)
    return NamedAnswers(zip(output_names, answers, strict=True))


def _warn_if_hidden(
    hidden_by: str, inputs: list[Endpoint], answers: list[bool], stacklevel: int = 4
) -> None:
    """Warn if an input that was not reached may get a gradient from `.backward()` all the same.

    `hidden_by` is a key of `_HIDDEN_BY`, or is empty if only FSDP could be the reason.
    """
    missed = (x for x, hit in zip(inputs, answers, strict=True) if not hit)
    is_in_fsdp = any_in_fsdp(missed)
    if is_in_fsdp or hidden_by:
        reason = _HIDDEN_BY_FSDP if is_in_fsdp else _HIDDEN_BY[hidden_by]
        message = f".backward() may deliver a gradient that the graph does not show: {reason}"
        warnings.warn(message, HiddenGraphWarning, stacklevel=stacklevel)


class Leaves(list[Tensor]):
    """A list of tensors that prints their shapes, and not their values."""

    def __repr__(self) -> str:
        shown = [_summary(leaf) for leaf in self[:_SHOWN]]
        return f"[{_in_brief(shown, len(self))}]"


class NamedLeaves(dict[str, Tensor]):
    """A dict of tensors that prints their shapes, and not their values."""

    def __repr__(self) -> str:
        first = itertools.islice(self.items(), _SHOWN)
        shown = [f"{name!r}: {_summary(leaf)}" for name, leaf in first]
        return "{" + _in_brief(shown, len(self)) + "}"


#: How many leaves are printed.
_SHOWN = 8


def _summary(leaf: Tensor) -> str:
    """Describe a tensor by its dtype and shape, as in `<float32 [2]>`."""
    shape = "nested" if leaf.is_nested else list(leaf.shape)
    return f"<{str(leaf.dtype).removeprefix('torch.')} {shape}>"


def _in_brief(first: list[str], count: int) -> str:
    """Join the first few of `count` items, and say how many more there are."""
    more = [f"and {count - len(first):,} more"] if count > len(first) else []
    return ", ".join(first + more)


@overload
def leaves(outputs: object, model: None = None) -> Leaves: ...
@overload
def leaves(outputs: object, model: nn.Module) -> NamedLeaves: ...
@uncompiled
def leaves(outputs: object, model: nn.Module | None = None) -> Leaves | NamedLeaves:
    """List the leaf tensors that `outputs` reach, nearest first, each once.

    With `model` the result is a dict, in which its parameters have their names.

    >>> layer, x = torch.nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    >>> gradwalk.leaves(x * x + torch.ones(2))
    [<float32 [2]>]
    >>> sorted(gradwalk.leaves(layer(x), layer))
    ['<leaf 0>', 'bias', 'weight']

    Leaves inside a reentrant checkpoint are not in the graph, and so not in the result.
    """
    roots = flatten_outputs(outputs)
    if model is None:
        return Leaves(W.Graph(roots).leaves())
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is of type {type(model).__name__}. Pass an nn.Module, or leave it out."
        )
    names, parameters = named_parameters(model)
    # In reverse, so that a tied parameter has its first name.
    known = dict(zip(map(id, reversed(parameters)), reversed(names), strict=True))
    made_up = (f"<leaf {number}>" for number in itertools.count())
    return NamedLeaves(
        (known.get(id(leaf)) or next(made_up), leaf) for leaf in W.Graph(roots).leaves()
    )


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
    if not answers[0]:
        return None
    return tuple(map(Step._make, W.Graph(roots).path([input])))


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
