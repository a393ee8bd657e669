"""Define Report, the public face of the Content that the renderers share."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterator
from typing import Any

from gradwalk._debug.report import html, storage, text
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.finding import Finding, Group, names_of
from gradwalk._debug.report.history import History
from gradwalk._debug.report.memory import Memory


class Report:
    """What a diagnosis or a comparison found.

    It is true if all is well, and printing it shows what is wrong. It holds no tensor, so it can be
    kept, pickled and stored as JSON.
    """

    def __init__(self, content: Content) -> None:
        self._content = content

    @property
    def findings(self) -> tuple[Finding, ...]:
        """One finding for each input, in order. A tied parameter appears once."""
        return self._content.findings

    @property
    def groups(self) -> tuple[Group, ...]:
        """One group for each root cause of a failure. The one that affects most values is first."""
        return self._content.groups

    @property
    def terms(self) -> dict[str, list[str]]:
        """For an audit with `terms=True`, the parameters that each loss term trains."""
        return {term: list(names) for term, names in self._content.terms.items()}

    @property
    def ok(self) -> bool:
        """Whether the report is complete, and has no failure. Warnings do not count."""
        return self._content.ok

    @property
    def complete(self) -> bool:
        """False if gradwalk missed something that the report should cover, as the headline says."""
        return not self._content.missing

    @property
    def warnings(self) -> tuple[Group, ...]:
        """One group for each thing that looks like a mistake, but may be meant."""
        return self._content.warnings

    @property
    def memory(self) -> Memory | None:
        """For an audit with `memory=True`, what the graph keeps for backward."""
        return self._content.memory

    @property
    def history(self) -> History | None:
        """For a watched loop, its loss and its gradients' norms over the steps."""
        return self._content.history

    def __bool__(self) -> bool:
        return self.ok

    @functools.cached_property
    def _by_name(self) -> dict[str, Finding]:
        """The findings by all their names. One's own name wins over another's alias."""
        others = {name: finding for finding in self.findings for name in names_of(finding)}
        return others | {finding.name: finding for finding in self.findings}

    def __getitem__(self, name: object) -> Finding:
        """Return the finding for any name of a tensor. Unnamed inputs are `inputs[0]` and so on."""
        if str(name) not in self._by_name:
            close = difflib.get_close_matches(str(name), self._by_name, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "See report.findings."
            raise KeyError(f"The report has no finding named {name!r}. {hint}")
        return self._by_name[str(name)]

    def __contains__(self, name: object) -> bool:
        return str(name) in self._by_name

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self._content == other._content

    def __repr__(self) -> str:
        return text.plain(text.lines(self._content))

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle as JSON, because that format stays readable from one release to the next.
        return Report.from_json, (self.to_json(),)

    def to_json(self) -> str:
        """Return the whole report as JSON. docs/api.md gives the schema."""
        return storage.dump(self._content)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """Read back what `to_json` wrote, in this release or an earlier one."""
        return cls(storage.load(text))

    def to_html(self) -> str:
        """Return the report as one HTML page, which needs no other file and no network."""
        return html.page(self._content)

    def _repr_html_(self) -> str:
        """Return the HTML that a notebook shows."""
        return html.framed(self._content)


Report.__module__ = "gradwalk"  # pickles name the class by its public home
