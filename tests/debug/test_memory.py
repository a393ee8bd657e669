"""memory(), with saved-tensor hooks and the CPU's allocator as its oracles."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from torch.utils import checkpoint as checkpoints

import gradwalk
from benchmarks.memory import ON_AN_H200, counting_by_hooks, predicted
from gradwalk import Report, memory
from gradwalk._models import cuda_kernels
from tests.support import leaf

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
VISION = {"image_size": 64, "patch_size": 8}
MODELS = {
    "LlamaForCausalLM": TEXT | {"vocab_size": 500, "use_cache": False},
    "MixtralForCausalLM": TEXT | {"vocab_size": 500, "num_key_value_heads": 2, "use_cache": False},
    "GPT2LMHeadModel": {
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "vocab_size": 500,
        "use_cache": False,
    },
    "BertForMaskedLM": TEXT | {"vocab_size": 500},
    "T5ForConditionalGeneration": {
        "d_model": 64,
        "d_ff": 128,
        "num_layers": 2,
        "vocab_size": 500,
        "decoder_start_token_id": 0,
        "use_cache": False,
    },
    "ViTForImageClassification": TEXT | VISION,
    "ResNetForImageClassification": {"depths": [1, 1], "hidden_sizes": [32, 64]},
}


def allocated_by(function):
    """What the allocator holds afterwards, less what it held before; and the function's result."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        result = function()
    events = recorded.profiler.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]"), result


def is_near(counted, expected):
    assert counted == pytest.approx(expected, rel=0.01)
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("variant", ["plain", "autocast", "lora", "reentrant", "recomputed"])
@pytest.mark.parametrize("architecture", MODELS)
def test_real_models(architecture, variant):
    kind = getattr(pytest.importorskip("transformers"), architecture)
    model = kind(kind.config_class(**MODELS[architecture])).train()
    if variant == "lora":
        peft = pytest.importorskip("peft")
        layers = [
            n for n, m in model.named_modules() if getattr(m, "weight", torch.ones(1)).dim() > 1
        ]
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=layers[2:4]))
    has_checkpoints = variant in ("reentrant", "recomputed")
    if has_checkpoints:
        if not model.supports_gradient_checkpointing:
            pytest.skip("the model has no checkpoints")
        model.gradient_checkpointing_enable({"use_reentrant": variant == "reentrant"})

    def loss():
        torch.manual_seed(0)
        if "Image" in architecture:
            batch = {"pixel_values": torch.rand(8, 3, 64, 64), "labels": torch.zeros(8).long()}
        else:
            batch = {"input_ids": (ids := torch.randint(500, (8, 64))), "labels": ids}
        with torch.autocast("cpu", torch.bfloat16, enabled=variant == "autocast"):
            return model(**batch).loss

    allocated, result = allocated_by(loss)
    total = memory(result, model=model).total
    assert is_near(total, allocated)
    if not has_checkpoints:  # whose own hooks would hide the counting ones
        with counting_by_hooks(model) as sizes:
            kept = loss()
        assert is_near(total, sum(sizes.values())) and is_near(
            memory(kept, model=model).total, total
        )

    audited = gradwalk.audit(model, loss, memory=True).memory
    assert audited.total == total
    for part in (audited.by_module, audited.by_line, audited.by_op, audited.by_device):
        assert sum(part.values()) == total and list(part.values()) == sorted(part.values())[::-1]
    assert ("cast copies of weights" in audited.by_op) == (variant == "autocast")
    assert audited.gradients == sum(4 * p.numel() for p in model.parameters() if p.requires_grad)


def test_a_storage_counts_once_and_whole_for_its_first_saver():
    x = leaf(1000)
    with gradwalk.trace():
        h = x + 1
        first = h[:10].sin()  # <-
        kept = memory([first, h.cos(), h * h])
    [line] = kept.by_line
    assert kept.by_op == {"sin()": 4000} and kept.by_module == {"(outside modules)": 4000}
    assert line.startswith(f"{__file__}:") and "# <-" in str(kept)


def test_without_a_trace_or_a_model():
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4).requires_grad_(False), nn.Tanh())
    y = model(torch.ones(2, 8))
    kept = memory(y)
    assert kept.by_op == {"addmm()": 64, "tanh()": 32} and kept.by_line == kept.by_module == {}
    assert (kept.gradients, kept.weights) == (4 * 9 * 16, 4 * (9 * 16 + 16 * 4))
    y.sum().backward()
    assert memory(y).total == memory(torch.ones(1)).total == 0 and "0 bytes" in str(memory(y))


def test_what_a_function_keeps_on_its_context():
    class Keeps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x * 2)
            ctx.extras = {"mask": [x > 0]}
            return x.clone()

    assert memory(Keeps.apply(leaf(100))).total == 500


