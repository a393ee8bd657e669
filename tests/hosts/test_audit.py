import io
import json
import os
import pty
import subprocess
import sys
import weakref

import pytest
import torch

from gradwalk import Report
from gradwalk._hosts import output
from gradwalk._hosts.cli import main
from gradwalk._models.meta_values import MetaValues
from tests.support import ROOT

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
LLAMA = {"model_type": "llama", **SIZES}


@pytest.fixture
def command(tmp_path, capsys):
    def run(config, *flags, encoding="utf-8", newline="\n"):
        if isinstance(config, dict):
            config = json.dumps(config, indent=1)
        (tmp_path / "config.json").write_text(config, encoding=encoding, newline=newline)
        return main(["audit", str(tmp_path), *map(str, flags)]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("config", "flags", "said"),
    [
        (LLAMA, [], "LlamaForCausalLM, on the meta device"),
        (LLAMA, ["--checkpointing"], "input_ids [1, 32]"),
        (LLAMA, ["--lora", "q_proj,v_proj", "--checkpointing"], "All 8 trained parameters get"),
        ({"model_type": "bert", **SIZES}, [], "BertForMaskedLM"),
        ({"model_type": "bert", **SIZES}, ["--task", "causal-lm"], "BertLMHeadModel"),
        (
            {"model_type": "t5", "num_layers": 1, "decoder_start_token_id": 0},
            [],
            "decoder_input_ids",
        ),
        ({"model_type": "vit", **SIZES}, [], "pixel_values [2, 3, 224, 224]"),
        ({"model_type": "resnet", "depths": [1, 1, 1, 1]}, [], "ResNetForImageClassification"),
    ],
)
def test_healthy_models(command, config, flags, said):
    code, out, err = command(config, *flags)
    assert (code, err) == (0, "") and said in " ".join(out.split()) and "\x1b" not in out


def test_findings_files_and_ignore(command, tmp_path):
    bart = {"model_type": "bart", "decoder_layers": 2, "architectures": ["BartForCausalLM"]}
    code, out, _ = command(bart, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    assert code == 1 and "encoder_attn" in out and "<html" in (tmp_path / "r.html").read_text()
    assert f"{Report.from_json((tmp_path / 'r.json').read_text())}\n" == out
    assert command(bart, "--ignore", "*.encoder_attn*")[0] == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(command, encoding):
    assert command(LLAMA, encoding=encoding, newline="\r\n") == command(LLAMA)


def test_real_weights(tmp_path, capsys):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path)
    assert main(["audit", str(tmp_path / "config.json"), "--weights"]) == 0
    assert "with its weights" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "flags", "why"),
    [
        ("{", [], "broken config"),
        ("[]", [], "model_type"),
        ({"model_type": "no-such-type"}, [], "no model type 'no-such-type'"),
        (LLAMA | {"hidden_size": "wide"}, [], "broken config"),
        (LLAMA | {"architectures": ["NoSuchModel"]}, [], "FILE.py:FUNCTION"),
        (LLAMA, ["--task", "masked-lm"], "no masked-lm head"),
        (LLAMA, ["--lora", "q_proj,query"], "no module 'query'"),
        (LLAMA, ["--weights"], "could not be loaded"),
    ],
)
def test_what_cannot_run_says_why_in_one_line(command, config, flags, why):
    code, out, err = command(config, *flags)
    assert (code, out) == (2, "") and why in err and len(err.splitlines()) == 1


def test_a_missing_extra_or_model(command, monkeypatch, capsys):
    assert main(["audit", "./nowhere"]) == 2 and "no file" in capsys.readouterr().err
    assert main(["audit", "not a/valid/name"]) == 2 and "Hub" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install peft" in command(LLAMA, "--lora", "q_proj")[2]


