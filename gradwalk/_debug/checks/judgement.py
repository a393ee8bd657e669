"""List the checks, and run them over logs to make the content of a report."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Mapping

from gradwalk._debug.causes.findings import Draft, Ignore
from gradwalk._debug.checks.asked import Answer, Asked
from gradwalk._debug.checks.by_hand import ChangedByHand
from gradwalk._debug.checks.check import Check
from gradwalk._debug.checks.clipping import Clipping
from gradwalk._debug.checks.errors import Errors
from gradwalk._debug.checks.eval_mode import EvalMode
from gradwalk._debug.checks.exploding import Exploding
from gradwalk._debug.checks.gradient import Gradient
from gradwalk._debug.checks.idle_terms import IdleTerms
from gradwalk._debug.checks.kept_graphs import KeptGraphs, UnusedGraphs
from gradwalk._debug.checks.non_finite import NonFinite
from gradwalk._debug.checks.norms import NormHistory, history_of
from gradwalk._debug.checks.old_casts import OldCasts
from gradwalk._debug.checks.outside import FrozenGroups, Outsiders
from gradwalk._debug.checks.partial_cuts import PartialCuts
from gradwalk._debug.checks.replicas import Replicas
from gradwalk._debug.checks.squashed import SquashedTwice
from gradwalk._debug.checks.stage_edges import StageEdges
from gradwalk._debug.checks.starved_experts import StarvedExperts
from gradwalk._debug.checks.steps import BadSteps
from gradwalk._debug.checks.ties import LostTies
from gradwalk._debug.checks.update import Update
from gradwalk._debug.checks.verified import Verified
from gradwalk._debug.log.log import Log, LogEntry, Warned, WatchGap, WeightLog
from gradwalk._debug.report import grouping
from gradwalk._debug.report.content import NOTHING_AUDITED, Content
from gradwalk._debug.report.finding import Cause
from gradwalk._debug.report.names import counted

#: The checks judge in this order. The first gives each weight a verdict, which later ones may
#: overrule.
CHECKS: tuple[type[Check], ...] = (
    Gradient,
    StageEdges,
    ChangedByHand,
    Update,
    OldCasts,
    Replicas,
    NonFinite,
    Errors,
    IdleTerms,
    BadSteps,
    Clipping,
    LostTies,
    Exploding,
    EvalMode,
    StarvedExperts,
    KeptGraphs,
    UnusedGraphs,
    FrozenGroups,
    PartialCuts,
    SquashedTwice,
    Verified,
    Asked,
    Outsiders,
    NormHistory,
)


_GAPS = {
    WatchGap.FAULT: "gradwalk stopped watching after a fault of its own ({}). Please report it; "
    "audit() may work meanwhile.",
    WatchGap.LOST_MODEL: "The loss reaches a model that no longer existed at backward(), as in "
    "`Model()(x).backward()`, so that model was not audited. Keep it in a variable.",
    WatchGap.CHILD_PROCESS: "A forked process has run backward(), and was not watched. For ranks "
    "and other processes, use `gradwalk run`.",
    WatchGap.RUNS_TESTS: "`gradwalk run` takes all of pytest for one program, and does not watch "
    "each test. Run `pytest --gradwalk`, which does.",
}


def judged(log: Log, draft: Draft) -> Draft:
    """Add the log's warnings and every check's judgement to the draft, and return the draft."""
    log = _as_shown(log, draft)
    for warned, span in log.seen(Warned).items():
        draft.warnings.append(dataclasses.replace(warned.verdict, step=log.shown_step(span.first)))
    # Cuts at masks and indices are mostly intended, so they come last.
    draft.warnings.sort(key=lambda warning: warning.cause is Cause.NON_DIFFERENTIABLE)
    for check in CHECKS:
        check.judge(log, draft)
    return draft


def of_loop(log: Log, ignore: Iterable[str]) -> Content:
    """Return the report on one process's training loop."""
    return dataclasses.replace(_without_history(log, ignore), history=history_of({0: log}))


def _without_history(log: Log, ignore: Iterable[str]) -> Content:
    """Return all of the report on one process's training loop but its history."""
    draft = judged(log, Draft(ignore=Ignore(ignore), scope=_scope(log)))
    if WatchGap.NEW_WEIGHTS in log.gaps:
        draft.notes.append(
            "Short-lived parameters that behaved just like earlier ones are not listed."
        )
    is_explained = not log.gaps.keys().isdisjoint(
        (WatchGap.FAULT, WatchGap.LOST_MODEL, WatchGap.CHILD_PROCESS)
    )
    missing = gaps_of(log)
    if draft.is_empty and not is_explained:
        missing.append(NOTHING_AUDITED)
    draft.missing[:0] = missing
    return draft.finish()


