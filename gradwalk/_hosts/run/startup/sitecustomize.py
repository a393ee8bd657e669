"""Python runs this at start-up in each process that a program under `gradwalk run` starts.

It is on PYTHONPATH, and so may meet any interpreter. It must never keep one from starting.
"""

import contextlib
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_the_one_that_this_hides() -> None:
    """Take this folder off sys.path, and import the environment's own sitecustomize, if any."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _follow() -> None:
    """Join the run, if this process uses the same Python environment as `gradwalk run`.

    Another environment may have another torch, and none of gradwalk's dependencies.
    """
    if os.environ.get("GRADWALK_RUN_PREFIX") != sys.prefix:
        return
    sys.path.insert(0, os.path.normpath(os.path.join(_HERE, *[os.pardir] * 4)))
    try:
        __import__("gradwalk")
    finally:
        del sys.path[0]
    from gradwalk._hosts.run import children

    children.follow()


if __name__ == "sitecustomize":
    try:
        _run_the_one_that_this_hides()
    finally:
        with contextlib.suppress(Exception):
            _follow()
