"""Diagnose the error that a program died of, from the frames in its traceback."""

from __future__ import annotations

import traceback
from types import FrameType

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradwalk._arguments import Endpoint, find_endpoints, requires_grad
from gradwalk._diagnosis.decide import Diagnosis
from gradwalk._diagnosis.findings import Ignore, parameter_finding
from gradwalk._diagnosis.subjects import Subject, parameters_of
from gradwalk._explain import explained
from gradwalk._native import C
from gradwalk._program import Program, live, live_optimizers, variable_names
from gradwalk._report.content import Content
from gradwalk._torch.frames import user_frames

_UNUSED, _NO_GRAD = "appears to not have been used in the graph", "does not require grad"
_DDP = "Expected to have finished reduction"
_TOO_LATE = (
    "This happened after the watched steps. To get the line, run again with a larger --steps."
)


def is_about_gradients(error: BaseException) -> bool:
    return _root(error) is not None


def _root(error: BaseException | None) -> BaseException | None:
    """A framework may have raised an error of its own from torch's."""
    for _ in range(16):
        if error is None or any(text in str(error) for text in (_UNUSED, _NO_GRAD, _DDP)):
            return error
        error = error.__cause__
    return None


def diagnose(
    error: BaseException, recorder: C.Recorder | None, last_pass: Content
) -> Content | None:
    error = _root(error) or error
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    calls = (torch.autograd.grad.__code__, torch.autograd.backward.__code__)
    if _DDP in str(error):
        content = last_pass if last_pass.findings else _from_last_loss(frames)
        content = content and content.noting(
            "DDP waits for a gradient for every trainable parameter. If these are unused on "
            "purpose, freeze them, or pass find_unused_parameters=True."
        )
    elif call := next((frame for frame in frames if frame.f_code in calls), None):
        outputs = find_endpoints(call.f_locals.get("outputs", call.f_locals.get("tensors")))
        # torch stops at the first output without grad, whatever the others reach.
        outputs = [o for o in outputs if isinstance(o, Tensor) and not o.requires_grad] or outputs
        if inputs := find_endpoints(call.f_locals.get("inputs")):
            content = explained(outputs, _named(inputs, user_frames(frames)), recorder, whole=True)
        else:
            content = _for_the_program(outputs, user_frames(frames), recorder)
    else:
        return None
    return content.noting(_TOO_LATE) if content and recorder is None else content


def _named(inputs: list[Endpoint], frames: list[FrameType]) -> list[Subject]:
    names = variable_names(frames)
    for module in live(nn.Module):
        if id(module) in names:
            for parameter in parameters_of(module, f"{names[id(module)]}."):
                # A parameter's own name says more than that of a list which holds it.
                if "[" in names.get(id(parameter.value), "["):
                    names[id(parameter.value)] = parameter.name
    return [
        Subject.of(names.get(id(x), f"inputs[{i}]"), x, id(x) in names)
        for i, x in enumerate(inputs)
    ]


def _for_the_program(
    outputs: list[Endpoint], frames: list[FrameType], recorder: C.Recorder | None
) -> Content | None:
    program = Program(live_optimizers(), recorder.modules() if recorder else (), frames)
    subjects = program.parameters()
    subjects += program.strays(subjects)
    if not subjects:
        leaves = [
            t
            for t in live(Tensor)
            if id(t) in program.names and t.is_leaf and t.is_floating_point()
        ]
        subjects = [
            Subject.of(program.names[id(t)], t)
            for t in [t for t in leaves if t.requires_grad] or leaves
        ]
    return _audited(outputs, subjects, recorder)


def _from_last_loss(frames: list[FrameType]) -> Content | None:
    """The edges outlast the backward pass, and the program mostly still holds its last loss."""
    names = variable_names(user_frames(frames))
    losses: list[Endpoint] = [
        t for t in live(Tensor) if id(t) in names and t.grad_fn and t.numel() == 1
    ]
    models = (frame.f_locals.get("self") for frame in frames)
    model = next((model for model in models if isinstance(model, DistributedDataParallel)), None)
    return _audited(losses, parameters_of(model), None) if losses and model else None


def _audited(
    outputs: list[Endpoint], subjects: list[Subject], recorder: C.Recorder | None
) -> Content | None:
    if not subjects:
        return None
    diagnosis = Diagnosis(outputs, subjects, recorder, whole=True)
    trainable = any(requires_grad(s.value) for s in subjects)
    pairs = zip(subjects, diagnosis.verdicts(), strict=True)
    findings = tuple(parameter_finding(s, verdict, Ignore(()), trainable) for s, verdict in pairs)
    return Content(findings, "parameter", notes=tuple(diagnosis.notes))
