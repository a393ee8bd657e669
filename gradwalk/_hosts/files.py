"""Write the files that a command was asked for, and never replace one of the user's own."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from gradwalk._report import html, storage
from gradwalk._report.content import Content
from gradwalk._report.errors import CannotRun

#: How the JSON and the pages of every release begin.
_OWN_OPENING = re.compile(
    rb'\{\n "schema_version": \d+,\n "ok": |<!doctype html><html lang="en">.*<title>gradwalk: ',
    re.DOTALL,
)


def prepare(outputs: Mapping[str, str | None], inputs: Iterable[str] = ()) -> None:
    """Check the paths in `outputs`, which are keyed by flag, and remove the last run's reports.

    `inputs` are the words of the command that may name a file which it reads. Nothing is removed
    unless every path is acceptable.
    """
    paths = {flag: path for flag, path in outputs.items() if path and not _is_stream(path)}
    taken = {_identity(word): "the command also reads" for word in inputs}
    for flag, path in paths.items():
        if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
            raise CannotRun(f"cannot write {path}. Name a file in a folder that exists.")
        if _is_foreign(path):
            raise CannotRun(
                f"{flag} would overwrite {path}, which gradwalk did not write. Did you leave out "
                f"the report's name, as in `{flag} report.{flag.lstrip('-')} {path}`?"
            )
        if user := taken.get(_identity(path)):
            raise CannotRun(f"{flag} names {path}, which {user}. Give {flag} a file of its own.")
        taken[_identity(path)] = f"{flag} names too"
    # If this run is killed, the last one's report must not pass for its own.
    for path in paths.values():
        Path(path).resolve().unlink(missing_ok=True)


def write(content: Content, json_path: str | None, html_path: str | None) -> list[str]:
    """Write the report, and return a sentence for each file that could not be written."""
    errors = []
    for path, render in ((json_path, storage.dump), (html_path, html.page)):
        try:
            if path and not _is_stream(path) and _is_foreign(path):
                errors.append(f"did not write {path}, since the program has written that file.")
            elif path:
                Path(path).write_text(render(content), encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            errors.append(f"could not write {path}: {error.strerror}.")
    return errors


def _is_stream(path: str) -> bool:
    """Return whether the path is a device, a pipe or an open descriptor, such as /dev/stdout."""
    if os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _is_foreign(path: str) -> bool:
    """Return whether the file holds something other than a report."""
    try:
        with open(path, "rb") as file:
            opening = file.read(512)
    except FileNotFoundError:
        return False
    return bool(opening) and not _OWN_OPENING.match(opening)


def _identity(path: str) -> object:
    """Return a value that is equal for all the names of one file."""
    if not os.path.exists(path):
        return os.path.realpath(path)
    status = os.stat(path)
    return status.st_dev, status.st_ino
