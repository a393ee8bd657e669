"""Find the parameters of a model that will not learn, and say why: `gradwalk.audit`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradwalk._debug import explain
from gradwalk._debug.causes import terms as loss_terms
from gradwalk._debug.causes.decide import Diagnosis
from gradwalk._debug.causes.findings import Draft, Ignore
from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.checks.judgement import judged
from gradwalk._debug.evidence import frameworks, optimizers
from gradwalk._debug.evidence.case import Evidence
from gradwalk._debug.evidence.frameworks import averaged_by, wrappers_in
from gradwalk._debug.evidence.state import buffers_kept, undisturbed
from gradwalk._debug.evidence.subjects import Subject, check_model
from gradwalk._debug.evidence.variables import Variables
from gradwalk._debug.log.log import Extras, Role
from gradwalk._debug.memory import count_memory
from gradwalk._debug.report import grouping, storage
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.names import counted
from gradwalk._debug.report.report import Report
from gradwalk._debug.session.finders import Given, Scene
from gradwalk._debug.torch_ import frames
from gradwalk._debug.trace import Trace, call_traced, paused, recorder_of
from gradwalk._walk.arguments import Endpoint, flatten_outputs
from gradwalk._walk.compiler import uncompiled
from gradwalk._walk.load import C


@uncompiled
def audit(
    model: nn.Module,
    outputs: object,
    *,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    terms: bool = False,
    ignore: str | Iterable[str] = (),
    process_group: Any = None,
    trace: Trace | None = None,
    verify: bool = False,
    memory: bool = False,
    all_cuts: bool = False,
) -> Report:
    """Find the parameters of `model` that will not learn, grouped by root cause.

    >>> model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("body", "spare")})
    >>> report = gradwalk.audit(model, lambda: model.body(torch.ones(2)).sum())
    >>> [(str(group.cause), len(group.findings)) for group in report.groups]
    [('unused', 2)]

    `outputs` is the loss or, better, a function of no arguments that computes it. The function
    runs once, traced, and the model's buffers and the random state are then restored.

    `optimizer` (one or several) adds the check that every gradient is applied. `terms=True` takes
    a mapping of named losses, and tells which trains what. Parameters that match an `ignore`
    pattern are no failure. With `process_group`, every rank calls this and gets the merged report.
    `memory=True` adds what the graph keeps for backward. On the meta device it adds what a GPU
    would keep, and the peak, for which a backward pass runs. `all_cuts=True` warns of every cut
    between a parameter and the loss, even if the parameter gets a gradient by another path.
    """
    check_model(model)
    given, patterns, recorder = optimizers.listed(optimizer), Ignore(ignore), recorder_of(trace)
    frameworks.check_group(process_group)
    if isinstance(outputs, nn.Module):
        raise TypeError("outputs is a module. Pass a function that calls it: lambda: model(batch).")
    if callable(outputs) and trace is not None:
        raise ValueError("trace is given, but audit traces a function itself. Leave trace out.")

    def audit_this_rank() -> Content:
        """Return this process's report, running the forward pass if `outputs` is a function."""
        if not callable(outputs):
            with buffers_kept(model) if verify else contextlib.nullcontext():
                return audit_result(outputs, recorder, None, whole=False)
        with undisturbed(model):
            predicts_gpu = memory and any(parameter.is_meta for parameter in model.parameters())
            if not predicts_gpu:
                return audit_result(*_run_traced(outputs), None, whole=True)
            from gradwalk._models import cuda_kernels, peak

            passes = peak.Passes.of(model, outputs)
            with cuda_kernels.assumed() as kernels:
                result, own_recorder = _run_traced(passes)
                content = audit_result(result, own_recorder, kernels, whole=True)
                assert content.memory is not None
                kept = passes.with_peak(content.memory, _roots(result, terms, Draft()))
                return dataclasses.replace(content, memory=kept)

    def audit_result(
        result: object, own_recorder: C.Recorder | None, kernels: Iterable[str] | None, whole: bool
    ) -> Content:
        """Judge the result of a forward pass. `whole` says that the trace has all of that pass."""
        draft = Draft(ignore=patterns)
        roots = _roots(result, terms, draft)
        kept = count_memory(roots, model, own_recorder, kernels) if memory else None
        parameters = _judge(
            draft, model, roots, given, own_recorder, Extras(all_cuts, verify), whole
        )
        if terms:
            loss_terms.judge(draft, result, parameters, own_recorder, whole)
        return dataclasses.replace(draft.finish(), memory=kept)

    with paused():
        if process_group is None:
            return Report(audit_this_rank())
        texts = frameworks.from_all_ranks(lambda: storage.dump(audit_this_rank()), process_group)
        return Report(grouping.of_ranks({rank: storage.load(text) for rank, text in texts.items()}))


