"""Define what is recorded of a run, and read and write its file.

The file is NumPy's .npz: a zip file, with a checksum for each array. Nothing in it is pickled.
Every later release must be able to read what an earlier one has written.
"""

from __future__ import annotations

import dataclasses
import io
import json
import os
import tempfile
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradwalk._debug.compare import path as paths

VERSION = 1
#: How many floats a sketch has, and how many elements are sampled.
WIDTH = 64

Table: TypeAlias = NDArray[np.void]
Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

#: What is kept of one parameter's tensor.
PARAMETER_CELL = np.dtype(
    [
        ("values", "<f4", WIDTH),  # of the whole tensor; where there are replicas, their mean
        ("spread", "<f4"),  # the distance from that to the farthest replica
        ("share", "<f4"),  # the fraction of the tensor that was seen, or NaN if unreadable
        ("copies", "<i4"),  # how many replicas there are
        ("piece", "<i8"),  # in one rank's record, equal for ranks that hold the same elements
        ("optimizer", "<i4"),  # for a gradient that a step applies, 1 + its index in `optimizers`
    ]
)
#: What is kept of the tensors that go into or out of a module, summed over its calls and the ranks.
MODULE_CELL = np.dtype(
    [
        ("values", "<f4", WIDTH),  # of the sum over the first dimension
        ("squares", "<f4"),  # the sum of the elements' squares
        ("rows", "<f4"),  # the length of the first dimension
        ("elements", "<f4"),
        ("shapes", "<i8"),  # a hash of the other dimensions, or 0 if they cannot be compared
    ]
)
#: Each table has a row for each step, but `weights` has only one. `before`, `after` and `applied`
#: are samples of the weights around the step, and of the gradient. The others are sketches.
PARAMETER_TABLES = ("weights", "backward", "gradients", "before", "applied", "after")
MODULE_TABLES = ("inputs", "outputs", "input_gradients", "output_gradients")


@dataclasses.dataclass
class RecordedParameter:
    """The description of a parameter. Its numbers are in a column of the parameter tables."""

    name: str
    aliases: list[str]  # the other names of a tied parameter
    shape: list[int]
    dtype: str
    #: The kinds of op that its gradient goes through, out of those in `tolerance.ROUGH_NODES`.
    behind: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class RecordedModule:
    """The description of a module that ran. Its numbers are in a column of the module tables."""

    name: str
    #: When its first call began, and when its last one in that forward pass ended. Only the order
    #: of these numbers has a meaning.
    start: int
    end: int
    draws_random: bool = False
    mixes_rows: bool = False  # it is a batch norm in training mode
    shares_input: bool = False  # an op outside it, other than a sum, also uses its input


@dataclasses.dataclass
class RecordedStep:
    """Some backward passes and the optimizer steps that follow. A GAN has two for each number."""

    number: int
    micro_batches: int = 0
    has_optimizer: bool = False
    has_scaler: bool = False
    is_skipped: bool = False  # by a loss scaler
    clipped: float | None = None  # the norm that torch's clipping was given, over its limit


@dataclasses.dataclass
class Record:
    """Everything that is recorded of a run, or of one of its ranks."""

    ranks: int
    dtypes: list[str]  # the dtypes that the run computed in
    parameters: list[RecordedParameter]
    modules: list[RecordedModule]
    arguments: list[str]  # the tensors that the models are given; the table `batch` has these
    steps: list[RecordedStep]
    optimizers: list[dict[str, Any]]  # each distinct class and settings that a param group had
    gaps: list[str]  # a sentence for each thing that could not be recorded
    tables: dict[str, Table]

    def empty_tables(self) -> dict[str, Table]:
        """Return every table filled with zeros, in the shape that this record's lists call for."""
        steps, parameters = len(self.steps), len(self.parameters)
        return {
            **{name: np.zeros((steps, parameters), PARAMETER_CELL) for name in PARAMETER_TABLES},
            **{name: np.zeros((steps, len(self.modules)), MODULE_CELL) for name in MODULE_TABLES},
            "weights": np.zeros((1, parameters), PARAMETER_CELL),
            "batch": np.zeros((steps, len(self.arguments)), MODULE_CELL),
        }


def dump(record: Record) -> bytes:
    """Return the bytes of a record's file."""
    header = dataclasses.asdict(dataclasses.replace(record, tables={}))
    del header["tables"]
    text = json.dumps({"version": VERSION, **header}).encode()
    file = io.BytesIO()
    members: dict[str, Any] = {paths.HEADER: np.frombuffer(text, np.uint8), **record.tables}
    np.savez(file, **members)
    return file.getvalue()


def write(record: Record, path: str) -> None:
    """Write the file atomically. Raise FileExistsError if another kind of file is there."""
    if paths.is_foreign(path):
        raise FileExistsError(0, "the program has written another file there")
    target = os.path.realpath(path)
    with tempfile.TemporaryDirectory(prefix=".gradwalk-", dir=os.path.dirname(target)) as folder:
        with open(os.path.join(folder, "record"), "wb") as file:
            file.write(dump(record))
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, target)


def read(path: str) -> Record:
    """Read a record from a path, or raise a one-line ValueError with the file and the remedy."""
    remedy = "Make one with `gradwalk run --record FILE train.py`."
    try:
        if paths.is_foreign(path) or not os.path.getsize(path):
            raise ValueError(f"{path} is not a gradwalk record. {remedy}")
        with open(path, "rb") as file:
            return load(file, path)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}. {remedy}") from None


def load(file: IO[bytes], name: str) -> Record:
    """Read a record from an open file. Raise a ValueError if it is damaged, or too new."""
    try:
        with np.load(file, allow_pickle=False) as members:
            header = json.loads(members[paths.HEADER].tobytes())
            if (version := header.pop("version")) <= VERSION:
                return _from_members(header, members)
    except Exception as error:  # zipfile, NumPy and json each have their own kinds
        problem = " ".join(str(error).split())[:100]
        raise ValueError(f"{name} is damaged ({problem}). Copy or record it again.") from None
    raise ValueError(
        f"{name} is a record of version {version}, and this gradwalk reads up to {VERSION}. "
        "Upgrade gradwalk."
    )


def _from_members(header: dict[str, Any], members: Any) -> Record:
    """Build a record from the header and arrays of its file, and check that they fit together."""
    kinds = {"parameters": RecordedParameter, "modules": RecordedModule, "steps": RecordedStep}
    lists: dict[str, Any] = {
        key: [kind(**fields) for fields in header[key]] for key, kind in kinds.items()
    }
    record = Record(**header | lists, tables={})
    for name, empty in record.empty_tables().items():
        table = record.tables[name] = members[name]
        if (table.dtype, table.shape) != (empty.dtype, empty.shape):
            raise ValueError(f"its table {name} does not fit its header")
    return record
