"""`pytest --gradwalk`: watch each test by itself, fail it with its diagnosis, and sum up."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from gradwalk._debug.report import text
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.names import CannotRun, counted
from gradwalk._hosts.options import SWITCHES, Options, options_of
from gradwalk._walk.build import BuildError

if TYPE_CHECKING:
    from gradwalk._hosts.block import WatchedBlock

_IN_FIXTURE = "This is about the training that a fixture of the test ran."
_IF_MEANT = (
    'If this is meant, mark the test with @pytest.mark.gradwalk(ignore="PATTERN") or '
    "@pytest.mark.gradwalk(enabled=False)."
)


@dataclasses.dataclass
class _WatchedTest:
    """The watch on the current test, and the reports that it has given so far.

    One watch covers the fixtures and the test, so that it sees a forward pass in a fixture. If the
    fixtures train, the test gets a new watch, since they would have used up its traced steps.
    """

    item: pytest.Item
    options: Options
    watch: WatchedBlock | None = None
    contents: list[Content] = dataclasses.field(default_factory=list)
    is_running: bool = False  # While this is set, any report from pytest is a subtest's.

    def begin(self) -> None:
        """Start a new watch."""
        from gradwalk._hosts.block import WatchedBlock

        watch = WatchedBlock(self.options, None, shares_trace=False)
        watch.begin()
        self.watch = watch

    def end(self, error: BaseException | None, *notes: str) -> None:
        """End the watch and keep its report, unless there was no training to report on."""
        from gradwalk._debug.log.log import WatchGap

        watch, self.watch = self.watch, None
        if watch is None:
            return
        # An error that a passing test has caught is one that it expects.
        content, crash = watch.finish(error, excuses_caught=True)
        log = watch.session.log
        is_about_model = (
            content.groups or content.warnings or (log.passes and (content.findings or log.gaps))
        )
        if crash or watch.has_fault or WatchGap.CHILD_PROCESS in log.gaps or is_about_model:
            self.contents.append((crash or content).noting(*notes))


class WatchPlugin:
    """The hooks that watch each test, and add the diagnosis to its result."""

    def __init__(self, config: pytest.Config) -> None:
        self._options = options_of(config.option, "gradwalk_")
        self._test: _WatchedTest | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Under xdist, build the extension before the workers start."""
        if session.config.pluginmanager.has_plugin("dsession"):
            _load_extension()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Load the extension, if any test is going to run.

        By now the tests have set the variables that torch reads, and no time limit runs yet.
        """
        if session.items and not session.config.option.collectonly:
            _load_extension()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        """Make sure that no watch outlives its test."""
        try:
            return (yield)
        finally:  # After an interrupt or pytest.exit(), pytest makes no report.
            self._drop_test()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """Start watching before the fixtures run, and fail the test if its marker is wrong."""
        __tracebackhide__ = True
        self._drop_test()
        try:
            options, mistake = of_test(item, self._options), ""
        except CannotRun as error:
            options, mistake = None, f"@pytest.mark.gradwalk: {error}"
        if options:
            self._test = _WatchedTest(item, options)
            self._test.begin()
        yield  # Set up even after a mistake, since other plugins' teardown counts on their setup.
        if mistake:
            _fail(mistake)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """Run the body of the test, under a new watch if its fixtures have trained."""
        __tracebackhide__ = True
        if not (test := self._test):
            return (yield)
        if test.watch and test.watch.session.log.passes:
            test.end(None, _IN_FIXTURE)
            test.begin()
        test.is_running = True
        try:
            return (yield)
        finally:
            test.is_running = False

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """End the watch, and fail the test or add the diagnosis to its failure.

        Only in this hook is a unittest's error known, and xfail has yet to look at the outcome.
        """
        report = yield
        test = self._test
        if not test or test.item is not item or (call.when == "setup" and report.passed):
            return report
        if test.is_running:
            if report.failed and test.watch and test.watch.crash:
                _attach(report, _shown([test.watch.crash]))
            return report
        self._test = None
        test.end(call.excinfo.value if call.excinfo else None)
        if report.skipped or not test.contents:
            return report
        problems = [c for c in test.contents if c.groups or c.warnings]
        failures = [c for c in test.contents if c.groups or test.options.exit_code(c)]
        if report.failed and problems:
            _attach(report, _shown(problems))
        elif report.passed and failures:
            report = _failed(item, call, f"{_shown(failures)}\n\n{_IF_MEANT}")
        record(report, test.contents)
        return report

    def _drop_test(self) -> None:
        """End any watch that is still open, and discard its report."""
        test, self._test = self._test, None
        if test:
            test.end(None)


def _load_extension() -> None:
    """Build and load the C++ extension, or stop pytest with a usage error."""
    from gradwalk._walk.load import extension

    try:
        extension()
    except BuildError as error:
        raise pytest.UsageError(f"--gradwalk cannot watch. {error}") from None


def _shown(contents: list[Content]) -> str:
    """Render the reports as plain text."""
    return "\n\n".join(f"gradwalk: {text.plain(text.lines(content))}" for content in contents)


def _attach(report: pytest.TestReport, diagnosis: str) -> None:
    """Add the diagnosis to the report of a failed test.

    It goes on the error itself if possible, since --show-capture and JUnit files leave the report's
    sections out.
    """
    if add := getattr(report.longrepr, "addsection", None):
        add("gradwalk", diagnosis)
    else:
        report.sections.append(("gradwalk", diagnosis))


def _fail(message: str) -> None:
    """Fail the test from a frame that is not hidden, since pytest complains if all are."""
    pytest.fail(message, pytrace=False)


def _failed(item: pytest.Item, call: pytest.CallInfo[None], diagnosis: str) -> pytest.TestReport:
    """Return the report that the test would have got by calling pytest.fail itself."""
    try:
        _fail(diagnosis)
    except pytest.fail.Exception:
        call.excinfo = pytest.ExceptionInfo.from_current()
    return pytest.TestReport.from_item_and_call(item, call)


_USAGE = 'Pass enabled=False, ignore="pooler.*", steps=10, strict=True or fail_on_warnings=True.'


def of_test(item: pytest.Item, common: Options) -> Options | None:
    """Return the options for a test after its markers, or None if it has opted out.

    The nearest marker wins, except that the patterns in `ignore` add up.
    """
    chosen: dict[str, Any] = {}
    ignore = list(common.ignore)
    for marker in item.iter_markers("gradwalk"):
        if marker.args:
            raise CannotRun(f"it takes only keyword arguments. {_USAGE}")
        for name, value in marker.kwargs.items():
            if name == "ignore":
                ignore += _patterns(value)
            else:
                chosen.setdefault(name, _checked(name, value))
    is_enabled = chosen.pop("enabled", True)
    return dataclasses.replace(common, ignore=ignore, **chosen) if is_enabled else None


def _patterns(value: object) -> list[str]:
    """Check a marker's `ignore` argument, and return it as a list of patterns."""
    patterns = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise CannotRun(f'ignore is {value!r}. Pass name patterns, as in ignore=["pooler.*"].')
    return list(map(str, patterns))


