"""Diagnose the error that a program died of."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from types import FrameType

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradwalk._debug.causes import failures
from gradwalk._debug.causes.decide import Diagnosis
from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import errors
from gradwalk._debug.causes.verdict import Verdict, label, site_of
from gradwalk._debug.checks import judgement
from gradwalk._debug.checks.check import Loop
from gradwalk._debug.evidence import finite, frameworks
from gradwalk._debug.evidence.case import Evidence
from gradwalk._debug.evidence.subjects import Subject, parameters_of
from gradwalk._debug.evidence.trace import Recording, Site
from gradwalk._debug.evidence.variables import Variables
from gradwalk._debug.explain import explained
from gradwalk._debug.log.log import Log, Received, WeightLog
from gradwalk._debug.log.weight import Weight
from gradwalk._debug.report.content import Content
from gradwalk._debug.session.finders import Finder, Scene
from gradwalk._debug.session.passes import PastPass
from gradwalk._debug.torch_ import frames
from gradwalk._debug.torch_.patches import BackwardCall
from gradwalk._walk.arguments import Endpoint, find_endpoints
from gradwalk._walk.load import C

#: torch raises RuntimeError for both, so only these words tell autograd's errors from a kernel's.
_FORWARD_ERRORS = re.compile(
    "leaf Variable|[Ii]nference tensor|is a view and|view was created|grad can be implicitly"
)
_UNTRACED_NOTE = "This step was not traced. To get the line, run again with --steps all."


def of_engine_error(
    error: BaseException, call: BackwardCall, loop: Loop, finder: Finder
) -> Content | None:
    """Diagnose a backward call that the engine refused. Return None if no cause is found.

    Call this where the engine raised, because code that catches the error later may reword it or
    drop it.
    """
    if not failures.is_refusal(error):
        return None
    variables, outputs = Variables(frames.stack()), find_endpoints(call.outputs)
    recorder = loop.recorder
    # torch stops at the first output without grad, whatever the others reach.
    without_grad: list[Endpoint] = [
        output for output in outputs if isinstance(output, Tensor) and not output.requires_grad
    ]
    if without_grad:
        outputs = without_grad
    if recorder and (dropped := _dropped_loss(recorder, loop)):
        return dropped
    if inputs := find_endpoints(call.inputs):
        content = explained(
            outputs, variables.subjects(inputs), recorder, whole=True, honours_comments=False
        )
    else:
        ran = [reference() for reference in recorder.modules()] if recorder else []
        finder.search(Scene(variables, ran, []))
        if bound := loop.roster.everything():
            for model, module in loop.roster.models().items():
                if not set(map(id, ran)).isdisjoint(map(id, module.modules())):
                    loop.log.note_run(model.number)
            verdicts = Diagnosis(Evidence(outputs, [*bound.values()], recorder, True)).verdicts()
            content = _of_one_pass(loop, dict(zip(bound, verdicts, strict=True)))
        # If a model ran and is gone, the tensors that are left are only its data.
        elif subjects := _leaves_in_variables(variables, may_be_frozen=None not in ran):
            content = _audited(outputs, subjects, recorder)
        else:
            return None
    if content.ok:
        return None
    return content.noting(_UNTRACED_NOTE) if recorder is None else content


def _dropped_loss(recorder: C.Recorder, loop: Loop) -> Content | None:
    """Report a loss that was not finite, if the program has replaced it with a constant."""
    loop.batch.add(recorder.checks())
    loop.read(loop.log.steps + 1)
    if origin := finite.dropped_loss(recorder, has_died=True):
        return Draft(failures=[failures.of_dropped_loss(origin)]).finish()
    return None


def outside_engine(error: BaseException, loop: Loop) -> Content | None:
    """Diagnose an error that autograd raised in a forward op, or before it started the engine.

    This also covers `.backward()` on a Python number. Return None for any other error.
    """
    for each in _error_chain(error):
        if (
            isinstance(each, AttributeError)
            and each.name == "backward"
            and isinstance(each.obj, int | float)
        ):
            verdict = errors.loss_is_a_number(each.obj, Site.of_error(each))
            return Draft(failures=[verdict]).finish()
    raised = next((each for each in _error_chain(error) if _FORWARD_ERRORS.search(str(each))), None)
    if not raised:
        return None
    stack = list(traceback.walk_tb(raised.__traceback__))[::-1]
    if not stack:
        return None
    recorder, innermost = loop.recorder, stack[0][0]
    outputs = frames.variables(innermost).get("out")
    is_in_backward_call = innermost.f_globals.get("__name__") == "torch.autograd"
    if recorder and is_in_backward_call and outputs is not None:
        recording = Recording(recorder)
        op = recording.maker_of(outputs)
        verdict = errors.raised(raised, label(op) if op else None, site_of(op), [])
    elif recorder and (failed := Recording(recorder).failed_op()):
        verdict = errors.in_forward(errors.raised(raised, *failed))
    else:
        verdict = errors.raised(raised, None, Site.of_error(raised), [])
        if not is_in_backward_call:
            verdict = errors.in_forward(verdict)
    return Draft(failures=[verdict]).finish()


def of_ddp_error(error: BaseException, loop: Loop, last_pass: PastPass | None) -> Content | None:
    """Diagnose DDP's complaint that some parameters got no gradient, or return None.

    DDP complains only at the next forward pass. `last_pass` is the backward pass before that, or
    None if it was not traced.
    """
    for raised in _error_chain(error):
        stack = [frame for frame, _ in traceback.walk_tb(raised.__traceback__)][::-1]
        if isinstance(raised, RuntimeError) and stack and frameworks.raised_by_ddp(stack[0]):
            verdicts = last_pass.judge(loop.roster.everything(), loop) if last_pass else None
            content = _of_one_pass(loop, verdicts) if verdicts else _from_last_loss(stack)
            if content and any(f.status != "reachable" and not f.ok for f in content.findings):
                untraced = [] if last_pass else [_UNTRACED_NOTE]
                return content.noting(
                    "DDP waits for a gradient for every trainable parameter. If these are unused "
                    "on purpose, freeze them, or pass find_unused_parameters=True.",
                    *untraced,
                )
    return None


def _error_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, and then the errors that led to it.

    A framework may have raised an error of its own, or exited, while it handled torch's.
    """
    for _ in range(16):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _of_one_pass(loop: Loop, verdicts: dict[Weight, Verdict]) -> Content:
    """Return the report on a new log that holds only these verdicts."""
    weights = {
        weight.number: WeightLog(
            loop.log.weights[weight.number].record, since_step=Received(verdict)
        )
        for weight, verdict in verdicts.items()
    }
    log = Log(is_model_given=True, has_bystanders=loop.log.has_bystanders, weights=weights)
    log.models = loop.log.models
    return judgement.judged(log, Draft(honours_comments=False)).finish()