def gaps_of(log: Log) -> list[str]:
    """Return a sentence for each gap in the watch that makes the report incomplete."""
    return [_GAPS[gap].format(detail) for gap, detail in log.gaps.items() if gap in _GAPS]


def of_crash(log: Log) -> Content | None:
    """Return the diagnosis of the last error, or None if there is none or a pass has run since."""
    draft = Draft()
    Errors.judge(log, draft)
    return draft.finish() if draft.failures else log.crash


def of_ranks(logs: Mapping[int, Log], ignore: Iterable[str]) -> Content:
    """Return one report on all ranks, from their logs.

    Ranks whose logs share one `weights` object have seen the same, and are judged only once.
    """
    added = collections.defaultdict[int, list[LogEntry]](list)
    if len(logs) > 1:
        for check in CHECKS:
            for rank, entries in check.compare(logs).items():
                added[rank] += entries
    contents: dict[object, Content] = {}
    stages = collections.defaultdict[str, dict[int, Content]](dict)
    for rank, log in logs.items():
        key = id(log.weights), tuple(added[rank])
        if key not in contents:
            contents[key] = _without_history(log.with_entries(added[rank]), ignore)
        stages[log.stage][rank] = contents[key]
    whole = grouping.side_by_side({name: grouping.of_ranks(own) for name, own in stages.items()})
    return dataclasses.replace(whole, history=history_of(logs))


def _scope(log: Log) -> str:
    """Return the sentence that says how much of the program was watched."""
    if log.idle_steps and not log.passes:
        return f"Watched {counted(log.idle_steps, 'optimizer step')} and no backward pass."
    so_far = "" if log.has_ended else " so far"
    if log.steps:
        return f"Watched {counted(log.steps, 'optimizer step')}{so_far}."
    if not log.passes and log.seen(Answer):
        return "Watched the calls of autograd.grad."
    passes = "pass" if log.passes == 1 else "passes"
    return f"Watched {log.passes:,} backward {passes} and no optimizer step{so_far}."


def _as_shown(log: Log, draft: Draft) -> Log:
    """Return a copy of the log with the weights and the names that the report shows.

    With several models, each name gets its model's label in front, and the short name is kept among
    its `spellings`. With one model, that label is taken off the draft's patterns to ignore.
    """
    weights = _taking_part(log) if log.has_bystanders else log.weights
    numbers = {weight.record.model for weight in weights.values()}
    models = {number: model for number, model in log.models.items() if number in numbers}
    shown, uses = {}, collections.Counter[str]()
    for number, weight in weights.items():
        own, model = weight.record.identity, models.get(weight.record.model or -1)
        prefix = f"{model.label}." if model and len(models) > 1 else ""
        name = prefix + own.name
        uses[name] += 1  # the loose tensors of different optimizers may share a name
        if prefix or uses[name] > 1:
            spellings = [prefix + each for each in own.spellings]
            if prefix:
                spellings += own.names
            identity = dataclasses.replace(
                own,
                name=name if uses[name] == 1 else f"{name}#{uses[name]}",
                aliases=[prefix + alias for alias in own.aliases],
                spellings=spellings,
            )
            weight = dataclasses.replace(weight, record=weight.record._replace(identity=identity))
        shown[number] = weight
    if draft.ignore and len(models) == 1 and (label := next(iter(models.values())).label):
        names = [name for weight in shown.values() for name in weight.record.identity.names]
        draft.ignore = draft.ignore.without_prefix(f"{label}.", names)
    return dataclasses.replace(log, weights=shown, models=models)


def _taking_part(log: Log) -> dict[int, WeightLog]:
    """Return the weights that take part in the training, by number.

    A weight that feeds a loss takes part, and so do all of its model and all that its optimizer
    holds. The others are *bystanders*: the models of earlier cells, or a test's reference.
    """

    def feeds_a_loss(weight: WeightLog) -> bool:
        if weight.outcomes or weight.was_reached:
            return True
        miss = weight.since_step
        if miss is None:
            return False
        model = log.models.get(weight.record.model or -1)
        if model and model.has_run and miss.verdict.cause is Cause.UNDETERMINED:
            return True  # its model has run, so it may feed one
        return miss.verdict.is_cut

    own = {number for number, weight in log.weights.items() if feeds_a_loss(weight)}
    optimizer_numbers = {log.weights[number].record.optimizer for number in own} - {None}
    own |= {
        number
        for number, weight in log.weights.items()
        if weight.record.optimizer in optimizer_numbers
    }
    if own:
        models = {log.weights[number].record.model for number in own} - {None}
    else:
        # No weight feeds a loss, and that is what to report about the models that ran.
        models = {number for number, each in log.models.items() if each.has_run}
    return {n: w for n, w in log.weights.items() if n in own or w.record.model in models}