def _checked(name: str, value: object) -> object:
    """Check any other argument of a marker, and return the value for its option."""
    if name in ("enabled", *SWITCHES):
        if not isinstance(value, bool):
            raise CannotRun(f"{name} is {value!r}. Pass True or False.")
        return value
    if name != "steps":
        raise CannotRun(f"it has no argument {name!r}. {_USAGE}")
    if value is None or value == "all":
        return None
    if type(value) is not int or value < 1:
        raise CannotRun(f'steps is {value!r}. Pass an int of at least 1, or "all".')
    return value


_FINDINGS, _INCOMPLETE, _WARNINGS, _CLEAN = _RESULTS = (
    "with findings",
    "incomplete",
    "with warnings",
    "clean",
)
_NAMED_TESTS = 5


def record(report: pytest.TestReport, contents: Sequence[Content]) -> None:
    """Store the test's worst result, and the diagnoses not yet shown, for the summary.

    They go on the report as plain strings, which xdist then carries from its workers.
    """
    result = min(map(_result, contents), key=_RESULTS.index)
    if result == _CLEAN and report.failed:  # It may have stopped short of its training.
        result = _INCOMPLETE
    unshown = [c for c in contents if report.passed and _result(c) != _CLEAN]
    vars(report)["gradwalk"] = [result, *(text.plain(text.lines(c)) for c in unshown)]


def _result(content: Content) -> str:
    """Return the category of `_RESULTS` that the report falls in."""
    if content.groups:
        return _FINDINGS
    if content.missing:
        return _INCOMPLETE
    if content.warnings:
        return _WARNINGS
    return _CLEAN


class Summary:
    """The hooks that print gradwalk's section at the end of a pytest run."""

    def __init__(self) -> None:
        #: What `record` has stored, by test. If a test is run again, its last run counts.
        self._records: dict[str, list[str]] = {}
        self._tests: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Count the test, and collect what `record` has stored on its report."""
        self._tests.add(report.nodeid)
        if found := getattr(report, "gradwalk", None):
            self._records[report.nodeid] = found

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        """Print each distinct diagnosis once, under the names of its tests, and then the totals."""
        if not self._tests:
            return
        tests_by_text: dict[str, list[str]] = {}
        for test, (_, *texts) in sorted(self._records.items()):
            for each in texts:
                tests_by_text.setdefault(each, []).append(test)
        terminalreporter.section("gradwalk")
        for each, tests in tests_by_text.items():
            more = len(tests) - _NAMED_TESTS
            names = tests[:_NAMED_TESTS]
            if more > 0:
                names.append(f"and {counted(more, 'more test')}")
            for name in names:
                terminalreporter.line(name, bold=True)
            terminalreporter.line(f"{each}\n")
        terminalreporter.line(self._totals())

    def _totals(self) -> str:
        """Return a sentence that counts the audited tests by their results."""
        if not self._records:
            return "Nothing was audited, since no watched test ran backward() through a model."
        counts = collections.Counter(found[0] for found in self._records.values())
        parts = ", ".join(f"{counts[result]:,} {result}" for result in _RESULTS if counts[result])
        return f"Audited {len(self._records):,} of {counted(len(self._tests), 'test')}: {parts}."
