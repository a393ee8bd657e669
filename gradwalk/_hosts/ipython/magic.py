"""`%%gradwalk`: what `gradwalk run` does for a program, for one cell of a notebook."""

from __future__ import annotations

import argparse
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import output_can_be_silenced

from gradwalk._extension.build import BuildError
from gradwalk._hosts import files, flags
from gradwalk._hosts.ipython.cell import Cell
from gradwalk._hosts.options import Options
from gradwalk._report.content import Content
from gradwalk._report.errors import CannotRun
from gradwalk._report.names import printable

_HELP = """Run the cell, and report what will not learn, or why backward failed.

--steps N           steps of each optimizer to watch, or 'all' (default: 3)
--ignore PATTERN    parameters that are unused on purpose, such as 'pooler.*'; may be repeated
--json FILE         write the report as JSON
--html FILE         write the report as one web page
--strict            fail the cell if there are findings, or if the report is not complete
--fail-on-warnings  fail the cell if there are warnings
"""


class ReportFailed(AssertionError):
    """Stops "Run all" and nbconvert. The report is on show, so it needs no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"gradwalk: {self}"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CannotRun(f"{message}. To see the options, run %%gradwalk?")


def register(shell: Any) -> None:
    def gradwalk(line: str, cell: str) -> object:
        __tracebackhide__ = True
        return _run(shell, _options(line), cell)

    gradwalk.__doc__ = _HELP
    shell.register_magic_function(output_can_be_silenced(gradwalk), "cell", "gradwalk")


def _options(line: str) -> Options:
    parser = _Parser(add_help=False, allow_abbrev=False)
    flags.add_for_reports(parser)
    flags.add_for_watching(parser)
    try:
        given = parser.parse_args(shlex.split(line, comments=True))
        files.prepare({"--json": given.json, "--html": given.html})
    except (CannotRun, ValueError, OSError) as error:
        raise UsageError(f"%%gradwalk: {error}") from None
    return flags.options_of(given)


def _run(shell: Any, options: Options, source: str) -> object:
    __tracebackhide__ = True
    from gradwalk._hosts.ipython.cell_watch import CellWatch

    cell, watch = Cell(shell, source), CellWatch(shell, options)
    try:
        watch.session.begin()
    except BuildError as error:
        raise UsageError(f"%%gradwalk cannot watch, so the cell was not run. {error}") from None
    try:
        value = cell.run()
    except BaseException as error:
        for sentence in _write_files(watch.report_on(error), options):
            shell.show_usage_error(UsageError(sentence))
        raise
    content = watch.report_on(None)
    if sentences := _write_files(content, options):
        raise UsageError(" ".join(sentences))
    if options.exit_code(content):
        raise ReportFailed(printable(content.headline))
    return value


def _write_files(content: Content, options: Options) -> list[str]:
    errors = files.write(content, options.json, options.html)
    return [f"%%gradwalk {error}" for error in errors]
