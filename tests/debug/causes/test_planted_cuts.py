"""One cut among harmless decoys in a random program: its line and cause must be found."""

import math

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import gradwalk
from tests.support import engine_reaches

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

HARMLESS = [
    "h = torch.tanh(layer(h))",
    "h = h + side",
    "side = layer(side) * 0.5",
    "h = torch.cat(h.chunk(2))",
    "h = h.clone(); h[0] += side[1]",
    "h = h - h.max().detach()",
    "h = h * (h > -100)",
    "h = h + (h.round() - h).detach()",
    "h = h / (1 + abs(h.mean().item()))",
    "h = h[h.argsort()]",
    "log.append(h.detach())",
    "log.append(h.sum().item())",
    "log.append(h.detach().numpy().copy())",
    "log.append(h.data.tolist())",
    "log.append(nn.Parameter(h.clone()))",
    "with torch.no_grad(): log.append(layer(h))",
    "h = torch.utils.checkpoint.checkpoint(layer, h, use_reentrant=False)",
]
CUTS = [
    ("h = h.detach()", "detached"),
    ("h = h.data * 2", "detached"),
    ("h = nn.Parameter(h * 2)", "rewrapped"),
    ("h = torch.tensor(h)", "rewrapped"),
    ("h = torch.tensor([h[0], h[1], h[2], h[3]])", "rewrapped"),
    ("with torch.no_grad(): h = h * 2", "no-grad"),
    ("h = (h > 0).float()", "non-differentiable"),
    ("h = h.argsort().float()", "non-differentiable"),
    ("h = torch.distributions.Normal(h, 1.0).sample()", "non-differentiable"),
    ("h = torch.tensor(h.tolist())", "left-torch"),
    ("h = torch.from_numpy(h.detach().numpy() * 2)", "left-torch"),
    ("n = h.sum().item()\nn = math.tanh(n)\nh = side * n", "left-torch"),
]

statements = st.lists(st.sampled_from(HARMLESS), max_size=10)


@pytest.mark.filterwarnings("ignore")
@hypothesis.settings(max_examples=400, derandomize=True, deadline=None, database=None)
@hypothesis.given(before=statements, cut=st.sampled_from(CUTS), after=statements)
def test_the_planted_cut_is_the_one_blamed(tmp_path_factory, before, cut, after):
    path = tmp_path_factory.mktemp("planted") / "program.py"
    path.write_text("\n".join(["h = x * 2", *before, cut[0], *after, "out = (h * side).sum()"]))
    x = torch.randn(4, requires_grad=True)
    scope = {"torch": torch, "nn": nn, "math": math, "x": x, "log": []}
    scope |= {"layer": nn.Linear(4, 4), "side": torch.randn(4, requires_grad=True)}
    with gradwalk.trace() as trace:
        exec(compile(path.read_text(), str(path), "exec"), scope)

    finding = gradwalk.explain(scope["out"], x, trace=trace).findings[0]
    assert engine_reaches(scope["out"], [x]) == [False]
    assert (finding.cause, finding.file, finding.line) == (cut[1], str(path), len(before) + 2)
