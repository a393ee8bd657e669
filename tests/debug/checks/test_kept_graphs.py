"""Graphs of earlier steps that stay alive. The oracle is the size of what the variable reaches."""

import collections

import pytest
import torch
from torch import nn

import gradwalk
from tests.debug.checks.helpers import is_clean, mlp, sgd, the_warning, watched


def losses(model, steps=4):
    optimizer = sgd(model)
    for _ in range(steps):
        y = model(torch.randn(5, 3))
        loss = y.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield y, loss


class Meter:
    total = count = 0

    def update(self, value):
        self.total = self.total + value  # <- cause
        self.count += 1
        self.average = self.total / self.count


def in_a_meter(model):
    meter = Meter()
    for _, loss in losses(model):
        meter.update(loss)
    return meter.total


def in_a_dict_of_sums(model):
    sums = collections.defaultdict(float)
    for _, loss in losses(model):
        sums["loss"] += loss  # <- cause
    return sums["loss"]


def in_a_dict_of_lists(model):
    history, numbers = {"outputs": []}, []
    for y, loss in losses(model):
        numbers.append(loss.item())
        history["outputs"].append(y)  # <- cause
    return history["outputs"]


def in_a_tensor(model):
    record = torch.zeros(4)
    for step, (_, loss) in enumerate(losses(model)):
        record[step] = loss  # <- cause
    return record


def in_a_running_statistic(model):
    class Centre(nn.Module):
        def forward(self, h):
            self.mean = 0.9 * self.mean + 0.1 * h.mean()  # <- cause
            return h

    model.append(centre := Centre())
    centre.register_buffer("mean", torch.zeros(()))
    collections.deque(losses(model), 0)
    return centre.mean


def from_a_pass_with_no_backward(model):
    predictions = []
    for _ in losses(model):
        predictions.append(model(torch.ones(1000, 3)))  # <- cause
    return predictions


@pytest.mark.parametrize(
    "program, name",
    [
        (in_a_meter, "meter.total"),
        (in_a_dict_of_sums, "sums['loss']"),
        (in_a_dict_of_lists, "history"),
        (in_a_tensor, "record"),
        (in_a_running_statistic, "model.3.mean"),
        (from_a_pass_with_no_backward, "predictions"),
    ],
)
def test_the_variable_its_line_and_its_growth(program, name):
    model, kept = mlp(), []
    warning = the_warning(watched(lambda: kept.append(program(model))), "kept-graph")
    assert f"`{name}`" in warning.message
    growth = int(warning.message.partition("grows by ")[2].split()[0])
    assert growth == round((gradwalk.stats(kept).nodes - 4) / 4)
    assert ("KiB" in warning.message) == (program is from_a_pass_with_no_backward)


def test_an_average_of_the_weights_and_growth_once_an_epoch():
    def program():
        model, scores = mlp(), []
        average = model[0].weight.detach()
        for step, _ in enumerate(losses(model, 16)):
            average = 0.99 * average + 0.01 * model[0].weight
            if step % 5 == 4:
                scores.append(model(torch.ones(3)))

    first, second = watched(program, None).warnings
    assert "`average`" in first.message and "`scores`" in second.message
    assert "in 8 steps" in second.message


def test_a_loop_that_updates_its_weights_by_hand():
    def program():
        model, total = mlp(), 0
        for _ in range(4):
            loss = model(torch.ones(3)).square().sum()
            loss.backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.01 * parameter.grad
            total += loss  # <- cause

    assert the_warning(watched(program), "kept-graph")


def test_the_last_steps_tensors_are_no_leak():
    def program():
        last, recent, best = {}, collections.deque(maxlen=2), None
        for y, loss in losses(mlp(), 20):
            last["loss"], last["shown"] = loss, y * 2
            recent.append(loss)
            best = loss if best is None else min(best, loss)

    assert is_clean(watched(program, None))


def test_a_graph_that_is_still_to_be_used_is_no_leak():
    def program():
        actor, episode = mlp(), []
        for_actor = sgd(actor)
        for _ in losses(mlp(), 6):
            episode.append(actor(torch.ones(3)))
        sum(episode).backward()
        for_actor.step()

    assert is_clean(watched(program, None))


def test_the_lists_of_one_rollout_get_one_warning():
    model = mlp()

    def program():
        optimizer, scores, errors, sizes = sgd(model), [], [], []
        for _ in range(8):
            y = model(torch.randn(5, 3))
            scores.append(y.sum())
            errors.append(y.square().mean())
            sizes.append(y.norm())
            optimizer.zero_grad()
            errors[-1].backward()
            optimizer.step()

    [warning] = watched(program).warnings
    assert all(name in warning.message + warning.fix for name in ("scores", "errors", "sizes"))
