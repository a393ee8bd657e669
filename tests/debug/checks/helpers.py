import contextlib
import linecache
import re

import pytest
import torch
from torch import nn

from gradwalk import Report
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.watch import Watch


def watched(program, steps=3, raises=None, **extras):
    """Run a function under a watch that finds its models and optimizers as `gradwalk run` does.

    Return the report as the watch gives it. The function must raise exactly if `raises` is part of
    an error's text. Every report must also be free of gradwalk's own faults, and survive its JSON.
    """
    watch = Watch(Everywhere(), steps, **extras)
    expected = pytest.raises(RuntimeError, match=re.escape(raises)) if raises else None
    with expected or contextlib.nullcontext(), watch:
        program()
    report = watch.report
    assert not any("fault of its own" in note for note in report._content.missing), report
    assert Report.from_json(report.to_json()) == report
    return report


def line_of(where):
    return linecache.getline(where.file, where.line) if where.file else ""


def the_group(report, cause):
    """The report's one group, which must be on the line marked `<- cause`, if it has a line."""
    [group] = report.groups
    assert group.cause == cause and not report.ok and not report.warnings, report
    assert group.line is None or "<- cause" in line_of(group), report
    for role, place in group.places.items():
        assert f"<- {role}" in line_of(place), report
    return group


def the_warning(report, cause):
    [warning] = report.warnings
    assert report.ok and warning.cause == cause and "<- cause" in line_of(warning), report
    return warning


def is_clean(report):
    assert report.ok and not report.warnings, report
    return True


def mlp(outputs=1, device="cpu"):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs)).to(device)


def sgd(*modules):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=0.01)


def train(model, compute_loss, steps=4, optimizer=None):
    optimizer = optimizer or sgd(model)
    device = next(model.parameters()).device
    for _ in range(steps):
        optimizer.zero_grad()
        compute_loss(torch.randn(5, 3).to(device)).backward()
        optimizer.step()
