"""`gradwalk audit` checks the class that a config names, on a batch that feeds all of it."""

import json

import pytest
import torch

from gradwalk._hosts.cli import main
from gradwalk._models import forward as audit_pass
from gradwalk._models.config import audit_plan
from gradwalk._models.hf.pretrained import Plan

transformers = pytest.importorskip("transformers")

TINY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LLAMA = {"model_type": "llama", "vocab_size": 64, **TINY}
LAYERS = {"encoder_layers": 1, "decoder_layers": 1}
LLAVA = {
    "text_config": LLAMA,
    "vision_config": {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8, **TINY},
    "vision_feature_layer": -1,
    "image_token_index": 5,
}
OWN_CODE = """
from transformers import LlamaForCausalLM

class OwnModel(LlamaForCausalLM):
    pass
"""


def config_of(architecture, **settings):
    model_type = getattr(transformers, architecture).config_class.model_type
    return {**settings, "model_type": model_type, "architectures": [architecture]}


@pytest.fixture
def command(tmp_path, capsys):
    """Gives the exit code, the words printed, and the status of each parameter."""

    def run(config, *flags, model=tmp_path):
        (tmp_path / "config.json").write_text(json.dumps(config))
        report = tmp_path / "report.json"
        code = main(["audit", str(model), "--json", str(report), *map(str, flags)])
        findings = json.loads(report.read_text())["findings"] if code < 2 else []
        said = " ".join("".join(capsys.readouterr()).split())
        return code, said, {finding["name"]: finding["status"] for finding in findings}

    return run


@pytest.mark.parametrize(
    ("architecture", "settings", "parameter"),
    [
        ("BertForSequenceClassification", TINY, "classifier.weight"),
        ("BertForSequenceClassification", TINY | {"num_labels": 1}, "classifier.weight"),
        ("BertForQuestionAnswering", TINY, "qa_outputs.weight"),
        ("BertForMultipleChoice", TINY, "classifier.weight"),
        ("BertForPreTraining", TINY, "cls.seq_relationship.weight"),
        ("LlamaForSequenceClassification", TINY, "score.weight"),
        ("BartForSequenceClassification", LAYERS, "classification_head.dense.weight"),
        ("CLIPModel", {"text_config": TINY, "vision_config": TINY}, "logit_scale"),
        ("WhisperForConditionalGeneration", LAYERS, "model.encoder.conv1.weight"),
        ("Wav2Vec2ForCTC", TINY, "lm_head.weight"),
        (
            "YolosForObjectDetection",
            TINY | {"use_mid_position_embeddings": False},
            "bbox_predictor.layers.0.weight",
        ),
        ("SegformerForSemanticSegmentation", {"depths": [1] * 4}, "decode_head.classifier.weight"),
    ],
)
def test_the_named_class_is_audited_on_its_own_loss(command, architecture, settings, parameter):
    if "Detection" in architecture:
        pytest.importorskip("scipy")  # transformers matches boxes with it
    code, said, statuses = command(config_of(architecture, **settings))
    assert (code, statuses[parameter]) == (0, "reachable")
    assert f"{architecture}, on the meta device" in said and "no loss" not in said


def test_a_vision_language_model_is_given_an_image(command):
    config = config_of("LlavaForConditionalGeneration", **LLAVA)
    _, said, statuses = command(config, "--batch", 3, "--tokens", 40)
    missed = [name for name, status in statuses.items() if status != "reachable"]
    assert missed and all("post_layernorm" in name for name in missed)  # LLaVA reads before it
    assert "input_ids [3, 40]" in said and "pixel_values [3, 3, 32, 32]" in said
    code, said, _ = command(config, "--tokens", 10)
    assert code == 2 and "Pass 20 or more" in said


@pytest.mark.parametrize(
    ("architecture", "settings", "fed"),
    [
        (
            "Qwen3VLForConditionalGeneration",
            {
                "text_config": TINY | {"num_key_value_heads": 2},
                "vision_config": {
                    "depth": 1,
                    "out_hidden_size": 16,
                    "deepstack_visual_indexes": [0],
                },
            },
            ["image_grid_thw", "video_grid_thw"],
        ),
        (
            "Gemma3ForConditionalGeneration",
            {
                "text_config": TINY | {"num_key_value_heads": 2},
                "vision_config": TINY | {"vision_use_head": False},
                "mm_tokens_per_image": 4,
            },
            ["pixel_values", "token_type_ids"],
        ),
        (
            "Qwen2AudioForConditionalGeneration",
            {"text_config": LLAMA, "audio_config": {"encoder_layers": 1}},
            ["input_features"],
        ),
    ],
)
def test_every_modality_is_fed(command, architecture, settings, fed):
    code, said, _ = command(config_of(architecture, **settings))
    assert code == 0 and all(f"{name} [" in said for name in fed) and "no loss" not in said


