"""Collect one rank's sketches in cells, and copy them from their devices in batches.

A cell is one entry of a record's table: what is kept of one tensor at one step.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from gradwalk._debug.compare.record import MODULE_CELL, PARAMETER_CELL, WIDTH
from gradwalk._debug.evidence.parts import Part, Stretch
from gradwalk._debug.torch_.batch import may_read_devices


@contextlib.contextmanager
def own_ops() -> Iterator[None]:
    """Keep the ops of the block away from autocast, and from the program's dispatch modes."""
    has_modes = torch._C._len_torch_dispatch_stack() > 0
    modes = _disable_current_modes() if has_modes else contextlib.nullcontext()
    with modes, torch._C._DisableAutocast():
        yield


def digest(value: object) -> int:
    """Return a positive hash of a value's repr, which is the same in every process."""
    return 1 + int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "big")


class ParameterCell:
    """What this rank has seen of a weight or its gradient. `part` is None if it was unreadable."""

    def __init__(self, part: Part | None, optimizer: int = 0) -> None:
        self.values = np.zeros(WIDTH)
        self._optimizer, self._share = optimizer, math.nan
        self._place: object = None
        if part is not None:
            size = math.prod(part.shape)
            self._share = part.values.numel() / size if size else 1
        if isinstance(part, Stretch):
            self._place = part.start
        elif part is not None:
            self._share /= part.addend[1]
            self._place = part.indices, part.addend

    def as_row(self) -> Any:
        """Return the cell as a NumPy value of the dtype `PARAMETER_CELL`."""
        fields = self.values, 0, self._share, 1, digest(self._place), self._optimizer
        return np.array(fields, PARAMETER_CELL)


class ModuleCell:
    """The sum of one module's inputs, outputs, or the gradients of either, over one step."""

    def __init__(self) -> None:
        self.values = np.zeros(WIDTH + 1)  # the last is the sum of squares
        self.rows = self.elements = 0
        #: The shapes of each call's tensors, without their first dimension; None if unreadable.
        self.shapes: set[tuple[tuple[int, ...] | None, ...]] = set()

    def as_row(self) -> Any:
        """Return the cell as a NumPy value of the dtype `MODULE_CELL`."""
        is_readable = not any(None in shapes for shapes in self.shapes)
        shapes = digest(sorted(self.shapes)) if is_readable else 0
        fields = self.values[:WIDTH], self.values[WIDTH], self.rows, self.elements, shapes
        return np.array(fields, MODULE_CELL)


class Inbox:
    """Holds sketches that are still on their devices, so that they can be read together."""

    def __init__(self) -> None:
        self._waiting: dict[object, list[tuple[Tensor, Callable[[Any], None]]]]
        self._waiting = collections.defaultdict(list)

    def add(self, cell: ParameterCell | ModuleCell, sketch: Tensor, factor: float = 1) -> None:
        """Add the sketch, times `factor`, to the cell at the next read."""

        def add_to_cell(values: Any) -> None:
            cell.values += values * factor

        self.then(sketch, add_to_cell)

    def then(self, vector: Tensor, receive: Callable[[Any], None]) -> None:
        """Call `receive` with the vector's values, as a NumPy array, at the next read."""
        self._waiting[vector.device].append((vector, receive))

    def read(self, must: bool = False) -> None:
        """Copy the waiting vectors to the CPU in batches, and hand each to its receiver.

        This waits for each device once. Where waiting is forbidden, do nothing unless `must` is
        true.
        """
        if not (must or may_read_devices()):
            return
        waiting, self._waiting = self._waiting, collections.defaultdict(list)
        with own_ops(), np.errstate(all="ignore"):
            for pairs in waiting.values():
                values = torch.cat([vector for vector, _ in pairs]).cpu().double().numpy()
                start = 0
                for vector, receive in pairs:
                    receive(values[start : start + len(vector)])
                    start += len(vector)
