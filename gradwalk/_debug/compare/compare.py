"""Compare the records of two runs, to tell whether a gradient is right, and build the report."""

from __future__ import annotations

import itertools
import math
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gradwalk._debug.causes.findings import Ignore
from gradwalk._debug.compare import record, wording
from gradwalk._debug.compare.pair import Pair
from gradwalk._debug.compare.record import Mask
from gradwalk._debug.compare.search import Difference, DifferenceSearch
from gradwalk._debug.report.comparison import Comparison
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.finding import Cause, Detail, Finding
from gradwalk._debug.report.grouping import group_of
from gradwalk._debug.report.names import Folder, counted, number
from gradwalk._debug.report.report import Report


def compare(
    reference: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    tolerance: float | None = None,
    ignore: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
) -> Report:
    """Report where two recorded runs first differ: the step, stage, parameters and module.

    The files come from `gradwalk run --record` or `watch(record=...)`. The tolerances follow from
    the dtypes, the step and the graph; `tolerance` replaces them all with one relative error.
    Parameters that match an `ignore` pattern are not compared. `rename` maps parts of one run's
    names to the other's, as in `{"fc2": "down"}`.
    """
    paths = [_path(reference, "reference"), _path(candidate, "candidate")]
    patterns = Ignore(ignore)
    _check_tolerance(tolerance)
    renaming = _checked_renaming(rename)
    pair = Pair(*map(record.read, paths), renaming, patterns.matches)  # type: ignore[call-arg, arg-type]
    if pair.are_of_different_models:
        raise ValueError(_of_different_models(pair, *paths))
    with np.errstate(all="ignore"):
        content = _content(DifferenceSearch(pair, tolerance))
    return Report(content.noting(*patterns.unmatched(content.findings)))


def _path(given: object, argument: str) -> str:
    """Return a path argument as a string, or raise a TypeError that names the argument."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{argument} is of type {type(given).__name__}. Pass the path of a record.")
    return os.fsdecode(given)


def _check_tolerance(tolerance: object) -> None:
    """Raise unless the tolerance is None, or a finite number above 0."""
    remedy = "Pass a relative error above 0, such as 0.01, or None."
    if isinstance(tolerance, bool) or not isinstance(tolerance, float | int | None):
        raise TypeError(f"tolerance is of type {type(tolerance).__name__}. {remedy}")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance is {tolerance}. {remedy}")


def _checked_renaming(rename: Any) -> Mapping[str, str]:
    """Return the `rename` argument as a mapping of strings, or raise a TypeError."""
    if rename is None:
        return {}
    if not (
        isinstance(rename, Mapping)
        and all(isinstance(each, str) for pair in rename.items() for each in pair)
    ):
        raise TypeError('rename is no mapping of strings. Pass one such as {"fc2": "down"}.')
    return rename


def _of_different_models(pair: Pair, reference: str, candidate: str) -> str:
    """Return the error message for two records that have too few parameters in common."""
    if not (pair.matches or pair.unmatched):
        return f"every parameter of {reference} is ignored. Pass a narrower pattern to ignore."
    total = len(pair.reference.parameters) - len(pair.ignored)
    return (
        f"{reference} and {candidate} are records of different models: {len(set(pair.names)):,} of "
        f"{counted(total, 'parameter')} match in name and shape. {_advice_on_names(pair)}"
    )


def _advice_on_names(pair: Pair) -> str:
    """Return advice on parameters that do not match, with a likely `--rename` if there is one."""
    renaming = pair.likely_renaming()
    if renaming:
        return f"If only the names differ, pass --rename {shlex.quote('='.join(renaming))}."
    return "Record the same model in both runs or, if only the names differ, pass --rename OLD=NEW."


def _content(search: DifferenceSearch) -> Content:
    """Turn the result of the search into the content of a report."""
    pair, difference = search.pair, search.difference
    findings, groups = _findings(search), []
    if difference:
        reason, fix = wording.explained(search, difference)
        failed = tuple(finding for finding in findings if not finding.ok and finding.cause)
        detail = Detail(reason, values=sum(finding._detail.values for finding in failed))
        step = pair.reference.steps[difference.row].number
        members = {
            "stage": difference.stage,
            "module": difference.module,
            "ratio": difference.ratio,
        }
        groups.append(group_of(Cause.DIFFERS, fix, detail, findings=failed, step=step, **members))
    comparison = Comparison(_summary(search, findings), search.largest, dict(search.heat))
    return Content(
        findings,
        "parameter",
        tuple(groups),
        notes=tuple(_notes(search)),
        missing=tuple(_missing(search)),
        comparison=comparison,
    )


def _findings(search: DifferenceSearch) -> tuple[Finding, ...]:
    """Return one finding for each parameter name of the reference."""
    pair, difference = search.pair, search.difference
    differing = set(_names(pair, difference.differs)) if difference else set()
    uncompared = {name for names in pair.unmatched.values() for name in names}
    uncompared.update(name for unread in search.unread.values() for name in _names(pair, unread))
    if search.in_doubt is not None:
        uncompared.update(_names(pair, search.in_doubt))
    reason, fix = wording.explained(search, difference) if difference else ("", None)
    ignored, findings = set(pair.ignored), []
    for parameter in {each.name: each for each in pair.reference.parameters}.values():
        name, differs = parameter.name, parameter.name in differing
        if differs:
            outcome = "differs"
        elif name in uncompared | ignored:
            outcome = "was not compared"
        elif difference:
            outcome = "agrees up to where the runs part"
        else:
            outcome = "agrees"
        own_reason = reason if differs else ""
        finding = Finding(
            name=name,
            status="unknown" if name in uncompared and not differs else "reachable",
            ok=not (differs or name in uncompared),
            cause=Cause.DIFFERS if differs else None,
            op=None,
            file=None,
            line=None,
            message=f"{name} {outcome}. {own_reason}".strip(),
            fix=fix if differs else None,
            verified=False,
            _detail=Detail(
                own_reason,
                aliases=tuple(parameter.aliases),
                values=math.prod(parameter.shape),
                ignored=name in ignored,
            ),
        )
        findings.append(finding)
    return tuple(findings)


def _names(pair: Pair, chosen: Mask) -> list[str]:
    """Return the names of the chosen parameters, each once."""
    return list(dict.fromkeys(itertools.compress(pair.names, chosen)))


def _summary(search: DifferenceSearch, findings: tuple[Finding, ...]) -> str:
    """Return the report's headline, or "" if no step could be compared."""
    steps = search.pair.reference.steps
    difference = search.difference
    if difference:
        place = wording.PLACES[difference.stage]
        step = steps[difference.row].number
        if difference.stage == "weights":
            return f"The runs part {place}"
        if difference.stage in ("batch", "forward"):
            return f"The runs part at step {step}, {place}"
        count = sum(finding.cause is Cause.DIFFERS for finding in findings)
        total = counted(len(findings), "parameter")
        verb = "differs" if count == 1 else "differ"
        return f"The runs part at step {step}, {place}: {count:,} of {total} {verb}"
    if not search.rows_compared or "first step" not in search.largest:
        return ""
    compared = sum(finding.ok and not finding._detail.ignored for finding in findings)
    subject = "The runs agree" if not any(_missing(search)) else "What could be compared agrees"
    last = steps[search.rows_compared - 1].number
    first, overall = (
        f"{number(error)} (tolerance {number(allowed)})"
        for error, allowed in (search.largest["first step"], search.largest["step"])
    )
    summary = (
        f"{subject}: {counted(compared, 'parameter')} over {counted(last, 'step')}. The largest "
        f"relative difference of a gradient is {first} at step 1"
    )
    if last > 1:
        summary += f", and {overall} in all"
    return summary


