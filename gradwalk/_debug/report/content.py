"""Hold everything in a report, and write the summaries that its text and its HTML share."""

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
    """Return the label of the reason why a tensor need not learn, or "" if there is none."""
    if finding._detail.ignored:
        return "ignored"
    if finding.ok and finding.cause is Cause.FROZEN:
        return "frozen"
    if finding.ok and finding._detail.stopped:
        return "stopped"
    return "unheld" if finding._detail.untrained else ""


@dataclasses.dataclass(frozen=True)
class Content:
    """Everything that a report holds. `Report` wraps it, and the renderers read it."""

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
    have_moved: bool = False  # all the weights that get a gradient were seen to change
    #: Whether to list the frozen and the tied weights.
    shows_inventory: bool = dataclasses.field(default=True, compare=False)

    @property
    def ok(self) -> bool:
        """Whether nothing fails and nothing is missing. Warnings do not count."""
        return not (self.groups or self.missing) and all(f.ok for f in self.all_findings)

    @property
    def all_findings(self) -> tuple[Finding, ...]:
        """The findings on tensors, followed by those on loss terms."""
        return self.findings + self.failed_terms

    @property
    def all_notes(self) -> tuple[str, ...]:
        """The notes, preceded by the scope if there is one."""
        return (self.scope, *self.notes) if self.scope else self.notes

    @functools.cached_property
    def folder(self) -> Folder:
        """A Folder that abbreviates lists of this report's names."""
        return Folder(finding.name for finding in self.findings)

    @functools.cached_property
    def _term_ids(self) -> set[int]:
        return set(map(id, self.failed_terms))

    def noting(self, *notes: str) -> Content:
        """Return a copy with these notes added."""
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def lacking(self, *missing: str) -> Content:
        """Return a copy that is incomplete, with these sentences first among what is missing."""
        return dataclasses.replace(self, missing=(*missing, *self.missing))

    def ignoring(self, causes: Collection[str]) -> Content:
        """Return a copy without the groups and warnings of these causes, whose findings pass."""
        dropped = {id(f) for group in self.groups if group.cause in causes for f in group.findings}
        return dataclasses.replace(
            self,
            findings=tuple(ignored(f) if id(f) in dropped else f for f in self.findings),
            failed_terms=tuple(term for term in self.failed_terms if id(term) not in dropped),
            groups=tuple(group for group in self.groups if group.cause not in causes),
            warnings=tuple(group for group in self.warnings if group.cause not in causes),
        )

    def starting_after(self, step: int) -> Content:
        """Return a copy with `step` added to every step number, as for a run that was resumed."""

        def shifted(groups: tuple[Group, ...]) -> tuple[Group, ...]:
            return tuple(
                dataclasses.replace(group, step=group.step + step if group.step else group.step)
                for group in groups
            )

        history = self.history
        if history:
            history = dataclasses.replace(history, steps=[own + step for own in history.steps])
        return dataclasses.replace(
            self, groups=shifted(self.groups), warnings=shifted(self.warnings), history=history
        )

    def norm_around(self, group: Group) -> str:
        """Describe the gradient's norm before a group's step and at the end, or return ""."""
        if not (self.history and group.step):
            return ""
        both = self.history.norm_around(group.step, (finding.name for finding in group.findings))
        if both is None:
            return ""
        before, at_end = both
        return f"{number(before)} before step {group.step:,}, and {number(at_end)} at the end"

    def listed(self, findings: tuple[Finding, ...] | list[Finding]) -> str:
        """Return the abbreviated names of the findings, with their count of tensors and values."""
        terms = [f"the loss term {f.name!r}" for f in findings if id(f) in self._term_ids]
        if len(terms) > _LISTED_TERMS:
            terms[_LISTED_TERMS:] = [f"and {len(terms) - _LISTED_TERMS:,} more"]
        findings = [finding for finding in findings if id(finding) not in self._term_ids]
        if not findings:
            return ", ".join(terms)
        names = self.folder.summary([finding.name for finding in findings])
        if self.noun == "input" and len(findings) <= 2:
            return "; ".join((names, *terms))
        values = sum(finding._detail.values for finding in findings)
        return "; ".join((f"{names}   ({amount(len(findings), values)})", *terms))

    @property
    def headline_parts(self) -> list[str]:
        """The result, followed by a sentence for each thing that was not seen.

        The result says that all is well only if everything was seen.
        """
        if self.comparison:
            result = self.comparison.summary
        else:
            result = self._failures()
            if not result and not self.missing:
                result = self._all_clear()
        if result and self.warnings:
            result += f", with {counted(len(self.warnings), 'warning')}"
        return [result, *self.missing] if result else list(self.missing)

    @property
    def headline(self) -> str:
        """The parts of the headline, joined into one paragraph."""
        first, *rest = self.headline_parts
        if rest and first not in self.missing:
            first += "."  # unlike the sentences on what is missing, the result has no full stop
        return " ".join([first, *rest])

    def _failures(self) -> str:
        """Return the headline that says what fails, or "" if nothing does."""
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
        count = sum(not term.ok for term in self.failed_terms)
        if count:
            verb = "trains" if count == 1 else "train"
            clauses.append(f"{count} of {counted(len(self.terms), 'loss term')} {verb} nothing")
        if not clauses:
            return f"Training goes wrong{reasons}" if self.groups else ""
        return " and ".join(clauses) + (reasons if len(self.findings) != 1 else "")

    def _all_clear(self) -> str:
        """Return the headline for a report with no failure.

        Weights that are frozen or in no optimizer are left out of the count, where they would read
        like a failure.
        """
        labels = collections.Counter(map(_excuse, self.findings))
        reached, skipped = labels[""], labels["ignored"]
        outcome = "gets a gradient" if reached == 1 else "get a gradient"
        if self.have_moved:
            outcome += " and moves" if reached == 1 else " and move"
        noun = self.noun if reached == len(self.findings) else f"trained {self.noun}"
        if not reached:
            result = "Nothing fails"
        elif reached == 1:
            result = f"{next(f.name for f in self.findings if not _excuse(f))} {outcome}"
        else:
            result = f"All {counted(reached, noun)} {outcome}"
        stopped = labels["stopped"]
        if stopped:
            result = result.removeprefix("All ") if reached else "Nothing fails"
            result += f"; {counted(stopped, 'other' if reached else self.noun)} stopped earlier"
        return f"{result} ({skipped:,} ignored)" if skipped else result

    def remarks(self) -> list[tuple[str, str]]:
        """Return what is worth knowing but is no failure, as rows of a label and a text."""
        excused, noted = dict[str, list[Finding]](), dict[str, list[Finding]]()
        for finding in self.findings:
            detail = finding._detail
            label = _excuse(finding)
            if label and label != "stopped":
                excused.setdefault(label, []).append(finding)
            elif finding.ok:
                reason = []
                if finding.cause:
                    made = f" It was made at {detail.place}." if detail.place else ""
                    reason.append(f"{detail.reason}{made} {finding.fix}")
                for note in (*reason, *detail.notes):
                    noted.setdefault(note, []).append(finding)
        inventory = sorted(excused.items()) if self.shows_inventory else []
        rows = [(label, self.listed(them)) for label, them in inventory]
        tied = [finding for finding in self.findings if finding._detail.aliases]
        if tied and self.shows_inventory:
            ties = [" = ".join((f.name, *f._detail.aliases[:2])) for f in tied[:2]]
            more = [f"and {len(tied) - 2:,} more"] if len(tied) > 2 else []
            rows.append(("tied", "; ".join(ties + more)))
        for note, them in noted.items():
            if note not in self.notes:
                rows.append(("note", f"{self.folder.summary([f.name for f in them], 80)}: {note}"))
        return rows + [("note", note) for note in self.all_notes if note not in self.missing]

    def term_table(self) -> tuple[str, list[str], list[tuple[str, list[str]]]]:
        """Return the table of what each loss term trains.

        The result is the heading of the first column, the headings of the others, and the rows.
        """
        if len(self.terms) <= _LISTED_TERMS:
            return "trained by", list(self.terms), self._term_grid()
        rows = [(term, [self.folder.summary(them, 80) or "-"]) for term, them in self.terms.items()]
        return "loss term", ["trains"], rows

    def _term_grid(self) -> list[tuple[str, list[str]]]:
        """Return a row for each set of modules that the same terms train, with a cell per term."""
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
