"""The text of source files. It imports no torch, so that it can run before the program."""

import contextlib
import linecache
import tokenize

#: The files of a program that runs for long, as they were when it began.
_kept: dict[str, list[str]] = {}


def keep_as_it_is(file: str) -> None:
    """Read a file now and never again, since the user may edit it for the next run."""
    if file not in _kept:
        with contextlib.suppress(OSError, SyntaxError, UnicodeError), tokenize.open(file) as text:
            _kept[file] = text.readlines()


def lines_of(file: str) -> list[str]:
    if file in _kept:
        return _kept[file]
    linecache.checkcache(file)
    # Every exec() goes by this name, and Python 3.13 keeps the text of `python -c` under it.
    return [] if file == "<string>" else linecache.getlines(file)
