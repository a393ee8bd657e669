"""Print reports and write them to files, without ever replacing a file of the user's."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TextIO

from gradwalk._debug.compare.path import OPENING as _RECORD
from gradwalk._debug.compare.path import is_foreign
from gradwalk._debug.report import html, storage, text
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.names import CannotRun, printable
from gradwalk._hosts import shadowing


def _is_styled(stream: TextIO) -> bool:
    """Return whether the stream is a terminal on which colour is wanted."""
    return stream.isatty() and not os.environ.get("NO_COLOR")


def show(content: Content, stream: TextIO, prefix: str = "") -> None:
    """Print the report after `prefix`, in colour if the stream is a terminal."""
    lines = text.lines(content)
    if _is_styled(stream):
        with shadowing.own_imports():
            from rich.console import Console
            from rich.text import Text

        styled = (Text.assemble(*((words, style) for style, words in line)) for line in lines)
        Console(file=stream, soft_wrap=True).print(Text(prefix) + Text("\n").join(styled))
    else:
        encoding = stream.encoding or "utf-8"
        # Write it all at once, so that another process's output cannot land in the middle.
        stream.write(
            f"{prefix}{text.plain(lines)}\n".encode(encoding, "backslashreplace").decode(encoding)
        )
    stream.flush()


class ErrorStream:
    """A writer to the process's original standard error, whatever becomes of sys.stderr."""

    def __init__(self) -> None:
        self._encoding = getattr(sys.__stderr__, "encoding", None) or "utf-8"
        self._copy: tuple[int, os.stat_result] | None = None
        with contextlib.suppress(OSError):
            descriptor = os.dup(2)
            self._copy = descriptor, os.fstat(descriptor)

    def say(self, sentence: str) -> None:
        """Print one line, marked as gradwalk's."""
        self._write(lambda stream: stream.write(f"gradwalk: {printable(sentence)}\n"))

    def show(self, content: Content) -> None:
        """Print a whole report, marked as gradwalk's."""
        self._write(lambda stream: show(content, stream, "gradwalk: "))

    def _write(self, write: Callable[[TextIO], object]) -> None:
        """Call `write` with a stream on standard error, and ignore any OSError."""
        # Flush first, so that the program's earlier output comes before ours.
        with contextlib.suppress(Exception):
            sys.stderr.flush()
        with contextlib.suppress(OSError):
            descriptor = self._descriptor()
            with open(
                descriptor, "w", 1 << 20, self._encoding, "backslashreplace", closefd=False
            ) as stream:
                write(stream)

    def _descriptor(self) -> int:
        """Return our copy of standard error's descriptor if it is still valid, or else 2.

        A program may close every descriptor, and open a file of its own under the copy's number.
        """
        with contextlib.suppress(OSError):
            if self._copy and os.path.samestat(os.fstat(self._copy[0]), self._copy[1]):
                return self._copy[0]
        return 2


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a status message, if standard error is a terminal."""
    if _is_styled(sys.stderr):
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("") as status:
            yield lambda words: status.update(Text(words))
    elif sys.stderr.isatty():
        yield lambda words: print(words, file=sys.stderr)
    else:
        yield lambda words: None


#: This matches the start of a JSON or HTML report from any release.
_REPORT = re.compile(
    rb'\{\n "schema_version": \d+,\n "ok": |<!doctype html><html lang="en">.*<title>gradwalk: ',
    re.DOTALL,
)


def prepare_files(outputs: Mapping[str, str | None], inputs: Iterable[str] = ()) -> None:
    """Check the paths in `outputs`, which are keyed by flag, and remove the last run's reports.

    `inputs` are the words of the command that may name a file which it reads. Nothing is removed
    unless every path is acceptable.
    """
    if (record := outputs.get("--record")) and _is_stream(record):
        raise CannotRun(f"--record cannot write to {record}. Name a file.")
    paths = {flag: path for flag, path in outputs.items() if path and not _is_stream(path)}
    taken = {_identity(word): "the command also reads" for word in inputs}
    for flag, path in paths.items():
        if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
            raise CannotRun(f"cannot write {path}. Name a file in a folder that exists.")
        if flag == "--record":
            noun, example, opening = "record", "run.gw", _RECORD
        else:
            noun, example, opening = "report", f"report.{flag[2:]}", _REPORT
        if is_foreign(path, opening):
            raise CannotRun(
                f"{flag} would overwrite {path}, which gradwalk did not write as a {noun}. Did you "
                f"leave out the {noun}'s name, as in `{flag} {example} {path}`?"
            )
        if conflict := taken.get(_identity(path)):
            raise CannotRun(
                f"{flag} names {path}, which {conflict}. Give {flag} a file of its own."
            )
        taken[_identity(path)] = f"{flag} names too"
    # If this run is killed, the last one's report must not pass for its own.
    for path in paths.values():
        Path(path).resolve().unlink(missing_ok=True)


def write_files(content: Content, json_path: str | None, html_path: str | None) -> list[str]:
    """Write the report, and return a sentence for each file that could not be written."""
    errors = []
    for path, render in ((json_path, storage.dump), (html_path, html.page)):
        try:
            if path and not _is_stream(path) and is_foreign(path, _REPORT):
                errors.append(f"did not write {path}, since the program has written that file.")
            elif path:
                with shadowing.own_imports():
                    rendered = render(content)
                Path(path).write_text(rendered, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            errors.append(f"could not write {path}: {error.strerror}.")
    return errors


def _is_stream(path: str) -> bool:
    """Return whether the path is a device, a pipe or an open descriptor, such as /dev/stdout."""
    if os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _identity(path: str) -> object:
    """Return a value that is equal for all the names of one file."""
    if not os.path.exists(path):
        return os.path.realpath(path)
    status = os.stat(path)
    return status.st_dev, status.st_ino
