"""Count what a graph keeps for its backward pass: `gradwalk.memory`."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from gradwalk._debug.causes.verdict import label, node_label
from gradwalk._debug.evidence.trace import Recording
from gradwalk._debug.report.memory import OUTSIDE_MODULES, UNTRACED, Memory, largest_first
from gradwalk._debug.torch_.objects import is_lazy, outermost, own_name
from gradwalk._debug.trace import Trace, paused, recorder_of
from gradwalk._walk.arguments import Endpoint, flatten_outputs
from gradwalk._walk.compiler import uncompiled
from gradwalk._walk.load import C

_KEPT_AS = {"WEIGHT_COPY": "cast copies of weights", "CHECKPOINT_INPUT": "checkpoint()"}


@uncompiled
def memory(
    outputs: object, *, model: nn.Module | None = None, trace: Trace | None = None
) -> Memory:
    """Count the bytes that the graph behind `outputs` keeps for backward. It runs no hook.

    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.ReLU())
    >>> with gradwalk.trace():
    ...     kept = gradwalk.memory(model(torch.ones(4, 8)), model=model)
    >>> kept.total, kept.by_module
    (4224, {'1': 4096, '0': 128})

    Each storage counts once, for the first op that saves it. Modules and lines need a `trace`;
    None means the one that is open. Buffers are left out if `model` is given, or a trace has seen
    their module run. To predict a GPU from the meta device, use `audit(..., memory=True)`.
    """
    recorder, roots = recorder_of(trace), flatten_outputs(outputs)
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(
            f"model is of type {type(model).__name__}. Pass the nn.Module, or leave it out."
        )
    with paused():
        return count_memory(roots, model, recorder)


def count_memory(
    outputs: list[Endpoint],
    model: nn.Module | None,
    recorder: C.Recorder | None,
    kernels: Iterable[str] | None = None,
) -> Memory:
    """Sum the bytes that the graph saves, by module, line, op and device.

    `kernels` names the CUDA kernels that were imitated on the meta device. It is None if none could
    be, because gradwalk did not run the forward pass itself.
    """
    recording = Recording(recorder) if recorder else None
    references = recording.modules if recording else ()
    modules = [module for reference in references if (module := reference()) is not None]
    if model is not None:
        modules = [model, *(module for module in modules if module is not model)]
    models = outermost(modules)
    count = C.MemoryShares(outputs, _weights(models), recording.query if recording else None)
    names = _module_names(models, model) if recording else {}

    by_module, by_line, by_op, by_device = (collections.Counter[str]() for _ in range(4))
    sources = {}
    for share in count.shares:
        op = recording.op_or_none(share.op) if recording else None
        by_device[share.device] += share.bytes
        name = label(op) if op else node_label(share.node)
        by_op[_KEPT_AS.get(share.kept_as.name, name)] += share.bytes
        if recording:
            module = recording.module_of(op) if op else None
            module_name = names.get(id(module), OUTSIDE_MODULES) if op else UNTRACED
            by_module[module_name] += share.bytes
            place = op.site.nearest if op else None
            line = f"{place.file}:{place.line}" if place else UNTRACED
            by_line[line] += share.bytes
            sources[line] = place.source if place else ""
    return Memory(
        total=by_op.total(),
        by_module=largest_first(by_module),
        by_line=largest_first(by_line),
        by_op=largest_first(by_op),
        by_device=largest_first(by_device),
        weights=count.weights,
        gradients=count.gradients,
        notes=_notes_on_meta(kernels) if "meta" in by_device else (),
        _sources=sources,
    )


def _weights(models: Sequence[nn.Module]) -> list[Tensor]:
    """Return the parameters and buffers of the models, except lazy ones that have no values yet."""
    tensors = (t for model in models for t in (*model.parameters(), *model.buffers()))
    return [tensor for tensor in tensors if not is_lazy(tensor)]


def _module_names(models: Sequence[nn.Module], given: nn.Module | None) -> dict[int, str]:
    """Return the name of each module, as in `named_modules()`, by the module's id.

    An outermost module has no name there, so it goes by its class.
    """
    names: dict[int, str] = {}
    roots = models if given is None else [given, *models]
    for model in roots:
        kind = type(model).__name__
        is_main_model = model is given or (given is None and len(models) == 1)
        prefix = "" if is_main_model else f"{kind}."
        for name, module in model.named_modules():
            own = own_name(model, name)
            names.setdefault(id(module), prefix + own if own else kind)
    return names


def _notes_on_meta(kernels: Iterable[str] | None) -> tuple[str, ...]:
    """Return the note that says how far a count on the meta device holds for a GPU."""
    if kernels is None:
        return (
            "This graph was built on the meta device, whose attention and dropout keep more than a "
            "GPU's do. For a GPU's figure, give audit() a function and memory=True.",
        )
    assumed = ", ".join(kernels) or "none was needed"
    card = "a CUDA GPU of compute capability 9.0 or more, such as an H100"
    return (f"Predicted for {card}. Fused kernels that were assumed: {assumed}.",)
