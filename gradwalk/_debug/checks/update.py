"""Check that each weight that gets a gradient moves, by comparing checksums from pass to pass."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import updates
from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.checks.check import BackwardPass, Check, Loop, OptimizerStep
from gradwalk._debug.evidence import optimizers
from gradwalk._debug.evidence.placement import is_part_of_its_gradient, local_values
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.log.log import (
    Compared,
    Condition,
    Grad,
    Holding,
    Log,
    LogEntry,
    Role,
    Streak,
    WeightLog,
)
from gradwalk._debug.log.weight import Bound, OptimizerHandle, Weight, form_of, grad_of, memory_of
from gradwalk._debug.torch_.batch import may_read_devices
from gradwalk._walk.arguments import requires_grad
from gradwalk._walk.load import C

#: The learning rate that is assumed for an update that is written by hand.
_USUAL_RATE = 1e-3
#: Standing still late in a run is a fault if it lasts this many steps, and this share of all steps.
_LEAST_STEPS, _LEAST_SHARE = 10, 0.25
_LONGEST_OWN_WARM_UP = 100  # steps
#: Past this many optimizers, those that no longer exist are forgotten.
_MOST_OPTIMIZERS = 4096


class Rate(enum.Enum):
    """The state of the learning rate of a weight's parameter group."""

    ZERO = enum.auto()
    ZERO_BY_CHOICE = enum.auto()  # other groups of its optimizer have a rate that is not zero
    RISING = enum.auto()
    SETTLED = enum.auto()


@dataclasses.dataclass(frozen=True)
class StillWeightStep(LogEntry):
    """The circumstances of one step for a weight that has stood still so far."""

    weight: int
    rate: Rate
    is_large: bool  # rate times gradient is enough to change the weight, if that has 32 bits
    is_torchs: bool  # the optimizer's step is one of torch's own
    master_has_left: bool  # the weight is no longer a cast of its master
    site: Site


class _Snapshot(NamedTuple):
    """A weight's checksum at one moment, and how often it has been seen to move or stand still."""

    checksum: int | None
    tensor: tuple[int, bool]  # its id, and whether an optimizer held it
    steps: int  # of that optimizer
    form: object  # a new dtype, device or layout is no update
    moves: int = 0
    has_stood_still: bool = False