def test_a_tower_that_cannot_be_fed_is_not_called_unused(command, monkeypatch):
    def refuse(*args, **kwargs):
        raise ValueError("no such image")

    monkeypatch.setattr(transformers.CLIPVisionModel, "forward", refuse)
    code, said, _ = command(config_of("LlavaForConditionalGeneration", **LLAVA))
    assert code == 2 and "took no made-up image" in said and "no such image" in said


def test_a_model_without_a_loss_is_audited_on_all_its_outputs(command):
    code, said, statuses = command(config_of("BertModel", **TINY))
    assert (code, statuses["pooler.dense.weight"]) == (0, "reachable") and "gave no loss" in said


@pytest.mark.parametrize(
    "setting",
    [
        {"return_dict": False},
        {"attn_implementation": "flash_attention_2"},
        {"_attn_implementation": "flash_attention_2"},
    ],
)
def test_settings_that_leave_the_answer_alone(command, setting):
    config = config_of("LlamaForCausalLM", **LLAMA)
    assert command(config | setting)[::2] == command(config)[::2]


def test_no_class_is_swapped_in_silence(command, tmp_path):
    own = LLAMA | {"architectures": ["OwnModel"]}
    code, said, _ = command(own)
    assert code == 2 and "names OwnModel" in said
    assert "LlamaForCausalLM" in command(own, "--task", "causal-lm")[1]
    assert "so LlamaForCausalLM was chosen" in command(LLAMA)[1]

    own["auto_map"] = {"AutoModelForCausalLM": "own.OwnModel"}
    (tmp_path / "own.py").write_text(OWN_CODE)
    code, said, _ = command(own)
    assert code == 2 and "--trust-remote-code" in said
    assert "not the own.OwnModel" in command(own, "--task", "causal-lm")[1]
    assert "OwnModel, on the meta device" in command(own, "--trust-remote-code")[1]


@pytest.mark.parametrize("flags", [[], ["--weights"]])
def test_a_saved_adapter(command, tmp_path, flags):
    peft = pytest.importorskip("peft")
    base = config_of("LlamaForCausalLM", **LLAMA)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).save_pretrained(tmp_path)
    model = transformers.LlamaForSequenceClassification.from_pretrained(tmp_path)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"], modules_to_save=["norm"])
    model = peft.get_peft_model(model, lora)
    model.save_pretrained(tmp_path / "adapter")
    code, said, statuses = command(base, *flags, model=tmp_path / "adapter")
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert code == 0 and "LlamaForSequenceClassification, " in said
    assert {name for name, status in statuses.items() if status == "reachable"} == trained


def test_an_adapter_without_its_base(command, tmp_path):
    (tmp_path / "adapter").mkdir()
    settings = {"peft_type": "LORA", "base_model_name_or_path": "./gone"}
    (tmp_path / "adapter" / "adapter_config.json").write_text(json.dumps(settings))
    code, said, _ = command(LLAMA, model=tmp_path / "adapter")
    assert code == 2 and "base model could not be read" in said


def test_the_batch_for_memory_is_a_plain_training_step(monkeypatch):
    pytest.importorskip("peft")
    calls, forward = [], transformers.LlamaForCausalLM.forward

    def spy(self, input_ids=None, attention_mask=None, labels=None, use_cache=None, **others):
        calls.append((input_ids.shape, attention_mask, labels.shape, use_cache, self.training))
        return forward(self, input_ids=input_ids, labels=labels, use_cache=use_cache)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", spy)
    plan = Plan(transformers.LlamaConfig(**LLAMA), lora="q_proj", dtype=torch.float16)
    audited = audit_plan(plan, audit_pass.Request(memory=True, rows=3, tokens=100))
    assert calls == [((3, 100), None, (3, 100), False, True)] and audited.outputs.shape == ()
    assert audited.report.memory.total > 0
    kinds = {(p.requires_grad, p.dtype) for p in audited.model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.float16)}
    assert {min(p.shape) for p in audited.model.parameters() if p.requires_grad} == {8}


def test_tokens_are_refused_where_there_are_none(command):
    code, said, _ = command(config_of("ViTForImageClassification", **TINY), "--tokens", 8)
    assert code == 2 and "takes no tokens" in said
