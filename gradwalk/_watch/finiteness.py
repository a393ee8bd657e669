"""The first NaN or Inf of a loop that matters. One that a loss scaler recovers from does not."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._causes import failures
from gradwalk._causes.rules import non_finite
from gradwalk._causes.verdict import Verdict
from gradwalk._evidence import finite, optimizers, source
from gradwalk._evidence.case import Evidence
from gradwalk._evidence.finite import FiniteCheck, Holds, Origin
from gradwalk._evidence.subjects import Subject, parameters_of
from gradwalk._evidence.trace import Site
from gradwalk._extension.load import C
from gradwalk._report.names import Folder
from gradwalk._torch import flags, frames
from gradwalk._torch.compiler import compiles_autograd
from gradwalk._watch.program import Program

#: A scaler that has found its scale skips a step now and then, and never this many in a row.
_SKIPS_AFTER_A_STEP = 5
#: From its first scale of 2**16 or so, it may need this many.
_SKIPS_AT_THE_START = 30


def _grad(subject: Subject) -> Tensor | None:
    held = subject.held
    return held.grad if isinstance(held, Tensor) and held.is_leaf else None


class PassCheck:
    """The checks on one pass. `has_run` is for a call of autograd.grad that is judged later."""

    def __init__(self, evidence: Evidence, has_run: bool) -> None:
        self.evidence = evidence
        self._probes = not has_run and not compiles_autograd()
        self.check = FiniteCheck(
            evidence.graph, evidence.outputs, evidence.recorder, self._probes, True
        )
        self._of_grads: C.FiniteChecks | None = None

    def finish(self, batch: flags.Batch | None) -> None:
        self.check.finish(batch)
        if batch and (not self._probes or self.evidence.graph.has_checkpoint()):
            self._of_grads = C.FiniteChecks(list(map(_grad, self.evidence.subjects)))
            batch.add_checks(self._of_grads)

    def origins(self) -> list[Origin]:
        return [o for o in self.check.origins(self.evidence.inputs) if not self._was_mended(o)]

    def hidden(self) -> list[int]:
        """The inputs whose .grad is not finite, where the graph does not show how it is filled."""
        return list(self._of_grads.non_finite()) if self._of_grads else []

    def _was_mended(self, origin: Origin) -> bool:
        """By a hook on the parameters, such as nan_to_num."""
        grads = [_grad(self.evidence.subjects[index]) for index in origin.inputs]
        if origin.is_in_loss or any(type(grad) is not Tensor or grad.is_sparse for grad in grads):
            return False
        return not finite.non_finite(grads)


@dataclasses.dataclass
class _Overflow:
    """It is no failure yet, since a loss scaler may skip the step."""

    verdict: Verdict
    held: set[int]  # the ids of the tensors whose gradients it spoils
    passes: int = 0


class Finiteness:
    def __init__(self) -> None:
        self._found: list[Verdict] = []
        #: Gradients of the last pass that the program may yet clean, with the ids of their tensors.
        self._unconfirmed: tuple[list[Verdict], set[int]] = [], set()
        self._overflows: dict[frozenset[int], _Overflow] = {}
        self._stepped: set[int] = set()  # ids of tensors
        self._last_step: tuple[str, int] | None = None
        self._passes_since_step, self._passes_per_step = 0, 1

    @property
    def is_settled(self) -> bool:
        """After the first NaN that was applied, all later ones only follow from it."""
        return bool(self._found)

    def add_pass(self, checked: PassCheck, program: Program) -> None:
        """Call once the pass's batch has been read."""
        self._passes_since_step += 1
        if self._unconfirmed[0]:
            self._found = self._unconfirmed[0]
            return
        origins, subjects = checked.origins(), checked.evidence.subjects
        found = failures.of_origins(origins, subjects, self._site_of_last_step())
        if not found and (hidden := checked.hidden()):
            found = [failures.Failure(non_finite.in_grad_alone(), hidden)]
        if not found:
            self.look_for_dropped_loss(checked.evidence.recorder, program, has_died=False)
            return
        spoilt = [subjects[index] for failure in found for index in failure.inputs] or subjects
        step = program.next_step(subject.held for subject in spoilt)
        verdicts = [dataclasses.replace(failure.verdict, step=step) for failure in found]
        in_half = all(o.is_in_derivative and o.gradient and o.gradient.is_half for o in origins)
        held = {id(subject.held) for subject in spoilt}
        if not (in_half or checked.check.is_scaled):
            if any(origin.is_in_loss for origin in origins):
                self._found = verdicts
            else:
                self._unconfirmed = verdicts, held
            return
        earlier = [key for key in self._overflows if not key.isdisjoint(held)]
        passes = max((self._overflows.pop(key).passes for key in earlier), default=0)
        # The latest cause is the telling one: by then the scale is at its lowest.
        self._overflows[frozenset(held)] = _Overflow(verdicts[0], held, passes + 1)

    def look_for_dropped_loss(
        self, recorder: C.Recorder | None, program: Program, has_died: bool
    ) -> None:
        """A program may test its loss, and skip the pass or stop."""
        if recorder and not self._found and (origin := finite.dropped_loss(recorder, has_died)):
            subjects = [member.subject for member in program.members()]
            [failure] = failures.of_origins([origin], subjects, self._site_of_last_step())
            verdict = non_finite.in_dropped_loss(failure.verdict)
            self._found = [dataclasses.replace(verdict, step=program.next_step(()))]

    def _site_of_last_step(self) -> Site | None:
        return Site(source.place_at(*self._last_step)) if self._last_step else None

    def is_skipped(self, optimizer: Optimizer) -> bool:
        """Call before each step. A scaler calls a fused optimizer even for a step that it skips."""
        tensors = list(optimizers.held_by(optimizer))
        own = set(map(id, tensors))
        verdicts, spoilt = self._unconfirmed
        if not spoilt.isdisjoint(own):
            grads = [tensor.grad for tensor in tensors if tensor.is_leaf]
            is_clean = all(type(g) is Tensor and not g.is_sparse for g in grads if g is not None)
            is_clean = is_clean and not finite.non_finite(grads)
            self._found = self._found or ([] if is_clean else verdicts)
            self._unconfirmed = (verdicts, spoilt - own) if spoilt - own else ([], set())
        due = [key for key in self._overflows if not key.isdisjoint(own)]
        if due and finite.non_finite([tensor.grad for tensor in tensors if tensor.is_leaf]):
            if getattr(optimizer, "found_inf", None) is not None:
                return True
            self._found = self._found or [self._overflows[key].verdict for key in due]
        elif not due and self._passes_since_step:
            self._passes_per_step = self._passes_since_step
        for key in due:
            del self._overflows[key]
        self._stepped |= own
        self._last_step, self._passes_since_step = frames.calling_line(), 0
        return False

    def look_at_weights(self, models: Sequence[nn.Module], was_watching: bool) -> None:
        """Call when the loop is over, for what its last step did, or the unwatched ones."""
        if self._found or not self._stepped:
            return
        weights = [
            s for model in models for s in parameters_of(model) if id(s.held) in self._stepped
        ]
        found = finite.non_finite([subject.held for subject in weights])
        if bad := [weights[index] for index, holds in found.items() if holds & Holds.NAN]:
            names = Folder(s.name for s in weights).summary([s.name for s in bad])
            self._found = [
                failures.in_weights(weights, bad, self._site_of_last_step())
                if was_watching
                else non_finite.after_watched_steps(names)
            ]

    def verdicts(self, has_ended: bool) -> list[Verdict]:
        return (
            self._found
            or self._unconfirmed[0]
            or [
                non_finite.never_applied(overflow.verdict, overflow.passes)
                for overflow in self._overflows.values()
                if overflow.passes >= self._patience(overflow, has_ended)
            ]
        )

    def _patience(self, overflow: _Overflow, has_ended: bool) -> int:
        if not self._stepped.isdisjoint(overflow.held):
            return _SKIPS_AFTER_A_STEP * self._passes_per_step
        return 1 if has_ended else _SKIPS_AT_THE_START
