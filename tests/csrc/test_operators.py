"""A seeded sample of the operator sweep, and every operator whose gradients are routed."""

import random

import pytest

pytest.importorskip("expecttest")

from tests.csrc import operator_sweep

OPERATORS = operator_sweep.operators()
ROUTED = ("_foreach_", "linalg.slogdet", "native_group_norm", "linalg.vector_norm")


@pytest.mark.slow
def test_a_sample_agrees_with_the_engine():
    sample = random.Random(0).sample(OPERATORS, 120) + [
        op for op in OPERATORS if op.name.startswith(ROUTED)
    ]
    results = [(op, operator_sweep.examine(op, most_samples=6)) for op in sample]
    assert [op.name for op, counts in results if not operator_sweep.is_acceptable(op, counts)] == []
    assert sum(counts[1, "right"] for _, counts in results) > 1000
