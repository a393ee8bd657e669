"""Check that the replicas of a weight agree. Each rank logs checksums, which are then compared."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import updates
from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.checks.check import BackwardPass, Check, Hooks, LogEntries, Loop, OptimizerStep
from gradwalk._debug.clock import is_milestone
from gradwalk._debug.evidence import frameworks, placement, source
from gradwalk._debug.evidence.subjects import Subject
from gradwalk._debug.evidence.trace import Recording, Site
from gradwalk._debug.log.log import Holding, Log, LogEntry
from gradwalk._debug.log.weight import Bound, Weight, grad_of, memory_of
from gradwalk._debug.torch_ import frames, patches
from gradwalk._walk.arguments import requires_grad
from gradwalk._walk.load import C

#: Checksums are kept for only this many of the latest steps at which they were taken.
_STEPS_KEPT = 3


@dataclasses.dataclass
class RankSums:
    """One rank's checksums. Its size depends on the model alone."""

    #: By weight, a key that is equal on the ranks that hold its replicas. It is a hash of the ranks
    #: that DDP or its DTensor names. Where nothing names them, it is 0 followed by the checksums of
    #: the weight's first values and its first two gradients.
    origins: dict[int, tuple[int | None, ...]] = dataclasses.field(default_factory=dict)
    #: The checksums of the weights, by the number of steps taken and then by weight.
    by_step: dict[int, dict[int, int | None]] = dataclasses.field(default_factory=dict)
    final: dict[int, int | None] = dataclasses.field(default_factory=dict)  # by weight
    #: By weight, the number of its last step, and a digest of its values before that.
    before_last_step: dict[int, tuple[int, float]] = dataclasses.field(default_factory=dict)
    is_uneven: bool = False  # under Join, one rank's nth step is not another's
    #: By step, a digest of one small weight, which shows if the replicas agree again now and then.
    witness: dict[int, float] = dataclasses.field(default_factory=dict)
    blame: Verdict | None = None  # the verdict to give if the replicas turn out to differ


@dataclasses.dataclass(frozen=True)
class Diverged(LogEntry):
    """These weights have different values on ranks that should hold equal replicas."""

    weights: frozenset[int]
    verdict: Verdict


