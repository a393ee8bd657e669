"""Turn verdicts into a report's content. Every finding and group is put together here."""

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
#: With these causes, the gradient that arrives is not described as zeros.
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
        """Return whether a pattern matches any of `names`, which are all those of one parameter."""
        return any(fnmatch.fnmatchcase(n, pattern) for pattern in self.patterns for n in names)

    def without_prefix(self, prefix: str, names: Sequence[str]) -> Ignore:
        """Drop the model's variable from the patterns, so that "model.head.*" fits "head.bias".

        A pattern that already matches is kept: in a model called `model`, "model.*" may well mean
        its child of that name.
        """

        def fits(pattern: str) -> bool:
            return any(fnmatch.fnmatchcase(name, pattern) for name in names)

        patterns = []
        for full in self.patterns:
            short = full.removeprefix(prefix)
            patterns.append(short if fits(short) and not fits(full) else full)
        return Ignore(patterns)

    def unmatched(self, findings: Sequence[Finding]) -> list[str]:
        """Return a note on each pattern that matches nothing, suggesting a wider one that would."""
        notes = []
        for pattern in self.patterns:
            if any(_matches(finding, pattern) for finding in findings):
                continue
            hint = ""
            for wider in (f"{pattern}.*", f"*{pattern}*"):
                if any(_matches(finding, wider) for finding in findings):
                    hint = f" Did you mean {wider!r}?"
                    break
            notes.append(f"The ignore pattern {pattern!r} matches no parameter.{hint}")
        return notes


def _matches(finding: Finding, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for name in names_of(finding))


class _DraftEntry(NamedTuple):
    """The verdict on one tensor or loss term of a draft."""

    identity: Identity
    verdict: Verdict
    label: str  # what the message calls it


