"""Verdicts in, a report's content out. Every finding and group is put together here."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gradwalk._diagnosis.verdict import Verdict
from gradwalk._evidence.subjects import Identity
from gradwalk._report.content import Content
from gradwalk._report.finding import Cause, Detail, Finding, message_lines, names_of
from gradwalk._report.grouping import Member, by_root_cause, group_of
from gradwalk._report.names import Folder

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

    def matches(self, names: Sequence[str]) -> bool:
        """Takes all the names of one parameter."""
        return any(fnmatch.fnmatchcase(n, pattern) for pattern in self._patterns for n in names)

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


class _Entry(NamedTuple):
    identity: Identity
    verdict: Verdict
    label: str  # what the message calls it


@dataclasses.dataclass
class Draft:
    """Collects all that a report is to say.

    In an audit, parameters that are ignored are no failure; nor are frozen ones, unless all are.
    """

    noun: str = "parameter"
    is_audit: bool = True
    ignore: Ignore | None = None
    terms: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    scope: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)
    missing: list[str] = dataclasses.field(default_factory=list)
    _warnings: list[Verdict] = dataclasses.field(default_factory=list)
    _entries: list[_Entry] = dataclasses.field(default_factory=list)
    _failed_terms: list[_Entry] = dataclasses.field(default_factory=list)

    def add(self, identity: Identity, verdict: Verdict, label: str = "") -> None:
        self._entries.append(_Entry(identity, verdict, label or identity.name))

    def add_failed_term(self, name: str, verdict: Verdict) -> None:
        self._failed_terms.append(_Entry(Identity(name), verdict, f"The loss term {name!r}"))

    def warn(self, about: Sequence[Identity], verdict: Callable[[str], Verdict]) -> None:
        """`verdict` is given the folded names of the parameters, which must have been added."""
        ignore = self.ignore or Ignore(())
        if names := [
            i.name for i in about if not ignore.matches([i.name, *i.aliases, *i.spellings])
        ]:
            folder = Folder(entry.identity.name for entry in self._entries)
            self._warnings.append(verdict(folder.summary(names)))

    def finish(self) -> Content:
        any_trainable = any(entry.verdict.cause is not Cause.FROZEN for entry in self._entries)
        findings = [self._excused(_finding(entry), any_trainable) for entry in self._entries]
        failed_terms = [_finding(entry, "trains nothing") for entry in self._failed_terms]
        pairs = zip(findings + failed_terms, self._entries + self._failed_terms, strict=True)
        notes = list(self.notes)
        if self.is_audit and findings:
            notes += [] if any_trainable else ["No parameter of the model is trainable."]
            notes += self.ignore.unmatched(findings) if self.ignore else []
        return Content(
            findings=tuple(findings),
            noun=self.noun,
            groups=by_root_cause(
                Member(finding, entry.verdict.variant, entry.verdict.step)
                for finding, entry in pairs
                if not finding.ok
            ),
            warnings=tuple(
                group_of(
                    v.cause or Cause.UNDETERMINED,
                    v.fix,
                    _detail(v),
                    step=v.step,
                    _variant=v.variant,
                )
                for v in (self._warnings if any_trainable else ())
            ),
            terms=self.terms,
            failed_terms=tuple(failed_terms),
            scope=self.scope,
            notes=tuple(notes),
            missing=tuple(self.missing),
        )

    def _excused(self, finding: Finding, any_trainable: bool) -> Finding:
        if finding.ok or not self.is_audit:
            return finding
        if finding._detail.untrained or (finding.cause is Cause.FROZEN and any_trainable):
            return dataclasses.replace(finding, ok=True)
        if self.ignore and self.ignore.matches(names_of(finding)):
            detail = dataclasses.replace(finding._detail, ignored=True)
            return dataclasses.replace(finding, ok=True, _detail=detail)
        return finding


def _detail(verdict: Verdict, identity: Identity | None = None) -> Detail:
    identity = identity or Identity("")
    return Detail(
        reason=verdict.reason,
        notes=verdict.notes,
        place=verdict.site.place,
        library=verdict.site.library,
        root=verdict.root,
        way=verdict.way,
        aliases=tuple(identity.aliases),
        spellings=tuple(identity.spellings),
        values=identity.values,
        untrained=verdict.is_untrained,
    )


def _finding(entry: _Entry, outcome: str = "") -> Finding:
    identity, verdict, label = entry
    detail, place = _detail(verdict, identity), verdict.site.place
    is_reachable = verdict.status == "reachable"
    has_values = verdict.cause in (None, Cause.NON_LEAF, Cause.NOT_IN_OPTIMIZER)
    if not outcome:
        outcome = (
            "gets a gradient of zeros"
            if is_reachable and not has_values
            else _OUTCOMES[verdict.status]
        )
    opening = f"{label} {outcome}. {verdict.reason}".strip()
    return Finding(
        name=identity.name,
        status=verdict.status,
        ok=is_reachable and verdict.cause in (None, Cause.NON_LEAF),
        cause=verdict.cause,
        op=verdict.op,
        file=place.file if place else None,
        line=place.line if place else None,
        message="\n".join(message_lines(opening, detail, verdict.site.module)),
        fix=verdict.fix,
        verified=verdict.verified,
        _detail=detail,
    )
