"""`gradwalk run --tensorboard`: write each step's values, and each finding, as events."""

import importlib.util
import os
from typing import Any

from gradwalk._debug.report.finding import Group
from gradwalk._debug.report.names import CannotRun
from gradwalk._hosts import shadowing


def check(folder: str) -> None:
    """Check that TensorBoard is installed and make the folder, before the program starts."""
    if importlib.util.find_spec("tensorboard") is None:
        raise CannotRun("--tensorboard needs TensorBoard. Run `pip install tensorboard`.")
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise CannotRun(
            f"--tensorboard cannot make the folder {folder}: {error.strerror}. Did you leave out "
            f"its name, as in `--tensorboard runs {folder}`?"
        ) from None


class Board:
    """A writer of TensorBoard events for one process."""

    def __init__(self, folder: str) -> None:
        with shadowing.own_imports():
            from torch.utils.tensorboard import SummaryWriter

        # A full queue would make the step wait for the disk.
        self._writer: Any = SummaryWriter(folder, max_queue=100_000, flush_secs=10)
        self._written: set[object] = set()

    def add_step(self, step: int, values: dict[str, float]) -> None:
        """Write each of the step's values as a scalar."""
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)

    def add_finding(self, group: Group) -> None:
        """Write a finding and its fix as text, at the step that it names, but only once."""
        key = group.cause, group.file, group.line, group.step
        if key in self._written:
            return
        self._written.add(key)
        lines = f"{group.message}\nfix: {group.fix}".splitlines()
        as_code = "\n".join(f"    {line}" for line in lines)  # Markdown's code block
        self._writer.add_text(f"gradwalk/{group.cause}", as_code, group.step or 0)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
