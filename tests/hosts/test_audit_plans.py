"""`gradwalk audit --memory` as the plan of a training run."""

import json

import pytest
import torch

from gradwalk import Report
from gradwalk._hosts.cli import main
from gradwalk._models.plan import largest_batch

transformers = pytest.importorskip("transformers")

WIDTH, MLP, WORDS, LAYERS = 256, 512, 1024, 4
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": WIDTH,
    "intermediate_size": MLP,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "vocab_size": WORDS,
}
MATRICES = [(WIDTH, WIDTH)] * 4 + [(MLP, WIDTH)] * 2 + [(WIDTH, MLP)]  # outputs and inputs
IN_MATRICES = LAYERS * sum(outputs * inputs for outputs, inputs in MATRICES)
VALUES = IN_MATRICES + 2 * WORDS * WIDTH + (2 * LAYERS + 1) * WIDTH
MIXTRAL = {
    "model_type": "mixtral",
    "architectures": ["MixtralForCausalLM"],
    "num_key_value_heads": 2,
}
FUNCTION = """
import torch

def job(batch=2):
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))
    x = torch.ones(batch, 64, 512)
    return model, lambda: model(x).sum()

def fixed():
    return job()
"""


@pytest.fixture
def audit(tmp_path, capsys):
    """Gives the memory, or the one line of a refusal."""

    def run(flags, model=tmp_path, **config):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | config))
        report = tmp_path / "report.json"
        try:
            code = main(["audit", str(model), "--json", str(report), *flags.split()])
        except SystemExit as stop:
            code = stop.code
        said = capsys.readouterr()
        if code == 2:
            [line] = said.err.splitlines()
            return line
        assert code == 0 and "custom Function" not in said.out, said.out
        return Report.from_json(report.read_text()).memory

    return run


@pytest.mark.parametrize(
    ("flags", "weights", "gradients", "optimizer"),
    [
        ("--dtype float32 --optimizer adamw", 4, 4, 8),
        ("--dtype float32 --optimizer sgd", 4, 4, 4),
        ("--gpus 4", 2, 2, 12),
        ("--gpus 4 --shard optimizer", 2, 2, 3),
        ("--gpus 4 --shard gradients", 2, 0.5, 3),
        ("--gpus 4 --shard full", 0.5, 0.5, 3),
    ],
)
def test_the_bytes_of_each_value(audit, flags, weights, gradients, optimizer):
    plan = audit(f"--memory {flags}").plan
    each = [size / VALUES for size in (plan.weights, plan.gradients, plan.optimizer)]
    assert each == pytest.approx([weights, gradients, optimizer], rel=0.001)
    assert plan.total >= plan.weights + plan.gradients + plan.optimizer + plan.temporaries
    assert plan.fits is None and plan.largest_batch is None


def test_the_total_is_the_peak_and_the_states_when_activations_are_the_most(audit):
    job = "--memory --tokens 1024 --batch 4"
    memory, sharded = audit(f"{job} --gpus 1"), audit(f"{job} --gpus 4 --shard full").plan
    plan, ids = memory.plan, 8 * 4 * 1024
    assert plan.total == pytest.approx(memory.weights + plan.optimizer + memory.peak + ids, abs=ids)
    assert plan.total_accumulating == pytest.approx(plan.total + plan.gradients, rel=0.001)
    gathered = 2 * (2 * WORDS * WIDTH + 2 * IN_MATRICES / LAYERS)
    states = sharded.weights + sharded.optimizer
    assert sharded.total == pytest.approx(states + gathered + memory.peak + ids, rel=0.001)
    totals = list(sharded.by_shard.values())
    assert totals == sorted(totals, reverse=True) and totals[-1] == sharded.total
    assert audit(job).plan is None


@pytest.mark.parametrize("config", [{"num_key_value_heads": 2}, MIXTRAL], ids=["llama", "mixtral"])
def test_the_largest_batch_fits_and_the_next_does_not(audit, config):
    job = "--memory --tokens 128 --checkpointing --gpus 8 --shard full --gpu-memory 0.1"
    config = config | {"num_hidden_layers": 2}
    rows = audit(job, **config).plan.largest_batch
    plans = [audit(f"{job} --batch {n}", **config).plan for n in (rows, rows + 1)]
    assert [(plan.fits, plan.largest_batch) for plan in plans] == [(True, rows), (False, rows)]
    assert plans[0].total <= 0.9 * 0.1 * 2**30 < plans[1].total


@pytest.mark.parametrize("start", [1, 37, 5000])
def test_the_search_takes_few_passes(start):
    def peaks_at(rows):
        return [900, 800 + rows, 100 + 20 * rows]

    measured = {0: [900, 0, 0], start: peaks_at(start)}
    assert largest_batch(peaks_at, measured, 1000) == 45 and len(measured) <= 5
    assert largest_batch(peaks_at, {0: peaks_at(0), start: peaks_at(start)}, 800) == 0
    assert largest_batch(lambda rows: [1], {0: [1], start: [1]}, 2) is None


def test_what_would_help_is_what_those_options_give(audit, tmp_path):
    pytest.importorskip("peft")
    job = "--memory --tokens 2048 --gpu-memory 0.1"
    plan = audit(f"{job} --html {tmp_path}/page.html").plan
    assert not plan.fits and len(plan.alternatives) == 3
    for flags, total in plan.alternatives.items():
        assert audit(f"--memory --tokens 2048 --gpus 1 {flags}").plan.total == total < plan.total
    page = (tmp_path / "page.html").read_text()
    assert "does not fit" in page and "<circle" in page and "--checkpointing" in page


