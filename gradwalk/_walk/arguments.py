"""Turn the many forms of `outputs` and `inputs` into flat lists."""

import dataclasses
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, ValuesView
from typing import Any, NamedTuple, TypeAlias, cast

from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from gradwalk._walk.load import W
from gradwalk._walk.parameters import named_parameters

Endpoint: TypeAlias = Tensor | GradientEdge
ENDPOINT = (Tensor, GradientEdge)

_INPUT_FORMS = "a tensor, a GradientEdge, a list or mapping of them, or an nn.Module"


class Inputs(NamedTuple):
    """The tensors and edges of an `inputs` argument, with their names if it gave any."""

    values: list[Endpoint]
    names: list[Any] | None = None


def flatten_outputs(outputs: object, argument: str = "outputs") -> list[Endpoint]:
    """Return the tensors and edges inside any nesting of containers, in order.

    Raise if there is none. `argument` is what the error calls `outputs`.
    """
    if isinstance(outputs, ENDPOINT):
        return [outputs]
    found = find_endpoints(list(outputs) if isinstance(outputs, Iterator) else outputs, argument)
    if found:
        return found
    if isinstance(outputs, nn.Module):
        remedy = "Pass what the model returned first, and the model after it."
    elif isinstance(outputs, float):
        remedy = "Pass the loss itself, not loss.item()."
    else:
        remedy = "Pass a tensor, or a list, tuple, mapping or dataclass that holds one."
    error = TypeError if _children(outputs) is None else ValueError
    raise error(f"{argument} ({type(outputs).__name__}) holds no tensor. {remedy}")


def split_outputs(outputs: object) -> tuple[list[list[Endpoint]], list[Any] | None]:
    """Return the tensors and edges in each member of a sequence or mapping, and any keys."""
    is_refused = isinstance(outputs, (*ENDPOINT, str, set, frozenset, nn.Module))
    if is_refused or not isinstance(outputs, Iterable):
        raise TypeError(
            f"outputs is of type {type(outputs).__name__}, and each=True needs several. Pass a "
            "list or a mapping of them; for the rows of one tensor, pass tensor.unbind()."
        )
    pairs = list(outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs))
    if isinstance(outputs, Mapping):
        # A model's output may also hold a cache. A number stays, since it may be a lost loss.
        pairs = [(key, own) for key, own in pairs if isinstance(own, float) or find_endpoints(own)]
    if not pairs:
        raise ValueError("outputs is empty. Pass a list or a mapping that holds a tensor.")
    members = [
        [member] if isinstance(member, ENDPOINT) else flatten_outputs(member, f"outputs[{key!r}]")
        for key, member in pairs
    ]
    keys = [key for key, _ in pairs] if isinstance(outputs, Mapping) else None
    return members, keys


def find_endpoints(outputs: object, argument: str = "outputs") -> list[Endpoint]:
    """Return the tensors and edges inside any nesting of containers, which may be none.

    A container that appears twice is read once, and one that contains itself raises ValueError.
    """
    if type(outputs) is tuple and all(isinstance(each, ENDPOINT) for each in outputs):
        return list(outputs)  # as the engine is given them, at every pass
    found: list[Endpoint] = []
    seen: dict[int, object] = {}  # holds each container, so that its id is not reused
    open_ids: dict[int, None] = {}  # the containers on the stack, in order
    stack: list[Iterator[object]] = [iter([outputs])]
    while stack:
        for item in stack[-1]:
            if isinstance(item, ENDPOINT):
                found.append(item)
            elif id(item) in open_ids:
                raise _holds_itself(argument, item)
            elif id(item) not in seen and (children := _children(item)) is not None:
                seen[id(item)], open_ids[id(item)] = item, None
                stack.append(iter(children))
                break
        else:
            stack.pop()
            if open_ids:
                open_ids.popitem()
    return found


def _children(item: object) -> Iterable[object] | None:
    """Return the members of a container or a dataclass, and None for anything else."""
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, list | tuple | deque | set | frozenset | ValuesView):
        return item
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    return None


