"""Pair each backward pass with the steps that apply it, and look for idle terms in its loss."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from gradwalk._causes.idle_terms import IdleTerms
from gradwalk._causes.verdict import Verdict
from gradwalk._evidence.case import Evidence
from gradwalk._evidence.trace import Recording

_MAX_WAITING_PASSES = 32


class LossTerms:
    """All steps between a pass and the next count, since a term may train another optimizer's."""

    def __init__(self) -> None:
        self._terms = IdleTerms()
        self._found: list[Verdict] = []
        self._passes: list[tuple[Recording, list[int]]] = []  # with the ids of what is held
        self._step = 0
        self._applied: set[int] = set()

    def add_pass(self, evidence: Evidence, is_due: bool) -> None:
        self._settle()
        if is_due and evidence.recorder is not None:
            recording = Recording(evidence.recorder, evidence.outputs, evidence.inputs)
            held = [id(subject.held) for subject in evidence.subjects]
            self._passes = [*self._passes[1 - _MAX_WAITING_PASSES :], (recording, held)]

    def add_step(self, tensors: list[Tensor], step: int) -> None:
        self._step = step
        self._applied.update(map(id, tensors))

    def _settle(self) -> None:
        if not self._applied:
            return
        passes, applied, self._passes, self._applied = self._passes, self._applied, [], set()
        for recording, held in passes:
            own = [index for index, key in enumerate(held) if key in applied]
            found = self._terms.find(recording, own)
            self._found += [dataclasses.replace(verdict, step=self._step) for verdict in found]

    def finish(self) -> None:
        """Passes that no step has followed are let go."""
        self._settle()
        self._passes = []

    @property
    def warnings(self) -> list[Verdict]:
        return self._found
