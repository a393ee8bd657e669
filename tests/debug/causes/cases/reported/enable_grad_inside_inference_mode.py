"""Take a Jacobian in a test step that the trainer runs under inference mode."""

import torch

CAUSE = "no-grad"


def case():
    torch.manual_seed(0)

    def test_step():
        with torch.enable_grad():  # <- cause
            state = torch.randn(4, requires_grad=True)
            return state.sin().sum(), state  # <- cause

    def run_test_loop(step, inference):
        with torch.inference_mode() if inference else torch.no_grad():  # <- cause
            return step()

    return run_test_loop(test_step, inference=True)  # <- cause


def fixed():
    torch.manual_seed(0)

    def test_step():
        with torch.enable_grad():
            state = torch.randn(4, requires_grad=True)
            return state.sin().sum(), state

    def run_test_loop(step, inference):
        with torch.inference_mode() if inference else torch.no_grad():
            return step()

    return run_test_loop(test_step, inference=False)
