"""A report as lines of text: the result, the place, the reason, the way out."""

import fnmatch
import re
import shlex
import textwrap
from collections.abc import Iterator
from typing import TypeAlias

from gradwalk._debug.report import memory
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.finding import Cause, Group
from gradwalk._debug.report.names import counted, printable

#: Pieces of (style, text). The styles are rich's, and text never passes through its markup.
Line: TypeAlias = list[tuple[str, str]]

_WIDTH = 100
_IN_FULL, _IN_BRIEF, _ASIDES, _ROWS = 4, 6, 8, 16  # so that any report fits on a screen


def lines(content: Content) -> list[Line]:
    return [[(style, printable(words)) for style, words in line] for line in _lines(content)]


def plain(styled: list[Line]) -> str:
    return "\n".join("".join(words for _, words in line) for line in styled)


def _lines(content: Content) -> Iterator[Line]:
    mood = "red" if content.groups else "yellow" if content.missing else "green"
    for sentence in content.headline_parts:
        yield from ([(f"bold {mood}", part)] for part in _wrap(sentence, _WIDTH))
    yield from _groups(content, content.groups, "bold red", "", "groups")
    yield from _groups(content, content.warnings, "bold yellow", "warning: ", "warnings")
    if content.terms:
        yield []
        yield from _terms(content)
    if content.memory is not None:
        yield []
        for style, words in memory.table(content.memory):
            parts = _wrap(words, _WIDTH) if style else [words]
            yield from ([(style, part)] for part in parts)
    if remarks := content.remarks():
        yield []
        extra = len(remarks) - _ASIDES - len(content.all_notes)
        if extra > 0:
            remarks[_ASIDES : _ASIDES + extra] = [("note", f"and {extra:,} more, in the findings")]
        for label, words in remarks:
            yield from _field(label, words, "dim", indent=0)


def _groups(
    content: Content, groups: tuple[Group, ...], style: str, prefix: str, member: str
) -> Iterator[Line]:
    for group in groups[:_IN_FULL]:
        yield []
        yield from _group(content, group, (style, f"{prefix}{group.cause}"))
    if rest := groups[_IN_FULL:]:
        yield []
        for group in rest[:_IN_BRIEF]:
            names = content.folder.summary([finding.name for finding in group.findings], 40)
            place = f"{group._detail.place}   " if group._detail.place else ""
            yield [(style, f"{prefix}{group.cause}   "), ("cyan", place), ("", names)]
        if len(rest) > _IN_BRIEF:
            yield [("dim", f"and {counted(len(rest) - _IN_BRIEF, 'more reason')}")]
        yield [("dim", f"report.{member}, the JSON and the HTML have these in full.")]


def _group(content: Content, group: Group, title: tuple[str, str]) -> Iterator[Line]:
    detail = group._detail
    since = f"   first seen at step {group.step:,}" if group.step and group.step > 1 else ""
    where = detail.place.heading if detail.place else group.module
    yield [title, ("cyan", f"   {where}" if where else ""), ("dim", since)]
    if detail.place and detail.place.listing:
        yield [("", detail.place.listing)]
    if detail.library:
        yield [("", "  inside "), ("cyan", detail.library.heading)]
        if detail.library.listing:
            yield [("", detail.library.listing)]
    for sentence in (detail.reason, *detail.notes[:3]):
        yield from ([("", f"  {part}")] for part in _wrap(sentence, _WIDTH - 2))
    for role, place in group.places.items():
        yield [("bold", f"  {role:<8} "), ("cyan", place.heading)]
        if place.listing:
            yield [("", place.listing)]
    if group.findings:
        is_cut = group.findings[0].status == "unreachable" and group.cause is not Cause.FROZEN
        label = "cut off" if is_cut else "affects"
        yield from _field(label, content.listed(group.findings), "bold")
    if norm := content.norm_around(group):
        yield from _field("norm", norm, "bold")
    if group.fix:
        yield from _field("fix", group.fix, "bold green")
    if group.findings and (line := detail.library or detail.place) and "-packages" in line.file:
        folded = content.folder.fold([finding.name for finding in group.findings], always=True)
        if flags := _ignoring(folded, content, group):
            yield from _field("if meant", flags, "bold")


def _ignoring(folded: list[str], content: Content, group: Group) -> str:
    """The flags that excuse this group, if a few do so and excuse nothing else."""
    names = {finding.name for finding in group.findings}
    stems = (re.sub(r"\{.*?\}", "*", name) for name in folded)
    patterns = [each if fnmatch.filter(names, each) else f"{each}.*" for each in stems]
    every = [finding.name for finding in content.findings]
    matched = {name for each in patterns[:4] for name in fnmatch.filter(every, each)}
    return " ".join(f"--ignore {shlex.quote(each)}" for each in patterns) * (matched == names)


def _terms(content: Content) -> Iterator[Line]:
    corner, columns, grid = content.term_table()
    # Before they are measured, so that the columns line up.
    columns, grid = list(map(printable, columns)), [(printable(k), cells) for k, cells in grid]
    first = max(len(corner), *(len(label) for label, _ in grid[:_ROWS]), 0)
    widths = [max(len(column), 3) for column in columns]

    def row(label: str, cells: list[str]) -> str:
        padded = (cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        return "  ".join([label.ljust(first), *padded]).rstrip()

    yield [("bold", row(corner, columns))]
    yield from ([("", row(label, cells))] for label, cells in grid[:_ROWS])
    if len(grid) > _ROWS:
        yield [("dim", f"and {counted(len(grid) - _ROWS, 'more row')}, in report.terms")]


def _field(label: str, words: str, style: str, indent: int = 2) -> Iterator[Line]:
    parts = [part for line in words.split("\n") for part in _wrap(line, _WIDTH - indent - 9)]
    for index, part in enumerate(parts):
        yield [(style, " " * indent + (label if index == 0 else "").ljust(9)), ("", part)]


def _wrap(words: str, width: int) -> list[str]:
    return textwrap.wrap(words, width, break_long_words=False, break_on_hyphens=False)