class Update(Check):
    """Finds the weights that get a gradient and do not move, and says why."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._snapshots: dict[Weight, _Snapshot] = {}
        #: The weights that have yet to be seen to move.
        self._doubtful: set[Weight] = set()
        #: The checksum that each weight that stands still had when a step began.
        self._at_steps: dict[Weight, int | None] = {}
        #: The learning rates of each optimizer's groups at its last step, and their other numbers.
        self._rates: dict[OptimizerHandle, list[float]] = {}
        self._settings: dict[OptimizerHandle, list[float]] = {}
        #: The step from which each weight last seemed to stand still.
        self._doubted_since: dict[Weight, int] = {}

    def before_pass(self, running: BackwardPass) -> None:
        """Take checksums of the weights that are new, have a new tensor, or have yet to move."""
        due = {}
        for weight, subject in running.bound.items():
            snapshot = self._snapshots.get(weight)
            if snapshot is None or snapshot.tensor != _tensor_key(weight):
                self._snapshots.pop(weight, None)
                if requires_grad(subject.value):
                    due[weight] = subject
            elif weight in self._doubtful:
                due[weight] = subject
        self._take_checksums(due)

    def after_pass(self, running: BackwardPass) -> Iterable[LogEntry]:
        """Describe the update of the weights that stand still, in a loop with no optimizer step."""
        log = self.loop.log
        if log.steps or not running.may_read_grads or not running.is_scanned:
            return ()
        unheld = {w: s for w, s in running.bound.items() if not w.optimizer_handle}
        return self._describe_still_steps(
            unheld, {w: memory_of(s) for w, s in unheld.items()}, None
        )

    def before_step(self, step: OptimizerStep) -> Iterable[LogEntry]:
        """Describe this step for the weights that stand still, and record the learning rates."""
        if self.loop.observer:
            for weight in step.bound:
                self._doubt_if_still(weight)
        rates = optimizers.rates(step.optimizer)
        still_steps: list[LogEntry] = []
        if step.number > 1:
            still_steps = list(self._describe_still_steps(step.bound, step.tensors, step))
        if len(self._rates) > _MOST_OPTIMIZERS:
            self._rates = {handle: own for handle, own in self._rates.items() if handle.get()}
            self._settings = {handle: self._settings[handle] for handle in self._rates}
        self._rates[step.optimizer_handle] = rates
        self._settings[step.optimizer_handle] = optimizers.other_numbers(step.optimizer)
        return still_steps

    def after_step(self, step: OptimizerStep) -> Iterable[LogEntry]:
        """Take checksums straight after the first step, in case the model is soon gone.

        These can show that a weight has moved, but not that it stood still.
        """
        if step.number == 1:
            self._take_checksums(
                {w: s for w, s in step.bound.items() if w in self._doubtful}, is_early=True
            )
        return ()

    def checkup(self, step: OptimizerStep) -> Iterable[LogEntry]:
        """Compare the weights that have yet to move, and describe this step for them."""
        if not any(weight.optimizer_handle is step.optimizer_handle for weight in self._doubtful):
            return ()
        self._take_checksums(
            {w: subject for w, subject in step.bound.items() if w in self._doubtful}
        )
        self.loop.read(step.number)
        return self.before_step(step)

    def at_end(self, has_died: bool) -> Iterable[LogEntry]:
        """Take a last checksum of the weights that have yet to move."""
        if not (has_died or self.loop.log.is_predicted):
            self._take_checksums(self.loop.roster.binding(self._doubtful))
        return ()

    def _doubt_if_still(self, weight: Weight) -> None:
        """Start to compare a weight again if the observer finds it newly still, or without a rate.

        The observer compares only a sample of a weight, so checksums must confirm it.
        """
        streaks = weight.streaks()
        since = (streaks.get(each, Streak()) for each in (Condition.STILL, Condition.NO_RATE))
        first = max((streak.first_step for streak in since if streak.length), default=0)
        if first > self._doubted_since.get(weight, 1) and weight not in self._doubtful:
            self._doubted_since[weight] = first
            self._snapshots.pop(weight, None)
            self._at_steps.pop(weight, None)
            self._doubtful.add(weight)

    def _take_checksums(self, bound: Bound, is_early: bool = False) -> None:
        """Queue a checksum of each weight that has none, or may have been updated since its last.

        `is_early` means straight after a step, and then all of them are taken.
        """
        steps: dict[Weight, int] = {}
        due = []
        for weight in bound:
            handle = weight.optimizer_handle
            steps[weight] = handle.steps if handle else self._any_steps()
            last = self._snapshots.get(weight)
            if last is None or last.steps != steps[weight] or is_early:
                due.append(weight)
        if due:
            self._doubtful.update(due)
            memories = {weight: memory_of(bound[weight]) for weight in due}
            sums = C.Checksums([*memories.values()])
            snapshots = [
                (w, _Snapshot(None, _tensor_key(w), steps[w], form_of(memories[w]))) for w in due
            ]
            self.loop.batch.add(sums, functools.partial(self._compare, snapshots, is_early))

    def _any_steps(self) -> int:
        """Return a count that grows with every pass and step.

        It stands in for the steps of a weight that no optimizer is seen to hold, since any pass may
        have an update before it.
        """
        return self.loop.log.passes + sum(h.steps for h in self._rates)

    def _compare(
        self, snapshots: list[tuple[Weight, _Snapshot]], is_early: bool, sums: C.Checksums
    ) -> Iterator[LogEntry]:
        """Compare each checksum with the weight's last, and log whether the weight has moved."""
        for (weight, snapshot), checksum in zip(snapshots, sums.results, strict=True):
            before, is_held = self._snapshots.get(weight), snapshot.tensor[1]
            if before and before.form != snapshot.form:
                self._at_steps.pop(weight, None)
                before = None
            if (
                before is None
                or before.checksum is None
                or checksum in (None, C.CHECKSUM_OF_NOTHING)
            ):
                self._snapshots[weight] = snapshot._replace(checksum=checksum)
                if checksum is None:
                    yield Compared(weight.number, None, is_held)
                elif checksum == C.CHECKSUM_OF_NOTHING:  # the other ranks have all of it
                    self._doubtful.discard(weight)
                    yield Compared(weight.number, True, is_held)
            elif is_early:
                if checksum != before.checksum:
                    yield Compared(weight.number, True, is_held, is_early=True)
            elif checksum != before.checksum:
                self._snapshots[weight] = snapshot._replace(
                    checksum=checksum, moves=before.moves + 1
                )
                # One change without an optimizer may be a clamp, or a checkpoint that was loaded.
                if is_held or before.moves:
                    self._doubtful.discard(weight)
                yield Compared(weight.number, True, is_held)
            else:
                self._snapshots[weight] = before._replace(
                    steps=snapshot.steps, has_stood_still=True
                )
                yield Compared(weight.number, False, is_held)

    def _compare_at_step(self, still: list[Weight], sums: C.Checksums) -> Iterator[LogEntry]:
        """Log that a weight has moved if its checksum differs from one step to another.

        A pass may be given other values than the step is, such as their signs.
        """
        for weight, checksum in zip(still, sums.results, strict=True):
            if self._at_steps.setdefault(weight, checksum) != checksum:
                self._doubtful.discard(weight)
                yield Compared(weight.number, True, is_held=True)

    def _describe_still_steps(
        self, bound: Bound, tensors: dict[Weight, Tensor], step: OptimizerStep | None
    ) -> Iterator[LogEntry]:
        """Yield a StillWeightStep for each of these weights that has stood still.

        `step` is None for an update by hand. This reads only weights that stand still, so it can
        afford to wait for the device.
        """
        still = [
            w
            for w in bound
            if w in self._doubtful and w in self._snapshots and self._snapshots[w].has_stood_still
        ]
        if not still or not (C.may_run_ops() and may_read_devices()):
            return
        if step:
            site = Site.of_caller()
            sums = C.Checksums([memory_of(bound[weight]) for weight in still])
            self.loop.batch.add(sums, functools.partial(self._compare_at_step, still))
            rates = optimizers.rates(step.optimizer)
            before = self._rates.get(step.optimizer_handle, rates)
            groups = optimizers.group_numbers(step.optimizer)
        else:
            site = Site()
            rates = before = [_USUAL_RATE]
            groups = {}
        for weight in still:
            own, held = memory_of(bound[weight]), tensors.get(weight)
            if is_part_of_its_gradient(held):  # whose values may all be for other ranks
                continue
            group = groups.get(id(held), rates.index(max(rates)))
            is_rising = rates[group : group + 1] > before[group : group + 1]
            rate = Rate.RISING if is_rising else Rate.SETTLED
            if rates[group] == 0:
                rate = Rate.ZERO_BY_CHOICE if any(rates) else Rate.ZERO
            if step and self._may_be_warming_up(step):
                rate = Rate.RISING
            has_left = weight.holding is Holding.MASTER and _differs_from_master(own, held)
            is_torchs = step is not None and optimizers.is_torchs(step.optimizer)
            yield StillWeightStep(
                weight.number, rate, _is_large(rates[group], held), is_torchs, has_left, site
            )

    def _may_be_warming_up(self, step: OptimizerStep) -> bool:
        """Return whether the optimizer seems to have a schedule of its own, which `lr` hides."""
        if optimizers.is_torchs(step.optimizer) or step.number > _LONGEST_OWN_WARM_UP:
            return False
        now = optimizers.other_numbers(step.optimizer)
        return self._settings.get(step.optimizer_handle, now) != now

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Overrule or annotate the verdicts on weights that get a gradient and do not move."""
        movement = Movement(log)
        still_steps: dict[int, list[StillWeightStep]] = {}
        for entry, _ in sorted(log.seen(StillWeightStep).items(), key=lambda pair: pair[1].last):
            still_steps.setdefault(entry.weight, []).append(entry)
        sound: dict[int, WeightLog] = {}  # the weights that get a gradient and are not frozen now
        for number, weight in log.weights.items():
            own = draft.verdict_on(weight.record.identity)
            if own and own.is_sound and not weight.streak(Condition.FROZEN).length:
                sound[number] = weight
        with_rate = {_owner(w) for w in sound.values() if not w.streak(Condition.NO_RATE).length}
        moving = {_owner(w) for number, w in log.weights.items() if movement.has_moved(number)}
        draft.have_moved = bool(sound) and all(map(movement.has_moved, sound))
        for number, weight in sound.items():
            if movement.has_moved(number) and movement.has_stopped(number):
                draft.have_moved = False
                has_rate = _owner(weight) in with_rate
                late = _why_still_late(log, weight, still_steps.get(number, []), has_rate)
                if late:
                    draft.overrule(weight.record.identity, late)
            if (
                movement.has_moved(number)
                or number not in still_steps
                or not _has_had_values(weight, movement.last_still(number))
            ):
                continue
            verdict = _why_still(weight, still_steps[number], _owner(weight) in moving)
            identity = weight.record.identity
            if isinstance(verdict, Verdict):
                draft.overrule(identity, dataclasses.replace(verdict, so_far=not log.has_ended))
            elif verdict:
                draft.note_on(identity, verdict)
        unread = [
            w.record.identity for n, w in sound.items() if w.outcomes and movement.is_unread(n)
        ]
        if names := draft.summary(unread):
            draft.missing.append(
                f"The values of {names} could not be read, so it is unknown whether they move."
            )


class Movement:
    """Answers, from a log, whether each weight moves."""

    def __init__(self, log: Log) -> None:
        self._log, self._seen = log, log.seen(Compared)

    def _key(self, number: int, has_moved: bool | None) -> Compared:
        """Return the entry that the log would have for this result of a comparison."""
        return Compared(number, has_moved, bool(self._log.weights[number].record.optimizer))

    def has_moved(self, number: int) -> bool:
        """Return whether the weight was seen to be updated.

        If no optimizer holds it and it has also stood still, one change is not enough.
        """
        key = self._key(number, True)
        has_stood_still = self._key(number, False) in self._seen
        if span := self._seen.get(key):
            return key.is_held or not has_stood_still or span.times > 1
        return not has_stood_still and dataclasses.replace(key, is_early=True) in self._seen

    def has_stopped(self, number: int) -> bool:
        """Return whether checksums or its rate show that the weight has stopped moving."""
        weight = self._log.weights[number]
        still = weight.streak(Condition.STILL)
        if not still.is_for_good():
            return False
        moved = self._seen.get(self._key(number, True))
        is_refuted = moved is not None and moved.last > still.first_step + 1
        is_confirmed = self.last_still(number) > still.first_step and not is_refuted
        return is_confirmed or weight.streak(Condition.NO_RATE).length > 0

    def last_still(self, number: int) -> int:
        """Return the last step before which the weight was found unchanged, or 0 if none."""
        span = self._seen.get(self._key(number, False))
        return span.last if span else 0

    def is_unread(self, number: int) -> bool:
        """Return whether the weight's values were asked for, and could never be compared."""
        if self._key(number, None) not in self._seen:
            return False
        return not any(self._key(number, has_moved) in self._seen for has_moved in (False, True))