def _notes(search: DifferenceSearch) -> Iterator[str]:
    """Yield notes on how the runs were compared, and on what would make that more exact."""
    pair, difference = search.pair, search.difference
    if search.precision.name != "float32":
        yield f"The tolerances are those for {search.precision.name}."
    if difference is None and search.rows_compared and search.updates is None:
        yield (
            "No optimizer steps in one of the runs, so each backward pass counts as a step, and no "
            "update was compared."
        )
    if (
        search.updates
        and search.rows_compared
        and not search.updates.are_all_replayed(search.rows_compared - 1)
    ):
        yield (
            "The reference's optimizer could not be run again on samples, so the updates were "
            "compared only roughly."
        )
    is_placed_by_modules = difference is not None and difference.stage in ("forward", "backward")
    if is_placed_by_modules and len(pair.modules) < len(pair.reference.modules) / 2:
        yield (
            "Most modules were not seen in the candidate. Record it without torch.compile to place "
            "the difference better."
        )
    if difference and _may_be_dropout(search, difference):
        yield "Both runs draw random numbers. Unless they draw the same, turn dropout off in both."


def _may_be_dropout(search: DifferenceSearch, difference: Difference) -> bool:
    """Return whether dropout could be at fault, where no module's output could be compared."""
    draws = (
        any(m.draws_random for m in own.modules)
        for own in (search.pair.reference, search.pair.candidate)
    )
    return difference.stage == "backward" and not search.heat["forward"] and all(draws)


def _missing(search: DifferenceSearch) -> Iterator[str]:
    """Yield a sentence for each thing that was not compared. Any makes the report incomplete."""
    pair = search.pair
    runs = {"reference": pair.reference, "candidate": pair.candidate}
    folder = Folder([each.name for own in runs.values() for each in own.parameters])
    reasons = {
        "only-reference": f"the candidate has no such parameters. {_advice_on_names(pair)}",
        "only-candidate": f"the reference has no such parameters. {_advice_on_names(pair)}",
        "shape": (
            "their shapes differ. If they were sharded by hand, gradwalk cannot put them together; "
            "leave them out with --ignore."
        ),
    }
    for key, names in pair.unmatched.items():
        yield f"Not compared: {folder.summary(names, 80)}, since {reasons[key]}"
    for name, own in runs.items():
        yield from (f"The {name}'s record has a gap: {gap}." for gap in own.gaps)
    what = {"weights": "starting values", "step": "gradients", "update": "updates"}
    listed: set[str] = set()
    for stage, unread in search.unread.items():
        names = [name for name in _names(pair, unread) if name not in listed]
        if names:
            listed.update(names)
            yield (
                f"The {what[stage]} of {folder.summary(names, 80)} were not compared. They could "
                "not be read whole, or are NaN in both runs, or rounding hides too much."
            )
    if search.difference:
        return
    row = search.rows_compared
    step = row + 1 if row >= len(pair.reference.steps) else pair.reference.steps[row].number
    skippers = [name for name, own in runs.items() if own.steps[row:] and own.steps[row].is_skipped]
    if search.in_doubt is not None:
        yield (
            f"Cannot tell from step {step} on: rounding may explain why the gradients of "
            f"{folder.summary(_names(pair, search.in_doubt), 80)} differ. Record both runs in "
            "float32, or at a lower rate."
        )
    elif skippers:
        yield (
            f"Not compared from step {step} on, since the {skippers[0]}'s loss scaler skipped that "
            "step. Give it a lower init_scale."
        )
    elif len({own.steps[-1].number for own in runs.values()}) > 1:
        counts = [own.steps[-1].number for own in runs.values()]
        yield (
            f"The reference has {counted(counts[0], 'step')}, and the candidate {counts[1]}. Run "
            "both for the same number of steps, and with the same --steps."
        )
