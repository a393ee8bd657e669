"""`pytest --gradwalk`: watch each test by itself, and fail it with its diagnosis."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from gradwalk._extension.build import BuildError
from gradwalk._hosts.options import Options
from gradwalk._hosts.pytest import settings as pytest_settings
from gradwalk._hosts.pytest import summary as pytest_summary
from gradwalk._report import text
from gradwalk._report.content import Content
from gradwalk._report.errors import CannotRun

if TYPE_CHECKING:
    from gradwalk._hosts.block import Block

_IN_FIXTURE = "This is about the training that a fixture of the test ran."
_IF_MEANT = (
    'If this is meant, mark the test with @pytest.mark.gradwalk(ignore="PATTERN") or '
    "@pytest.mark.gradwalk(enabled=False)."
)


@dataclasses.dataclass
class _Test:
    """One watch covers the fixtures and the test, so that it sees a forward pass in a fixture.

    If the fixtures train, the test gets another: they would have used up its steps.
    """

    item: pytest.Item
    options: Options
    watch: Block | None = None
    contents: list[Content] = dataclasses.field(default_factory=list)
    is_running: bool = False  # so a report that is made now is a subtest's

    def begin(self) -> None:
        from gradwalk._hosts.block import Block

        watch = Block(self.options, None, shares_trace=False)
        watch.session.begin()
        self.watch = watch

    def end(self, error: BaseException | None, *notes: str) -> None:
        """Keeps the report, unless there was no training to report on."""
        watch, self.watch = self.watch, None
        if watch is None:
            return
        # An error that a passing test has caught is one that it expects.
        content, crash = watch.finish(error, excuses_caught=True)
        log = watch.session.log
        is_about_model = (
            content.groups or content.warnings or (log.passes and (content.findings or log.gaps))
        )
        if crash or watch.has_fault or is_about_model or (error is not None and content.groups):
            self.contents.append((crash or content).noting(*notes))


class Watching:
    def __init__(self, config: pytest.Config) -> None:
        self._options = pytest_settings.of_command_line(config)
        self._test: _Test | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if session.config.pluginmanager.has_plugin("dsession"):  # before xdist starts its workers
            _load_extension()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """By now the tests have set the variables that torch reads, and no time limit runs yet."""
        if session.items and not session.config.option.collectonly:
            _load_extension()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:  # an interrupt, or pytest.exit(), makes no report
            self._drop_test()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._drop_test()
        try:
            options, mistake = pytest_settings.of_test(item, self._options), ""
        except CannotRun as error:
            options, mistake = None, f"@pytest.mark.gradwalk: {error}"
        if options:
            self._test = _Test(item, options)
            self._test.begin()
        yield  # even after a mistake, since other plugins' teardown counts on their setup
        if mistake:
            _fail(mistake)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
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
        """Only here is a unittest's error known, and xfail has yet to look at the outcome."""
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
        pytest_summary.record(report, test.contents)
        return report

    def _drop_test(self) -> None:
        test, self._test = self._test, None
        if test:
            test.end(None)


def _load_extension() -> None:
    from gradwalk._extension.load import extension

    try:
        extension()
    except BuildError as error:
        raise pytest.UsageError(f"--gradwalk cannot watch. {error}") from None


def _shown(contents: list[Content]) -> str:
    return "\n\n".join(f"gradwalk: {text.plain(text.lines(content))}" for content in contents)


def _attach(report: pytest.TestReport, diagnosis: str) -> None:
    """To the error itself if it can, since --show-capture and JUnit files leave sections out."""
    if add := getattr(report.longrepr, "addsection", None):
        add("gradwalk", diagnosis)
    else:
        report.sections.append(("gradwalk", diagnosis))


def _fail(message: str) -> None:
    """From a frame that is not hidden, since pytest complains if all are."""
    pytest.fail(message, pytrace=False)


def _failed(item: pytest.Item, call: pytest.CallInfo[None], diagnosis: str) -> pytest.TestReport:
    """The report that the test would have got by calling pytest.fail itself."""
    try:
        _fail(diagnosis)
    except pytest.fail.Exception:
        call.excinfo = pytest.ExceptionInfo.from_current()
    return pytest.TestReport.from_item_and_call(item, call)
