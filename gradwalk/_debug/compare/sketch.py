"""Reduce a tensor to 64 floats on its own device, as a sketch or as samples.

Both reductions are linear, and depend only on the elements' positions in the whole tensor. So the
results for shards and micro-batches add up to the result for the whole, and nothing has to be
gathered. Two records can be compared only if they were reduced in the same way, so a change here
needs a new `record.VERSION`.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwalk._debug.compare.record import WIDTH
from gradwalk._debug.evidence.parts import Block, Indices, Part, Stretch

#: The rows are mixed in this many ways, and the columns of each mix go into as many buckets.
_MIXES = 8
#: A tensor that is not float32 is converted in pieces of about this many elements.
_PIECE = 1 << 24
_ROWS, _COLUMNS, _SAMPLES = 1, 2, 3  # each has its own random bits


def sketch(part: Part) -> Tensor:
    """Return floats whose norm estimates the tensor's, by adding elements up with random signs."""
    split = _split(part.shape)
    if isinstance(part, Stretch):
        return _of_stretch(part, math.prod(part.shape[split:]))
    rows = part.shape[:split], part.indices[:split]
    columns = part.shape[split:], part.indices[split:]
    total = _of_matrix(part.values, rows, columns)
    return total / part.addend[1] if part.is_averaged else total


def samples(part: Part) -> Tensor:
    """Return the elements at fixed places, with zeros for those that other ranks hold."""
    values = part.values
    if not values.numel():
        return values.new_zeros(WIDTH, dtype=torch.float32)
    own = range(part.start, part.start + len(values)) if isinstance(part, Stretch) else part.indices
    positions, is_held = _sampled(part.shape, own, values.device)
    found = torch.where(is_held, values.take(positions).float(), 0)
    if isinstance(part, Block) and part.is_averaged:
        return found / part.addend[1]
    return found


def scrambled(integers: Tensor) -> Tensor:
    """Return floats in [-1, 1] for token ids and the like, so that any change is a large one."""
    return (integers.long() * 40_503 % 65_521).float() / 32_760 - 1


def forget_tables() -> None:
    """Free the cached tables of signs and positions, which take memory on the devices."""
    for cache in (_row_signs, _column_tables, _sampled):
        cache.cache_clear()


#: Some dimensions of a tensor: their whole sizes, and the positions that are held of each.
_Side = tuple[tuple[int, ...], tuple[Indices, ...]]


@functools.lru_cache(maxsize=4096)
def _split(shape: tuple[int, ...]) -> int:
    """Return how many dimensions count as rows. The squarest matrix needs the fewest signs."""
    return min(range(len(shape) + 1), key=lambda n: math.prod(shape[:n]) + math.prod(shape[n:]))


def _of_matrix(values: Tensor, rows: _Side, columns: _Side) -> Tensor:
    """Sketch the values at these rows and columns of the whole tensor, seen as a matrix."""
    row_signs = _row_signs(rows, values.device)
    column_signs, buckets = _column_tables(columns, values.device)
    matrix = values.reshape(row_signs.shape[1], column_signs.shape[1])
    if matrix.dtype == torch.float32:
        mixes = row_signs @ matrix
    else:
        height = max(1, _PIECE // max(1, matrix.shape[1]))
        pieces = zip(row_signs.split(height, 1), matrix.split(height), strict=True)
        mixes = functools.reduce(torch.add, (signs @ piece.float() for signs, piece in pieces))
    return (mixes.mul_(column_signs) @ buckets).view(WIDTH)


def _of_stretch(part: Stretch, width: int) -> Tensor:
    """Sketch consecutive elements of a flattened matrix whose rows have `width` elements.

    They are split into the end of one row, some whole rows, and the start of another.
    """
    total = part.values.new_zeros(WIDTH, dtype=torch.float32)
    position, left = part.start, part.values
    while len(left):
        row, column = divmod(position, width)
        length = min(width - column, len(left))
        height = len(left) // width if length == width else 1
        rows, columns = range(row, row + height), range(column, column + length)
        total += _of_matrix(left[: height * length], ((1,), (rows,)), ((1,), (columns,)))
        position, left = position + height * length, left[height * length :]
    return total


@functools.lru_cache(maxsize=256)
def _row_signs(rows: _Side, device: torch.device) -> Tensor:
    """Return the matrix of scaled random signs that mixes these rows."""
    return _on(device, _signs(_flat_positions(*rows), _ROWS) / np.float32(math.sqrt(_MIXES)))


@functools.lru_cache(maxsize=256)
def _column_tables(columns: _Side, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the random signs of these columns, and the matrix that adds them into buckets."""
    positions = _flat_positions(*columns)
    buckets = np.eye(_MIXES, dtype=np.float32)[positions % _MIXES]
    return _on(device, _signs(positions, _COLUMNS)), _on(device, buckets)


@functools.lru_cache(maxsize=256)
def _sampled(
    shape: tuple[int, ...], own: range | tuple[Indices, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the samples' positions among the values that are held, and which of them are held."""
    size = math.prod(shape)
    random = _random_bits(np.arange(WIDTH), _SAMPLES) % np.uint64(size)
    flat = random.astype(np.int64) if size > WIDTH else np.arange(WIDTH) % size
    if isinstance(own, range):
        local, is_held = flat - own.start, (own.start <= flat) & (flat < own.stop)
    else:
        local, is_held = np.zeros(WIDTH, np.int64), np.ones(WIDTH, bool)
        coordinates = np.unravel_index(flat, shape) if shape else ()
        for wanted, held in zip(coordinates, own, strict=True):
            is_held &= [each in held for each in wanted.tolist()]
            offsets = [held.index(each) if each in held else 0 for each in wanted.tolist()]
            local = local * len(held) + np.array(offsets, np.int64)
    return _on(device, local * is_held), _on(device, is_held)


def _flat_positions(sizes: Sequence[int], indices: Sequence[Indices]) -> NDArray[np.int64]:
    """Return the row-major position of each combination of the indices."""
    positions = np.zeros(1, np.int64)
    for size, own in zip(sizes, indices, strict=True):
        positions = (positions[:, None] * size + np.array(own, np.int64)).ravel()
    return positions


def _signs(positions: NDArray[np.int64], salt: int) -> NDArray[np.float32]:
    """Return a row of +1 and -1 for each mix, with a column for each position."""
    bits = _random_bits(positions, salt) >> np.arange(_MIXES, dtype=np.uint64)[:, None]
    return (bits & np.uint64(1)).astype(np.float32) * 2 - 1


def _random_bits(positions: NDArray[np.int64], salt: int) -> NDArray[np.uint64]:
    """Return SplitMix64's hash of each position, which no release of any library can change."""
    seeds = positions.astype(np.uint64) * np.uint64(4) + np.uint64(salt)
    bits = seeds * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(31)


def _on(device: torch.device, table: NDArray[np.generic]) -> Tensor:
    """Copy a table to a device, without waiting for it."""
    return torch.from_numpy(table).to(device, non_blocking=True)
