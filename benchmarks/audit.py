"""Audits of the largest models on the meta device, against their bare forward pass."""

import statistics
import warnings

import torch

import gradwalk
from benchmarks import measure
from gradwalk._models.hf import pretrained

LLAMA_405B = {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "Llama 3.1 405B": ("llama", LLAMA_405B),
    "DeepSeek-V3": ("deepseek_v3", {}),
}


def audited(model_type: str, sizes: dict[str, int]) -> list[str]:
    """A detach in the middle layer gives the audit a cause to find."""
    from transformers import AutoConfig

    warnings.simplefilter("ignore")
    model = pretrained.build(
        pretrained.Plan(AutoConfig.for_model(model_type, **sizes), "causal-lm")
    )
    layers = list(model.get_submodule("model.layers").children())
    layers[len(layers) // 2].register_forward_hook(lambda module, args, hidden: hidden.detach())
    ids = torch.zeros(1, 128, dtype=torch.long, device="meta")

    def forward() -> object:
        # With no cache, transformers would read the positions, which have no values here.
        return model(ids, labels=ids, use_cache=True).loss

    report = gradwalk.audit(model, forward)
    assert [group.cause for group in report.groups] == ["detached"]
    pairs = [
        (measure.timed(forward), measure.timed(lambda: str(gradwalk.audit(model, forward))))
        for _ in range(5)
    ]
    return [
        f"{len(report.findings):,}",
        f"{statistics.median(bare for bare, _ in pairs):.2f} s",
        f"{statistics.median(audit / bare for bare, audit in pairs):.2f}x",
        f"{measure.resident('VmHWM') / 1e6:.0f} MB",
    ]


def main() -> None:
    header = ["model", "tensors", "bare forward", "audit, with causes", "peak of the process"]
    measure.table(
        "Audits",
        header,
        ([label, *measure.isolated(audited, *model)] for label, model in MODELS.items()),
    )
