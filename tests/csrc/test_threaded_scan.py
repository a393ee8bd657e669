"""Large CPU tensors are read for NaN by torch's threads.

Each test has a process of its own, since one that has started those threads must not fork.
"""

import pytest

from tests.support import run_code

pytestmark = pytest.mark.slow


def test_each_threads_share_is_read():
    run_code(
        """
        import itertools, math, torch
        from gradwalk._debug.evidence.finite import Holds, non_finite

        torch.set_num_threads(3)
        kinds = {Holds.NAN: math.nan, Holds.PLUS_INF: math.inf, Holds.MINUS_INF: -math.inf}
        dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
        size = 331 * 307
        places = [0, size // 3, size // 3 + 1, size // 2, size - 1]
        for dtype, place, kind in itertools.product(dtypes, places, kinds):
            clean = torch.full((size,), torch.finfo(dtype).max, dtype=dtype)
            broken = clean.clone()
            broken[place] = kinds[kind]
            clean, broken = (t.requires_grad_().clone().view(331, 307) for t in (clean, broken))
            found = non_finite([clean, broken, broken.T, clean[:, 1:]])
            assert found == {1: kind, 2: kind}, (dtype, place, kind, found)

        both = torch.ones(size, requires_grad=True).clone()
        both[0], both[-1] = math.inf, math.nan
        assert non_finite([both]) == {0: Holds.PLUS_INF | Holds.NAN}
        """
    )


def test_no_threads_are_started_for_what_was_made_without_them():
    run_code(
        """
        import os, torch
        from gradwalk._debug.evidence.finite import non_finite

        def threads():
            return len(os.listdir("/proc/self/task"))

        torch.set_num_threads(1)
        data, weight = torch.randn(1000, 1000), torch.randn(1000, 1000, requires_grad=True)
        computed = weight * 2
        torch.set_num_threads(3)
        assert not non_finite([data[0]])
        before = threads()
        assert not non_finite([data, weight, weight.T]) and threads() == before
        assert not non_finite([computed]) and threads() > before
        """
    )
