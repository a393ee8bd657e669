"""Run the command line for `python -m gradwalk`."""

import os
import sys

if __name__ == "__main__":
    # `python -m` puts the current folder first, where a random.py would hide the standard module.
    is_added = sys.path[:1] == [os.getcwd()]
    folder = sys.path.pop(0) if is_added else None
    from gradwalk._hosts.cli import main
    from gradwalk._hosts.run import launch  # noqa: F401

    if folder is not None:
        sys.path.insert(0, folder)
    sys.exit(main())
