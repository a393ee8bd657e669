"""Whole programs, edited just as their reports say. Afterwards, the engine trains every weight."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.debug.checks.helpers import is_clean, watched
from tests.debug.checks.test_cases import report_on
from tests.labels import label
from tests.support import ROOT

#: By program: words of the fix, and the edits that follow them, as old text and new text.
EDITS = {
    "adjusted_pose_written_back_to_camera": (
        "detach it when each step ends",
        ("    loss.backward()\n", "    loss.backward()\n    camera.view = camera.view.detach()\n"),
    ),
    "attention_maps_built_under_no_grad": (
        "Pass retain_graph=True at",
        ("retain_graph=not BROKEN", "retain_graph=True"),
        ("out.detach() if BROKEN else out", "out"),
        ("torch.set_grad_enabled(not BROKEN)", "torch.enable_grad()"),
    ),
    "codebook_loss_uses_the_straight_through_value": (
        "a term on the value from before the estimator",
        ("+ pull)", "+ pull + (nearest - h).square().mean())"),
    ),
    "length_scale_exponentiated_in_constructor": (
        "keep the Parameter itself as an attribute",
        ("torch.exp(nn.Parameter(torch.zeros(1)))", "nn.Parameter(torch.zeros(1))"),
        ("self.length if BROKEN", "self.length.exp() if BROKEN"),
    ),
    "loss_built_on_a_metric_that_detaches": (
        "call a form without it for the loss",
        ("Agreement() if BROKEN", "Agreement().formula if BROKEN"),
    ),
    "memory_state_carried_with_retain_graph": (
        "when each step ends, and drop retain_graph=True",
        ("following if BROKEN", "{k: v.detach() for k, v in following.items()} if BROKEN"),
        ("backward(retain_graph=True)", "backward()"),
    ),
    "saved_adapter_loaded_for_inference": (
        "Leave it out here",
        ("weight.requires_grad = trainable", "pass"),
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_fix_that_is_followed_to_the_letter(name, monkeypatch):
    [path], (says, *edits) = ROOT.glob(f"tests/**/cases/**/{name}.py"), EDITS[name]
    source = path.read_text()
    monkeypatch.setattr("sys.argv", [str(path)])

    def run():
        exec(compile(source, str(path), "exec"), {"__name__": "__main__"})

    report = report_on(path, run)
    [group] = (*report.groups, *report.warnings)
    assert says in group.fix, report
    for old, new in edits:
        assert old in source, old
        source = source.replace(old, new)

    first, fed = {}, set()

    def before_step(optimizer, args, kwargs):
        for weight in (p for group in optimizer.param_groups for p in group["params"]):
            first.setdefault(weight, weight.detach().clone())
            if weight.grad is not None and weight.grad.any():
                fed.add(weight)

    with register_optimizer_step_pre_hook(before_step):
        run()
    trained = [weight for weight in first if weight.requires_grad]
    assert trained and all(w in fed and not torch.equal(w, first[w]) for w in trained)
    assert is_clean(watched(run, None if "--steps all" in label(path, "options") else 3))