class Replicas(Check):
    """Takes checksums of the replicated weights on each rank, and compares them across ranks."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._sums = RankSums()
        self._weights: dict[Weight, bool] = {}  # whether DDP or a DTensor names the replicas
        self._witness: Weight | None = None
        self._no_sync = Site()

    def begin(self, hooks: Hooks) -> None:
        hooks.listen(patches.after_no_sync, self._note_no_sync)
        self.loop.events.log_is_read.append(self._copy_witness)

    def _note_no_sync(self, wrapper: object) -> None:
        """Remember the user's line that first called no_sync()."""
        if self._no_sync.place is None and (users := frames.users_first(frames.stack())[0]):
            self._no_sync = Site(source.place_at(users[0].f_code.co_filename, users[0].f_lineno))

    def before_pass(self, running: BackwardPass) -> None:
        """Take the checksums that are due, and start to follow new weights that may be replicas."""
        if self.loop.log.ranks == 1:
            return
        self._take_checksums(
            {w: s for w, s in running.bound.items() if w in self._weights}, is_milestone
        )
        new = {
            weight: subject
            for weight, subject in running.bound.items()
            if weight not in self._weights and _may_be_replica(weight, subject)
        }
        if not new:
            return
        named = {
            key: tuple(torch.distributed.get_process_group_ranks(wrapper.process_group))
            for wrapper in self._wrappers(new)
            for key in frameworks.averaged_by(wrapper)
        }
        for weight, subject in new.items():
            ranks = named.get(weight.tensor_id)
            if placement.is_dtensor(subject.held):
                ranks = placement.replicas_of(subject.held)
            self._weights[weight] = ranks is not None
            self._sums.origins[weight.number] = (hash(ranks) if ranks else 0,)
        unnamed = {weight: subject for weight, subject in new.items() if not self._weights[weight]}
        self._add_to_origins(unnamed, map(memory_of, unnamed.values()))
        if self._witness is None:
            # Prefer a weight whose replicas are named, and then the smallest.
            self._witness = min(new, key=lambda w: (not self._weights[w], new[w].values))
        self.loop.log.of_rank[__name__] = self._sums
        self._copy_witness()

    def after_pass(self, running: BackwardPass) -> Iterable[LogEntry]:
        """Add the first two gradients to the keys of the weights whose replicas nothing names."""
        is_first = running.step <= 2 and self.loop.log.passes <= self.loop.log.stepped_after
        if self._weights and is_first and running.may_read_grads:
            own = {w: s for w, s in running.bound.items() if self._weights.get(w) is False}
            self._add_to_origins(own, (grad_of(subject.held) for subject in own.values()))
        return ()

    def _add_to_origins(self, bound: Bound, tensors: Iterable[Tensor | None]) -> None:
        """Queue a checksum of one tensor for each weight, to extend its key in `origins`."""
        numbers, listed = [weight.number for weight in bound], list(tensors)
        checks, origins = self.loop.batch.check(listed), self._sums.origins

        def receive(sums: C.Checksums) -> Iterable[LogEntry]:
            for index, (number, checksum) in enumerate(zip(numbers, sums.results, strict=True)):
                # Gradients of zeros are equal on shards too.
                is_telling = len(origins[number]) == 1 or checks.is_nonzero(index)
                origins[number] += (checksum if is_telling else None,)
            return ()

        self.loop.batch.add(C.Checksums(listed), receive)

    def _wrappers(self, bound: Bound) -> list[DistributedDataParallel]:
        """Return the DDP wrappers in the models of these weights."""
        models = self.loop.models_of(bound)
        return [wrapper for model in models for wrapper in frameworks.wrappers_in(model)]

    def before_step(self, step: OptimizerStep) -> Iterable[LogEntry]:
        """Record what to blame, should the replicas turn out to differ."""
        if self._weights and self.loop.recorder and self.loop.last_pass:
            wrappers, sums = self._wrappers(step.bound), self._sums
            sums.is_uneven |= any(wrapper._join_config.enable for wrapper in wrappers)
            sums.blame = self._unaveraged(wrappers) or sums.blame or _blame_for_step(step)
        return ()

    def _unaveraged(self, wrappers: list[DistributedDataParallel]) -> Verdict | None:
        """Return why one of these DDP wrappers does not average all gradients, or None."""
        recording = Recording(self.loop.recorders()[0])
        ran = {id(reference()): number for number, reference in enumerate(recording.modules)}
        for wrapper in wrappers:
            inner = (ran[id(module)] for module in wrapper.module.modules() if id(module) in ran)
            if id(wrapper) not in ran and (number := next(inner, None)) is not None:
                return updates.around_ddp(Site(recording.place(recording.query.caller_of(number))))
            if not wrapper.require_forward_param_sync and self._no_sync.place:
                return updates.never_synced(self._no_sync)
            if frameworks.averages_too_few(wrapper):
                return updates.thawed_after_ddp()
        return None

    def _copy_witness(self) -> LogEntries:
        """Copy the observer's digests of the witness weight into this rank's record."""
        if self._witness and self._witness.timeline:
            self._sums.witness = dict(self._witness.timeline.windows())
        return ()

    def checkup(self, step: OptimizerStep) -> LogEntries:
        if self._weights:
            self._take_checksums(
                {w: s for w, s in step.bound.items() if w in self._weights}, is_milestone
            )
        return ()

    def at_end(self, has_died: bool) -> LogEntries:
        """Record each weight's final checksum, and its digest from before its last step."""
        if self._weights and not has_died:
            bound, sums = self.loop.roster.binding(self._weights), self._sums
            self._take_checksums(bound, bool, ahead=0)
            for weight in bound:
                if weight.timeline:
                    last = weight.timeline.steps, weight.timeline.window
                    sums.before_last_step[weight.number] = last

            def receive(found: C.Checksums) -> Iterable[LogEntry]:
                sums.final.update(zip((w.number for w in bound), found.results, strict=True))
                return ()

            self.loop.batch.add(C.Checksums(list(map(memory_of, bound.values()))), receive)
        return ()

    def _take_checksums(self, bound: Bound, is_due: Callable[[int], bool], ahead: int = 1) -> None:
        """Queue a checksum of each weight that is due and has none for its current step.

        `is_due` is asked about the number of steps taken, plus `ahead`.
        """
        by_step = self._sums.by_step
        steps = {
            w: w.optimizer_handle.steps
            for w in bound
            if w.optimizer_handle and is_due(w.optimizer_handle.steps + ahead)
        }
        due = [w for w, count in steps.items() if w.number not in by_step.get(count, ())]

        def receive(sums: C.Checksums) -> Iterable[LogEntry]:
            for weight, checksum in zip(due, sums.results, strict=True):
                by_step.setdefault(steps[weight], {})[weight.number] = checksum
            for count in sorted(by_step)[:-_STEPS_KEPT]:
                del by_step[count]
            return ()

        if due:
            self.loop.batch.add(C.Checksums([memory_of(bound[w]) for w in due]), receive)

    @staticmethod
    def compare(logs: Mapping[int, Log]) -> Mapping[int, Iterable[LogEntry]]:
        """Return, by rank, the weights whose replicas have come to differ and stay different."""
        sums: dict[int, RankSums] = {
            r: log.of_rank[__name__] for r, log in logs.items() if __name__ in log.of_rank
        }
        found = collections.defaultdict[int, set[int]](set)
        meet_again = functools.cache(lambda ranks: _meet_again([sums[rank] for rank in ranks]))
        for members in _sets_of_replicas(logs, sums):
            if _have_parted(members, sums) and not meet_again(tuple(rank for rank, _ in members)):
                for rank, number in members:
                    found[rank].add(number)
        entries: dict[int, list[LogEntry]] = {}
        for rank, numbers in found.items():
            if blame := sums[rank].blame:
                entries[rank] = [Diverged(frozenset(numbers), blame)]
        return entries

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Overrule the verdict on each weight whose replicas have diverged."""
        for diverged in log.seen(Diverged):
            for identity in log.identities(diverged.weights):
                draft.overrule(identity, diverged.verdict)


def _may_be_replica(weight: Weight, subject: Subject) -> bool:
    """Return whether the weight is trained, and other ranks may hold the same values of it."""
    if not requires_grad(subject.value) or weight.holding in (Holding.NOT, Holding.FLAT_MASTER):
        return False
    if placement.is_dtensor(subject.held):
        return len(placement.replicas_of(subject.held)) > 1
    return weight.holding is not Holding.SHARE


def _blame_for_step(step: OptimizerStep) -> Verdict:
    """Return the verdict that blames the step itself, for when DDP is not seen to be at fault."""
    own = [tensor for tensor in step.tensors.values() if placement.is_dtensor(tensor)]
    if any(placement.is_partial_sum(grad_of(tensor)) for tensor in own):
        return updates.partial_sum_applied(Site.of_caller())
    return updates.stepped_apart(Site.of_caller(), are_dtensors=bool(own))


def _sets_of_replicas(
    logs: Mapping[int, Log], sums: Mapping[int, RankSums]
) -> Iterator[list[tuple[int, int]]]:
    """Return each set of replicas, as pairs of a rank and the weight's number on that rank."""
    alike = collections.defaultdict(list)
    for rank, own in sums.items():
        weights, stage = logs[rank].weights, logs[rank].stage
        for number, origin in own.origins.items():
            is_known = origin[0] or (None not in origin and len(origin) > 2)
            if is_known and number in weights:
                alike[stage, weights[number].record.identity.name, origin].append((rank, number))
    return (members for members in alike.values() if len(members) > 1)


