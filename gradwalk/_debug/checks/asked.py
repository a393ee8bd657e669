"""Check whether the tensors that a program asks about, other than weights, get a gradient.

They are the inputs of autograd.grad and torch.func.grad, the leaves of a backward pass that reaches
no weight, and any tensor that fed the last pass and whose .grad is then read and found empty.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gradwalk._debug.causes import failures
from gradwalk._debug.causes.decide import Diagnosis
from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import reached
from gradwalk._debug.causes.verdict import REACHED, Verdict
from gradwalk._debug.checks.check import Check, Hooks, Loop
from gradwalk._debug.evidence.case import Case, Evidence
from gradwalk._debug.evidence.finite import FiniteCheck
from gradwalk._debug.evidence.subjects import Identity, Subject
from gradwalk._debug.evidence.variables import Variables
from gradwalk._debug.log.log import Log, LogEntry
from gradwalk._debug.report.finding import Cause
from gradwalk._debug.torch_ import frames, patches
from gradwalk._debug.torch_.patches import BackwardCall
from gradwalk._walk.arguments import Endpoint, find_endpoints
from gradwalk._walk.load import C


@dataclasses.dataclass(frozen=True)
class Answer(LogEntry):
    """The verdict on one tensor whose gradient the program has asked for."""

    name: str
    verdict: Verdict
    is_hidden: bool = False  # torch.func.grad gives zeros, so the program cannot tell


@dataclasses.dataclass(frozen=True)
class NonFiniteAnswer(LogEntry):
    """A call of autograd.grad has met a NaN or Inf, whose origin the verdict gives."""

    verdict: Verdict


class Asked(Check):
    """Diagnoses the gradients that the program asks for.

    Each line that asks is examined the 1st, 2nd, 3rd, 4th, 6th time that it runs, and so on.
    """

    def begin(self, hooks: Hooks) -> None:
        if not self.loop.log.is_model_given:
            self.loop.events.traced_call.append(self._around_call)
            hooks.listen(patches.after_empty_grad, self._on_empty_grad)

    def _is_due(self) -> bool:
        """Count one more run of the calling line, and return whether to examine this one."""
        return self.loop.clock.is_due(frames.calling_line())

    def _around_call(self, call: BackwardCall) -> Callable[[], Iterable[LogEntry]] | None:
        """Diagnose the inputs of a traced call of the engine, before that runs.

        Return a function that gives the log entries once the call has succeeded, or None if the
        call is not examined.
        """
        loop = self.loop
        if call.fills_grad and loop.log.steps:
            return None
        outputs = find_endpoints(call.outputs)
        is_training = bool(loop.roster.optimizers() or loop.roster.models())
        if call.fills_grad and is_training:
            return None
        if not (loop.recorders() and self._is_due()):
            return None
        if frames.is_called_by_gradwalk():
            return None
        try:
            graph = C.GraphQuery(outputs)
            asked = [*graph.leaves()] if call.fills_grad else find_endpoints(call.inputs)
            # A weight is judged with the steps of its optimizer.
            asked = [t for t in asked if isinstance(t, Tensor) and not _is_stepped(t, loop)]
            evidence = Evidence(outputs, _named(asked), loop.recorders()[0], True, graph=graph)
        except ValueError:  # inside vmap, which hides the graph
            return None
        is_hidden = torch._C._functorch.peek_interpreter_stack() is not None
        by_user = is_hidden or frames.is_called_by_user(("torch.autograd", "torch._tensor"))
        answers = []
        for subject, verdict in zip(evidence.subjects, Diagnosis(evidence).verdicts(), strict=True):
            if verdict.cause is Cause.NON_LEAF:  # autograd.grad may well be asked about one
                verdict = REACHED
            # A library asks about all that it is given, and expects some to be unused.
            if by_user or verdict.status == "reachable" or verdict.is_cut:
                if not call.fills_grad:
                    verdict = verdict.for_input_of_grad()
                answers.append(Answer(subject.name, verdict.stripped(), is_hidden))
        # In training, a NaN matters only if it reaches a weight. The NonFinite check already
        # covers every backward().
        if is_training or is_hidden or call.fills_grad:
            return lambda: answers
        probe = C.EdgeProbe(graph, False)
        return lambda: (*answers, *self._non_finite_answers(evidence, probe))

    def _non_finite_answers(self, asked: Evidence, probe: C.EdgeProbe) -> Iterator[LogEntry]:
        """Yield an entry for each origin of NaN or Inf in a call that has just finished."""
        probe.finish()
        self.loop.batch.add(probe.checks())
        check = FiniteCheck(asked.graph, asked.outputs, asked.recorder, True, self.loop.batch)
        self.loop.read(1)
        for failure in failures.of_origins(check.origins(probe, asked.inputs), asked.subjects):
            yield NonFiniteAnswer(failure.verdict.stripped())

    def _on_empty_grad(self, tensor: Tensor) -> Iterator[LogEntry]:
        """Explain why a tensor that fed the last pass has no .grad when the user reads it."""
        if not (self.loop.last_pass and frames.is_called_by_user(()) and self._is_due()):
            return
        recording = self.loop.last_pass.about([tensor])
        evidence = Evidence([], _named([tensor]), recording.recorder, True, recording=recording)
        case = Case(evidence, 0)
        history, name = case.history, case.subject.name
        if history is None or history.first_use is None:  # it did not feed that pass
            return
        if not history.has_uncut_path:
            yield Answer(name, Diagnosis(evidence).decide(case).stripped())
        elif (node := case.facts.maker) and not tensor.retains_grad:
            yield Answer(name, reached.not_retained(node, case.op_of(node)).stripped())

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Report the answers: as findings if no weight has a verdict, and otherwise as warnings."""
        is_alone = not any(draft.verdict_on(w.record.identity) for w in log.weights.values())
        by_name = collections.defaultdict(list)
        for answer in log.seen(Answer):
            by_name[answer.name].append(answer)
        for name, answers in by_name.items():
            # Prefer a cut, then an answer that the gradient arrives, and then any other.
            answer = min(answers, key=lambda a: (not a.verdict.is_cut, not a.verdict.is_sound))
            verdict = answer.verdict
            if is_alone and (verdict.is_sound or (answer.is_hidden and verdict.is_cut)):
                draft.noun = "input"
                draft.add(Identity(name), verdict)
            elif not verdict.is_sound and verdict.status != "unknown":
                reason = f"The program asks for the gradient of `{name}`. {verdict.reason}"
                draft.warnings.append(dataclasses.replace(verdict, reason=reason))
        if not log.steps:
            draft.failures += (each.verdict for each in list(log.seen(NonFiniteAnswer))[:1])


def _is_stepped(tensor: Tensor, loop: Loop) -> bool:
    """Return whether an optimizer holds the tensor, or it is a weight and a pass has run."""
    is_weight = loop.roster.weight_of(tensor) is not None
    return loop.roster.is_held(tensor) or (is_weight and loop.log.passes > 0)


def _named(tensors: Sequence[Endpoint]) -> list[Subject]:
    """Return the tensors as subjects, named after the program's variables."""
    return Variables(reversed(frames.stack())).subjects(tensors)
