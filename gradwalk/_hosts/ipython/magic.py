"""`%%gradwalk`: what `gradwalk run` does for a program, for one cell of a notebook."""

import argparse
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import output_can_be_silenced

from gradwalk._debug.report.content import Content
from gradwalk._debug.report.names import CannotRun, printable
from gradwalk._hosts import output
from gradwalk._hosts.options import (
    Options,
    add_for_files,
    add_for_reports,
    add_for_watching,
    options_of,
)
from gradwalk._walk.build import BuildError


class ReportFailed(AssertionError):
    """The error that stops "Run all" and nbconvert when the report fails.

    The report is already displayed, so IPython shows this without a traceback.
    """

    def _render_traceback_(self) -> list[str]:
        return [f"gradwalk: {self}"]


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises CannotRun on a mistake, where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise CannotRun(f"{message}. To see the options, run %%gradwalk?")


def register(shell: Any) -> None:
    """Add the `%%gradwalk` magic to the shell."""

    def gradwalk(line: str, cell: str) -> object:
        __tracebackhide__ = True
        return _run(shell, _options(line), cell)

    gradwalk.__doc__ = _parser().format_help()
    shell.register_magic_function(output_can_be_silenced(gradwalk), "cell", "gradwalk")


def _parser() -> argparse.ArgumentParser:
    summary = "Run the cell, and report what will not learn, or why backward failed."
    parser = _Parser("%%gradwalk", description=summary, add_help=False, allow_abbrev=False)
    for add_flags in (add_for_watching, add_for_reports, add_for_files):
        add_flags(parser.add_argument)
    return parser


def _options(line: str) -> Options:
    """Parse the magic's line and prepare the files that it names, or raise UsageError."""
    try:
        given = _parser().parse_args(shlex.split(line, comments=True))
        output.prepare_files({"--json": given.json, "--html": given.html})
    except (CannotRun, ValueError, OSError) as error:
        raise UsageError(f"%%gradwalk: {error}") from None
    return options_of(given)


def _run(shell: Any, options: Options, source: str) -> object:
    """Run the cell under a watch, show the report, and return the cell's value."""
    __tracebackhide__ = True
    from gradwalk._hosts.ipython.cell import Cell, CellWatch  # This imports torch.

    cell = Cell(shell, source)
    try:
        watch = CellWatch(shell, options)
        watch.begin()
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
    """Write the report's files, and return a message for each that could not be written."""
    errors = output.write_files(content, options.json, options.html)
    return [f"%%gradwalk {error}" for error in errors]