def _have_parted(members: Sequence[tuple[int, int]], sums: Mapping[int, RankSums]) -> bool:
    """Return whether the replicas of one weight have come to differ.

    Unless the final values settle it, they must differ at the last two checksums that all ranks
    have taken, since the very last may follow the loading of a checkpoint.
    """
    final = {sums[rank].final.get(number) for rank, number in members}
    has_ended = None not in final
    if has_ended and len(final) == 1:
        return False
    if any(sums[rank].is_uneven for rank, _ in members):
        return has_ended and len(final) > 1
    lasts = [sums[rank].before_last_step.get(number, (0, 0.0)) for rank, number in members]
    took_same_steps = len({steps for steps, _ in lasts}) == 1
    # The digests are compared by repr, so that NaN equals NaN.
    if has_ended and took_same_steps and len(set(map(repr, lasts))) > 1:
        return True
    differences = 0
    for steps in sorted(sums[members[0][0]].by_step, reverse=True):
        values = {sums[rank].by_step.get(steps, {}).get(number) for rank, number in members}
        if None not in values and differences < 2:
            if len(values) == 1:
                return False
            differences += 1
    return differences > 0


def _meet_again(ranks: Sequence[RankSums]) -> bool:
    """Return whether the witness weight agrees again after it has differed, as under local SGD."""
    have_parted = False
    for steps in sorted(ranks[0].witness):
        values = {each.witness.get(steps) for each in ranks}
        if None in values:
            continue
        if len(values) > 1:
            have_parted = True
        elif have_parted:
            return True
    return False