def test_offloaded_tensors_go_by_their_device_and_no_hook_runs():
    unpacked = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: ("away", tensor.to("meta")), lambda packed: unpacked.append(packed)
    ):
        y = leaf(100).exp()
    assert memory(y.tanh()).by_device == {"cpu": 400, "meta": 400} and not unpacked


@pytest.mark.cuda
def test_on_a_gpu_it_is_what_the_allocator_holds():
    model = nn.TransformerEncoderLayer(512, 8, batch_first=True, device="cuda").bfloat16()
    meta = nn.TransformerEncoderLayer(512, 8, batch_first=True, device="meta").bfloat16()

    def loss(layer):
        x = torch.ones(8, 512, 512, device=layer.linear1.weight.device, dtype=torch.bfloat16)
        return layer(x).sum()

    loss(model)
    before, kept = torch.cuda.memory_allocated(), loss(model)
    held = torch.cuda.memory_allocated() - before
    assert is_near(memory(kept, model=model).total, held)
    foretold = gradwalk.audit(meta, lambda: loss(meta), memory=True).memory.total
    assert foretold == pytest.approx(held, rel=0.03)
    with torch.autograd.graph.save_on_cpu():
        assert "cuda:0" not in memory(loss(model), model=model).by_device


def test_a_selective_checkpoint_counts_what_it_caches():
    weight = nn.Parameter(torch.ones(256, 256))

    def policy():
        return checkpoints.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    def loss():
        block = lambda h: (h @ weight).tanh() @ weight  # noqa: E731
        x = torch.ones(1024, 256)
        return checkpoints.checkpoint(block, x, use_reentrant=False, context_fn=policy).sum()

    allocated, result = allocated_by(loss)
    assert is_near(memory(result).total, allocated) and allocated > 3 << 20


def test_compiled_code_and_sparse_tensors():
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    compiled = torch.compile(model, backend="aot_eager")
    compiled(torch.ones(512, 256))
    allocated, result = allocated_by(lambda: compiled(torch.ones(512, 256)).sum())
    assert is_near(memory(result, model=model).total, allocated)
    sparse = torch.eye(100).to_sparse()
    assert memory(torch.sparse.mm(sparse, leaf(100, 1))).total >= 100 * (16 + 4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ON_AN_H200)
def test_the_meta_device_predicts_a_gpu(name):
    pytest.importorskip("peft")
    kept = predicted(ON_AN_H200[name])
    assert kept.total / 2**20 == pytest.approx(ON_AN_H200[name].mebibytes, rel=0.03)
    assert kept.peak / 2**20 == pytest.approx(ON_AN_H200[name].peak, rel=0.02)
    assert "attention" in kept.notes[0] and "{0.." in str(kept)


@pytest.mark.parametrize(
    "dtype, backend, kernel",
    [
        (torch.bfloat16, None, "cuDNN"),
        (torch.float16, SDPBackend.FLASH_ATTENTION, "flash"),
        (torch.float32, None, "memory-efficient"),
        (torch.float64, None, "math"),
        (torch.bfloat16, SDPBackend.MATH, "math"),
    ],
)
def test_the_kernel_that_is_assumed_is_named_and_then_gone(dtype, backend, kernel):
    norm = nn.RMSNorm(64, device="meta", dtype=dtype)

    def loss():
        q = norm(torch.empty(1, 2, 1024, 64, device="meta", dtype=dtype))
        with sdpa_kernel(backend) if backend else contextlib.nullcontext():
            return F.scaled_dot_product_attention(q, q, q).sum()

    before, report = memory(loss()), gradwalk.audit(norm, loss, memory=True)
    norms = "fused RMS norm, " * cuda_kernels.HAS_FUSED_RMS_NORM
    assert report.ok and f"{norms}{kernel} attention" in report.memory.notes[0]
    assert (report.memory.total > 2 * 1024 * 1024 * 4) == (kernel == "math")
    assert memory(loss()) == before and "memory=True" in before.notes[0]


def test_the_report_keeps_it_and_draws_it():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(50)))
    report = gradwalk.audit(model, lambda: model(torch.ones(8)), memory=True)
    assert Report.from_json(report.to_json()).memory == report.memory
    assert report.memory.by_module["49.1"] == 32 and "{0..49}.{0..1}" in str(report)
    assert 5 <= report.to_html().count('class="bar"') < 15
    assert gradwalk.audit(model, lambda: model(torch.ones(8))).memory is None


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="model is of type list"):
        memory(leaf(), model=[])
    with pytest.raises(TypeError, match=r"loss\.item"):
        memory(1.0)


def test_verify_lets_each_gradient_go():
    model, seen, most = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))), [], []

    def note(gradient):
        seen.append(weakref.ref(gradient.untyped_storage()))
        most.append(sum(ref() is not None for ref in seen))

    for parameter in model.parameters():
        parameter.register_hook(note)
    assert gradwalk.audit(model, lambda: model(torch.ones(4)).sum(), verify=True).ok
    assert len(most) == 40 and max(most) <= 4
    model(torch.ones(4)).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
