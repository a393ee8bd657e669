"""Read the text of source files. This imports no torch, so that it can run before the program."""

import contextlib
import linecache
import tokenize

#: The lines of a long-running program's files, as they were when it began.
_kept: dict[str, list[str]] = {}


def keep_as_it_is(file: str) -> None:
    """Read a file now and never again, since the user may edit it for the next run."""
    if file not in _kept:
        with contextlib.suppress(OSError, SyntaxError, UnicodeError), tokenize.open(file) as text:
            _kept[file] = text.readlines()


def lines_of(file: str) -> list[str]:
    """Return a file's lines as `keep_as_it_is` saved them, or else as they are now."""
    if file in _kept:
        return _kept[file]
    linecache.checkcache(file)
    # All exec() code has this file name, and Python 3.13 keeps the text of `python -c` under it.
    return [] if file == "<string>" else linecache.getlines(file)
