"""Some fixes say how to get a better diagnosis. Following one must bring the line to edit.

A program returns a report.
"""

import linecache
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwalk
from gradwalk._debug.torch_ import regions
from tests.debug.causes.fixes.editing import Fixes
from tests.debug.checks.helpers import mlp, train
from tests.support import engine_reaches, leaf

fix = Fixes()
TRACED = ("if True:", "with gradwalk.trace():")


@fix("Trace the forward pass", *TRACED)
def untraced(x):
    if True:
        y = x.detach() * leaf()  # <-
        return gradwalk.explain(y, x)


def too_early(cut):
    """The edit that moves a line into the trace."""
    opening = "    with gradwalk.trace():\n"
    return f"    {cut}\n{opening}", f"{opening}        {cut}\n"


@fix("by tracing all of the forward pass", *too_early("h = x.detach()  # <-"))
def detached_before_the_trace(x):
    h = x.detach()  # <-
    with gradwalk.trace():
        return gradwalk.explain(x.sum().detach().new_ones(3) * h * leaf(), x)


@fix("Trace all of it", *too_early("h = x.detach() + leaf()  # <-"))
def partly_traced(x):
    h = x.detach() + leaf()  # <-
    with gradwalk.trace():
        return gradwalk.explain(h.sin(), x)


@fix("Raise max_ops", "max_ops=2", "max_ops=200")
def truncated(x):
    with gradwalk.trace(max_ops=2):
        h = x.sin().cos().exp().tanh()
        return gradwalk.explain(h.detach() * leaf(), x)  # <-


@fix("outside vmap or grad", "torch.vmap(function)", "function")
def under_a_transform(x):
    def function(h):
        return (h * x).detach()  # <-

    with gradwalk.trace():
        return gradwalk.explain(torch.vmap(function)(torch.ones(2, 3)) * leaf(), x)


@fix("or trace the forward pass", *TRACED)
def in_a_checkpoint(x):
    if True:
        y = checkpoint(lambda h: h * x.detach(), leaf(), use_reentrant=True)  # <-
        return gradwalk.explain(y, x)


@fix("from the forward pass on", *TRACED)
@fix("give the op a .clone()", *TRACED)
def written_without_a_trace(x):
    if True:
        y = x.exp()
        y += 1  # <-
        return gradwalk.explain(y, x)


@fix("add up losses that share a forward pass", *TRACED)
def freed_without_a_trace(x):
    if True:
        h = x.exp()  # <-
        h.sum().backward()
        return gradwalk.explain(h.sin(), x)


@fix(
    "give audit() a function that runs the forward pass",
    "gradwalk.explain(loss(), model, verify=True)",
    "gradwalk.audit(model, loss)",
)
def nan_without_a_trace(x):
    model = nn.Linear(3, 1)

    def loss():
        return (model(x) - 9).log().sin()  # <-

    return gradwalk.explain(loss(), model, verify=True)


@fix("trace every step", "steps=2", "steps=None")
def nan_in_an_untraced_step(x):
    model, scales = mlp(), iter([1, 1, 1, 1, 0, 1])
    with gradwalk.watch(model, steps=2) as watch:
        train(model, lambda x: (model(x).exp() * next(scales)).sqrt().sum(), 6)  # <-
    return watch.report


@fix("run it once ", "use_reentrant=True", "use_reentrant=False")
def nan_in_a_checkpoint(x):
    def block(h):
        return (h * 0).sqrt()  # <-

    model = mlp()
    with gradwalk.watch(model) as watch:
        train(model, lambda x: checkpoint(block, model(x), use_reentrant=True).sum())
    return watch.report


@fix(
    "Run it once without the checkpoint",
    "checkpoint(block, model(x), use_reentrant=True)",
    "block(model(x))",
)
def write_in_a_checkpoint(x):
    def block(h):
        y = h.exp()
        return y.add_(1)  # <-

    model = mlp()
    with pytest.raises(RuntimeError), gradwalk.watch(model) as watch:
        train(model, lambda x: checkpoint(block, model(x), use_reentrant=True).sum())
    return watch.report


@fix("Pass use_reentrant=False, and audit()", "use_reentrant=True", "use_reentrant=False")
def zeros_in_a_checkpoint(x):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h, factor: h * 2)
        backward = staticmethod(lambda ctx, grad: (grad, None))

    class Stop(Scale):
        backward = staticmethod(lambda ctx, grad: (grad * 0, None))

    def block(h):
        h = Stop.apply(h, 2)  # <-
        return Scale.apply(h, 2)

    model = mlp()
    with gradwalk.watch(model) as watch:
        train(model, lambda x: checkpoint(block, model(x), use_reentrant=True).sum())
    return watch.report


@fix("Audit the model uncompiled", 'torch.compile(block, backend="aot_eager")', "block")
def zeros_in_compiled_code(x):
    def block(h):
        return (h - 100).relu()  # <-

    with gradwalk.trace():
        y = torch.compile(block, backend="aot_eager")(x)
        return gradwalk.explain(y, x, verify=True)


@fix('set_stance("force_eager")', "if True:", 'with torch.compiler.set_stance("force_eager"):')
def region_that_cannot_be_read(x):
    def block(h):
        return h.detach() * 2  # <-

    compiled = torch.compile(block, backend="aot_eager")
    with gradwalk.trace(), mock.patch.object(regions, "record", return_value=None):
        if True:
            return gradwalk.explain(compiled(x) * leaf(), x)


def blames_the_line(report):
    [group] = report.groups
    return "# <-" in linecache.getline(group.file or "", group.line or 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", fix, ids=str)
def test_the_advice_brings_the_line(case):
    report = case.program(leaf())
    assert case.says in report.groups[0].fix and not blames_the_line(report), report
    report = case.followed()(leaf())
    assert blames_the_line(report), report


@pytest.mark.parametrize(
    "term, says", [(float, "without .item()"), (torch.tensor, "model's output")]
)
def test_a_constant_term_is_computed_from_the_model_instead(term, says):
    model = nn.Linear(3, 1)

    def audit(extra):
        return gradwalk.audit(model, lambda: {"main": model(leaf()), "extra": extra()}, terms=True)

    assert says in audit(lambda: term(0.5)).groups[0].fix
    assert audit(lambda: model(leaf()).square()).ok


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_number_that_is_not_followed(is_fixed):
    class Meter:
        def __init__(self, value):
            self.scale = value * 2

    x = leaf()
    with gradwalk.trace():
        y = leaf() * Meter(x.sum() if is_fixed else x.sum().item()).scale
        [finding] = gradwalk.explain(y, x).findings
    assert engine_reaches(y, [x]) == [is_fixed] == [finding.ok]
    assert is_fixed or "compute with the tensor itself" in finding.fix.lower()


def test_a_number_is_not_lost_on_a_line_that_also_runs_an_op():
    """Python 3.10 does not say which of the line's operators torch ran."""
    x, scale, total = leaf(), torch.ones(3), 0.0
    with gradwalk.trace():
        total = total + (x * scale).sum().item()
        y = leaf() * total
        [finding] = gradwalk.explain(y, x).findings
    assert engine_reaches(y, [x]) == [False] and finding.cause == "left-torch"
