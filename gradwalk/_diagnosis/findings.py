"""A verdict on a subject, as the Finding that the user gets."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any

from gradwalk._diagnosis.subjects import Subject
from gradwalk._diagnosis.verdict import Verdict
from gradwalk._report.finding import Cause, Detail, Finding, names_of

_OUTCOMES = {
    "reachable": "gets a gradient",
    "unreachable": "gets no gradient",
    "unknown": "may get no gradient",
}


class Ignore:
    """The `ignore` argument: fnmatch patterns for parameters that are unused on purpose."""

    def __init__(self, patterns: object) -> None:
        is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
        self._patterns: list[Any] = list(patterns) if is_many else [patterns]  # type: ignore[call-overload]
        for pattern in self._patterns:
            if not isinstance(pattern, str):
                raise TypeError(
                    f"ignore is or holds a {type(pattern).__name__}. "
                    'Pass name patterns, as in ignore=["pooler.*"].'
                )

    def matches(self, finding: Finding) -> bool:
        return any(_matches(finding, pattern) for pattern in self._patterns)

    def unmatched(self, findings: Sequence[Finding]) -> list[str]:
        notes = []
        for pattern in self._patterns:
            if not any(_matches(finding, pattern) for finding in findings):
                wider = (
                    p
                    for p in (f"{pattern}.*", f"*{pattern}*")
                    if any(_matches(f, p) for f in findings)
                )
                hint = next((f" Did you mean {p!r}?" for p in wider), "")
                notes.append(f"The ignore pattern {pattern!r} matches no parameter.{hint}")
        return notes


def _matches(finding: Finding, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for name in names_of(finding))


def parameter_finding(
    subject: Subject, verdict: Verdict, ignore: Ignore, any_trainable: bool
) -> Finding:
    """In an audit, ignored parameters are no failure; nor are frozen ones, unless all are."""
    found = finding(subject, verdict)
    if not found.ok and verdict.cause is Cause.FROZEN and any_trainable:
        return dataclasses.replace(found, ok=True)
    if not found.ok and ignore.matches(found):
        return dataclasses.replace(
            found, ok=True, _detail=dataclasses.replace(found._detail, ignored=True)
        )
    return found


def finding(subject: Subject, verdict: Verdict, label: str = "", outcome: str = "") -> Finding:
    """`label` is what the message calls the subject, and `outcome` what it says of it."""
    site = verdict.site
    if verdict.cause is Cause.ZERO_GRADIENT:
        outcome = outcome or "gets a gradient of zeros"
    lines = [
        f"{label or subject.name} {outcome or _OUTCOMES[verdict.status]}. {verdict.reason}".strip()
    ]
    if site.place:
        running = f", while {site.module} ran" if site.module else ""
        lines += [f"  at {site.place.heading}{running}", site.place.listing]
    if site.library:
        lines += [f"  inside {site.library.heading}", site.library.listing]
    is_ok = verdict.status == "reachable" and verdict.cause in (None, Cause.NON_LEAF)
    detail = Detail(
        verdict.reason,
        verdict.notes,
        site.place,
        site.library,
        verdict.root,
        verdict.way,
        tuple(subject.aliases),
        tuple(subject.spellings),
        subject.values,
    )
    return Finding(
        subject.name,
        verdict.status,
        is_ok,
        verdict.cause,
        verdict.op,
        site.place.file if site.place else None,
        site.place.line if site.place else None,
        "\n".join(filter(None, (*lines, *verdict.notes))),
        verdict.fix,
        verdict.verified,
        detail,
    )