def _tensor_key(weight: Weight) -> tuple[int, bool]:
    """Return the id of the weight's tensor, and whether an optimizer holds it."""
    return weight.tensor_id, weight.optimizer_handle is not None


def _owner(weight: WeightLog) -> object:
    """Return a key that is equal for weights that one optimizer, or one update by hand, moves."""
    return weight.record.optimizer or ("by hand", weight.record.model)


def _is_large(rate: float, held: Tensor | None) -> bool:
    """Return whether the rate times the gradient is enough to change the weight in float32."""
    grad, values = local_values(grad_of(held)), local_values(held)
    if grad is None or values is None or not (grad.numel() and values.numel()):
        return False
    return bool(grad.abs().max().float() * rate > values.abs().max().float() * 2**-22)


def _differs_from_master(own: Tensor, master: Tensor | None) -> bool:
    """Return whether the weight differs from its master copy, cast to the weight's dtype."""
    values, copy = local_values(own), local_values(master)
    return values is not None and copy is not None and not torch.equal(copy.to(values), values)


def _has_had_values(weight: WeightLog, step: int) -> bool:
    """Return whether the weight may have had a gradient other than zeros before this step.

    A gradient of zeros rightly moves nothing.
    """
    if weight.record.optimizer or weight.record.role is not Role.PARAMETER:
        return any(o.grad >= Grad.UNREAD and s.first < step for o, s in weight.outcomes.items())
    return True


