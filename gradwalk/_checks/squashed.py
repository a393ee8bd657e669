"""Warn of probabilities that are the input of a loss which wants logits, or their logarithms."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from gradwalk._causes.findings import Draft
from gradwalk._causes.rules.squashed import LOSSES, SQUASHES, squashed_twice
from gradwalk._checks.check import Check, Pass
from gradwalk._evidence.trace import Op, Recording
from gradwalk._extension.load import C
from gradwalk._log.log import Log
from gradwalk._log.records import Alarm, Sighting


@dataclasses.dataclass(frozen=True)
class SquashedInput(Alarm):
    pass


class SquashedTwice(Check):
    def after_pass(self, running: Pass) -> Iterator[Sighting]:
        recording = running.recording
        if recording and any(map(recording.recorder.has_run, SQUASHES)):
            for loss in running.ops_named(*LOSSES):
                if (maker := _maker_of_input(recording, loss)).name in SQUASHES:
                    yield SquashedInput(squashed_twice(maker, loss).stripped())

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        draft.warnings += (each.verdict for each in log.seen(SquashedInput))


def _maker_of_input(recording: Recording, op: Op) -> Op:
    """Past views, casts and slices. Not past a join, of which a slice may take only the logits."""
    while sources := recording.sources(op):
        op = sources[0]
        if op.kind != C.OpKind.REARRANGE or C.rearrangement_of(op.name) == C.Rearrangement.JOIN:
            break
    return op
