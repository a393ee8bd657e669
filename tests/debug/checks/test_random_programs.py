"""Over random programs, gradwalk predicts an error exactly when the engine raises one."""

import collections
import contextlib
import random

import pytest
import torch

import gradwalk
from gradwalk._debug.causes.failures import kind_of_error
from gradwalk._walk.load import C
from tests.support import leaf


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def hooked(a, b):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return a * b


def without_grad(a, b):
    with torch.no_grad():
        a.mul_(0.5)


def set_row(a, b):
    a[0] = b[1].clone()


ROWS = torch.tensor([1, 0])
COMMON = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a @ b,
    lambda a, b: a.tanh(),
    lambda a, b: a.sin(),
    lambda a, b: a.clone(),
    lambda a, b: a.t(),
    lambda a, b: a[:],
    lambda a, b: a.detach(),
    lambda a, b: a[ROWS.clone()],
    lambda a, b: torch._foreach_mul([a, b], [b, b])[0],
    lambda a, b: Square.apply(a),
    lambda a, b: Double.apply(a),
    hooked,
]
RISKY = [
    lambda a, b: a.add_(1),
    lambda a, b: a.mul_(b.clone()),
    lambda a, b: a.relu_(),
    lambda a, b: a[:1].mul_(b[:1].clone()).expand(2, 2).clone(),
    lambda a, b: a[1].sigmoid_().expand(2, 2).clone(),
    lambda a, b: a.detach().add_(1),
    lambda a, b: a.data.add_(1),
    lambda a, b: torch.igamma(a, b),
    lambda a, b: a // 2,
    without_grad,
    set_row,
]


def passes(seed):
    """Yields outputs and inputs, with ops in between. The caller runs each pass."""
    choose = random.Random(seed)
    pool = [leaf(2, 2) for _ in range(3)]
    for _ in range(4):
        for _ in range(choose.randint(1, 6)):
            step = choose.choice(RISKY if choose.random() < 0.2 else COMMON)
            with contextlib.suppress(RuntimeError):  # as a write into a leaf is refused
                result = step(choose.choice(pool[-4:]), choose.choice(pool))
                pool += [] if result is None else [result]
        live = [tensor for tensor in pool if tensor.requires_grad]
        output = choose.choice(live[-3:]).sum()
        yield output, choose.sample(live, choose.randint(0, 2)), choose


def error_of(output, inputs, retain, fills):
    try:
        if fills:
            output.backward(retain_graph=retain, inputs=inputs or None)
        else:
            torch.autograd.grad(output, inputs, retain_graph=retain, allow_unused=True)
    except RuntimeError as error:
        return getattr(kind_of_error(error), "name", str(error))
    return None


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.slow
def test_an_error_is_predicted_exactly_when_the_engine_raises(traced):
    seen = collections.Counter()
    for seed in range(1500):
        with gradwalk.trace() if traced else contextlib.nullcontext():
            for output, inputs, choose in passes(seed):
                retain, fills = choose.random() < 0.4, not inputs or choose.random() < 0.3
                demand = C.Demand.FILLING_INPUTS if fills else C.Demand.GRAD_OF_INPUTS
                obstacles = C.Obstacles([output], inputs, demand if inputs else C.Demand.EVERYTHING)
                faults = obstacles.faults(None, False)
                predicted = {f.obstacle.kind.name for f in faults if f.obstacle.is_certain}
                report = None if fills else gradwalk.explain(output, inputs)
                raised = error_of(output, inputs, retain, fills)
                assert raised in predicted if raised else not predicted, (seed, raised, predicted)
                seen[raised] += 1
                if report is not None:
                    says_so = "backward() raises" in str(report)
                    # Without a trace, a freed graph may be the output's own, which is no fault.
                    may_be_spared = predicted == {"FREED"} and not traced
                    assert says_so == bool(raised) or may_be_spared, (seed, report)
                    written = [g.line for g in report.groups if g.cause == "modified-in-place"]
                    assert not traced or None not in written, (seed, report)
    assert min(seen[kind] for kind in (None, "MODIFIED", "FREED", "NO_FORMULA")) > 50, seen