@dataclasses.dataclass
class Draft:
    """Collects all that a report is to say.

    In an audit, ignored parameters do not count as failures, and neither do frozen ones, unless all
    are frozen. A line marked `# gradwalk: ignore` is no failure either, unless it makes backward
    raise.
    """

    noun: str = "parameter"
    is_audit: bool = True
    ignore: Ignore | None = None
    terms: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    scope: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)
    missing: list[str] = dataclasses.field(default_factory=list)
    #: What is wrong with a pass as a whole. Each forms a group even if no finding has its verdict.
    failures: list[Verdict] = dataclasses.field(default_factory=list)
    warnings: list[Verdict] = dataclasses.field(default_factory=list)
    honours_comments: bool = True  # whether `# gradwalk: ignore` counts
    have_moved: bool = False  # all the weights that get a gradient were seen to move
    _entries: dict[str, _DraftEntry] = dataclasses.field(default_factory=dict)
    _failed_terms: list[_DraftEntry] = dataclasses.field(default_factory=list)

    def add(self, identity: Identity, verdict: Verdict) -> None:
        """Record the verdict on a tensor, replacing any earlier one."""
        self._entries[identity.name] = _DraftEntry(
            identity, verdict, identity.label or identity.name
        )

    def verdict_on(self, identity: Identity) -> Verdict | None:
        """Return the verdict that is recorded for a tensor, or None."""
        entry = self._entries.get(identity.name)
        return entry.verdict if entry else None

    @property
    def is_empty(self) -> bool:
        return not (self._entries or self.failures or self.warnings)

    def note_on(self, identity: Identity, note: str) -> None:
        """Add a note to the verdict that is recorded for a tensor."""
        self.add(identity, self._entries[identity.name].verdict.noting(note))

    def note_on_causes(self, causes: Sequence[Cause], note: str) -> bool:
        """Add a note to each verdict that has one of these causes, and return whether any has."""
        entries = [entry for entry in self._entries.values() if entry.verdict.cause in causes]
        for entry in entries:
            self.note_on(entry.identity, note)
        self.failures = [v.noting(note) if v.cause in causes else v for v in self.failures]
        return bool(entries) or any(verdict.cause in causes for verdict in self.failures)

    def fail(self, verdict: Verdict, behind: Iterable[Identity] = ()) -> None:
        """Record a failure of a whole pass, and overrule the verdicts on the tensors behind it."""
        self.failures.append(verdict)
        for identity in behind:
            self.overrule(identity, verdict)

    def overrule(self, identity: Identity, verdict: Verdict) -> None:
        """Replace a tensor's verdict, but only if that says that a gradient arrives.

        This is for faults that come after the gradient has seemed to arrive.
        """
        own = self.verdict_on(identity)
        if own and own.status == "reachable":
            kept = {"verified": own.verified, "unverified": own.unverified}
            self.add(identity, dataclasses.replace(verdict, **kept))  # type: ignore[arg-type]

    def summary(self, about: Iterable[Identity]) -> str:
        """Return the folded names of the tensors that are not ignored, or "" if all are ignored."""
        names = [i.name for i in about if not (self.ignore and self.ignore.matches(i.names))]
        return Folder({*self._entries, *names}).summary(names) if names else ""

    def add_failed_term(self, name: str, verdict: Verdict) -> None:
        """Record the verdict on a term of the loss that trains nothing."""
        self._failed_terms.append(_DraftEntry(Identity(name), verdict, f"The loss term {name!r}"))

    def _withdraw_zeros_beside_nan(self) -> None:
        """Drop the verdicts that blame a product with zero, if any verdict is about NaN or Inf.

        Zero times Inf is NaN, so in such a pass that product does not prove a gradient of zeros.
        """
        verdicts = (*self.failures, *(entry.verdict for entry in self._entries.values()))
        if all(verdict.cause is not Cause.NON_FINITE for verdict in verdicts):
            return
        self.warnings = [each for each in self.warnings if each.variant is not Rule.TIMES_ZERO]
        for entry in list(self._entries.values()):
            if entry.verdict.variant is Rule.TIMES_ZERO:
                self.add(entry.identity, REACHED)

    def finish(self) -> Content:
        """Return the report's content: its findings, grouped by root cause, and its warnings."""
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
            if not any_trainable:
                notes.append("No parameter of the model is trainable.")
            if self.ignore:
                notes += self.ignore.unmatched(findings)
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
        warnings: list[Verdict] = []
        if any_trainable or not entries:
            warnings = [each for each in self.warnings if blamed.isdisjoint(_lines_of(each))]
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
        """Return the groups for verdicts that belong to no finding, such as warnings.

        Duplicates are dropped. So is a verdict on a line that is marked as meant, unless it raises.
        """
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
        """Return whether a `# gradwalk: ignore` comment applies to one of the detail's lines."""
        lines = (detail.place, detail.library, detail.root)
        return self.honours_comments and any(map(source.is_marked_as_meant, lines))

    def _unless_marked(self, finding: Finding) -> Finding:
        """Return the finding, as ignored if it is a definite failure that is marked as meant."""
        if finding.ok or finding.status == "unknown" or not self._is_marked(finding._detail):
            return finding
        return ignored(finding)

    def _excused(self, finding: Finding, may_be_frozen: bool) -> Finding:
        """Return the finding, changed to pass if its lack of a gradient is deliberate."""
        finding = self._unless_marked(finding)
        if finding.ok or not self.is_audit:
            return finding
        if finding._detail.untrained or (finding.cause is Cause.FROZEN and may_be_frozen):
            return dataclasses.replace(finding, ok=True)
        if self.ignore and self.ignore.matches(names_of(finding)):
            return ignored(finding)
        return finding


def _may_be_frozen(verdict: Verdict, any_trainable: bool, last_frozen: Verdict) -> bool:
    """Return whether an audit should accept that this verdict's parameter is frozen."""
    if verdict.variant is Rule.NOTHING_TO_TRAIN:
        return False
    return any_trainable or verdict.site.place != last_frozen.site.place


def _lines_of(warning: Verdict) -> set[Place | None]:
    """Return the lines at which a failure would make this warning redundant."""
    is_cut = warning.passage or warning.places or warning.cause is Cause.FROZEN
    return {warning.site.place, warning.root, *warning.same_fault} if is_cut else set()


def _detail(verdict: Verdict, identity: Identity | None = None) -> Detail:
    """Return the parts of a verdict that a report keeps beside a finding's public fields."""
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


def _finding(entry: _DraftEntry, outcome: str = "") -> Finding:
    """Return the finding for an entry. `outcome` overrides words such as "gets no gradient"."""
    identity, verdict, label = entry
    detail, place = _detail(verdict, identity), verdict.site.place
    is_reachable = verdict.status == "reachable"
    has_values = verdict.cause in _WITH_VALUES or verdict.variant is Rule.OLD_CAST
    if not outcome:
        if verdict.cause is Cause.NON_FINITE:
            outcome = "gets a gradient that is NaN or Inf"
        elif is_reachable and not has_values:
            outcome = "gets a gradient of zeros"
        else:
            outcome = _OUTCOMES[verdict.status]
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
