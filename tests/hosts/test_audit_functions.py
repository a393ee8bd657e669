"""`gradwalk audit FILE.py:FUNCTION`."""

import sys

import pytest

from gradwalk._hosts.cli import main
from tests.support import ROOT

SOURCE = """
import torch
from torch import nn

def healthy(batch=2, dtype=torch.float32):
    model = nn.Linear(3, 1, dtype=dtype)
    print("built", batch, model.weight.dtype, model.weight.device)
    return model, lambda: model(torch.randn(batch, 3, dtype=dtype)).sum()

def cut():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    return model, lambda: model[1](model[0](torch.ones(3)).detach()).sum()

def reads_its_labels():
    model, labels = nn.Linear(3, 1), torch.randint(1, 4, (5,))
    return model, lambda: model(torch.ones(labels.max().item(), 3)).sum()

def checks_its_output():
    model = nn.Linear(3, 1)
    def loss():
        output = model(torch.ones(3))
        if not output.isfinite().all():
            raise ValueError("not finite")
        return output.sum()
    return model, loss

def reads_its_weights():
    model = nn.Linear(3, 1)
    return model, lambda: model(torch.ones(3)).sum() * model.bias.detach().numpy()[0]

def returns_the_loss():
    model = nn.Linear(3, 1)
    return model, model(torch.ones(3))

def returns_a_criterion():
    return nn.Linear(3, 1), nn.MSELoss()

def returns_nothing_to_audit():
    return nn.Linear(3, 1), lambda: None

def needs_a_width(width):
    return nn.Linear(width, 1)

def raises():
    raise KeyError("width")
"""


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "nets.py").write_text(SOURCE)

    def run(*arguments):
        code, (out, err) = main(["audit", *map(str, arguments)]), capsys.readouterr()
        return code, " ".join(out.split()), err

    yield run
    for name in ("nets", "nets_audited", "script"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["nets.py:healthy"], "built 2 torch.float32 meta All 2 parameters"),
        (["nets:healthy", "--weights"], "built 2 torch.float32 cpu All 2 parameters"),
        (["nets.py:healthy", "--batch", 5, "--dtype", "bfloat16"], "built 5 torch.bfloat16"),
        (["nets.py:reads_its_weights", "--weights"], "on real tensors"),
        (["nets.py:checks_its_output"], "guessed, at nets.py"),
    ],
)
def test_healthy_functions(command, arguments, said):
    code, out, err = command(*arguments)
    assert (code, err) == (0, "") and said in out


def test_a_cut_is_found_at_its_line(command):
    code, out, _ = command("nets.py:cut")
    assert code == 1 and "detached nets.py:12" in out


def test_random_labels_can_be_read_without_a_guess(command):
    code, out, _ = command("nets.py:reads_its_labels")
    assert code == 0 and "guessed" not in out


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["nets.py"], "names no function"),
        (["absent.py:build"], "no file absent.py"),
        (["absent.module:build"], "could not be imported"),
        (["nets.py:build"], "It has healthy, cut"),
        (["nets.py:reads_its_weights"], "at nets.py:29; pass --weights"),
        (["nets.py:returns_the_loss"], "returned (Linear, Tensor)"),
        (["nets.py:returns_a_criterion"], "function of no arguments"),
        (["nets.py:returns_nothing_to_audit"], "tensor"),
        (["nets.py:needs_a_width"], "Give it a default"),
        (["nets.py:raises"], "KeyError: 'width'"),
        (["nets.py:cut", "--tokens", 8], "no argument `tokens`"),
        (["nets.py:cut", "--lora", "q_proj"], "--lora is for a Hugging Face config"),
    ],
)
def test_what_cannot_run_says_why_in_one_line(command, arguments, why):
    code, out, err = command(*arguments)
    assert (code, out) == (2, "") and why in err and len(err.splitlines()) == 1


def test_a_script_that_exits_on_import(command, tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    code, _, err = command("script.py:build")
    assert code == 2 and "__main__" in err


@pytest.mark.parametrize(
    ("library", "function", "expected", "said"),
    [
        ("timm", "classifier", 0, "VisionTransformer"),
        ("timm", "features", 1, "unused"),
        ("diffusers", "unet", 0, "All 686 parameters"),
        ("diffusers", "dit", 0, "DiTTransformer2DModel"),
    ],
)
def test_the_examples(command, library, function, expected, said):
    pytest.importorskip(library)
    code, out, _ = command(f"{ROOT}/examples/{library}_model.py:{function}")
    assert code == expected and said in out and "on the meta device" in out
