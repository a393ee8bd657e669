"""Render a report as lines of text: the result, the place, the reason and the fix."""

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

#: A line is a list of (style, text). The styles are rich's, but the text is never parsed as markup.
Line: TypeAlias = list[tuple[str, str]]

_WIDTH = 100
# These limits make any report fit on a screen.
_IN_FULL = 4  # groups that are shown in full
_IN_BRIEF = 6  # further groups that get one line each
_ASIDES = 8  # remarks, besides the report's own notes
_ROWS = 16  # rows of the table of loss terms


def lines(content: Content) -> list[Line]:
    """Return the report as styled lines, with unprintable characters escaped."""
    return [[(style, printable(words)) for style, words in line] for line in _lines(content)]


def plain(styled: list[Line]) -> str:
    """Join styled lines into plain text."""
    return "\n".join("".join(words for _, words in line) for line in styled)


def _lines(content: Content) -> Iterator[Line]:
    """Yield the headline, the root causes, the warnings, the tables and the remarks."""
    if content.groups:
        colour = "red"
    elif content.missing:
        colour = "yellow"
    else:
        colour = "green"
    for sentence in content.headline_parts:
        yield from ([(f"bold {colour}", part)] for part in _wrap(sentence, _WIDTH))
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
    remarks = content.remarks()
    if remarks:
        yield []
        extra = len(remarks) - _ASIDES - len(content.all_notes)
        if extra > 0:
            remarks[_ASIDES : _ASIDES + extra] = [("note", f"and {extra:,} more, in the findings")]
        for label, words in remarks:
            yield from _field(label, words, "dim", indent=0)


def _groups(
    content: Content, groups: tuple[Group, ...], style: str, prefix: str, member: str
) -> Iterator[Line]:
    """Yield the first few groups in full, and one line for each of the next few.

    `member` is the attribute of Report in which the reader can find them all.
    """
    for group in groups[:_IN_FULL]:
        yield []
        yield from _group(content, group, (style, f"{prefix}{group.cause}"))
    rest = groups[_IN_FULL:]
    if rest:
        yield []
        for group in rest[:_IN_BRIEF]:
            names = content.folder.summary([finding.name for finding in group.findings], 40)
            place = f"{group._detail.place}   " if group._detail.place else ""
            yield [(style, f"{prefix}{group.cause}   "), ("cyan", place), ("", names)]
        if len(rest) > _IN_BRIEF:
            yield [("dim", f"and {counted(len(rest) - _IN_BRIEF, 'more reason')}")]
        yield [("dim", f"report.{member}, the JSON and the HTML have these in full.")]


def _group(content: Content, group: Group, title: tuple[str, str]) -> Iterator[Line]:
    """Yield the lines of one root cause or warning."""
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
    norm = content.norm_around(group)
    if norm:
        yield from _field("norm", norm, "bold")
    if group.fix:
        yield from _field("fix", group.fix, "bold green")
    # The user cannot edit an installed library, so also show how to ignore what it cuts off.
    innermost = detail.library or detail.place
    if group.findings and innermost and "-packages" in innermost.file:
        folded = content.folder.fold([finding.name for finding in group.findings], always=True)
        flags = _ignoring(folded, content, group)
        if flags:
            yield from _field("if meant", flags, "bold")


def _ignoring(folded: list[str], content: Content, group: Group) -> str:
    """Return the `--ignore` flags that excuse this group, or "" unless a few match it exactly."""
    names = {finding.name for finding in group.findings}
    stems = (re.sub(r"\{.*?\}", "*", name) for name in folded)
    patterns = [each if fnmatch.filter(names, each) else f"{each}.*" for each in stems]
    every = [finding.name for finding in content.findings]
    matched = {name for each in patterns[:4] for name in fnmatch.filter(every, each)}
    if matched != names:
        return ""
    return " ".join(f"--ignore {shlex.quote(each)}" for each in patterns)


def _terms(content: Content) -> Iterator[Line]:
    """Yield the table of what each loss term trains."""
    corner, columns, grid = content.term_table()
    # Escape the labels before measuring them, so that the columns line up.
    columns = list(map(printable, columns))
    grid = [(printable(label), cells) for label, cells in grid]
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
    """Yield wrapped text, with a label in the margin of its first line."""
    parts = [part for line in words.split("\n") for part in _wrap(line, _WIDTH - indent - 9)]
    for index, part in enumerate(parts):
        yield [(style, " " * indent + (label if index == 0 else "").ljust(9)), ("", part)]


def _wrap(words: str, width: int) -> list[str]:
    return textwrap.wrap(words, width, break_long_words=False, break_on_hyphens=False)
