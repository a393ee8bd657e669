"""Warn of probabilities that are the input of a loss which wants logits, or their logarithms."""

from collections.abc import Iterator

from gradwalk._debug.causes.rules.suspicious import LOSSES, SQUASHES, squashed_twice
from gradwalk._debug.checks.check import BackwardPass, Check
from gradwalk._debug.evidence.trace import Op, Recording
from gradwalk._debug.log.log import LogEntry, Warned
from gradwalk._walk.load import C


class SquashedTwice(Check):
    """Warns of a softmax or the like that feeds a loss which applies its own."""

    def after_pass(self, running: BackwardPass) -> Iterator[LogEntry]:
        """Warn of each loss in this pass whose input was made by one of the SQUASHES."""
        recording = running.recording
        if recording and any(map(recording.recorder.has_run, SQUASHES)):
            for loss in running.ops_named(*LOSSES):
                maker = _maker_of_input(recording, loss)
                if maker.name in SQUASHES:
                    yield Warned(squashed_twice(maker, loss).stripped())


def _maker_of_input(recording: Recording, op: Op) -> Op:
    """Return the op that made the first input of `op`, going back past views, casts and slices.

    It does not go past a join, since a slice of that may take only the logits.
    """
    while sources := recording.sources(op):
        op = sources[0]
        if op.kind != C.OpKind.REARRANGE or C.rearrangement_of(op.name) == C.Rearrangement.JOIN:
            break
    return op
