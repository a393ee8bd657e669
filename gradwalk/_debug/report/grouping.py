"""Put findings together: by root cause, and across the ranks and processes of a run."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gradwalk._debug.report.content import Content
from gradwalk._debug.report.finding import (
    Cause,
    Detail,
    Finding,
    Group,
    Place,
    Rule,
    message_lines,
    renamed,
    with_note,
)
from gradwalk._debug.report.names import Folder, ranges


class Member(NamedTuple):
    """A finding, with the parts of its verdict that are stored only in its group."""

    finding: Finding
    variant: str = ""  # tells apart the faults that share a cause and a place
    step: int | None = None
    places: Mapping[str, Place] = {}


def by_root_cause(members: Iterable[Member]) -> tuple[Group, ...]:
    """Group findings by cause, place and variant. The group that affects most values is first."""
    alike: dict[object, list[Member]] = {}
    for member in members:
        finding, detail = member.finding, member.finding._detail
        where = detail.root or (detail.place, detail.library)
        cause = None if member.variant == Rule.OUTDATED_OPTIMIZER else finding.cause
        alike.setdefault((cause, where, member.variant), []).append(member)
    return tuple(sorted(map(_group, alike.values()), key=lambda group: -group._detail.values))


def members_of(groups: Iterable[Group]) -> list[Member]:
    """Take groups apart into their members, so that those can be grouped again."""
    return [Member(f, g._variant, g.step, g.places) for g in groups for f in g.findings]


def _group(members: Sequence[Member]) -> Group:
    """Build the group of findings that share one root cause."""
    findings = tuple(member.finding for member in members)
    first, details = findings[0], [finding._detail for finding in findings]
    shared = details[0]
    in_one_place = all(other.place == shared.place for other in details)
    detail = Detail(
        reason=shared.reason,
        notes=tuple(dict.fromkeys(note for each in details for note in each.notes)),
        place=shared.place if in_one_place else shared.root,
        library=shared.library if in_one_place else None,
        root=shared.root,
        way=shared.way,
        raises=shared.raises,
        so_far=all(each.so_far for each in details),
        values=sum(each.values for each in details),
    )
    return group_of(
        first.cause or Cause.UNDETERMINED,
        # Some findings may have further cuts after the shared one. The longest fix covers those.
        max((finding.fix for finding in findings), key=lambda fix: len(fix or "")),
        detail,
        findings=findings,
        step=min((m.step for m in members if m.step is not None), default=None),
        places=members[0].places,
        _variant=members[0].variant,
    )


def group_of(cause: Cause | str, fix: str | None, detail: Detail, **more: object) -> Group:
    """Return a group whose line to edit is `detail.place`. `more` sets fields, such as findings."""
    file, line = (detail.place.file, detail.place.line) if detail.place else (None, None)
    message = "\n".join(message_lines(detail.reason, detail))
    group = Group(cause, file, line, fix, (), detail, message)
    return dataclasses.replace(group, **more)  # type: ignore[arg-type]


def of_ranks(by_rank: Mapping[int, Content]) -> Content:
    """Merge the reports of ranks that share a model. Each parameter gets its worst finding."""
    first = next(iter(by_rank.values()))
    contents = {id(content): content for content in by_rank.values()}.values()
    if len(contents) == 1:
        return first
    findings = _by_name({rank: content.findings for rank, content in by_rank.items()})
    failed_terms = _by_name({rank: content.failed_terms for rank, content in by_rank.items()})
    members = {id(m.finding): m for content in contents for m in members_of(content.groups)}
    failed: list[Member] = []

    def worst(found: Mapping[int, Finding]) -> Finding:
        """Return the worst of the ranks' findings, and add it to `failed` if it is in a group."""
        chosen = min(found.values(), key=lambda f: (f.ok, f.status == "reachable"))
        noted = with_note(chosen, _where_reached(found)) if _is_uneven(found) else chosen
        if id(chosen) in members:
            failed.append(members[id(chosen)]._replace(finding=noted))
        return noted

    notes = _said_by({rank: content.notes for rank, content in by_rank.items()})
    uneven = [name for name, found in findings.items() if _is_uneven(found)]
    if uneven:
        notes.append(
            f"Reached on some ranks only: {Folder(findings).summary(uneven)}. Unless "
            "find_unused_parameters is on, this makes DDP hang or fail."
        )
    terms: dict[str, dict[str, None]] = {}
    for content in contents:
        for term, names in content.terms.items():
            terms.setdefault(term, {}).update(dict.fromkeys(names))
    return dataclasses.replace(
        first,
        findings=tuple(map(worst, findings.values())),
        failed_terms=tuple(map(worst, failed_terms.values())),
        groups=by_root_cause(failed)
        + _first_nan_only(_without_findings(c.groups for c in contents)),
        warnings=_without_findings(content.warnings for content in contents),
        terms={term: tuple(names) for term, names in terms.items()},
        notes=tuple(notes),
        have_moved=all(content.have_moved for content in contents),
        missing=tuple(_said_by({rank: content.missing for rank, content in by_rank.items()})),
    )


