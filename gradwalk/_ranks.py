"""One report from the reports of several ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist

from gradwalk._report import storage
from gradwalk._report.content import Content
from gradwalk._report.finding import Finding, with_note
from gradwalk._report.names import ranges


def check_group(group: object) -> None:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"process_group is of type {type(group).__name__}. Pass a group that this rank is in, "
            "such as torch.distributed.group.WORLD, or None."
        )


def gathered(on_this_rank: Callable[[], Content], group: Any) -> Content:
    """A rank that fails still takes part, so that the others raise and do not hang."""
    failure, sent = None, ""
    try:
        sent = storage.dump(on_this_rank())
    except Exception as error:
        failure = error
    received: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(received, (dist.get_rank(), sent, repr(failure)), group)
    if failure is not None:
        raise failure
    for rank, text, error_text in received:
        if not text:
            raise RuntimeError(f"The audit failed on rank {rank}: {error_text}")
    return merged({rank: storage.load(text) for rank, text, _ in received})


def merged(by_rank: Mapping[int, Content]) -> Content:
    first = next(iter(by_rank.values()))
    findings = _by_name({rank: content.findings for rank, content in by_rank.items()})
    uneven = [name for name, found in findings.items() if _reached_unevenly(found)]

    said: dict[str, list[int]] = {}
    for rank, content in by_rank.items():
        for note in content.notes:
            said.setdefault(note, []).append(rank)
    notes = [
        note if len(ranks) == len(by_rank) else f"On {_named(ranks)}: {note}"
        for note, ranks in said.items()
    ]
    if uneven:
        notes.append(
            f"Reached on some ranks only: {first.folder.summary(uneven)}. Unless "
            "find_unused_parameters is on, this makes DDP hang or fail."
        )
    terms: dict[str, dict[str, None]] = {}
    for content in by_rank.values():
        for term, names in content.terms.items():
            terms.setdefault(term, {}).update(dict.fromkeys(names))
    failed_terms = _by_name({rank: content.failed_terms for rank, content in by_rank.items()})
    return dataclasses.replace(
        first,
        findings=tuple(map(_worst, findings.values())),
        terms={term: tuple(names) for term, names in terms.items()},
        failed_terms=tuple(map(_worst, failed_terms.values())),
        notes=tuple(notes),
    )


def _by_name(by_rank: Mapping[int, tuple[Finding, ...]]) -> dict[str, dict[int, Finding]]:
    found: dict[str, dict[int, Finding]] = {}
    for rank, findings in by_rank.items():
        for finding in findings:
            found.setdefault(finding.name, {})[rank] = finding
    return found


def _reached_unevenly(found: Mapping[int, Finding]) -> bool:
    return {"reachable", "unreachable"} <= {finding.status for finding in found.values()}


def _worst(found: Mapping[int, Finding]) -> Finding:
    worst = min(found.values(), key=lambda finding: (finding.ok, finding.status == "reachable"))
    if not _reached_unevenly(found):
        return worst
    reached = [rank for rank, finding in found.items() if finding.status == "reachable"]
    missed = [rank for rank in found if rank not in reached]
    return with_note(worst, f"Reached on {_named(reached)}, but not on {_named(missed)}.")


def _named(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {ranges(ranks)}"
