"""Verdicts in, a report's content out. Every finding and group is put together here."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gradwalk._debug.causes.rules import stand_ins
from gradwalk._debug.causes.verdict import REACHED, Verdict
from gradwalk._debug.evidence import source
from gradwalk._debug.evidence.subjects import Identity
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.finding import (
    Cause,
    Detail,
    Finding,
    Group,
    Place,
    Rule,
    ignored,
    message_lines,
    names_of,
)
from gradwalk._debug.report.grouping import Member, by_root_cause, group_of
from gradwalk._debug.report.names import Folder

_OUTCOMES = {
    "reachable": "gets a gradient",
    "unreachable": "gets no gradient",
    "unknown": "may get no gradient",
}
_WITH_VALUES = (None, Cause.NON_LEAF, Cause.NOT_IN_OPTIMIZER, Cause.NO_UPDATE, Cause.RANKS_DIVERGED)


class Ignore:
    """The `ignore` argument: fnmatch patterns for parameters that are unused on purpose."""

    def __init__(self, patterns: object) -> None:
        is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
        self.patterns: list[Any] = list(patterns) if is_many else [patterns]  # type: ignore[call-overload]
        for pattern in self.patterns:
            if not isinstance(pattern, str):
                raise TypeError(
                    f"ignore is or holds a {type(pattern).__name__}. "
                    'Pass name patterns, as in ignore=["pooler.*"].'
                )

    def matches(self, names: Sequence[str]) -> bool:
        """Takes all the names of one parameter."""
        return any(fnmatch.fnmatchcase(n, pattern) for pattern in self.patterns for n in names)

    def without_prefix(self, prefix: str, names: Sequence[str]) -> Ignore:
        """For names that lack their model's variable. A pattern that fits as it is stays so: in a
        model called `model`, "model.*" may well mean its child of that name."""

        def fits(pattern: str) -> bool:
            return any(fnmatch.fnmatchcase(name, pattern) for name in names)

        pairs = ((pattern, pattern.removeprefix(prefix)) for pattern in self.patterns)
        return Ignore([short if fits(short) and not fits(full) else full for full, short in pairs])

    def unmatched(self, findings: Sequence[Finding]) -> list[str]:
        notes = []
        for pattern in self.patterns:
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
    Nor is what `# gradwalk: ignore` marks as meant, unless it makes backward raise.
    """

    noun: str = "parameter"
    is_audit: bool = True
    ignore: Ignore | None = None
    terms: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    scope: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)
    missing: list[str] = dataclasses.field(default_factory=list)
    #: What is wrong with a pass as a whole. It is a group even if no finding has its verdict.
    failures: list[Verdict] = dataclasses.field(default_factory=list)
    warnings: list[Verdict] = dataclasses.field(default_factory=list)
    honours_comments: bool = True
    have_moved: bool = False
    _entries: dict[str, _Entry] = dataclasses.field(default_factory=dict)
    _failed_terms: list[_Entry] = dataclasses.field(default_factory=list)

    def add(self, identity: Identity, verdict: Verdict) -> None:
        self._entries[identity.name] = _Entry(identity, verdict, identity.label or identity.name)

    def verdict_on(self, identity: Identity) -> Verdict | None:
        entry = self._entries.get(identity.name)
        return entry and entry.verdict

    @property
    def is_empty(self) -> bool:
        return not (self._entries or self.failures or self.warnings)

    def note_on(self, identity: Identity, note: str) -> None:
        self.add(identity, self._entries[identity.name].verdict.noting(note))

    def note_on_causes(self, causes: Sequence[Cause], note: str) -> bool:
        """Add a note to each verdict that has one of these causes, and return whether any has."""
        entries = [entry for entry in self._entries.values() if entry.verdict.cause in causes]
        for entry in entries:
            self.note_on(entry.identity, note)
        self.failures = [v.noting(note) if v.cause in causes else v for v in self.failures]
        return bool(entries) or any(verdict.cause in causes for verdict in self.failures)

    def fail(self, verdict: Verdict, behind: Iterable[Identity] = ()) -> None:
        """For a pass as a whole."""
        self.failures.append(verdict)
        for identity in behind:
            self.overrule(identity, verdict)

    def overrule(self, identity: Identity, verdict: Verdict) -> None:
        """For what goes wrong after a gradient has seemed to arrive."""
        own = self.verdict_on(identity)
        if own and own.status == "reachable":
            kept = {"verified": own.verified, "unverified": own.unverified}
            self.add(identity, dataclasses.replace(verdict, **kept))  # type: ignore[arg-type]

    def summary(self, about: Iterable[Identity]) -> str:
        """The folded names of those that are not ignored; empty if all are."""
        names = [i.name for i in about if not (self.ignore and self.ignore.matches(i.names))]
        return Folder({*self._entries, *names}).summary(names) if names else ""

    def add_failed_term(self, name: str, verdict: Verdict) -> None:
        self._failed_terms.append(_Entry(Identity(name), verdict, f"The loss term {name!r}"))

    def _withdraw_zeros_beside_nan(self) -> None:
        """Zero times Inf is NaN, so a product with zero is no proof of zeros in such a pass."""
        verdicts = (*self.failures, *(entry.verdict for entry in self._entries.values()))
        if all(verdict.cause is not Cause.NON_FINITE for verdict in verdicts):
            return
        self.warnings = [each for each in self.warnings if each.variant is not Rule.TIMES_ZERO]
        for entry in list(self._entries.values()):
            if entry.verdict.variant is Rule.TIMES_ZERO:
                self.add(entry.identity, REACHED)

    def finish(self) -> Content:
        self._withdraw_zeros_beside_nan()
        entries = list(self._entries.values())
        joined = stand_ins.with_outdated_optimizer([entry.verdict for entry in entries])
        entries = [e._replace(verdict=verdict) for e, verdict in zip(entries, joined, strict=True)]
        any_trainable = any(
            entry.verdict.cause is not Cause.FROZEN
            or entry.verdict.variant is Rule.NOTHING_TO_TRAIN
            for entry in entries
        )
        # If all are frozen, the last line to freeze any is the mistake, and the others are meant.
        last = max((e.verdict for e in entries), key=lambda v: v.order, default=REACHED)
        findings = [
            self._excused(_finding(entry), _may_be_frozen(entry.verdict, any_trainable, last))
            for entry in entries
        ]
        failed_terms = [_finding(entry, "trains nothing") for entry in self._failed_terms]
        failed_terms = [self._unless_marked(finding) for finding in failed_terms]
        pairs = zip(findings + failed_terms, entries + self._failed_terms, strict=True)
        notes = list(self.notes)
        if self.is_audit and findings:
            notes += [] if any_trainable else ["No parameter of the model is trainable."]
            notes += self.ignore.unmatched(findings) if self.ignore else []
        groups = by_root_cause(
            Member(
                finding, str(entry.verdict.variant), entry.verdict.step, dict(entry.verdict.places)
            )
            for finding, entry in pairs
            if not finding.ok
        )
        known = {(g.cause, g._detail.place, g._variant) for g in groups}
        alone = [v for v in self.failures if (v.cause, v.site.place, v.variant) not in known]
        groups = (*self._groups(alone), *groups)
        # A cut that fails some parameters needs no warning besides.
        blamed = {place for g in groups for place in (g._detail.place, g._detail.root) if place}
        warnings = [
            warning
            for warning in (self.warnings if any_trainable or not entries else ())
            if blamed.isdisjoint(_lines_of(warning))
        ]
        return Content(
            findings=tuple(findings),
            noun=self.noun,
            groups=groups,
            warnings=self._groups(warnings),
            terms=self.terms,
            failed_terms=tuple(failed_terms),
            scope=self.scope,
            notes=tuple(notes),
            missing=tuple(self.missing),
            have_moved=self.have_moved,
        )

    def _groups(self, verdicts: Iterable[Verdict]) -> tuple[Group, ...]:
        found: dict[object, Group] = {}
        for verdict in verdicts:
            cause, detail = verdict.cause or Cause.UNDETERMINED, _detail(verdict)
            more = {"step": verdict.step, "places": dict(verdict.places)}
            group = group_of(cause, verdict.advice, detail, _variant=str(verdict.variant), **more)
            if verdict.raises or not self._is_marked(detail):
                where = detail.root or (detail.place, detail.library)
                found.setdefault((cause, where, verdict.variant), group)
        return tuple(found.values())

    def _is_marked(self, detail: Detail) -> bool:
        lines = (detail.place, detail.library, detail.root)
        return self.honours_comments and any(map(source.is_marked_as_meant, lines))

    def _unless_marked(self, finding: Finding) -> Finding:
        if finding.ok or finding.status == "unknown" or not self._is_marked(finding._detail):
            return finding
        return ignored(finding)

    def _excused(self, finding: Finding, may_be_frozen: bool) -> Finding:
        finding = self._unless_marked(finding)
        if finding.ok or not self.is_audit:
            return finding
        if finding._detail.untrained or (finding.cause is Cause.FROZEN and may_be_frozen):
            return dataclasses.replace(finding, ok=True)
        if self.ignore and self.ignore.matches(names_of(finding)):
            return ignored(finding)
        return finding


def _may_be_frozen(verdict: Verdict, any_trainable: bool, last_frozen: Verdict) -> bool:
    if verdict.variant is Rule.NOTHING_TO_TRAIN:
        return False
    return any_trainable or verdict.site.place != last_frozen.site.place


def _lines_of(warning: Verdict) -> set[Place | None]:
    is_cut = warning.passage or warning.places or warning.cause is Cause.FROZEN
    return {warning.site.place, warning.root, *warning.same_fault} if is_cut else set()


def _detail(verdict: Verdict, identity: Identity | None = None) -> Detail:
    identity = identity or Identity("")
    return Detail(
        reason=verdict.reason,
        notes=(*verdict.notes, *filter(None, [verdict.unverified])),
        raises=verdict.raises,
        so_far=verdict.so_far,
        stopped=verdict.has_stopped,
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
    has_values = verdict.cause in _WITH_VALUES or verdict.variant is Rule.OLD_CAST
    if not outcome and verdict.cause is Cause.NON_FINITE:
        outcome = "gets a gradient that is NaN or Inf"
    elif not outcome:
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
        fix=verdict.advice,
        verified=verdict.verified,
        _detail=detail,
    )
