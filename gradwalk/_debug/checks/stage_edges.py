"""Find a cut at the input of a pipeline stage, which leaves the stages before it with zeros."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from gradwalk._debug.causes.decide import Diagnosis
from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.checks.check import BackwardPass, Check
from gradwalk._debug.clock import is_milestone
from gradwalk._debug.evidence import frameworks
from gradwalk._debug.evidence.case import Evidence
from gradwalk._debug.evidence.subjects import Subject
from gradwalk._debug.evidence.variables import Variables
from gradwalk._debug.log.log import Grad, Log, LogEntry
from gradwalk._debug.torch_ import frames, objects


@dataclasses.dataclass(frozen=True)
class EdgeCut(LogEntry):
    """A pass has missed a tensor that came from another rank."""

    verdict: Verdict


class StageEdges(Check):
    """Finds a cut on one rank, and blames it for the empty gradients on the others."""

    def after_pass(self, running: BackwardPass) -> Iterator[LogEntry]:
        """Name this rank's stage in the log, and log each input of the stage that is cut off."""
        log, evidence, recording = self.loop.log, running.evidence, running.recording
        if log.ranks <= 1 or not is_milestone(log.passes + 1):
            return
        world = frameworks.world()
        if not (world and recording and frameworks.passes_tensors(recording.recorder)):
            return
        variables, kinds = Variables(frames.stack()), frameworks.stage_classes()
        stages = [each for each in variables.of_type(object) if objects.is_a(each, kinds)]
        indices = [vars(stage)["stage_index"] for stage in stages]
        if not log.stage:
            log.stage = f"stage{min(indices)}" if indices else f"rank{world.rank}"
        subjects = [
            Subject.of("input", tensor)
            for tensor in frameworks.inputs_of_stage() or variables.of_type(Tensor)
            if tensor.requires_grad and tensor.is_leaf and not isinstance(tensor, nn.Parameter)
        ]
        about = recording.about([subject.value for subject in subjects])
        inputs = Evidence(evidence.outputs, subjects, about.recorder, True, recording=about)
        verdicts = Diagnosis(inputs).verdicts()
        yield from (EdgeCut(verdict.stripped()) for verdict in verdicts if verdict.is_cut)

    @staticmethod
    def compare(logs: Mapping[int, Log]) -> Mapping[int, Iterable[LogEntry]]:
        """Give every rank the last of the cuts that the ranks have logged."""
        cuts = list(dict.fromkeys(cut for log in logs.values() for cut in log.seen(EdgeCut)))
        return dict.fromkeys(logs, cuts[-1:])

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Blame the last cut for each weight that passes reached, but that never got values."""
        cuts = list(log.seen(EdgeCut))
        if not cuts:
            return
        verdict = cuts[-1].verdict.noting("That is the input of a later stage of the pipeline.")
        for weight in log.weights.values():
            is_empty = all(outcome.grad < Grad.UNREAD for outcome in weight.outcomes)
            if weight.outcomes and is_empty and weight.was_reached:
                draft.add(weight.record.identity, verdict)
