"""All that a report holds, and the summaries that every form of it shares."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Mapping

from gradwalk._debug.report.comparison import Comparison
from gradwalk._debug.report.finding import Cause, Finding, Group, Rule, ignored
from gradwalk._debug.report.history import History
from gradwalk._debug.report.memory import Memory
from gradwalk._debug.report.names import Folder, amount, counted, number

NOTHING_AUDITED = (
    "Nothing was audited, since no backward pass reached a model. Run the training loop, with its "
    "backward(), inside the watched block or program."
)

#: With more loss terms than this, each gets a row, and not a column.
_LISTED_TERMS = 8


def _excuse(finding: Finding) -> str:
    if finding._detail.ignored:
        return "ignored"
    if finding.ok and finding.cause is Cause.FROZEN:
        return "frozen"
    if finding.ok and finding._detail.stopped:
        return "stopped"
    return "unheld" if finding._detail.untrained else ""


@dataclasses.dataclass(frozen=True)
class Content:
    findings: tuple[Finding, ...]
    noun: str = "input"  # or "parameter"
    groups: tuple[Group, ...] = ()
    warnings: tuple[Group, ...] = ()
    terms: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    failed_terms: tuple[Finding, ...] = ()
    scope: str = ""  # how much of a loop was watched
    notes: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()  # what was not seen, and how to get it seen
    memory: Memory | None = None
    comparison: Comparison | None = None
    history: History | None = None
    have_moved: bool = False  # all the weights that get a gradient were seen to
    #: Whether to list the frozen and the tied weights.
    shows_inventory: bool = dataclasses.field(default=True, compare=False)

    @property
    def ok(self) -> bool:
        return not (self.groups or self.missing) and all(f.ok for f in self.all_findings)

    @property
    def all_findings(self) -> tuple[Finding, ...]:
        return self.findings + self.failed_terms

    @property
    def all_notes(self) -> tuple[str, ...]:
        return (self.scope, *self.notes) if self.scope else self.notes

    @functools.cached_property
    def folder(self) -> Folder:
        return Folder(finding.name for finding in self.findings)

    @functools.cached_property
    def _term_ids(self) -> set[int]:
        return set(map(id, self.failed_terms))

    def noting(self, *notes: str) -> Content:
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def lacking(self, *missing: str) -> Content:
        return dataclasses.replace(self, missing=(*missing, *self.missing))

    def ignoring(self, causes: Collection[str]) -> Content:
        dropped = {id(f) for group in self.groups if group.cause in causes for f in group.findings}
        return dataclasses.replace(
            self,
            findings=tuple(ignored(f) if id(f) in dropped else f for f in self.findings),
            groups=tuple(group for group in self.groups if group.cause not in causes),
            warnings=tuple(group for group in self.warnings if group.cause not in causes),
        )

    def starting_after(self, step: int) -> Content:
        """Return it with the steps counted on from that one, as for a run that was resumed."""

        def shifted(groups: tuple[Group, ...]) -> tuple[Group, ...]:
            return tuple(dataclasses.replace(g, step=g.step and g.step + step) for g in groups)

        history = self.history
        if history:
            history = dataclasses.replace(history, steps=[own + step for own in history.steps])
        return dataclasses.replace(
            self, groups=shifted(self.groups), warnings=shifted(self.warnings), history=history
        )

    def norm_around(self, group: Group) -> str:
        """Return words on the gradient's norm before and after a late finding, if that is known."""
        if not (self.history and group.step):
            return ""
        both = self.history.norm_around(group.step, (finding.name for finding in group.findings))
        return (
            f"{number(both[0])} before step {group.step:,}, and {number(both[1])} at the end"
            if both
            else ""
        )

    def listed(self, findings: tuple[Finding, ...] | list[Finding]) -> str:
        """Folded names, with how much they come to."""
        terms = [f"the loss term {f.name!r}" for f in findings if id(f) in self._term_ids]
        terms[_LISTED_TERMS:] = [f"and {len(terms) - _LISTED_TERMS:,} more"] * (
            len(terms) > _LISTED_TERMS
        )
        findings = [finding for finding in findings if id(finding) not in self._term_ids]
        if not findings:
            return ", ".join(terms)
        names = self.folder.summary([finding.name for finding in findings])
        if self.noun == "input" and len(findings) <= 2:
            return names
        values = sum(finding._detail.values for finding in findings)
        return "; ".join((f"{names}   ({amount(len(findings), values)})", *terms))

    @property
    def headline_parts(self) -> list[str]:
        """The result, and then what was not seen. That all is well is said only if all was seen."""
        if self.comparison:
            result = self.comparison.summary
        else:
            result = self._failures() or ("" if self.missing else self._all_clear())
        if result and self.warnings:
            result += f", with {counted(len(self.warnings), 'warning')}"
        return [result, *self.missing] if result else list(self.missing)

    @property
    def headline(self) -> str:
        first, *rest = self.headline_parts
        return " ".join([first if not rest or first in self.missing else f"{first}.", *rest])

    def _failures(self) -> str:
        raising = [group for group in self.groups if group._detail.raises]
        behind = {id(finding) for group in raising for finding in group.findings}
        failed = [f for f in self.findings if not f.ok and id(f) not in behind]
        total = counted(len(self.findings), self.noun)
        reasons, clauses = f", for {counted(len(self.groups), 'reason')}", []
        if raising:
            is_early = all(group._variant == Rule.RAISED_IN_FORWARD for group in raising)
            clauses.append("The forward pass raises" if is_early else "backward() raises")
        if any(group.cause is Cause.NON_FINITE and not group.findings for group in self.groups):
            clauses.append("training meets NaN or Inf" if clauses else "Training meets NaN or Inf")
        if failed:
            one = len(failed) == 1
            if all(finding._detail.so_far for finding in failed):
                outcome = f"{'has' if one else 'have'} not learnt so far"
            elif all(finding.cause is Cause.RANKS_DIVERGED for finding in failed):
                outcome = f"{'differs' if one else 'differ'} between ranks"
            elif all(finding.status == "unreachable" for finding in failed):
                outcome = "gets no gradient" if one else "get no gradient"
            elif any(finding.status == "unknown" for finding in failed):
                outcome = "may get no gradient"
            elif self.noun == "parameter":
                outcome = "will not learn"
            else:
                outcome = f"{'gets' if one else 'get'} no useful gradient"
            subject = failed[0].name if len(self.findings) == 1 else f"{len(failed):,} of {total}"
            clauses.append(f"{subject} {outcome}")
        if count := sum(not term.ok for term in self.failed_terms):
            verb = "trains" if count == 1 else "train"
            clauses.append(f"{count} of {counted(len(self.terms), 'loss term')} {verb} nothing")
        if not clauses:
            return f"Training goes wrong{reasons}" if self.groups else ""
        return " and ".join(clauses) + (reasons if len(self.findings) != 1 else "")

    def _all_clear(self) -> str:
        """What is frozen, or in no optimizer, is not counted: it would read like a failure."""
        labels = collections.Counter(map(_excuse, self.findings))
        reached, skipped = labels[""], labels["ignored"]
        outcome = "gets a gradient" if reached == 1 else "get a gradient"
        outcome += (" and moves" if reached == 1 else " and move") * self.have_moved
        noun = self.noun if reached == len(self.findings) else f"trained {self.noun}"
        if not reached:
            result = "Nothing fails"
        elif reached == 1:
            result = f"{next(f.name for f in self.findings if not _excuse(f))} {outcome}"
        else:
            result = f"All {counted(reached, noun)} {outcome}"
        if stopped := labels["stopped"]:
            result = result.removeprefix("All ") if reached else "Nothing fails"
            result += f"; {counted(stopped, 'other' if reached else self.noun)} stopped earlier"
        return f"{result} ({skipped:,} ignored)" if skipped else result

    def remarks(self) -> list[tuple[str, str]]:
        """What is worth knowing but is no failure, as (label, text)."""
        excused, noted = dict[str, list[Finding]](), dict[str, list[Finding]]()
        for finding in self.findings:
            detail = finding._detail
            if (label := _excuse(finding)) and label != "stopped":
                excused.setdefault(label, []).append(finding)
            elif finding.ok:
                made = f" It was made at {detail.place}." if detail.place and finding.cause else ""
                reason = [f"{detail.reason}{made} {finding.fix}"] if finding.cause else []
                for note in (*reason, *detail.notes):
                    noted.setdefault(note, []).append(finding)
        inventory = sorted(excused.items()) if self.shows_inventory else []
        rows = [(label, self.listed(them)) for label, them in inventory]
        if tied := [f for f in self.findings if f._detail.aliases and self.shows_inventory]:
            ties = [" = ".join((f.name, *f._detail.aliases[:2])) for f in tied[:2]]
            more = [f"and {len(tied) - 2:,} more"] if len(tied) > 2 else []
            rows.append(("tied", "; ".join(ties + more)))
        for note, them in noted.items():
            if note not in self.notes:
                rows.append(("note", f"{self.folder.summary([f.name for f in them], 80)}: {note}"))
        return rows + [("note", note) for note in self.all_notes if note not in self.missing]

    def term_table(self) -> tuple[str, list[str], list[tuple[str, list[str]]]]:
        """The heading of the first column, those of the others, and the rows."""
        if len(self.terms) <= _LISTED_TERMS:
            return "trained by", list(self.terms), self._term_grid()
        rows = [(term, [self.folder.summary(them, 80) or "-"]) for term, them in self.terms.items()]
        return "loss term", ["trains"], rows

    def _term_grid(self) -> list[tuple[str, list[str]]]:
        """Rows of modules that the same terms train, with a cell for each term."""
        trained = [set(names) for names in self.terms.values()]
        rows: dict[tuple[bool, ...], list[str]] = {}
        for finding in self.findings:
            if finding.cause is not Cause.FROZEN:
                rows.setdefault(tuple(finding.name in t for t in trained), []).append(finding.name)
        return [
            (module, ["yes" if hit else "-" for hit in pattern])
            for pattern, names in rows.items()
            for module in self.folder.fold(names, always=True)
        ]
