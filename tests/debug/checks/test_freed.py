"""backward goes through a graph a second time. Each program is also run with the report's fix."""

import contextlib

import pytest
import torch

import gradwalk
from gradwalk._debug.session import tracing
from tests.debug.checks.helpers import is_clean, line_of, mlp, sgd, the_group, train, watched
from tests.support import leaf

ERROR = "a second time"
X = torch.ones(5, 3)


def carried(model, optimizer, fixed):
    state = X
    for _ in range(3):
        state = model(state.detach() if fixed else state)  # <- cause <- saved <- reused
        state.sum().backward()  # <- freed
        optimizer.step()
        optimizer.zero_grad()


def outside_the_loop(model, optimizer, fixed):
    features = model(X)  # <- cause <- saved
    for _ in range(3):
        loss = (model(X) if fixed else features).square().sum()  # <- reused
        loss.backward()  # <- freed
        optimizer.step()
        optimizer.zero_grad()


def two_losses(model, optimizer, fixed):
    h = model(X)  # <- cause <- saved
    first = h.sum()
    second = h.square().sum()  # <- reused
    for loss in [first + second] if fixed else [first, second]:
        (loss * 0.5).backward()  # <- freed
    optimizer.step()


def two_updates(model, optimizer, fixed):
    critic = mlp()
    for_critic, fake = sgd(critic), model(X)  # <- cause <- saved
    critic(fake.detach() if fixed else fake).sum().backward()  # <- freed
    for_critic.step()
    critic(fake).sum().backward()  # <- reused
    optimizer.step()


def gradient_first(model, optimizer, fixed):
    loss = model(X).square().mean()  # <- cause <- saved
    torch.autograd.grad(loss, list(model.parameters()), retain_graph=fixed)  # <- freed
    loss.backward()
    optimizer.step()


def same_loss(model, optimizer, fixed):
    loss = model(X).square().mean()  # <- cause <- saved
    for _ in range(2):
        (model(X).square().mean() if fixed else loss).backward()  # <- freed
        optimizer.step()


@pytest.mark.parametrize(
    "program, fix",
    [
        (carried, "detach it when each step ends"),
        (outside_the_loop, "move this line into the loop"),
        (two_losses, "Add the losses"),
        (two_updates, "give that loss a .detach()"),
        (gradient_first, "Pass retain_graph=True"),
        (same_loss, "Compute the loss again"),
    ],
)
def test_each_mistake_gets_its_own_fix(program, fix):
    def run(fixed):
        model = mlp(3)
        program(model, sgd(model), fixed)

    group = the_group(watched(lambda: run(False), raises=ERROR), "freed-graph")
    assert group.line and {"saved", "freed"} <= set(group.places) and fix in group.fix
    assert ("retain_graph" in group.fix) == (program in (two_losses, gradient_first))
    assert is_clean(watched(lambda: run(True)))


def test_the_earlier_pass_is_known_from_a_device_thread(accelerator):
    x = leaf(device=accelerator)
    with gradwalk.trace():
        h = x.exp()  # <- cause <- saved
        h.sum().backward()  # <- freed
        second = h.sin().sum()  # <- reused
        assert len(the_group(gradwalk.explain(second, x), "freed-graph").places) == 3


@pytest.mark.parametrize("traced", [False, True])
def test_asking_after_the_loss_has_had_its_own_pass_is_fine(traced):
    model = mlp()
    with gradwalk.trace() if traced else contextlib.nullcontext():
        h = model(X)
        loss = h.square().mean()
        (loss / 4).backward()
        sgd(model).step()
        assert is_clean(gradwalk.explain(loss, model)) and is_clean(gradwalk.audit(model, loss))
        assert gradwalk.explain(h, model).ok
        [group] = gradwalk.explain(h.sin().sum(), model).groups
    assert group.cause == "freed-graph" and (group.line is not None) == traced
    assert gradwalk.audit(model, lambda: loss).groups[0].cause == "freed-graph"


def test_asking_after_the_error():
    x = leaf()
    with gradwalk.trace():
        h = x.exp()  # <- cause <- saved
        first = h.sum()
        second = h.sin().sum()  # <- reused
        first.backward()  # <- freed
        with pytest.raises(RuntimeError, match=ERROR):
            second.backward()
        assert "Add the losses" in the_group(gradwalk.explain(second, x), "freed-graph").fix


def test_nodes_that_saved_nothing_can_run_twice():
    class Shift(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, grad: grad)

    x = leaf()
    h = Shift.apply(x + 1)
    h.sum().backward()
    assert gradwalk.explain(h.sin().sum(), x).ok
    h.sin().sum().backward()


@pytest.mark.parametrize("steps", [3, None])
def test_a_state_that_is_first_carried_late(steps, monkeypatch):
    monkeypatch.setattr(tracing, "_OPS_BETWEEN_STEPS", 0)

    def program():
        model, state = mlp(3), X
        optimizer = sgd(model)
        for step in range(9):
            state = model(state.detach() if step < 8 else state)  # <- cause <- saved
            state.sum().backward()  # <- freed
            optimizer.step()
            optimizer.zero_grad()

    group = the_group(watched(program, steps, ERROR), "freed-graph")
    assert (group.line is not None) == (steps is None) and "etach" in group.fix


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_cache_that_keeps_a_graph(is_fixed):
    class Waves(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rate, self.cache = torch.nn.Parameter(torch.ones(3)), {}

        def forward(self, x):
            if (table := self.cache.get(len(x))) is None:
                table = self.rate.sin()  # <- cause
                if not (is_fixed and table.requires_grad):
                    self.cache[len(x)] = table
            return x * table

    model = Waves()
    raises = None if is_fixed else "a second time"
    report = watched(lambda: train(model, lambda x: model(x).sum()), raises=raises)
    if is_fixed:
        assert is_clean(report) and (model.rate != 1).all()
    else:
        [group] = report.groups
        assert "<- cause" in line_of(group) and "`model.cache[5]`" in group.message
        assert "cache it only if it does not require grad" in group.fix