def side_by_side(by_name: Mapping[str, Content]) -> Content:
    """Merge the reports of separate jobs, or of the stages of a pipeline.

    Equal names there do not mean the same parameter, so each name gets its report's key as a
    prefix.
    """
    contents = list(by_name.values())
    if len(contents) == 1:
        return contents[0]
    findings: list[Finding] = []
    failed: list[Member] = []
    for name, content in by_name.items():
        own = {id(f): renamed(f, f"{name}.{f.name}") for f in content.findings}
        findings += own.values()
        failed += (
            member._replace(finding=own[id(member.finding)])
            for member in members_of(content.groups)
        )
    return dataclasses.replace(
        contents[0],
        history=None,  # the jobs have no steps in common
        have_moved=all(content.have_moved for content in contents),
        findings=tuple(findings),
        groups=by_root_cause(failed) + _without_findings(c.groups for c in contents),
        warnings=_without_findings(content.warnings for content in contents),
        notes=tuple(dict.fromkeys(note for content in contents for note in content.notes)),
        missing=tuple(dict.fromkeys(gap for content in contents for gap in content.missing)),
    )


def named_ranks(ranks: Sequence[int]) -> str:
    """Return words such as "rank 0" or "ranks 1..3"."""
    return f"rank{'s' if len(ranks) > 1 else ''} {ranges(ranks)}"


def _without_findings(lists: Iterable[tuple[Group, ...]]) -> tuple[Group, ...]:
    """Return the groups that have no findings, each only once."""
    found: dict[object, Group] = {}
    for group in (group for groups in lists for group in groups if not group.findings):
        found.setdefault((group.cause, group.file, group.line, group._variant), group)
    return tuple(found.values())


def _first_nan_only(groups: tuple[Group, ...]) -> tuple[Group, ...]:
    """Return the groups without those on a NaN or Inf that came later than the first.

    One rank's NaN gets into the weights of all, and the other ranks then see it at their next step.
    """
    steps = [group.step for group in groups if group.cause is Cause.NON_FINITE and group.step]
    first = min(steps, default=None)
    return tuple(g for g in groups if g.cause is not Cause.NON_FINITE or g.step == first)


def _said_by(by_rank: Mapping[int, tuple[str, ...]]) -> list[str]:
    """Return each sentence once. One that only some of the ranks have begins with those ranks."""
    said: dict[str, list[int]] = {}
    for rank, sentences in by_rank.items():
        for sentence in sentences:
            said.setdefault(sentence, []).append(rank)
    return [
        sentence if len(ranks) == len(by_rank) else f"On {named_ranks(ranks)}: {sentence}"
        for sentence, ranks in said.items()
    ]


def _by_name(by_rank: Mapping[int, tuple[Finding, ...]]) -> dict[str, dict[int, Finding]]:
    """Return the findings by name, and then by rank."""
    found: dict[str, dict[int, Finding]] = {}
    for rank, findings in by_rank.items():
        for finding in findings:
            found.setdefault(finding.name, {})[rank] = finding
    return found


def _is_uneven(found: Mapping[int, Finding]) -> bool:
    """Return whether a gradient reaches a tensor on some ranks, and not on others."""
    return {"reachable", "unreachable"} <= {finding.status for finding in found.values()}


def _where_reached(found: Mapping[int, Finding]) -> str:
    """Return a sentence on which ranks reach a tensor, and which do not."""
    reached = [rank for rank, finding in found.items() if finding.status == "reachable"]
    missed = [rank for rank in found if rank not in reached]
    return f"Reached on {named_ranks(reached)}, but not on {named_ranks(missed)}."
