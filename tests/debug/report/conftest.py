import pytest
import torch
from torch import nn

import gradwalk

HOSTILE = "<img src=x onerror=alert(1)>[bold]\x1b[31m"


@pytest.fixture(scope="session")
def report():
    """A report with some of everything."""
    blocks = nn.ModuleList(nn.Linear(2, 2) for _ in range(6))
    model = nn.ModuleDict({"blocks": blocks, HOSTILE: nn.Linear(2, 2), "base": nn.Linear(2, 2)})
    model.base.requires_grad_(False)

    def losses():
        h = model.base(torch.ones(2))
        for index, block in enumerate(blocks):
            h = block(h.detach() if index == 3 else h)  # </pre><script>alert(2)</script>
        return {"main": h.sum(), "count": (h > 0).sum()}

    return gradwalk.audit(model, losses, terms=True, ignore="nothing")