def parse_inputs(inputs: object) -> Inputs:
    """Return the tensors and edges in an `inputs` argument, or raise if it has a wrong form."""
    if isinstance(inputs, ENDPOINT):
        return Inputs([inputs])
    if isinstance(inputs, nn.Module):
        names, parameters = named_parameters(inputs)
        if not names:
            raise ValueError(
                f"inputs ({type(inputs).__name__}) has no parameters. Register them with "
                "nn.Parameter and nn.ModuleList, or pass the tensors themselves."
            )
        return Inputs(cast("list[Endpoint]", parameters), names)
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
        raise TypeError(f"inputs is of type {type(inputs).__name__}. Pass {_INPUT_FORMS}.")

    items: list[Any] = list(inputs.items() if isinstance(inputs, Mapping) else inputs)
    if items and (isinstance(inputs, Mapping) or _is_pair(items[0])):
        parsed = _named(items, inputs)
    else:
        if not W.are_tensors(items):
            _check_endpoints(items, inputs)
        parsed = Inputs(items)
    if not parsed.values:
        raise ValueError(
            "inputs is empty. If it is a generator such as model.parameters(), it may be "
            "exhausted: call it again, or pass the model itself."
        )
    return parsed


def _check_endpoints(items: list[Any], container: object) -> None:
    """Raise for the first item that is neither a tensor nor a GradientEdge."""
    for index, item in enumerate(items):
        if isinstance(item, ENDPOINT):
            continue
        if item is container:
            raise _holds_itself("inputs", item)
        raise _no_tensor(index, item)


def _is_pair(item: object) -> bool:
    """Return whether an item has the form (name, value)."""
    return (
        isinstance(item, tuple | list)
        and not isinstance(item, GradientEdge)
        and len(item) == 2
        and isinstance(item[0], Hashable)
        and not isinstance(item[0], ENDPOINT)
    )


def _named(pairs: list[Any], container: object) -> Inputs:
    """Flatten (name, value) pairs. The names in nested mappings are joined with dots."""
    for index, pair in enumerate(pairs):
        if not isinstance(container, Mapping) and not _is_pair(pair):
            raise TypeError(
                f"inputs[{index}] is of type {type(pair).__name__}, but inputs[0] is a "
                "(name, tensor) pair. Name all of the inputs, or none."
            )
    named: dict[Any, Endpoint] = {}
    open_ids = {id(container): None}
    stack: list[tuple[str | None, Iterator[Any]]] = [(None, iter(pairs))]
    while stack:
        prefix, items = stack[-1]
        for key, value in items:
            name = key if prefix is None else f"{prefix}.{key}"
            if isinstance(value, ENDPOINT):
                if name in named:
                    raise ValueError(f"inputs has two entries named {name!r}. Rename one of them.")
                named[name] = value
            elif not isinstance(value, Mapping):
                raise _no_tensor(name, value)
            elif id(value) in open_ids:
                raise _holds_itself("inputs", value)
            else:
                open_ids[id(value)] = None
                stack.append((str(name), iter(value.items())))
                break
        else:
            stack.pop()
            open_ids.popitem()
    return Inputs(list(named.values()), list(named))


def _no_tensor(key: object, value: object) -> TypeError:
    """Return the error for an input that is not a tensor."""
    if isinstance(value, nn.Module):
        remedy = "Pass a module as inputs itself, or put dict(module.named_parameters()) here."
    elif isinstance(value, list | tuple):
        remedy = "Flatten it: only mappings may be nested."
    else:
        remedy = "Leave it out, or pass the tensor that it came from."
    return TypeError(
        f"inputs[{key!r}] is of type {type(value).__name__}, not a tensor or GradientEdge. {remedy}"
    )


def _holds_itself(argument: str, container: object) -> ValueError:
    """Return the error for a container that contains itself."""
    return ValueError(
        f"{argument} has a {type(container).__name__} that holds itself. "
        "Pass the tensors without the cycle."
    )


def requires_grad(endpoint: Endpoint) -> bool:
    """Return whether a tensor requires grad. A GradientEdge always does."""
    return isinstance(endpoint, GradientEdge) or endpoint.requires_grad


def leaf_behind(endpoint: Endpoint) -> Endpoint:
    """Return the leaf for an edge into its accumulator, and any other endpoint as it is."""
    if isinstance(endpoint, GradientEdge):
        return getattr(endpoint.node, "variable", endpoint)
    return endpoint
