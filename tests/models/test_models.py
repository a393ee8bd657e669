"""Audits of transformers and peft models, against what .backward() fills."""

import pytest
import torch

import gradwalk
from gradwalk import audit
from tests.support import assert_agrees_with_backward

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

IDS = torch.tensor([[1, 2, 3, 4]])
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 8,
}


def llama(**more):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL | more)).train()


def step(model):
    return lambda: model(IDS, labels=IDS)


def test_one_detach_in_gpt2_is_one_group():
    model = transformers.GPT2Model(transformers.GPT2Config(n_embd=12, vocab_size=8))
    model.h[5].register_forward_hook(lambda module, args, hidden: hidden.detach())
    report = audit(model, lambda: model(IDS).last_hidden_state)
    [group] = report.groups
    assert (group.cause, group.file, len(group.findings)) == ("detached", __file__, 74)
    assert "wte, wpe, h.{0..5}   (74 tensors" in str(report)
    assert_agrees_with_backward(report, model, model(IDS).last_hidden_state.sum())


def test_a_report_on_1500_tensors_fits_on_a_screen():
    with torch.device("meta"):
        model = llama(num_hidden_layers=170)
    for layer in model.model.layers[::2]:
        layer.mlp.register_forward_hook(lambda module, args, h: h.detach())
    report = audit(model, lambda: model(IDS.to("meta")).logits)
    assert len(report.findings) > 1500 and len(str(report).splitlines()) < 20
    assert "model.layers.{0,2,…,168}.{mlp,post_attention_layernorm}" in str(report)


def test_healthy_lora_raises_no_alarm():
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    report = audit(model, step(model), optimizer=optimizer, verify=True)
    assert report.ok and any("zero for now" in f.message for f in report.findings)
    assert_agrees_with_backward(report, model, step(model)().loss)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("cut", [True, False])
def test_activation_checkpointing(reentrant, cut):
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if cut:
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, h: h.detach())
    report = audit(model, step(model))
    assert [group.cause for group in report.groups] == ["detached"] * cut
    assert_agrees_with_backward(report, model, step(model)().loss)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_lora_behind_reentrant_checkpoints_on_frozen_embeddings():
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "lm_head"]))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert audit(model, step(model)).ok
    model.disable_input_require_grads()
    report = audit(model, step(model))
    assert [group.cause for group in report.groups] == ["reentrant-checkpoint"]
    assert_agrees_with_backward(report, model, step(model)().loss)


def test_mixture_of_experts():
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "vocab_size": 8}
    depth = {"num_layers": 2, "num_decoder_layers": 2, "num_experts": 16}
    sparse = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    config = transformers.SwitchTransformersConfig(**sizes, **depth, **sparse)
    model = transformers.SwitchTransformersEncoderModel(config).eval()
    report = audit(model, lambda: model(IDS).last_hidden_state)
    assert any("experts" in f.name and f.cause == "unused" for f in report.findings)
    assert_agrees_with_backward(report, model, model(IDS).last_hidden_state.sum())

    mixtral = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL))
    assert_agrees_with_backward(audit(mixtral, step(mixtral)), mixtral, step(mixtral)().loss)


def test_a_model_output_as_outputs():
    model = llama()
    assert gradwalk.reachable(model(IDS), model).all()
