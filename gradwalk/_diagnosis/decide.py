"""Weigh the graph, the trace and the engine, and give each input its verdict."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from torch import Tensor, nn

from gradwalk._arguments import Endpoint, requires_grad
from gradwalk._diagnosis import cuts, verify
from gradwalk._diagnosis.causes import frozen, idle, reached, severed, stand_ins, unknown
from gradwalk._diagnosis.evidence import Evidence, Home, Lead, Op
from gradwalk._diagnosis.subjects import Subject, described
from gradwalk._diagnosis.verdict import REACHED, Verdict, at, label, node_label
from gradwalk._engine import EngineUnavailable
from gradwalk._native import C
from gradwalk._report.finding import Cause
from gradwalk._torch.modules import is_lazy


class Diagnosis:
    """`whole` promises that the trace holds the entire forward pass."""

    def __init__(
        self,
        outputs: list[Endpoint],
        subjects: Sequence[Subject],
        recorder: C.Recorder | None,
        whole: bool = False,
        models: Sequence[nn.Module] = (),
    ) -> None:
        self.subjects, self._outputs, self._recorder = subjects, outputs, recorder
        self._whole, self._models = whole, models
        self._inputs = [subject.value for subject in subjects]
        self.graph = C.Graph(outputs)
        names = [s.name for s in subjects] if all(s.is_named for s in subjects) else None
        self._facts = self.graph.facts(self._inputs, names)
        self._cuts: dict[tuple[int, int | None], Verdict] = {}
        self.notes: list[str] = []
        if recorder is not None and recorder.truncated():
            self.notes.append(f"The trace stopped at max_ops, after {recorder.ops():,} ops.")

    @functools.cached_property
    def evidence(self) -> Evidence | None:
        """Made on first need, which a healthy model never has."""
        if self._recorder is None:
            return None
        evidence = Evidence(self._recorder, self._outputs, self._inputs, self._models)
        pairs = zip(self._facts, evidence.leads, strict=True)
        if any(
            f.wants_gradient and not f.open and not lead.uncut and lead.escape is not None
            for f, lead in pairs
        ):
            evidence.follow_numbers()
        return evidence

    def verdicts(self, ask_engine: bool = False) -> list[Verdict]:
        indices = range(len(self.subjects))
        try:
            observed = self._observe() if ask_engine else {}
        except EngineUnavailable as why:
            note = f"Not verified, since the engine cannot run: {why}."
            self.notes.append(note)
            # Of outputs without a graph the engine would have nothing to add.
            notes = [note] if any(map(requires_grad, self._outputs)) else []
            return [self._decide(index, None).noting(*notes) for index in indices]
        verdicts = [self._decide(index, observed.get(index)) for index in indices]
        for index in observed:
            verdicts[index] = dataclasses.replace(verdicts[index], verified=True)
        return verdicts

    def home_of(self, value: Endpoint) -> Home | None:
        if isinstance(value, nn.Parameter) and self.evidence:
            return self.evidence.homes.get(id(value))
        return None

    def _observe(self) -> dict[int, verify.Observed]:
        asked = [
            index
            for index, facts in enumerate(self._facts)
            if facts.wants_gradient and not facts.stale and not is_lazy(self._inputs[index])
        ]
        if not asked:
            return {}
        inputs, expected = [self._inputs[i] for i in asked], [self._facts[i].fed for i in asked]
        observed = verify.observe(self.graph, self._outputs, inputs, expected)
        return dict(zip(asked, observed, strict=True))

    def _decide(self, index: int, observed: verify.Observed | None) -> Verdict:
        facts = self._facts[index]
        if not facts.wants_gradient:
            return self._frozen(index)
        if facts.fed and observed is not None and observed.gradient == "none":
            if node := observed.ended_at:
                return severed.dropped(node.name, True, self._op_of(node))
            return unknown.undetermined("uncut")
        if facts.fed and facts.open:
            return self._reached(index, observed)
        if self.graph.has_checkpoint():
            return self._around_checkpoint(index)
        return self._missed(index)

    def _lead(self, index: int) -> Lead | None:
        return self.evidence.leads[index] if self.evidence else None

    def _op(self, number: int | None) -> Op | None:
        return self.evidence.op(number) if self.evidence and number is not None else None

    def _op_of(self, node: C.NodeInfo | None) -> Op | None:
        return self.evidence.op_of(node) if node and self.evidence else None

    def _cut(self, lead: Lead) -> Verdict:
        assert self.evidence and lead.cut is not None
        key = lead.cut, lead.rival_cut
        if key not in self._cuts:
            self._cuts[key] = cuts.first_cut(self.evidence, *key)
        return self._cuts[key]

    def _frozen(self, index: int) -> Verdict:
        tensor, lead = self._inputs[index], self._lead(index)
        assert isinstance(tensor, Tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        is_discrete = not (tensor.is_floating_point() or tensor.is_complex())
        lost = self._op(lead.lost_grad) if lead else None
        if lost is None or lead is None or self.evidence is None:
            return frozen.as_given(is_discrete, is_parameter)
        if lost.kind != "freeze" and (is_discrete or is_parameter):
            return dataclasses.replace(frozen.as_given(is_discrete, True), site=lost.site)
        if lost.kind != "freeze":
            return frozen.by_cut(cuts.name_cut(self.evidence, [lost]))
        home = self.home_of(tensor)
        flagged = [m for m in home.lineage if vars(m).get("requires_grad")] if home else []
        is_own = is_parameter or lost.number > (lead.made or 0)
        return frozen.by_switch(lost, is_own, type(flagged[0]).__name__ if flagged else None)

    def _reached(self, index: int, observed: verify.Observed | None) -> Verdict:
        facts, subject = self._facts[index], self.subjects[index]
        if facts.raiser and observed is None:
            return severed.raises(facts.raiser.name, self._op_of(facts.raiser))
        notes = [reached.STALE_ACCUMULATOR] if facts.stale else []
        if facts.opaque and observed is None and not self.graph.has_checkpoint():
            notes += reached.crosses(facts.opaque.name)
        is_zero = observed.gradient == "zeros" if observed else facts.fed and not facts.live
        if is_zero and observed and observed.passing:
            notes.append(reached.WAITS_FOR_FACTOR)
        elif is_zero:
            return self._zeroed(index, observed).noting(*notes)
        is_own = subject.value is subject.held
        if facts.maker and is_own and not getattr(subject.value, "retains_grad", True):
            made = self._op_of(facts.maker)
            maker = label(made) if made else node_label(facts.maker.name)
            return reached.non_leaf(maker, made).noting(*notes)
        return REACHED.noting(*notes) if notes else REACHED

    def _zeroed(self, index: int, observed: verify.Observed | None) -> Verdict:
        facts, lead = self._facts[index], self._lead(index)
        if facts.opaque and lead and lead.cut is not None:
            return reached.zeros_for_none(self._cut(lead))
        node = facts.zeroer if not facts.live or observed is None else observed.ended_at
        return reached.zero_gradient(
            node.name if node else None, self._op_of(node), always=not facts.live
        )

    def _around_checkpoint(self, index: int) -> Verdict:
        """The graph shows neither what a reentrant checkpoint uses nor what it cuts."""
        facts, lead = self._facts[index], self._lead(index)
        if lead and lead.fed and lead.cut is not None and not self._gap(index):
            return reached.zeros_for_none(self._cut(lead))
        if lead and lead.hidden and lead.uncut and not facts.fed:
            return self._reached(index, None).noting(reached.INSIDE_CHECKPOINT)
        if facts.fed and (lead is None or lead.fed or self._gap(index) or not lead.seen):
            return self._reached(index, None)
        if lead is None or self._gap(index):
            return unknown.hidden_by("checkpoint")
        return self._missed(index)

    def _gap(self, index: int) -> str:
        """Why the trace cannot prove that something did not happen, if it cannot."""
        lead = self._lead(index)
        if lead is None or self.evidence is None:
            return "untraced"
        if self._whole:
            return "" if self.evidence.gap == "source" else self.evidence.gap
        elsewhere = self._facts[index].used_elsewhere and lead.end is None and lead.cut is None
        return self.evidence.gap or ("source" if elsewhere or lead.lost else "")

    def _missed(self, index: int) -> Verdict:
        facts, subject, lead = self._facts[index], self.subjects[index], self._lead(index)
        # FSDP makes new views at each forward pass; with a source, the outputs used older ones.
        if subject.is_hidden or (subject.value is not subject.held and facts.source is not None):
            return unknown.hidden_by("fsdp")
        if lead and (swap := self._op(lead.swap)):
            use = self._op(lead.stale_use)
            verdict = stand_ins.stale_reference(use) if use else stand_ins.swapped_out(swap)
            if lead.cut is not None:
                cut = self._cut(lead)
                verdict = verdict.noting(
                    f"That one was made from it through {cut.op}{at(cut.site)}."
                )
            return verdict
        if lead and (use := self._op(lead.early_use)) and (switch := self._op(lead.enabled)):
            return stand_ins.enabled_late(switch, use)
        if lead and lead.cut is not None:
            return self._cut(lead)
        if (node := facts.dropper) and (not _routes(node) or (lead and lead.uncut)):
            return severed.dropped(node.name, node.has_derivative, self._op_of(node))
        if subject.value is subject.held and (derived := self._derived(index)):
            return derived
        if lead and lead.uncut:
            return unknown.undetermined("uncut")
        return self._abandoned(index)

    def _derived(self, index: int) -> Verdict | None:
        facts, lead = self._facts[index], self._lead(index)
        if lead and (changed := self._op(lead.changed)):
            return stand_ins.changed_after_use(changed)
        made, use = (self._op(lead.made), self._op(lead.source_use)) if lead else (None, None)
        if made and use:
            maker = label(made)
        elif facts.source is not None and facts.maker:
            maker = node_label(facts.maker.name)
        else:
            return None
        if isinstance(facts.source, tuple):
            source = f"the tensor of shape {facts.source[0]} from {node_label(facts.source[1])}"
        elif facts.source is not None:
            home = self.home_of(facts.source)
            source = self._names.get(id(facts.source)) or (
                home.name if home else f"the {described(facts.source)}"
            )
        else:
            source = "the tensor that it came from"
        return stand_ins.derived_input(maker, source, made, use)

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {id(subject.value): subject.name for subject in self.subjects}

    def _abandoned(self, index: int) -> Verdict:
        """No value of it reached the output."""
        facts, subject, lead = self._facts[index], self.subjects[index], self._lead(index)
        if (gap := self._gap(index)) or lead is None or self.evidence is None:
            return unknown.undetermined(gap)
        is_result = facts.maker is not None and subject.value is subject.held
        if is_result and not lead.seen:
            return unknown.undetermined("source")
        if end := self._op(lead.made if lead.end is None and is_result else lead.end):
            if end.kind in ("source", "unseen", "abroad"):
                return unknown.undetermined("source")
            verdict = idle.dead_end(end, self.evidence.precedes_gradient(end))
        elif isinstance(subject.value, nn.Parameter) and (
            twin := self.evidence.stale_twin(subject.value)
        ):
            return stand_ins.stale_reference(twin[1], twin[0])
        else:
            verdict = _unused(self.home_of(subject.value), self.evidence)
        escape = self._op(lead.escape)
        if escape is None or (escape.name == "pickle" and verdict.cause is Cause.UNUSED):
            return verdict  # a checkpoint holds every parameter
        if verdict.cause is Cause.UNUSED:
            verdict = idle.only_looked_at(verdict)
        if not self.evidence.number_may_return(escape.number):
            return verdict
        if not self.evidence.sources_readable:
            return unknown.undetermined("number")
        return verdict.noting(idle.may_return(escape))


def _unused(home: Home | None, evidence: Evidence) -> Verdict:
    for owner in home.lineage[:-1] if home and not home.ran else ():
        if isinstance(owner, nn.MultiheadAttention) and evidence.ran(owner):
            return idle.bypassed_by_attention()
    return idle.unused(home.ran if home else None)


def _routes(node: C.NodeInfo) -> bool:
    """These pass each element's gradient to that element alone, which is no fault of theirs."""
    return node.name.startswith(("Foreach", "_DDPSink"))
