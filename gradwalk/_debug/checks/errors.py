"""Explain why a backward pass raised an error, or why it would."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch.utils.checkpoint import CheckpointError

from gradwalk._debug.causes import failures
from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import errors
from gradwalk._debug.causes.verdict import label, site_of
from gradwalk._debug.checks.check import BackwardPass, Check, Loop
from gradwalk._debug.evidence import faults, frameworks
from gradwalk._debug.evidence.faults import Fault
from gradwalk._debug.evidence.trace import Recording, Site
from gradwalk._debug.log.log import Log, LogEntry, UrgentEntry
from gradwalk._debug.torch_.patches import BackwardCall
from gradwalk._walk.arguments import find_endpoints
from gradwalk._walk.load import C


@dataclasses.dataclass(frozen=True)
class Raised(UrgentEntry):
    """A backward pass has raised an error, or is predicted to."""


def foresee(call: BackwardCall, loop: Loop) -> list[Fault]:
    """Return the faults in the graph at which this call of the engine may raise.

    Call this before the pass, since a pass that fails frees nodes too.
    """
    inputs = find_endpoints(call.inputs)
    demand = C.Demand.FILLING_INPUTS if call.fills_grad else C.Demand.GRAD_OF_INPUTS
    try:
        obstacles = C.Obstacles(
            find_endpoints(call.outputs), inputs, demand if inputs else C.Demand.EVERYTHING
        )
    except ValueError:  # inside a transform, which hides the graph
        return []
    if not obstacles:
        return []
    # The trace may have restarted since the forward pass, so use the one that explains the most.
    names = faults.TensorNames((), list(loop.roster.models().values()))
    views = [faults.find(obstacles, recorder, names) for recorder in loop.recorders()]
    if views:
        found = max(views, key=lambda view: sum(bool(f.write or f.reuse) for f in view))
    else:
        found = faults.find(obstacles, None, names)
    graph = C.GraphQuery(find_endpoints(call.outputs))
    users = graph.newest_users([*filter(loop.roster.is_held, graph.leaves())])
    for fault in found:
        node = fault.obstacle.node
        fault.is_only_way = any(user and user.sequence_nr <= node.sequence_nr for user in users)
    return found


def diagnose(
    error: BaseException, call: BackwardCall, foreseen: list[Fault], loop: Loop
) -> Iterator[LogEntry]:
    """Yield the entries that explain an error from the engine.

    `foreseen` is what `foresee` returned before the call. The log forgets these entries once
    another call succeeds.
    """
    kind = failures.kind_of_error(error)
    if kind is None:
        yield from _of_any_error(error, loop)
        return

    def of_this_kind(listed: Sequence[Fault]) -> list[Fault]:
        return [fault for fault in listed if fault.obstacle.kind == kind]

    found = [fault for fault in foreseen if fault.obstacle.is_certain]
    if not of_this_kind(found):
        # No certain fault explains it. Either a custom Function did read its freed tensors, or
        # nothing was traced, or a hook wrote to a tensor during the pass.
        is_freed = kind == C.ObstacleKind.FREED
        found += of_this_kind(foreseen if is_freed else foresee(call, loop))
    yield from (Raised(failure.verdict.stripped()) for failure in failures.of_faults(found))
    if not of_this_kind(found):
        yield Raised(failures.of_error_alone(error))


def _of_any_error(error: BaseException, loop: Loop) -> Iterator[LogEntry]:
    """Explain an error of no known kind by the node that the tape shows was running.

    Yield nothing for an error that no node is to blame for, as when the engine refuses a graph that
    was cut.
    """
    may_be_from_node = isinstance(
        error, RuntimeError | NotImplementedError | TypeError | ValueError
    )
    if not may_be_from_node or isinstance(error, torch.OutOfMemoryError):
        return
    if failures.is_refusal(error):
        return
    if frameworks.is_from_collective(error):  # another rank has failed, and no node of this one
        return
    recording = next(map(Recording, loop.recorders()), None)
    op = recording.last_differentiated() if recording else None
    if isinstance(error, CheckpointError):
        partings = recording.partings() if recording else []
        if partings:
            verdict = errors.recomputed(*partings[-1])
        else:
            verdict = errors.recomputed_by_error(error, op)
    elif op and op.kind == C.OpKind.CALL and (line := Site.of_error(error)).place:
        verdict = errors.in_own_backward(error, op.name, line, op.site)
    else:
        sources = recording.sources(op) if recording and op else []
        verdict = errors.raised(error, label(op) if op else None, site_of(op), sources)
    yield Raised(verdict.stripped())


class Errors(Check):
    """Predicts the errors of a pass that has not run, and reports those that `diagnose` logged."""

    def after_pass(self, running: BackwardPass) -> Iterator[LogEntry]:
        """Yield the errors that a predicted pass would raise. Do nothing for one that has run."""
        evidence, weights = running.evidence, list(running.bound)
        if running.demand is None:
            return
        obstacles = C.Obstacles(evidence.outputs, evidence.inputs, running.demand)
        names = faults.TensorNames(evidence.subjects, evidence.models)
        # Asking about a loss after its own backward() is ordinary use, and not a fault.
        listed = faults.find(obstacles, evidence.recorder, names, not evidence.whole)
        # What the engine has just run through is no obstacle, whatever a custom Function saves.
        certain = (
            f for f in listed if f.obstacle.is_certain and evidence.verified.isdisjoint(f.inputs)
        )
        for verdict, inputs in failures.of_faults(certain):
            yield Raised(verdict.stripped(), frozenset(weights[index].number for index in inputs))
        kind = failures.kind_of_error(evidence.engine_error)
        if not listed and kind is not None and kind != C.ObstacleKind.FREED:
            yield Raised(failures.of_error_alone(evidence.engine_error))

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Report each error as a failure of the pass, at the step where it first came."""
        for raised, span in log.seen(Raised).items():
            verdict = dataclasses.replace(raised.verdict, step=log.shown_step(span.first))
            draft.fail(verdict, log.identities(raised.weights))
