"""`gradwalk run --fail-fast`: end this process, and the others of the run."""

import contextlib
import os
import signal
import sys
import threading
from typing import NoReturn

from gradwalk._hosts.run.folder import RunFolder, State, is_running

#: The name of the mark in the run's folder which says that the run is being ended.
MARK = "failed-fast"
#: The program's `finally` blocks get this long. They may wait for ranks that are gone.
_SECONDS_TO_UNWIND = 10


def end_others(folder: RunFolder) -> None:
    """Signal the other processes that train. On other machines, their launcher does that."""
    for status in folder.statuses():
        if status.state is not State.ENDED and is_running(status.pid):
            with contextlib.suppress(OSError):
                os.kill(status.pid, signal.SIGTERM)


def end_process() -> NoReturn:
    """Exit with 1, even if the program catches the attempt or trains on a thread."""
    if threading.current_thread() is not threading.main_thread():
        _exit_at_once()
    timer = threading.Timer(_SECONDS_TO_UNWIND, _exit_at_once)
    timer.daemon = True
    timer.start()
    raise SystemExit(1)


def _exit_at_once() -> NoReturn:
    """Flush the standard streams, and exit with 1 without unwinding the stack."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(1)
