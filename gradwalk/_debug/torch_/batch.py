"""Read small facts about many tensors, and wait for their devices only once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradwalk._walk.load import C

Reader = TypeVar("Reader", "C.ValueChecks", "C.Checksums")


def may_read_devices() -> bool:
    """Return whether values may be copied from a device now.

    A read would ruin the capture of a CUDA graph, and raise or warn under set_sync_debug_mode.
    """
    if not torch.cuda.is_initialized():
        return True
    return not torch.cuda.is_current_stream_capturing() and torch.cuda.get_sync_debug_mode() == 0


class Batch:
    """Collects checks and checksums, and fetches all their results from the devices at once.

    A result for a tensor on the CPU is known immediately. If a device may not be read, its results
    stay unknown.
    """

    def __init__(self) -> None:
        self.has_read = False  # whether the last `read` was allowed to read the devices
        self._readers: list[tuple[Any, Callable[[Any], Iterable[Any]] | None]] = []

    def add(self, reader: Reader, then: Callable[[Reader], Iterable[Any]] | None = None) -> Reader:
        """Add a reader and return it. `then` is called with it at the end of the next `read`."""
        self._readers.append((reader, then))
        return reader

    def __len__(self) -> int:
        return len(self._readers)

    def check(self, tensors: Iterable[object]) -> C.ValueChecks:
        """Start checking the tensors for NaN, Inf and zeros, as part of this batch."""
        return self.add(C.ValueChecks(list(tensors)))

    def read(self) -> list[Any]:
        """Fetch the results, empty the batch, and return all that the `then` functions give."""
        readers, self._readers = self._readers, []
        self.has_read = C.may_run_ops() and may_read_devices()
        if readers and self.has_read:
            unread = [reader.unread() for reader, _ in readers]
            elements = iter(_read([tensor for tensors in unread for tensor in tensors]))
            for (reader, _), tensors in zip(readers, unread, strict=True):
                count = sum(map(Tensor.numel, tensors))
                reader.resolve(list(itertools.islice(elements, count)))
        return [result for reader, then in readers if then for result in then(reader)]


def checked(tensors: Iterable[object]) -> C.ValueChecks:
    """Check the tensors now, and return the results, which are keyed by position.

    This waits for the device, if reading from it is allowed.
    """
    batch = Batch()
    checks = batch.check(tensors)
    batch.read()
    return checks


def _read(tensors: Sequence[Tensor]) -> list[int]:
    """Return the elements of all the tensors as one list, with a single copy to the CPU."""
    if not tensors:
        return []
    first = tensors[0].device
    return torch.cat([each.reshape(-1).to(first) for each in tensors]).cpu().tolist()