def _why_still_late(
    log: Log, weight: WeightLog, still_steps: list[StillWeightStep], has_rate: bool
) -> Verdict | None:
    """Return why a weight that moved at first has stopped, or None if that is no fault.

    It may rightly stop as it converges, or at the very end. `has_rate` says whether any group of
    its optimizer still has a learning rate.
    """
    still, no_rate = weight.streak(Condition.STILL), weight.streak(Condition.NO_RATE)
    least = max(_LEAST_STEPS, _LEAST_SHARE * weight.ticks)
    if still.length < least or not still_steps:
        return None
    if no_rate.length >= least:
        if has_rate:
            return None  # one group is held still, while others learn
        verdict = updates.rate_has_vanished(still_steps[-1].site, no_rate.length, weight.ticks)
        first = no_rate.first_step
    elif still_steps[-1].master_has_left:
        verdict, first = updates.not_copied_back(still_steps[-1].site), still.first_step
    elif still_steps[-1].is_large and not weight.record.is_half and weight.record.optimizer:
        verdict, first = updates.left_unchanged(still_steps[-1].site), still.first_step
    else:
        return None
    return dataclasses.replace(verdict, step=first, so_far=not log.has_ended)


def _why_still(
    weight: WeightLog, still_steps: list[StillWeightStep], others_move: bool
) -> Verdict | str | None:
    """Return why a weight has never moved: a verdict for a fault, a string for a note, or None."""
    record, last = weight.record, still_steps[-1]
    rates = {entry.rate for entry in still_steps}
    if not record.optimizer:
        is_left_out = others_move and last.is_large and not record.is_half
        return updates.left_out_by_hand() if is_left_out else None
    if rates == {Rate.ZERO}:
        return updates.rate_is_zero(last.site)
    if rates <= {Rate.ZERO, Rate.ZERO_BY_CHOICE}:
        return updates.HELD_STILL
    if last.master_has_left:
        return updates.not_copied_back(last.site)
    if last.rate is Rate.RISING:
        return updates.WARMING_UP
    if record.is_half:
        if last.is_torchs and record.holding in (Holding.ITSELF, Holding.SHARE):
            return updates.rounded_away(last.site, is_half=True)
        if others_move or not last.is_torchs:
            return updates.MAY_BE_ROUNDED
        return updates.rounded_away(last.site, is_half=False)
    if any(entry.is_large for entry in still_steps):
        return updates.left_unchanged(last.site)
    if others_move:
        return updates.TOO_SMALL
    return updates.rounded_away(last.site, is_half=False)
