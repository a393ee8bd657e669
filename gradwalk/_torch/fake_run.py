"""Trace one of Dynamo's FX graphs on fake tensors, with each op at the line that it came from."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from gradwalk._extension.load import C
from gradwalk._torch import frames

_MAX_OPS = 5_000_000
_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)$', re.MULTILINE)


def tensors_in(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def record(graph: fx.GraphModule, args: Sequence[Any]) -> C.CompiledRegion | None:
    """The graph's ops, as they would run on `args` now; None if it cannot be run.

    It runs on a thread of its own. Modes, saved-tensor hooks and whatever the graph switches on or
    off all belong to a thread, so neither run can disturb the other.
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
    """fx.Interpreter would put frames of torch's between the line and its op."""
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
    member: Any = functools.reduce(getattr, path.split("."), graph)
    if isinstance(member, Tensor) and member.requires_grad:
        raise NotImplementedError("a weight that is no input of the graph could not be matched")
    return member


def _run_body(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    return _run(body, args)


def _run_named_body(body: fx.GraphModule, name: str, *args: Any) -> Any:
    return _run(body, args)


def _run_both(test: object, one: fx.GraphModule, other: fx.GraphModule, args: Sequence[Any]) -> Any:
    """Either branch of torch.cond may be taken, so the result depends on both."""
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
