"""Bring the records of all ranks to rank 0, with no collective, and add them up."""

from __future__ import annotations

import dataclasses
import io
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwalk._debug.compare import record
from gradwalk._debug.compare.record import (
    Record,
    RecordedModule,
    RecordedParameter,
    RecordedStep,
    Table,
)
from gradwalk._debug.evidence import frameworks


class Exchange:
    """Sends the ranks' records to rank 0, through the default process group's key-value store.

    The store is looked up at each call, since a reference to it would keep rank 0's server open.
    """

    def __init__(self, world: frameworks.World) -> None:
        self.rank, self._size = world.rank, world.size
        # A program may record several runs, and the store outlives a restart by torchrun.
        run = world.store.add(f"gradwalk/records of rank {world.rank}", 1)
        self._prefix = f"gradwalk/record {run}"

    def send(self, own: Record) -> None:
        """Put this rank's record into the store, compressed and in chunks. Rank 0 sends nothing."""
        if not self.rank or (world := frameworks.world()) is None:
            return
        data = zlib.compress(record.dump(own), 1)
        starts = range(0, len(data), frameworks.LARGEST_VALUE)
        try:
            for number, start in enumerate(starts):
                chunk = data[start : start + frameworks.LARGEST_VALUE]
                world.store.set(f"{self._prefix}/{self.rank}/{number}", chunk)
            world.store.add(f"{self._prefix}/{self.rank}", len(starts))
            world.store.add(f"{self._prefix}/senders", 1)
        except RuntimeError:  # rank 0 is gone, with its store
            pass

    def receive(self, seconds: float) -> list[Record] | None:
        """Return the records of the other ranks, or None unless all arrive within `seconds`."""
        deadline, world = time.monotonic() + seconds, frameworks.world()
        try:
            while world and world.store.add(f"{self._prefix}/senders", 0) < self._size - 1:
                if time.monotonic() >= deadline:
                    return None
                time.sleep(0.02)
            if not world:
                return None
            return [self._take(world.store, rank) for rank in range(1, self._size)]
        except RuntimeError:  # the store is gone
            return None

    def _take(self, store: Any, rank: int) -> Record:
        """Read one rank's record from the store, and delete its chunks there."""
        count = store.add(f"{self._prefix}/{rank}", 0)
        keys = [f"{self._prefix}/{rank}/{number}" for number in range(count)]
        data = b"".join(map(store.get, keys))
        for key in keys:
            store.delete_key(key)
        return record.load(io.BytesIO(zlib.decompress(data)), f"the record of rank {rank}")


def merged(by_rank: Sequence[Record]) -> Record:
    """Return one record of the whole model, in which nothing depends on the number of ranks."""
    if len(by_rank) == 1:
        return by_rank[0]
    optimizers: list[dict[str, Any]] = []
    for settings in (each for own in by_rank for each in own.optimizers):
        if settings not in optimizers:
            optimizers.append(settings)
    for own in by_rank:
        numbers = np.array([0, *(1 + optimizers.index(each) for each in own.optimizers)])
        own.tables["applied"]["optimizer"] = numbers[own.tables["applied"]["optimizer"]]
    whole = Record(
        ranks=len(by_rank),
        dtypes=sorted({dtype for own in by_rank for dtype in own.dtypes}),
        parameters=_parameters(by_rank),
        modules=_modules(by_rank),
        arguments=list(dict.fromkeys(name for own in by_rank for name in own.arguments)),
        steps=[_step(steps) for steps in zip(*(own.steps for own in by_rank), strict=False)],
        optimizers=optimizers,
        gaps=list(dict.fromkeys(gap for own in by_rank for gap in own.gaps)),
        tables={},
    )
    whole.tables = whole.empty_tables()
    # Two stages of a pipeline may give one name to different parameters.
    _add_up(whole, by_rank, record.PARAMETER_TABLES, _names_with_shapes, _add_parameter_cells)
    _add_up(
        whole,
        by_rank,
        record.MODULE_TABLES,
        lambda own: [m.name for m in own.modules],
        _add_module_cells,
    )
    _add_up(whole, by_rank, ["batch"], lambda own: own.arguments, _add_module_cells)
    return whole