def test_a_function_is_planned_too(audit, script):
    file = script(FUNCTION, "planned.py")
    job = "--memory --gpu-memory 0.05"
    rows = audit(job, f"{file}:job").plan.largest_batch
    fits = [audit(f"{job} --batch {n}", f"{file}:job").plan.fits for n in (rows, rows + 1)]
    assert fits == [True, False]
    plan = audit(job, f"{file}:fixed").plan
    assert plan.fits and plan.largest_batch is None and "`batch`" in plan.notes[-1]


def test_autocast_keeps_a_copy_of_each_linear_weight(audit):
    copies = 2 * (IN_MATRICES + WORDS * WIDTH)
    memory = audit("--memory --tokens 2 --dtype float32 --autocast bfloat16")
    assert memory.by_op["cast copies of weights"] == copies < memory.total < 1.05 * copies


def test_autocast_also_holds_without_memory_and_with_real_weights(audit, script):
    checked = FUNCTION.replace("model(x).sum()", "{torch.bfloat16: model(x)}[model(x).dtype].sum()")
    target = f"{script(checked, 'cast.py')}:job"
    assert "KeyError" in audit("", target)
    assert audit("--autocast bfloat16", target) is None
    assert audit("--autocast bfloat16 --weights --memory", target).peak is None


def packed(outputs, inputs, bits, group):
    """The tensors of a GPTQ or an AWQ layer: qweight, qzeros and scales."""
    groups = inputs // group
    return (
        4 * (inputs * bits // 32 * outputs + groups * outputs * bits // 32) + 2 * groups * outputs
    )


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, lambda o, i: o * i * 4.5 / 8),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, lambda o, i: o * i * 4.127 / 8),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, lambda o, i: o * i + 4 * o),
        (
            {"quant_method": "gptq", "bits": 8, "group_size": 32},
            lambda o, i: packed(o, i, 8, 32) + 4 * i,
        ),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, lambda o, i: packed(o, i, 4, 64)),
        (
            {"quant_method": "fp8", "weight_block_size": [16, 16]},
            lambda o, i: o * i * (1 + 4 / 256),
        ),
        (
            {"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["mlp", "self_attn"]},
            lambda o, i: 2 * o * i,
        ),
    ],
)
def test_a_quantized_model_is_counted_as_it_is_stored(audit, settings, size):
    memory = audit("--memory --gpus 1", quantization_config=settings)
    expected = LAYERS * sum(size(*shape) for shape in MATRICES) + 2 * (VALUES - IN_MATRICES)
    assert memory.weights == memory.plan.weights == pytest.approx(expected, rel=0.0005)


def test_a_quantized_layer_keeps_no_copy_of_its_weight(audit):
    pytest.importorskip("peft")
    job = "--memory --tokens 2 --lora q_proj --dtype float32 --autocast bfloat16"
    plain, quantized = audit(job), audit(job, quantization_config={"load_in_4bit": True})
    assert quantized.total < 2 * WORDS * WIDTH * 1.2 < plain.total / 5
    assert quantized.gradients == plain.gradients


def test_experts_are_counted_in_float32_too(audit):
    half, full = (
        audit(f"--memory --dtype {dtype}", **MIXTRAL) for dtype in ("bfloat16", "float32")
    )
    assert full.peak == pytest.approx(2 * half.peak, rel=0.02)


def test_stacked_experts_are_quantized(audit):
    plain = audit("--memory", **MIXTRAL).weights
    fp8 = audit("--memory", **MIXTRAL, quantization_config={"quant_method": "fp8"}).weights
    assert fp8 == pytest.approx((plain + 2 * 2 * WORDS * WIDTH) / 2, rel=0.002)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "aqlm"},
        {"quant_method": "gptq"},
        {"quant_method": "fp8", "modules_to_not_convert": ["*gate"]},
        {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*mlp.*": {}}},
        {"quant_method": "fp8", "expert_dtype": "fp4"},
    ],
)
def test_what_cannot_be_counted_is_refused_only_for_memory(audit, settings):
    assert "cannot count this quantization_config" in audit(
        "--memory", quantization_config=settings
    )
    assert audit("", quantization_config=settings) is None


def test_an_adapter_whose_base_has_moved(audit, tmp_path):
    peft = pytest.importorskip("peft")
    adapter = tmp_path / "adapter"
    peft.LoraConfig(target_modules=["q_proj"], base_model_name_or_path="/moved").save_pretrained(
        adapter
    )
    assert "--base" in audit("--memory", adapter)
    memory = audit(f"--memory --base {tmp_path}", adapter)
    assert memory.gradients == LAYERS * 2 * 8 * WIDTH * torch.float32.itemsize


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpus 8", ["--gpus", "Add --memory"]),
        ("--gpu-memory 80", ["--gpu-memory", "Add --memory"]),
        ("--memory --shard full", ["--shard", "Add --gpus"]),
        ("--memory --weights --optimizer sgd", ["--optimizer", "Leave --weights out"]),
        ("--memory --gpus 0", ["--gpus", "at least 1"]),
        ("--memory --gpu-memory 80GB", ["--gpu-memory", "such as 80"]),
        ("--memory --gpu-memory nan", ["--gpu-memory", "such as 80"]),
        ("--memory --shard 3", ["--shard", "full"]),
        ("--memory --autocast float32", ["--autocast", "bfloat16"]),
        ("--base other", ["--base", "Leave it out"]),
    ],
)
def test_a_bad_option_gets_one_line(audit, flags, words):
    line = audit(flags)
    assert all(each in line for each in words), line


def test_lora_on_all_linear_layers_of_a_model_with_stacked_experts(audit):
    pytest.importorskip("peft")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    qwen = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], **experts}
    memory = audit("--memory --lora all-linear", num_key_value_heads=2, **qwen)
    assert 0 < memory.gradients < memory.weights / 4
