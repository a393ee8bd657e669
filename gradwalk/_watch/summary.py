"""The report on a training loop."""

from __future__ import annotations

import dataclasses
import functools

from gradwalk._causes.findings import Draft, Ignore
from gradwalk._causes.rules import frozen, unapplied
from gradwalk._causes.verdict import Verdict
from gradwalk._evidence.subjects import Identity
from gradwalk._report.content import NOTHING_AUDITED, Content
from gradwalk._report.finding import Cause
from gradwalk._report.names import Folder, counted
from gradwalk._watch.judgement import Judge
from gradwalk._watch.loop_history import LoopHistory
from gradwalk._watch.parameter_history import ParameterHistory
from gradwalk._watch.program import Program


def of_all_steps(
    loop: LoopHistory,
    program: Program,
    ignore: Ignore,
    failures: list[Verdict],
    warnings: list[Verdict],
) -> Content:
    histories = [history for history in loop.parameters.values() if not history.is_bystander]
    judge = Judge(
        histories, loop.steps, loop.most_steps > 0, loop.steps_in_backward, program.is_model_given
    )
    identities = _identities(histories, program)
    every_name = [n for i in identities.values() for n in (i.name, *i.aliases, *i.spellings)]
    for model in program.models:
        if model.label and not model.is_bystander and not program.prefix(model):
            ignore = ignore.without_prefix(f"{model.label}.", every_name)
    draft = Draft(ignore=ignore, scope=_scope(loop), notes=list(loop.notes))
    draft.failures, draft.warnings = failures, warnings
    if loop.outside_models:
        draft.notes.append(unapplied.outside_models(loop.outside_models))
    # A loop that was stopped by an error has not shown what it would have trained.
    is_cut_short = any(failure.status == "unknown" for failure in failures)
    histories = [history for history in histories if history.score.steps or not is_cut_short]
    is_empty = not (loop.unregistered or failures)
    for history in histories:
        if verdict := judge.verdict(history):
            draft.add(identities[history], verdict)
            is_empty = False
    for identity, verdict in loop.unregistered:
        draft.add(identity, verdict)

    for group in loop.frozen_groups.values():
        miss = group[0].miss
        if miss and miss.cause is Cause.FROZEN and not any(h.ever_reached for h in group):
            warning = functools.partial(frozen.in_idle_optimizer_group, miss)
            draft.warn([identities[h] for h in group if h in identities], warning)

    waiting = [identities[h] for h in histories if judge.waits(h)]
    if loop.fault:
        draft.missing.append(loop.fault)
    elif is_empty:
        draft.missing.append(NOTHING_AUDITED)
    if names := [i.name for i in waiting if not ignore.matches([i.name, *i.aliases, *i.spellings])]:
        folded = Folder(identity.name for identity in identities.values()).summary(names)
        draft.missing.append(
            f"The optimizer of {folded} took no step, so {counted(len(names), 'parameter')} could "
            "not be judged. Check that its step() is called, or let the loop run until it is."
        )
    return draft.finish()


def of_last_pass(loop: LoopHistory, program: Program) -> Content:
    """The last backward pass alone, which is what DDP complains of."""
    draft = Draft(honours_comments=False)
    histories = [history for history in loop.current if not history.is_bystander]
    for history, identity in _identities(histories, program).items():
        if history.latest:
            draft.add(identity, history.latest)
    return draft.finish()


def _identities(
    histories: list[ParameterHistory], program: Program
) -> dict[ParameterHistory, Identity]:
    """With several models, each name gets its model's in front. The short one stays a spelling."""
    found, uses = {}, dict[str, int]()
    for history in histories:
        own, prefix = history.identity, program.prefix(history.model)
        name = prefix + own.name
        short = [own.name, *own.aliases, *own.spellings] if prefix else []
        uses[name] = uses.get(name, 0) + 1  # strays of different optimizers may share a name
        found[history] = dataclasses.replace(
            own,
            name=name if uses[name] == 1 else f"{name}#{uses[name]}",
            aliases=[prefix + alias for alias in own.aliases],
            spellings=[prefix + each for each in own.spellings] + short,
        )
    return found


def _scope(loop: LoopHistory) -> str:
    if loop.idle_steps and not loop.passes:
        return f"Watched {counted(loop.idle_steps, 'optimizer step')} and no backward pass."
    if loop.most_steps:
        return f"Watched {counted(loop.most_steps, 'optimizer step')}."
    passes = "pass" if loop.passes == 1 else "passes"
    return f"Watched {loop.passes:,} backward {passes} and no optimizer step."
