"""A pipeline puts other layers on each rank, and sends activations from one to the next."""

from __future__ import annotations

import sys

from torch import Tensor

from gradwalk._extension.load import C
from gradwalk._torch import frames

_STAGE = "torch.distributed.pipelining.stage"


def stage_classes() -> tuple[type, ...]:
    module = sys.modules.get(_STAGE)
    return (module._PipelineStageBase,) if module else ()


def inputs_of_stage() -> list[Tensor]:
    """In a stage's backward pass, the leaves that stand for the last stage's outputs."""
    own = (f for f in frames.stack() if f.f_globals.get("__name__") == _STAGE)
    given = (each for frame in own for each in frames.variables(frame).get("input_values", ()))
    return [each for each in given if isinstance(each, Tensor)]


def is_running_backward() -> bool:
    """A zero-bubble schedule asks autograd.grad first about a stage's inputs alone."""
    names = (frame.f_globals.get("__name__") for frame in frames.stack()) if stage_classes() else ()
    return "torch.distributed.pipelining._backward" in names


def is_inferring_shapes() -> bool:
    """Before its first step, a stage runs on memory that nothing has written."""
    codes = (frame.f_code for frame in frames.stack()) if stage_classes() else ()
    return any("inference" in code.co_name and "pipelining" in code.co_filename for code in codes)


def passes_tensors(recorder: C.Recorder) -> bool:
    return recorder.has_run("send") or recorder.has_run("recv_")