def test_remote_code_is_not_run_unasked(command, tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code, _, err = command({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    assert code == 2 and "--trust-remote-code" in err and not (tmp_path / "ran").exists()


def test_a_forward_pass_that_needs_real_values(command, monkeypatch):
    monkeypatch.setattr(
        transformers.LlamaModel, "forward", lambda self, **_: self.norm.weight.detach().numpy()
    )
    code, _, err = command(LLAMA)
    assert code == 2 and "needs real values" in err


def test_a_guess_is_never_silent(command, monkeypatch):
    norm = transformers.models.llama.modeling_llama.LlamaRMSNorm
    monkeypatch.setattr(norm, "forward", lambda self, h: h if h.isnan().any() else h * self.weight)
    code, out, _ = command(LLAMA)
    assert code == 0 and "guessed, at test_audit.py" in " ".join(out.split())


def test_ids_and_masks_keep_their_values_on_the_meta_device():
    def compute(ids):
        mask = torch.zeros(2, 3, dtype=torch.bool, device=ids.device)
        mask[1, 1:] = ids[:2] > torch.tensor([0, 9], device=ids.device)
        return mask.tolist(), mask.nonzero().tolist(), ids.cumsum(0)[-1].item(), ids[ids > 4].shape

    ids = torch.tensor([3, 5, 7])
    with MetaValues() as values:
        assert compute(ids.to("meta")) == compute(ids) and not values.guesses
        broken = ids.to("meta")
        broken[0] = torch.empty((), device="meta")
        broken.sum().item()
    assert len(values.guesses) == 1


@pytest.mark.parametrize("no_color", ["", "1"])
@pytest.mark.slow
def test_progress_on_a_terminal(tmp_path, no_color):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    screen, terminal = pty.openpty()
    env = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm"}
    arguments = [sys.executable, "-m", "gradwalk", "audit", tmp_path]
    with subprocess.Popen(arguments, cwd=ROOT, env=env, stdout=terminal, stderr=terminal):
        os.close(terminal)
        shown = b""
        while b"shows as" not in shown and b"unused." not in shown:
            shown += os.read(screen, 65536)
    os.close(screen)
    assert b"Reading the config" in shown and (b"\x1b[" in shown) == (not no_color)


def test_names_are_not_read_as_markup(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    import gradwalk

    monkeypatch.delenv("NO_COLOR", raising=False)
    report = gradwalk.explain(torch.ones(1), {"[/bold]:smile:": torch.ones(1)})
    output.show(report._content, stream := Terminal())
    assert "[/bold]:smile:" in stream.getvalue()


def test_remembered_shapes_are_those_of_the_kernels():
    def compute(x):
        column = x.t().contiguous().t()
        results = [x + 1, x.long() + 1, x.long() + 1.0, column.exp(), *x.max(0), x.clone().mul_(2)]
        results += [x.clone().t_(), x.clone().resize_(9), x.t().reshape(-1)]
        return [(r.shape, r.stride(), r.dtype, r.untyped_storage().nbytes()) for r in results]

    x = torch.empty(2, 3, device="meta")
    with MetaValues():
        first, second = compute(x), compute(x)
    assert first == second == compute(x)


def test_values_do_not_keep_their_tensors_alive():
    with MetaValues() as values:
        ids = torch.arange(3, device="meta")
        storage = weakref.ref(ids.untyped_storage())
        assert ids.tolist() == [0, 1, 2] and not values.guesses
        del ids
        assert storage() is None


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("GPT2LMHeadModel", ()),
        ("OPTForCausalLM", ()),
        ("LongformerForMaskedLM", ()),
        ("BartForCausalLM", ("unused",)),
        ("BigBirdForMaskedLM", ("dead-end",)),
        ("DeepseekV32ForCausalLM", ("no-grad",)),
    ],
)
@pytest.mark.slow
def test_a_sample_of_the_sweep(name, causes):
    from benchmarks.sweep import examine

    outcome = examine(name)
    assert (outcome.error, outcome.checked, outcome.wrong, outcome.causes) == ("", True, (), causes)
