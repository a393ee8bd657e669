"""Render a report as one self-contained HTML page, from the templates in page/."""

from __future__ import annotations

import dataclasses
import functools
import html
import re
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from gradwalk._debug.report import comparison, heat, memory, names, plot
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.finding import Finding
from gradwalk._debug.report.names import printable_lines

if TYPE_CHECKING:
    import jinja2


def page(content: Content) -> str:
    """Return the report as a whole HTML document."""
    return _templates().get_template("page.html").render(content=content, tree=_tree(content))


def framed(content: Content) -> str:
    """Return the page inside an iframe, which keeps its styles and a notebook's apart."""
    height = 320 + 330 * len(content.groups + content.warnings)
    if content.terms or content.memory or content.comparison or content.history:
        height += 400
    return (
        f'<iframe title="gradwalk report" sandbox="allow-scripts" '
        f'srcdoc="{html.escape(page(content))}" '
        f'style="width:100%;height:{min(height, 720)}px;border:0;resize:vertical"></iframe>'
    )


@functools.cache
def _templates() -> jinja2.Environment:
    """Return the Jinja environment, with the functions and filters that the templates use."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
        autoescape=True,
        # A page may be piped to a terminal, and a bidi mark would reorder the code that it shows.
        finalize=lambda value: printable_lines(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(memory=memory, names=names, stages=comparison.STAGES)
    templates.globals.update(error_rows=_error_rows, level_of_error=_level_of_error)
    templates.globals.update(has_both_sides=_has_both_sides, plot=plot)
    templates.filters.update(
        bytes=names.in_bytes, state=_state, shorten=textwrap.shorten, with_code=_with_code
    )
    return templates


def _level_of_error(multiple: float) -> int:
    """Return the colour for an error, which is given as a multiple of its tolerance."""
    return sum(multiple > least for least in (0.3, 1, 10))


def _error_rows(compared: comparison.Comparison) -> list[heat.Row]:
    """Return the rows of a comparison's heat map. Layers that fail at the same stages share one."""
    return heat.rows(compared.by_module(), lambda own: tuple(multiple > 1 for multiple in own))


def _has_both_sides(row: heat.Row) -> bool:
    """Return whether, at some stage, only some of a row's modules are within their tolerance."""
    return any(least <= 1 < most for most, least in zip(row.values, row.least, strict=True))


def _with_code(words: str) -> str:
    """Escape text for HTML, and mark up as code whatever stands between backticks."""
    from markupsafe import Markup, escape

    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(printable_lines(words)))))


def _state(finding: Finding) -> str:
    """Return the CSS class for a finding: "ok", "idle", "failed" or "unknown"."""
    if not finding.ok:
        return "unknown" if finding.status == "unknown" else "failed"
    if finding.status == "reachable" and not finding._detail.ignored:
        return "ok"
    return "idle"


@dataclasses.dataclass
class _FindingBranch:
    """A module or a parameter, with the findings on all that is below it."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    children: dict[str, _FindingBranch] = dataclasses.field(default_factory=dict)

    def outline(self) -> object:
        """Return a value that is equal for branches which would be drawn alike."""
        if not self.children:
            return _state(self.findings[0]), self.findings[0].cause
        return tuple((name, child.outline()) for name, child in self.children.items())

    def absorb(self, other: _FindingBranch) -> None:
        """Add the findings of a branch that has the same outline, at every level."""
        self.findings += other.findings
        for name, child in self.children.items():
            child.absorb(other.children[name])

    def folded(self) -> dict[str, _FindingBranch]:
        """Return the children by label, after merging numbered ones that would be drawn alike."""
        alike: dict[object, list[str]] = {}
        for name, child in self.children.items():
            key = child.outline() if names.is_number(name) else name
            alike.setdefault(key, []).append(name)
        by_label = {}
        for first, *others in alike.values():
            for name in others:
                self.children[first].absorb(self.children[name])
            label = "{" + names.ranges(map(int, [first, *others])) + "}" if others else first
            by_label[label] = self.children[first]
        return by_label


def _tree(content: Content) -> _FindingBranch:
    """Arrange the findings as a tree, by the dotted parts of their names."""
    root = _FindingBranch()
    for finding in content.findings:
        branch = root
        for part in finding.name.split(".", 32):
            branch = branch.children.setdefault(part, _FindingBranch())
            branch.findings.append(finding)
    return root
