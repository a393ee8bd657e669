"""Errors as the commands show them: in one line."""


class CannotRun(Exception):
    """The command cannot do its job. The message is one line, with the remedy."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
