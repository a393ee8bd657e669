"""Find a weight that moves, while every pass goes through one cast that was made of it earlier."""

import dataclasses
from collections.abc import Iterator

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import stand_ins
from gradwalk._debug.checks.check import BackwardPass, Check, Loop
from gradwalk._debug.evidence import source
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.log.log import Log, LogEntry, UrgentEntry
from gradwalk._debug.log.weight import Weight
from gradwalk._debug.torch_ import frames


@dataclasses.dataclass(frozen=True)
class OldCast(UrgentEntry):
    """Passes still go through a cast of these weights that was made before their last step."""


class OldCasts(Check):
    """Finds a cast node that is still in the graph after its weight has been stepped."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        #: For each weight, the thread and sequence number of its cast's node, and the steps that
        #: the weight had taken when that node was first seen.
        self._casts: dict[Weight, tuple[tuple[int, int], int]] = {}

    def after_pass(self, running: BackwardPass) -> Iterator[LogEntry]:
        """Log the weights whose newest use is the same cast node as before an optimizer step."""
        if not (self.loop.observer and running.recording and running.is_scanned):
            return
        users = running.evidence.graph.newest_users(running.evidence.inputs)
        before, old = self._casts, []
        # Passes may take turns between models, so those that this one misses are remembered.
        self._casts = {
            weight: cast
            for weight, cast in before.items()
            if weight not in running.bound and weight.owner and weight.owner.get() is not None
        }
        for weight, user in zip(running.bound, users, strict=True):
            handle = weight.optimizer_handle
            if user is None or not handle or not user.name.startswith("ToCopyBackward"):
                continue
            node = user.thread_id, user.sequence_nr
            if weight in before and before[weight][0] == node:
                steps_at_first = before[weight][1]
            else:
                steps_at_first = handle.steps
            self._casts[weight] = node, steps_at_first
            if steps_at_first < handle.steps:
                old.append((weight.number, user))
        if old:
            op, block = running.recording.op_of(old[0][1]), _autocast_around_caller()
            site_of_cast = op.site if op else Site()
            verdict = stand_ins.old_cast(block or site_of_cast, block is not None)
            yield OldCast(verdict.stripped(), frozenset(number for number, _ in old))

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Overrule the verdict on each weight that is used through an old cast."""
        for cast, span in log.seen(OldCast).items():
            for identity in log.identities(cast.weights):
                draft.overrule(identity, log.dated(cast.verdict, span))


def _autocast_around_caller() -> Site | None:
    """Return the outermost `with` of an autocast that backward() is being called inside."""
    users, _ = frames.users_first(frames.stack())
    lines = (source.place_at(frame.f_code.co_filename, frame.f_lineno) for frame in users[::-1])
    blocks = (source.block_around(line, "autocast") for line in lines)
    return next((Site(block) for block in blocks if block), None)