def _names_with_shapes(own: Record) -> list[object]:
    """Return the key by which each parameter is matched between ranks."""
    return [(each.name, *each.shape) for each in own.parameters]


def _parameters(by_rank: Sequence[Record]) -> list[RecordedParameter]:
    """Return the parameters of all ranks, each once, with the ops that any rank saw after it."""
    found: dict[object, RecordedParameter] = {}
    for own in by_rank:
        for key, parameter in zip(_names_with_shapes(own), own.parameters, strict=True):
            first = found.setdefault(key, parameter)
            first.behind = sorted({*first.behind, *parameter.behind})
    if any(len(own.parameters) < len(found) for own in by_rank):
        # In a pipeline, a stage's graph does not show the ops of the later stages.
        kinds = sorted({kind for parameter in found.values() for kind in parameter.behind})
        for parameter in found.values():
            parameter.behind = kinds
    return list(found.values())


def _modules(by_rank: Sequence[Record]) -> list[RecordedModule]:
    """Return the modules of all ranks, each once, with their starts and ends in one order.

    The later stages of a pipeline are taken to run on the higher ranks.
    """
    found: dict[str, RecordedModule] = {}
    offset = 0
    for own in by_rank:
        has_new = any(module.name not in found for module in own.modules)
        if has_new:
            for module in own.modules:
                shifted = dataclasses.replace(
                    module, start=offset + module.start, end=offset + module.end
                )
                found.setdefault(module.name, shifted).end = shifted.end
        offset = 1 + max((module.end for module in found.values()), default=0)
    return list(found.values())


def _step(by_rank: Sequence[RecordedStep]) -> RecordedStep:
    """Return rank 0's description of a step, marked as skipped if any rank skipped it."""
    is_skipped = any(step.is_skipped for step in by_rank)
    return dataclasses.replace(by_rank[0], is_skipped=is_skipped)


def _add_up(
    whole: Record,
    by_rank: Sequence[Record],
    tables: Sequence[str],
    keys_of: Callable[[Record], Sequence[object]],
    add: Callable[[Table, Table, NDArray[np.intp]], None],
) -> None:
    """Fill these tables of `whole` with the cells of all ranks, combined by `add`.

    `keys_of` gives a key for each column of a record, by which the columns are matched.
    """
    numbers = {key: number for number, key in enumerate(keys_of(whole))}
    columns = np.array([numbers[key] for own in by_rank for key in keys_of(own)], np.intp)
    for name in tables:
        for row, into in enumerate(whole.tables[name]):
            with np.errstate(all="ignore"):
                add(into, np.concatenate([own.tables[name][row] for own in by_rank]), columns)


def _add_parameter_cells(into: Table, cells: Table, columns: NDArray[np.intp]) -> None:
    """Add up the pieces of each tensor, and take the mean of each piece's replicas."""
    is_held = cells["share"] != 0
    cells, keys = cells[is_held], np.stack([columns[is_held], cells["piece"][is_held]], 1)
    pieces, first, piece, copies = np.unique(
        keys, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    piece, column = piece.ravel(), pieces[:, 0]
    means = np.zeros((len(pieces), record.WIDTH))
    np.add.at(means, piece, cells["values"])
    means /= copies[:, None]
    farthest = np.zeros(len(pieces))
    np.maximum.at(farthest, piece, np.linalg.norm(cells["values"] - means[piece], axis=1))
    np.add.at(into["values"], column, means)
    np.hypot.at(into["spread"], column, farthest)
    np.add.at(into["share"], column, cells["share"][first])
    np.maximum.at(into["copies"], column, copies)
    np.maximum.at(into["optimizer"], keys[:, 0], cells["optimizer"])


def _add_module_cells(into: Table, cells: Table, columns: NDArray[np.intp]) -> None:
    """Add up the ranks' cells for each module, or for each tensor of the batch."""
    has_run = (cells["rows"] > 0) | (cells["shapes"] != 0)
    cells, columns = cells[has_run], columns[has_run]
    for field in ("values", "squares", "rows", "elements"):
        np.add.at(into[field], columns, cells[field])
    # Take any one rank's hash of the shapes. Where another's differs, 0 means "cannot compare".
    into["shapes"][columns] = cells["shapes"]
    disagrees = into["shapes"][columns] != cells["shapes"]
    into["shapes"][columns[disagrees]] = 0
