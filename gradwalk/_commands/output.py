"""What the commands show and write."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from gradwalk._report.report import Report


class CannotRun(Exception):
    """The command cannot do its job. The message is one line, with the remedy."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


def _is_styled(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def show(report: Report, stream: TextIO, prefix: str = "") -> None:
    if _is_styled(stream):
        from rich.console import Console
        from rich.text import Text

        from gradwalk._report.text import lines

        styled = (
            Text.assemble(*((words, style) for style, words in line))
            for line in lines(report._content)
        )
        Console(file=stream, soft_wrap=True).print(Text(prefix) + Text("\n").join(styled))
    else:
        encoding = stream.encoding or "utf-8"
        # One write, so that another process's output cannot land in the middle.
        stream.write(f"{prefix}{report}\n".encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def write_files(report: Report, options: argparse.Namespace) -> None:
    for path, render in ((options.json, report.to_json), (options.html, report.to_html)):
        if path:
            Path(path).write_text(render(), encoding="utf-8", errors="backslashreplace")


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function that says what is happening, if someone is there to see it."""
    if _is_styled(sys.stderr):
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("") as status:
            yield lambda words: status.update(Text(words))
    elif sys.stderr.isatty():
        yield lambda words: print(words, file=sys.stderr)
    else:
        yield lambda words: None
