"""Failed findings, put together by root cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from gradwalk._report.finding import Cause, Detail, Finding, Group, Place, Rule, message_lines


@dataclasses.dataclass(frozen=True)
class Member:
    """A finding, with what only its group keeps of the verdict on it."""

    finding: Finding
    variant: str = ""  # tells apart the faults that share a cause and a place
    step: int | None = None
    places: Mapping[str, Place] = dataclasses.field(default_factory=dict)


def by_root_cause(members: Iterable[Member]) -> tuple[Group, ...]:
    """The largest loss comes first."""
    alike: dict[object, list[Member]] = {}
    for member in members:
        finding, detail = member.finding, member.finding._detail
        where = detail.root or (detail.place, detail.library)
        cause = None if member.variant == Rule.OUTDATED_OPTIMIZER else finding.cause
        alike.setdefault((cause, where, member.variant), []).append(member)
    return tuple(sorted(map(_group, alike.values()), key=lambda group: -group._detail.values))


def members_of(groups: Iterable[Group]) -> list[Member]:
    return [Member(f, g._variant, g.step, g.places) for g in groups for f in g.findings]


def _group(members: Sequence[Member]) -> Group:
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
        # Other cuts may follow the shared one for only some, and their fix covers those too.
        max((finding.fix for finding in findings), key=lambda fix: len(fix or "")),
        detail,
        findings=findings,
        step=min((m.step for m in members if m.step is not None), default=None),
        places=members[0].places,
        _variant=members[0].variant,
    )


def group_of(cause: Cause | str, fix: str | None, detail: Detail, **more: object) -> Group:
    """A group whose culprit is `detail.place`. It has findings only if `more` gives some."""
    file, line = (detail.place.file, detail.place.line) if detail.place else (None, None)
    message = "\n".join(message_lines(detail.reason, detail))
    group = Group(cause, file, line, fix, (), detail, message)
    return dataclasses.replace(group, **more)  # type: ignore[arg-type]
