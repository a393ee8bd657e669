"""What the commands show and write."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from gradwalk._hosts import shadowing
from gradwalk._report import text
from gradwalk._report.content import Content
from gradwalk._report.names import printable


def _is_styled(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def show(content: Content, stream: TextIO, prefix: str = "") -> None:
    lines = text.lines(content)
    if _is_styled(stream):
        with shadowing.own_imports():
            from rich.console import Console
            from rich.text import Text

        styled = (Text.assemble(*((words, style) for style, words in line)) for line in lines)
        Console(file=stream, soft_wrap=True).print(Text(prefix) + Text("\n").join(styled))
    else:
        encoding = stream.encoding or "utf-8"
        # One write, so that another process's output cannot land in the middle.
        stream.write(
            f"{prefix}{text.plain(lines)}\n".encode(encoding, "backslashreplace").decode(encoding)
        )
    stream.flush()


class ErrorStream:
    """Standard error as the process began with it, whatever later becomes of sys.stderr."""

    def __init__(self) -> None:
        self._encoding = getattr(sys.__stderr__, "encoding", None) or "utf-8"
        self._copy: tuple[int, os.stat_result] | None = None
        with contextlib.suppress(OSError):
            descriptor = os.dup(2)
            self._copy = descriptor, os.fstat(descriptor)

    def say(self, sentence: str) -> None:
        self._write(lambda stream: stream.write(f"gradwalk: {printable(sentence)}\n"))

    def show(self, content: Content) -> None:
        self._write(lambda stream: show(content, stream, "gradwalk: "))

    def _write(self, write: Callable[[TextIO], object]) -> None:
        with contextlib.suppress(Exception):  # so that what the program said before comes before
            sys.stderr.flush()
        with contextlib.suppress(OSError):
            descriptor = self._descriptor()
            with open(
                descriptor, "w", 1 << 20, self._encoding, "backslashreplace", closefd=False
            ) as stream:
                write(stream)

    def _descriptor(self) -> int:
        """A program may close every descriptor, and open a file of its own under that number."""
        with contextlib.suppress(OSError):
            if self._copy and os.path.samestat(os.fstat(self._copy[0]), self._copy[1]):
                return self._copy[0]
        return 2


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
