"""One Parameter under two names, which some call parts."""

import pytest
import torch
from torch import nn

from tests.debug.checks.helpers import is_clean, the_warning, train, watched


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


def from_the_meta_device():
    with torch.device("meta"):
        model = tied()
    model.to_empty(device="cpu")  # <- cause
    model.load_state_dict(tied().state_dict())
    return model


def assigned():
    model, saved = tied(), tied().state_dict()
    copies = {name: value.clone() for name, value in saved.items()}
    model.load_state_dict(copies, assign=True)  # <- cause
    return model


def resized():
    model = tied()
    model[0].weight = nn.Parameter(model[0].weight.detach().clone())  # <- cause
    return model


@pytest.mark.parametrize("build", [from_the_meta_device, assigned, resized])
@pytest.mark.parametrize("ties_again", [False, True])
def test_a_tie_that_is_lost(build, ties_again):
    def program():
        model = build()
        if ties_again:
            model[2].weight = model[0].weight
        train(model, lambda x: model(x).square().mean())
        assert torch.equal(model[0].weight, model[2].weight) == ties_again

    report = watched(program)
    assert (
        is_clean(report) if ties_again else "Tie them again" in the_warning(report, "lost-tie").fix
    )


def test_a_copy_that_is_frozen_is_no_lost_tie():
    def program():
        model = resized()
        model[0].weight.requires_grad_(False)
        train(model, lambda x: model(x).square().mean())

    assert is_clean(watched(program))


def test_a_cast_keeps_the_tie():
    def program():
        model = tied().double()
        train(model, lambda x: model(x.double()).square().mean())
        assert model[0].weight is model[2].weight

    assert is_clean(watched(program))
