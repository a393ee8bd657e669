"""What `pytest --gradwalk` says at the end: what did not fail a test, and how much was audited."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradwalk._report import text
from gradwalk._report.content import Content
from gradwalk._report.names import counted

if TYPE_CHECKING:
    import pytest

_FINDINGS, _INCOMPLETE, _WARNINGS, _CLEAN = _RESULTS = (
    "with findings",
    "incomplete",
    "with warnings",
    "clean",
)
_NAMED_TESTS = 5


def record(report: pytest.TestReport, contents: Sequence[Content]) -> None:
    """As plain strings on the report, which xdist then carries from its workers."""
    result = min(map(_result, contents), key=_RESULTS.index)
    if result == _CLEAN and report.failed:  # it may have stopped short of its training
        result = _INCOMPLETE
    unsaid = [c for c in contents if report.passed and _result(c) != _CLEAN]
    vars(report)["gradwalk"] = [result, *(text.plain(text.lines(c)) for c in unsaid)]


def _result(content: Content) -> str:
    if content.groups:
        return _FINDINGS
    return _INCOMPLETE if content.missing else _WARNINGS if content.warnings else _CLEAN


class Summary:
    def __init__(self) -> None:
        self._records: dict[str, list[str]] = {}  # by test; of one that is run again, the last
        self._tests: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._tests.add(report.nodeid)
        if found := getattr(report, "gradwalk", None):
            self._records[report.nodeid] = found

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._tests:
            return
        tests_by_text: dict[str, list[str]] = {}
        for test, (_, *texts) in sorted(self._records.items()):
            for each in texts:
                tests_by_text.setdefault(each, []).append(test)
        terminalreporter.section("gradwalk")
        for each, tests in tests_by_text.items():
            more = len(tests) - _NAMED_TESTS
            for name in tests[:_NAMED_TESTS] + [f"and {counted(more, 'more test')}"] * (more > 0):
                terminalreporter.line(name, bold=True)
            terminalreporter.line(f"{each}\n")
        terminalreporter.line(self._totals())

    def _totals(self) -> str:
        if not self._records:
            return "Nothing was audited, since no watched test ran backward() through a model."
        counts = collections.Counter(found[0] for found in self._records.values())
        parts = ", ".join(f"{counts[result]:,} {result}" for result in _RESULTS if counts[result])
        return f"Audited {len(self._records):,} of {counted(len(self._tests), 'test')}: {parts}."
