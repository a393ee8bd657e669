"""Tell a record from any other file. The command line needs this before it may import NumPy."""

import os
import re

#: The name of a record's first member, which is a header in JSON.
HEADER = "gradwalk-record"
#: Matches the first bytes of a record of any release: a zip file that begins with that member.
OPENING = re.compile(rb"PK\x03\x04.{26}" + HEADER.encode(), re.DOTALL)


def is_foreign(path: str, own_opening: re.Pattern[bytes] = OPENING) -> bool:
    """Return whether the file exists, and holds something that does not begin as expected."""
    try:
        with open(path, "rb") as file:
            opening = file.read(512)
    except FileNotFoundError:
        return False
    return bool(opening) and not own_opening.match(opening)


def checked(path: object, argument: str) -> str:
    """Return the absolute form of a path, or raise if no record may be written there."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f'{argument} is of type {type(path).__name__}. Pass a path, such as "run.gw".'
        )
    whole = os.path.abspath(path)
    is_file = os.path.isfile(whole) or not os.path.exists(whole)
    if not (is_file and os.access(os.path.dirname(whole), os.W_OK)):
        raise ValueError(f"{argument} cannot write {path}. Name a file in a folder that exists.")
    if is_foreign(whole):
        raise ValueError(
            f"{argument} would overwrite {path}, which is no record. Name another file."
        )
    return whole
