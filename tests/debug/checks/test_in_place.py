"""A saved tensor is changed. Each program is also run with the fix that the report gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwalk
from gradwalk._debug.session import tracing
from tests.debug.checks.helpers import is_clean, line_of, mlp, sgd, the_group, train, watched
from tests.support import leaf

ERROR = "modified by an inplace operation"
RELUS = nn.ReLU(inplace=True), nn.ReLU()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def augmented(h, fixed):
    y = h.exp()  # <- saved
    if fixed:
        return y * 2
    y *= 2  # <- cause
    return y


def method(h, fixed):
    y = h.sigmoid().clone() if fixed else h.sigmoid()  # <- saved
    return y.clamp_(0.1, 0.9)  # <- cause


def through_a_view(h, fixed):
    y = (h.clone() if fixed else h).sin()  # <- saved
    row = h[0]
    row += 1  # <- cause
    return y


def module_flag(h, fixed):
    y = h.tanh()  # <- saved
    return RELUS[fixed](y)  # <- cause


def function_flag(h, fixed):
    y = h.tanh()  # <- saved
    return F.leaky_relu(y, inplace=not fixed)  # <- cause


def custom_function(h, fixed):
    y = Cube.apply(h.clone() if fixed else h)  # <- saved
    h.zero_()  # <- cause
    return y


def indices(h, fixed):
    rows = torch.tensor([0, 1])
    y = h[rows.clone() if fixed else rows]  # <- saved
    rows.add_(1)  # <- cause
    return y


def inside_a_view_write(h, fixed):
    scale, y = torch.ones(1), h.clone()
    y[0].mul_(scale.clone() if fixed else scale)  # <- saved
    scale[0] = 2  # <- cause
    return y


@pytest.mark.parametrize(
    "part, name, fix",
    [
        (augmented, "y", "`y = y * 2`"),
        (method, "y", "after the call of sigmoid()"),
        (through_a_view, "row", "Give sin() a copy"),
        (module_flag, None, "ReLU with inplace=False"),
        (function_flag, None, "Pass inplace=False"),
        (custom_function, "h", "Give Cube.apply() a copy"),
        (indices, "rows", "Give index() a copy"),
        (inside_a_view_write, "scale", "Give mul_() a copy"),
    ],
)
def test_the_write_the_saver_and_the_fix(part, name, fix, device):
    model = mlp(device=device)

    def loss(x, fixed=False):
        return part(model(x), fixed).sum()

    audited = gradwalk.audit(model, lambda: loss(torch.ones(5, 3).to(device)))
    for report in (audited, watched(lambda: train(model, loss), raises=ERROR)):
        group = the_group(report, "modified-in-place")
        assert group.line and group.places and fix in group.fix
        assert name is None or f"`{name}`" in group.message
    assert {finding.status for finding in audited} == {"unknown"}
    assert is_clean(watched(lambda: train(model, lambda x: loss(x, True))))


def test_without_a_trace_the_op_and_the_shape_are_named():
    x = leaf(2, 3)
    y = x.exp()
    y.add_(1)
    assert gradwalk.reachable(y.sum(), x)
    [finding] = gradwalk.explain(y.sum(), x)
    assert (finding.cause, finding.op, finding.line) == ("modified-in-place", "exp()", None)
    assert "[2, 3]" in finding.message and "`y`" in finding.message


def test_all_are_found_at_once_but_only_on_nodes_that_would_run():
    a, b, sound = leaf(), leaf(), leaf()
    with gradwalk.trace():
        first, second = a.exp(), b.tanh()
        first += 1
        second += 1
        loss = (first + second + sound.sin()).sum()
        assert len(gradwalk.explain(loss, [a, b, sound]).groups) == 2
        assert len(gradwalk.explain(loss, [b, sound]).groups) == 1
        assert gradwalk.explain(loss, [sound, first]).ok
    torch.autograd.grad(loss, [sound, first], retain_graph=True)
    with pytest.raises(RuntimeError, match=ERROR):
        torch.autograd.grad(loss, b)


def test_one_write_that_spoils_two_lines_names_both():
    x = leaf()
    with gradwalk.trace():
        h = x + 1
        first = h.sin()
        second = h.cos()
        h[0] = 0
        [group] = gradwalk.explain(first + second, x).groups
    told = line_of(group.places["saved"]) + group.message
    assert "h.cos()" in told and "h.sin()" in told


def test_a_buffer_goes_by_its_name():
    class Scaled(nn.Linear):
        def forward(self, x):
            y = super().forward(x) * self.scale  # <- saved
            self.scale.mul_(0.9)  # <- cause
            return y.sum()

    model = Scaled(3, 1)
    model.register_buffer("scale", torch.ones(1))
    group = the_group(watched(lambda: train(model, model), raises=ERROR), "modified-in-place")
    assert "scale`" in group.message


def test_a_write_inside_a_library_is_put_down_to_the_call(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "shifting.py").write_text("def shift(t):\n    t += 1\n    return t\n")
    monkeypatch.syspath_prepend(folder)
    import shifting

    x = leaf()
    with gradwalk.trace():
        y = x.exp()  # <- saved
        y = shifting.shift(y)  # <- cause
        group = the_group(gradwalk.explain(y, x), "modified-in-place")
    assert "shifting.py:2" in group.message and "`t = t + 1`" in group.fix
    assert "inplace" not in group.fix and "your own version of shift()" in group.fix


def test_an_update_by_hand_between_two_passes():
    def program():
        model = mlp()
        loss = model(torch.ones(3)).sum()  # <- saved
        with torch.no_grad():
            model[2].weight -= 0.1  # <- cause
        loss.backward()

    group = the_group(watched(program, raises=ERROR), "modified-in-place")
    assert "after that update" in group.fix and "model.2.weight" in group.message


@pytest.mark.parametrize("fixed", [False, True])
def test_retain_graph_does_not_mend_a_carried_state(fixed):
    def program():
        cell, state = nn.RNNCell(3, 3), torch.zeros(5, 3)
        optimizer = sgd(cell)
        for _ in range(3):
            state = cell(torch.ones(5, 3), state.detach() if fixed else state)  # <- saved
            state.sum().backward(retain_graph=not fixed)
            optimizer.step()  # <- cause
            optimizer.zero_grad()

    report = watched(program, raises=None if fixed else ERROR)
    assert (
        is_clean(report) if fixed else "drop retain" in the_group(report, "modified-in-place").fix
    )


@pytest.mark.parametrize("steps", [3, None])
def test_a_write_that_begins_late(steps, monkeypatch):
    """With every step watched, the trace starts again between the forward pass and the error."""
    monkeypatch.setattr(tracing, "_OPS_BETWEEN_STEPS", 0)

    def program():
        model = mlp()
        optimizer = sgd(model)
        for step in range(9):
            late = model(torch.ones(3)).sum()  # <- saved
            model(torch.ones(3)).sum().backward()
            optimizer.step()  # <- cause
            optimizer.zero_grad()
            if step == 8:
                late.backward()

    group = the_group(watched(program, steps, ERROR), "modified-in-place")
    assert (group.line is not None) == (steps is None) and "2.weight" in group.message
    assert steps is None or "--steps all" in group.fix


def test_a_write_that_a_checkpoint_hides_is_still_no_all_clear():
    model = mlp()

    def loss(x):
        return checkpoint(lambda h: h.exp().add_(1), model(x), use_reentrant=True).sum()

    group = the_group(watched(lambda: train(model, loss), raises=ERROR), "modified-in-place")
    assert "checkpoint" in group.fix


def test_a_write_in_compiled_code():
    bump = torch.compile(lambda t: t.add_(1), backend="aot_eager")  # <- cause
    x, scale = leaf(), torch.ones(3)
    with gradwalk.trace():
        y = x * scale  # <- saved
        bump(scale)
        assert the_group(gradwalk.explain(y, x), "modified-in-place").line
    with pytest.raises(RuntimeError, match=ERROR):
        y.sum().backward()


def test_no_unpack_hook_runs_and_none_deadlocks_a_query():
    x, unpacked = leaf(), []

    def unpack(tensor):
        unpacked.append(gradwalk.explain(y, x).ok)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.clone, unpack):
        y = x.exp()
    y.add_(1)
    assert gradwalk.explain(y, x).ok and not unpacked
    y.sum().backward()
    assert unpacked == [True]


def test_many_spoilt_nodes_make_one_group_and_the_graph_can_be_freed():
    weight = leaf(1)
    with gradwalk.trace():
        y = weight
        for _ in range(100_000):
            y = y * weight  # <- saved
        with torch.no_grad():
            weight += 1  # <- cause
        assert the_group(gradwalk.explain(y, weight), "modified-in-place").line
    del y