def _run_traced(function: Callable[[], object]) -> tuple[object, C.Recorder | None]:
    """Call `function` under a new trace, and return its result and the trace's recorder."""
    with paused(False), Trace(checks_values=True) as trace:
        return call_traced(function), recorder_of(trace)


def _roots(outputs: object, terms: bool, draft: Draft) -> list[Endpoint]:
    """Return the tensors that the backward pass would start from.

    Of a mapping with a `loss` entry, only that entry is used, and `draft` gets a note saying so.
    """
    if terms:
        loss_terms.check(outputs)
    elif isinstance(outputs, Mapping) and outputs.get("loss") is not None:
        outputs = outputs["loss"]
        draft.notes.append("Only the `loss` entry of the outputs was used.")
    elif isinstance(outputs, Mapping) and "loss" in outputs:
        draft.notes.append("The `loss` entry of the outputs is None, so the others were used.")
    return flatten_outputs(outputs)


def _judge(
    draft: Draft,
    model: nn.Module,
    roots: list[Endpoint],
    given: Sequence[Optimizer] | None,
    recorder: C.Recorder | None,
    extras: Extras,
    whole: bool,
) -> list[Subject]:
    """Add the findings on the predicted pass to `draft`, and return the model's parameters."""
    loop = explain.new_loop(recorder)
    loop.log.extras = Extras(extras.all_cuts)
    finder, graph = Given(model, given), C.GraphQuery(roots)
    finder.begin(loop.log, loop.roster)
    leaves = graph.leaves()
    if given is not None:
        finder.search(Scene(Variables(frames.stack()), [], leaves))
    for handle, optimizer in loop.roster.optimizers().items():
        loop.roster.match_masters(handle, optimizer)
    bound = loop.roster.everything() | loop.roster.owning(leaves)
    evidence = Evidence(roots, [*bound.values()], recorder, whole, [model], whole, graph)
    diagnosis = Diagnosis(evidence)
    verdicts = diagnosis.verdicts(extras.verify)
    explain.predict(loop, bound, evidence, verdicts, C.Demand.EVERYTHING)
    judged(loop.log, draft)
    parameters = [subject for weight, subject in bound.items() if weight.role is Role.PARAMETER]
    draft.notes += [*diagnosis.notes, *_ddp_advice(model, parameters, verdicts)]
    return parameters


def _ddp_advice(model: nn.Module, parameters: list[Subject], verdicts: list[Verdict]) -> list[str]:
    """Say whether DDP needs find_unused_parameters for this batch."""
    ddp = next(iter(wrappers_in(model)), None)
    if ddp is None:
        return []
    waited_for = averaged_by(ddp)
    statuses = [
        verdict.status
        for parameter, verdict in zip(parameters, verdicts, strict=False)
        if id(parameter.held) in waited_for
    ]
    setting = f"It is {'on' if ddp.find_unused_parameters else 'off'}."
    if ddp.static_graph:
        setting += " With static_graph, DDP does without it while every batch uses the same ones."
    if missed := statuses.count("unreachable"):
        return [
            "DDP: this batch needs find_unused_parameters=True, for "
            f"{counted(missed, 'parameter')}. {setting}"
        ]
    if "unknown" in statuses:
        return [f"DDP: whether this batch needs find_unused_parameters=True is unknown. {setting}"]
    return [f"DDP: this batch does not need find_unused_parameters. {setting}"]
