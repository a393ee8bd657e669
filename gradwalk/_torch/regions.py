"""Let traces see into torch.compile's regions, which run just as they would without them.

See Note [Compiled regions] in csrc/record/compiled_region.h.
"""

from __future__ import annotations

import contextlib
import dataclasses
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor

from gradwalk._core.compiler import never_compile, uncompiled
from gradwalk._extension.load import C
from gradwalk._torch import fake_run


@dataclasses.dataclass
class _Region:
    graph: object  # Dynamo's FX graph, if it was seen being compiled
    ops: C.CompiledRegion | None = None
    was_read: bool = False


#: By compiled function, so that later traces need not read a region again.
_regions = weakref.WeakKeyDictionary[Callable[..., Any], _Region]()


def intercepting(compiled: Callable[..., Any], graph: object) -> Callable[..., Any]:
    """A function to call in the place of a region's."""
    if not isinstance(compiled, types.FunctionType):
        return compiled
    region = _regions.setdefault(compiled, _Region(graph))

    def call_region(*args: Any) -> Any:
        traces = C.listeners()
        # A list belongs to compiled autograd, and a fake tensor to the compiler at work.
        if not traces or any(isinstance(argument, list | FakeTensor) for argument in args):
            return compiled(*args)
        return _call_traced(compiled, region, traces, args)

    never_compile(call_region.__code__)
    vars(call_region)["intercepts"] = compiled
    return call_region


def intercepted(function: Callable[..., Any]) -> Callable[..., Any]:
    """The inverse of `intercepting`."""
    return getattr(function, "intercepts", function)


@uncompiled
def _call_traced(
    compiled: Callable[..., Any], region: _Region, traces: list[C.Recorder], args: tuple[Any, ...]
) -> Any:
    inputs = fake_run.tensors_in(args)
    calls = [C.RegionCall(trace, inputs) for trace in traces]
    C.pause(+1)
    try:
        if not region.was_read:
            region.was_read = True
            graph = region.graph or _find_graph(compiled)
            region.ops = fake_run.record(graph, args) if isinstance(graph, fx.GraphModule) else None
            region.graph = None
        result = compiled(*args)
    finally:
        C.pause(-1)
    outputs: list[Tensor] = fake_run.tensors_in(result)
    for call in calls:
        call.leave(region.ops, inputs, outputs)
    return result


def _find_graph(compiled: object) -> fx.GraphModule | None:
    """For a region that was compiled before any trace opened. torch's backends keep its graph."""
    queue, seen = [compiled], set()
    for item in queue:
        if isinstance(item, fx.GraphModule):
            # The graphs that the backend has made from Dynamo's lack this key.
            if any("example_value" in node.meta for node in item.graph.nodes):
                return item
        elif id(item) not in seen and len(queue) < 500:
            seen.add(id(item))
            queue += _held_by(item)
    return None


def _held_by(item: object) -> Iterator[object]:
    if isinstance(item, types.MethodType):
        yield item.__self__
    elif callable(item) and not isinstance(item, type):
        yield from filter(callable, list(getattr(item, "__dict__", {}).values()))
        for cell in getattr(item, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # an empty cell
                yield from filter(callable, [cell.cell_contents])