def _leaves_in_variables(variables: Variables, may_be_frozen: bool) -> list[Subject]:
    """Return the trainable leaves in the program's variables, for one with no model or optimizer.

    If there is none and `may_be_frozen` is set, return the floating-point leaves instead.
    """
    named = (tensor for tensor in variables.of_type(Tensor) if id(tensor) in variables.names)
    leaves = [tensor for tensor in named if tensor.is_leaf and tensor.is_floating_point()]
    trainable = [tensor for tensor in leaves if tensor.requires_grad]
    if not trainable and may_be_frozen:
        return variables.subjects(leaves)
    return variables.subjects(trainable)


def _from_last_loss(stack: list[FrameType]) -> Content | None:
    """Diagnose a DDP model's parameters from the losses that the program's variables still hold.

    The graph's edges outlast the backward pass, and most programs still hold their last loss.
    """
    variables = Variables(stack)
    losses: list[Endpoint] = [
        tensor
        for tensor in variables.of_type(Tensor)
        if id(tensor) in variables.names and tensor.grad_fn and tensor.numel() == 1
    ]
    model = frames.variables(stack[0]).get("self")
    if not losses or not isinstance(model, DistributedDataParallel):
        return None
    return _audited(losses, parameters_of(model), None)


def _audited(
    outputs: list[Endpoint], subjects: list[Subject], recorder: C.Recorder | None
) -> Content:
    """Return a report with the verdict on each subject, without running the checks."""
    diagnosis = Diagnosis(Evidence(outputs, subjects, recorder, whole=True))
    draft = Draft(notes=diagnosis.notes, honours_comments=False)
    for subject, verdict in zip(subjects, diagnosis.verdicts(), strict=True):
        draft.add(subject, verdict)
    return draft.finish()
