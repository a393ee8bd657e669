"""The sketches of the parts add up to that of the whole, and estimate a distance."""

import itertools

import pytest
import torch

from gradwalk._debug.compare import sketch
from gradwalk._debug.evidence.parts import Block, Stretch, block_of

SHAPES = [(), (5,), (300,), (9, 14), (3, 4, 5), (2, 3, 4, 5)]
REDUCTIONS = [sketch.sketch, sketch.samples]


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("shape", SHAPES[1:])
def test_stretches_add_up(shape, reduce):
    whole = torch.randn(shape)
    cuts = [0, 1, 1, whole.numel() // 3, whole.numel() - 1, whole.numel()]
    parts = [Stretch(whole.flatten()[a:b], shape, a) for a, b in itertools.pairwise(cuts)]
    torch.testing.assert_close(sum(map(reduce, parts)), reduce(block_of(whole)))


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    "shape, dim", [(shape, dim) for shape in SHAPES for dim in range(len(shape))]
)
def test_interleaved_shards_add_up(shape, dim, reduce):
    whole, parts = torch.randn(shape), []
    for first in (0, 1):
        own = tuple(range(first, shape[dim], 2))
        indices = [*map(range, shape[:dim]), own, *map(range, shape[dim + 1 :])]
        parts.append(Block(whole.index_select(dim, torch.tensor(own)), shape, tuple(indices)))
    torch.testing.assert_close(sum(map(reduce, parts)), reduce(block_of(whole)))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_the_layout_and_the_dtype_change_nothing(reduce):
    whole = torch.randn(2, 3, 4, 5).bfloat16()
    other = whole.float().contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(reduce(block_of(whole)), reduce(block_of(other)))


@pytest.mark.parametrize("kind", ["noise", "rank one", "one element", "constant"])
def test_the_norm_is_estimated(kind):
    ratios = []
    for size in range(40, 140):
        error = {
            "noise": torch.randn(size, 64),
            "rank one": torch.randn(size, 1) * torch.randn(1, 64),
            "one element": torch.eye(1, size * 64).roll(size).view(size, 64),
            "constant": torch.ones(size, 64),
        }[kind]
        ratios.append(float(sketch.sketch(block_of(error)).norm() / error.norm()))
    assert min(ratios) > 0.3 and max(ratios) < 2
