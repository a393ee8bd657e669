"""Find the folder for temporary files, without deciding it for the user's program."""

import tempfile


def temporary_folder() -> str:
    """Return the folder for temporary files, as `tempfile.gettempdir` does.

    That function remembers its first answer, so a program that then sets TMPDIR would be ignored.
    """
    remembered = tempfile.tempdir
    try:
        return tempfile.gettempdir()
    finally:
        tempfile.tempdir = remembered
