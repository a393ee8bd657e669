"""Rank the rules, and try them in order. Their conditions, wording and fixes are in rules/."""

import dataclasses
from collections.abc import Callable, Sequence

from gradwalk._debug.causes.cuts import CutRule, Cuts
from gradwalk._debug.causes.rules import (
    detached,
    frozen,
    functions,
    grad_mode,
    idle,
    no_derivative,
    reached,
    stand_ins,
    unknown,
    zeros,
)
from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.evidence.case import Case, Evidence
from gradwalk._walk.arguments import requires_grad
from gradwalk._walk.engine import EngineUnavailable

#: The first rule that returns a verdict wins.
RULES: Sequence[Callable[[Case, Cuts], Verdict | None]] = (
    frozen.does_not_require_grad,
    unknown.hidden,
    no_derivative.engine_brought_none,
    # These three apply only if a gradient arrives, and the last of them then always applies.
    zeros.zero_gradient,
    reached.non_leaf,
    reached.sound,
    # From here on, no gradient arrives.
    grad_mode.inference_tensor,
    stand_ins.replaced,
    stand_ins.enabled_late,
    grad_mode.stale_cache,
    grad_mode.target_network,
    lambda case, cuts: cuts.first(case),
    no_derivative.edge_carries_nothing,
    functions.asked_inside_forward,
    stand_ins.derived_input,
    unknown.too_little_evidence,
    # From here on, the trace proves that none of the input's values reached the output.
    idle.dead_end,
    stand_ins.stale_twin,
    idle.unused,
)

#: The rules that explain a cut. The first to return a verdict wins, and the last always does.
#: Put a rule before any more general one: `discrete` takes every computing op that reaches it.
CUT_RULES: Sequence[CutRule] = (
    functions.without_create_graph,
    functions.around_function,
    no_derivative.sampled,
    stand_ins.copied,
    no_derivative.collective,
    unknown.made_by_compiler,
    grad_mode.optimizer_step,
    functions.drops_graph,
    grad_mode.no_grad,
    no_derivative.discrete,
    detached.escapes,
    detached.rewrapped,
    no_derivative.detached_to_discrete,
    detached.straight_through,
    detached.baseline,
    detached.detached,
)


class Diagnosis:
    """Gives a verdict on each input of one question, and collects `notes` on the question."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self._cuts = evidence, Cuts(CUT_RULES)
        self.notes: list[str] = []
        if evidence.recorder is not None and evidence.recorder.is_truncated():
            self.notes.append(
                f"The trace stopped at max_ops, after {evidence.recorder.ops():,} ops."
            )

    def decide(self, case: Case) -> Verdict:
        """Return the verdict of the first rule that applies to this input."""
        verdict = next(verdict for rule in RULES if (verdict := rule(case, self._cuts)))
        return reached.with_remarks(case, verdict)

    def verdicts(self, ask_engine: bool = False) -> list[Verdict]:
        """Return a verdict for each input, in order.

        With `ask_engine`, a real backward pass verifies them. If none can be run, a note says why.
        """
        evidence, indices = self.evidence, range(len(self.evidence.subjects))
        try:
            observed = evidence.ask_engine() if ask_engine else {}
        except EngineUnavailable as why:
            note = f"Not verified, since the engine cannot run: {why}."
            self.notes.append(note)
            evidence.engine_error = str(why.__cause__ or "")
            if not any(map(requires_grad, evidence.outputs)):
                note = ""  # The outputs have no graph, so the engine would have had nothing to add.
            verdicts = [self.decide(Case(evidence, index)) for index in indices]
            return [dataclasses.replace(verdict, unverified=note) for verdict in verdicts]
        verdicts = [self.decide(Case(evidence, index, observed.get(index))) for index in indices]
        for index in observed:
            verdicts[index] = dataclasses.replace(verdicts[index], verified=True)
        return verdicts
