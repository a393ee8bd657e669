"""Meta-learn through an LSTM whose cached weight list is not refreshed, as before torch 2.0."""

import torch
from torch import nn

CAUSE = "replaced"


class StaleLSTM(nn.LSTM):
    def _update_flat_weights(self):
        pass


def case():
    reader = StaleLSTM(4, 6)
    fast = {name: torch.rand_like(w).requires_grad_() for name, w in reader.named_parameters()}
    states, _ = torch.func.functional_call(reader, fast, torch.randn(7, 2, 4))  # <- cause
    return states.pow(2).mean(), fast["weight_hh_l0"]


def fixed():
    reader = nn.LSTM(4, 6)
    fast = {name: torch.rand_like(w).requires_grad_() for name, w in reader.named_parameters()}
    states, _ = torch.func.functional_call(reader, fast, torch.randn(7, 2, 4))
    return states.pow(2).mean(), fast["weight_hh_l0"]
