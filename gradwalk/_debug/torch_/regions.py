"""Let traces see into torch.compile's regions, by running their FX graphs on fake tensors.

See Note [Compiled regions] in csrc/record/compiled_region.h.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from gradwalk._debug.torch_ import frames
from gradwalk._walk.compiler import never_compile, uncompiled
from gradwalk._walk.load import C


@dataclasses.dataclass
class _Region:
    """One graph that torch.compile made, with its ops once they have been recorded."""

    graph: object  # Dynamo's FX graph, if it was seen being compiled
    ops: C.CompiledRegion | None = None
    was_read: bool = False


#: The region of each compiled function, kept so that later traces need not read it again.
_regions = weakref.WeakKeyDictionary[Callable[..., Any], _Region]()


def intercepting(compiled: Callable[..., Any], graph: object) -> Callable[..., Any]:
    """Return a function to call in place of a region's, which reports each call to the traces."""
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
    """Return the original function behind one that `intercepting` made."""
    return getattr(function, "intercepts", function)


@uncompiled
def _call_traced(
    compiled: Callable[..., Any], region: _Region, traces: list[C.Recorder], args: tuple[Any, ...]
) -> Any:
    """Call a compiled region with tracing paused, and add its recorded ops to each trace.

    The ops are recorded at the first traced call.
    """
    inputs = tensors_in(args)
    calls = [C.RegionCall(trace, inputs) for trace in traces]
    C.pause(+1)
    try:
        if not region.was_read:
            region.was_read = True
            graph = region.graph or _find_graph(compiled)
            region.ops = record(graph, args) if isinstance(graph, fx.GraphModule) else None
            region.graph = None
        result = compiled(*args)
    finally:
        C.pause(-1)
    outputs: list[Tensor] = tensors_in(result)
    for call in calls:
        call.leave(region.ops, inputs, outputs)
    return result


def _find_graph(compiled: object) -> fx.GraphModule | None:
    """Find Dynamo's graph of a region that was compiled before any trace opened.

    torch's backends keep that graph somewhere inside the compiled function.
    """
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
    """Yield a method's object, or the callables in a callable's attributes and closure."""
    if isinstance(item, types.MethodType):
        yield item.__self__
    elif callable(item) and not isinstance(item, type):
        yield from filter(callable, list(getattr(item, "__dict__", {}).values()))
        for cell in getattr(item, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # an empty cell
                yield from filter(callable, [cell.cell_contents])


_MAX_OPS = 5_000_000
_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)$', re.MULTILINE)


def tensors_in(values: object) -> list[Tensor]:
    """Return the tensors among the leaves of a pytree."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def record(graph: fx.GraphModule, args: Sequence[Any]) -> C.CompiledRegion | None:
    """Record the graph's ops as they would run on `args` now. Return None if it cannot be run.

    The graph runs on a thread of its own. Modes, saved-tensor hooks and whatever the graph switches
    on or off all belong to a thread, so this run and the real one cannot disturb each other.
    """
    modes: list[Callable[[], contextlib.AbstractContextManager[Any]]] = [
        functools.partial(torch.inference_mode, torch.is_inference_mode_enabled()),
        functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()),
    ]
    for kind in {tensor.device.type for tensor in tensors_in(args)}:
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            modes.append(functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind)))
    found: list[C.CompiledRegion] = []

    def work() -> None:
        # An op of the graph may need real values, or this torch may differ from those known.
        with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode())
            found.append(_record(graph, args))

    thread = threading.Thread(target=work, name="gradwalk", daemon=True)
    thread.start()
    thread.join()
    return found[0] if found else None


def _record(graph: fx.GraphModule, args: Sequence[Any]) -> C.CompiledRegion:
    """Run the graph on fake copies of `args`, under a recorder of its own."""
    shapes = sys.modules["torch.fx.experimental.symbolic_shapes"].ShapeEnv()
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=shapes, static_shapes=True)
    fakes = tree_map_only(Tensor, mode.from_tensor, list(args))
    inputs = tensors_in(fakes)
    recorder = C.Recorder(frames.owners(_record.__code__), frames.FRAMEWORKS, _MAX_OPS, None)
    try:
        with mode:
            region = C.CompiledRegion(recorder, inputs)
            region.finish(inputs, tensors_in(_run(graph, fakes)))
    finally:
        recorder.close(None)
    return region


def _run(graph: fx.GraphModule, args: Sequence[Any]) -> Any:
    """Interpret an FX graph, making each op seem to run on the line that it came from.

    fx.Interpreter would put frames of torch's between the line and its op.
    """
    arguments, values = iter(args), dict[fx.Node, Any]()
    for node in graph.graph.nodes:
        if node.op == "placeholder":
            values[node] = next(arguments)
            continue
        given: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        positional, keywords = given
        if node.op == "output":
            return positional[0]
        if node.op == "call_method":
            function, positional = getattr(positional[0], node.target), positional[1:]
        elif node.op == "call_function":
            function = node.target
            if getattr(function, "__name__", "") == "_get_data_attr":  # Dynamo's word for .data
                function = operator.attrgetter("data")
            elif isinstance(function, torch._ops.HigherOrderOperator):
                function = _INLINED.get(function.name(), function)
        else:
            member = _member(graph, node.target)
            if node.op == "get_attr":
                values[node] = member
                continue
            if not isinstance(member, fx.GraphModule):
                raise NotImplementedError(
                    "a module may run code that was compiled for real tensors"
                )
            function = functools.partial(_run_body, member)
        call = functools.partial(function, *positional, **keywords)
        for file, line, name in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")):
            call = functools.partial(frames.frame_at(file, int(line), name), call)
        was_on = torch.is_grad_enabled()
        values[node] = call()
        if was_on and not torch.is_grad_enabled():
            C.note_grad_mode_off(False)
    raise ValueError("the graph has no output")


def _member(graph: fx.GraphModule, path: str) -> Any:
    """Return the graph's attribute at a dotted path. Raise if it is a trainable tensor."""
    member: Any = functools.reduce(getattr, path.split("."), graph)
    if isinstance(member, Tensor) and member.requires_grad:
        raise NotImplementedError("a weight that is no input of the graph could not be matched")
    return member


def _run_body(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Stand in for a higher-order op that only runs its body, ignoring its options."""
    return _run(body, args)


def _run_named_body(body: fx.GraphModule, name: str, *args: Any) -> Any:
    """Stand in for invoke_subgraph, whose second argument names the body."""
    return _run(body, args)


def _run_both(test: object, one: fx.GraphModule, other: fx.GraphModule, args: Sequence[Any]) -> Any:
    """Stand in for torch.cond. Either branch may be taken, so the result depends on both."""
    return tree_map(
        lambda a, b: a + b if isinstance(a, Tensor) else a, _run(one, args), _run(other, args)
    )


#: Higher-order ops whose bodies are run here, so that the ops inside keep their own lines.
_INLINED: dict[str, Callable[..., Any]] = {
    "tag_activation_checkpoint": _run_body,
    "wrap": _run_body,
    "invoke_subgraph": _run_named_body,
    "cond": _run_both,
}
