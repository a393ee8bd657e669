"""Graphs that pile up where no backward pass runs. The oracle is the size of what is kept."""

import contextlib

import pytest
import torch
from torch import nn

import gradwalk
from gradwalk._walk.load import C
from tests.debug.checks.helpers import is_clean, mlp, sgd, the_warning, train, watched

BATCHES = 60


def in_a_sum(model, keep):
    total = 0
    for _ in range(BATCHES):
        total += keep(model(torch.randn(5, 3)).square().mean())  # <- cause
    return total


def in_a_list(model, keep):
    predictions = []
    for _ in range(BATCHES):
        predictions.append(keep(model(torch.randn(5, 3))))  # <- cause
    return predictions


def in_a_state(model, keep):
    state = torch.zeros(3)
    for _ in range(BATCHES):
        state = keep(state + model(state))  # <- cause
    return state


def around_training(validate, when):
    model = mlp()
    if when != "before":
        train(model, lambda x: model(x).sum(), 5 if when != "never" else 0)
    model.eval()
    kept = validate(model)
    model.train()
    if when in ("before", "between"):
        train(model, lambda x: model(x).sum())
    return gradwalk.stats(kept).nodes


@pytest.mark.parametrize("steps", [3, None])
@pytest.mark.parametrize("when", ["before", "between", "after", "never"])
@pytest.mark.parametrize("loop", [in_a_sum, in_a_list, in_a_state])
def test_a_loop_with_grad_on_and_no_backward_pass(loop, when, steps):
    def program():
        assert around_training(lambda model: loop(model, lambda t: t), when) > BATCHES

    assert the_warning(watched(program, steps), "kept-graph")
    assert not C.has_callback()


@pytest.mark.parametrize("fix", ["no_grad", "detach"])
@pytest.mark.parametrize("loop", [in_a_sum, in_a_list, in_a_state])
def test_the_fixes_for_graphs_that_no_pass_uses(loop, fix):
    def validate(model):
        with torch.no_grad() if fix == "no_grad" else contextlib.nullcontext():
            return loop(model, torch.detach if fix == "detach" else lambda t: t)

    def program():
        assert around_training(validate, "between") == 0

    assert is_clean(watched(program))


@pytest.mark.parametrize("how", ["backward", "grad"])
@pytest.mark.parametrize("loop", [in_a_sum, in_a_list, in_a_state])
def test_an_episode_is_no_leak(loop, how):
    def program():
        model = mlp()
        optimizer = sgd(model)
        for _ in range(6):
            kept = loop(model.eval(), lambda t: t)
            loss = sum(each.sum() for each in kept) if isinstance(kept, list) else kept.sum()
            optimizer.zero_grad()
            if how == "backward":
                (loss * 1e-3).backward()
            else:
                for p, g in zip(model.parameters(), torch.autograd.grad(loss, model.parameters())):
                    p.grad = g / g.norm()
            optimizer.step()
            model.train()

    assert not watched(program).warnings


def test_one_long_forward_pass_and_a_result_that_is_replaced_are_no_leak():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = mlp(3)

        def forward(self, x):
            states = [x]
            for _ in range(BATCHES):
                states.append(self.cell(states[-1]))
            return states[-1]

    def program():
        model = mlp()
        train(model, lambda x: model(x).sum())
        layers, h = [nn.Linear(3, 3) for _ in range(BATCHES)], torch.ones(3)
        model.eval()
        for layer in layers:
            h = layer(h)
        Recurrent()(torch.ones(3))
        for _ in range(BATCHES):
            h = model(torch.ones(3))

    assert is_clean(watched(program))


def test_a_program_that_dies_in_its_first_episode_is_not_warned():
    def program():
        model = mlp()
        train(model, lambda x: model(x).sum(), 1)
        in_a_list(model, lambda t: t)
        raise RuntimeError("the simulator is gone")

    assert not watched(program, raises="simulator").warnings


@pytest.mark.parametrize("steps", [3, None])
def test_episodes_of_which_the_last_is_cut_short_and_a_critic_that_steps_first(steps):
    def program():
        actor, critic = mlp(), mlp()
        optimizer = sgd(actor, critic)
        for length in (BATCHES, BATCHES, 20 * BATCHES):
            scores = []
            for _ in range(length):
                scores.append(actor(torch.ones(3)))
            if length == BATCHES:
                for loss in (critic(torch.ones(3)), sum(scores) / BATCHES):
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()

    assert is_clean(watched(program, steps))


def test_a_leak_after_validations_that_were_healthy():
    def program():
        model = mlp()
        for epoch in range(6):
            train(nn.Module.train(self=model), lambda x: model(x).sum())
            model.eval()
            in_a_sum(model, torch.detach if epoch < 5 else lambda t: t)

    assert the_warning(watched(program), "kept-graph")
