"""The peak from the meta device, with the CPU's allocator and CUDA's autocast as its oracles."""

import contextlib
import functools
import itertools
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import gradwalk
from gradwalk import Report
from gradwalk._models import cuda_kernels
from gradwalk._models.cuda_kernels import Autocast
from gradwalk._models.peak import Passes


def peak_of_the_allocator(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        function()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def job(device, rows, reentrant=None):
    with torch.device(device):
        blocks = (
            nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)) for _ in range(4)
        )
        model = nn.Sequential(nn.Linear(8, 64), *blocks)

    def loss():
        h = model[0](torch.ones(rows, 8, device=device))
        for block in model[1:]:
            h = block(h) if reentrant is None else checkpoint(block, h, use_reentrant=reentrant)
        return h.sum()

    return model, loss


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("rows", [4, 256])
def test_it_is_what_the_allocator_reaches(rows, reentrant):
    model, loss = job("cpu", rows, reentrant)
    predicted = gradwalk.audit(*job("meta", rows, reentrant), memory=True).memory
    assert predicted.peak == pytest.approx(peak_of_the_allocator(lambda: loss().backward()), 0.02)
    assert gradwalk.audit(model, loss, memory=True).memory.peak is None


@pytest.mark.parametrize("reentrant", [None, False])
def test_autocast_is_the_cpus_where_their_rules_agree(reentrant, request):
    request.addfinalizer(
        functools.partial(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
    )
    torch._C._set_mkldnn_enabled(False)  # it allocates workspaces
    _, loss = job("cpu", 64, reentrant)
    real = peak_of_the_allocator(lambda: torch.autocast("cpu", torch.bfloat16)(loss)().backward())
    model, loss = job("meta", 64, reentrant)
    passes = Passes(model, loss, autocast=torch.bfloat16)
    predicted = gradwalk.audit(model, passes, memory=True).memory
    assert predicted.peak == pytest.approx(real, rel=0.05)
    assert predicted.peak != gradwalk.audit(model, loss, memory=True).memory.peak
    assert "autocast" not in " ".join(predicted.notes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast_gives_the_dtypes_that_cudas_does(dtype):
    def dtypes(device):
        x = torch.empty(4, 4, device=device, dtype=dtype)
        wide, rows, labels = x.float(), x.unsqueeze(0), x.new_empty(4, dtype=torch.long)
        results = [
            *(F.linear(x, wide), x @ x, torch.einsum("ij,jk", x, wide), x.double() @ x.double()),
            *(x.softmax(0), x.softmax(0, dtype=dtype), x.sum(), x.pow(2), x.exp(), x.mean()),
            *(F.layer_norm(x, [4]), F.rms_norm(x, [4]), F.gelu(x), F.mse_loss(x, x)),
            *(F.cross_entropy(x, labels), torch.addcmul(x, x, wide), torch.addcmul(x, x, x)),
            *(x.norm(), x.cumsum(0), x.prod(), F.interpolate(rows, scale_factor=2)),
            F.conv1d(rows, wide.view(4, 4, 1), padding="same"),
        ]
        return [result.dtype for result in results]

    with contextlib.ExitStack() as stack:  # torch.autocast would want a GPU
        stack.callback(torch.set_autocast_enabled, "cuda", False)
        torch.set_autocast_enabled("cuda", True)
        stack.enter_context(FakeTensorMode())
        expected = dtypes("cuda")
    with Autocast(torch.float16).forward():
        assert dtypes("meta") == expected
    x = torch.empty(4, 4, device="meta")
    assert (x @ x).dtype == torch.float32


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_function_that_enters_autocast_gets_a_note(device):
    model, loss = job("meta", 4)
    memory = gradwalk.audit(model, torch.autocast(device)(loss), memory=True).memory
    assert any("test_peak.py" in note and "--autocast" in note for note in memory.notes)


def test_the_line_is_that_of_the_op_whose_backward_peaks():
    model = nn.Linear(8, 8, device="meta")

    def loss():
        h = model(torch.ones(8, device="meta"))
        wide = h.expand(1000, 8).sin()  # <-
        return wide.sum()

    report = gradwalk.audit(model, loss, memory=True)
    assert report.memory.peak_line.startswith(f"{__file__}:")
    assert "in the backward pass of test_peak.py" in " ".join(str(report).split())
    assert "# <-" in str(report).partition("by module")[0]
    assert "<circle" in report.to_html() and "fragmentation" in str(report)
    assert Report.from_json(report.to_json()).memory == report.memory


def test_the_model_is_left_as_it_was():
    model, loss = job("meta", 4)
    model[0].bias.grad = earlier = torch.zeros_like(model[0].bias)
    first, second = (gradwalk.audit(model, loss, memory=True).memory for _ in range(2))
    assert first == second and model[0].bias.grad is earlier and model[0].weight.grad is None


def test_it_is_unknown_where_backward_cannot_be_measured():
    model = nn.Linear(8, 8, device="meta")
    x = torch.ones(8, device="meta")
    outside = model(x).tanh()
    for loss, reason in [
        (lambda: model(x).sigmoid().add_(1).sum(), "modified"),
        (lambda: model(x).detach(), "no output requires grad"),
        (lambda: model(outside).sum(), "built outside"),
    ]:
        memory = gradwalk.audit(model, loss, memory=True).memory
        assert memory.peak is None and reason in memory.notes[-1]
    outside.sum().backward()


@pytest.mark.parametrize(("length", "copies"), [(256, 0), (255, 3)])
def test_a_mask_is_copied_in_each_layer_unless_it_is_aligned(length, copies):
    model = nn.Linear(8, 8, device="meta")

    def kept(mask):
        def loss():
            h = model(torch.ones(1, 1, length, 8, device="meta"))
            for _ in range(3):
                h = F.scaled_dot_product_attention(h, h, h, mask)
            return h.sum()

        return gradwalk.audit(model, loss, memory=True).memory.total

    added = kept(torch.zeros(length, length, device="meta")) - kept(None)
    assert added == 4 * length * 256 * (copies or 1)


def test_rms_norm_is_fused_only_where_torch_has_the_kernel(monkeypatch):
    monkeypatch.setattr(cuda_kernels, "HAS_FUSED_RMS_NORM", False)
    norm = nn.RMSNorm(8, device="meta")
    memory = gradwalk.audit(norm, lambda: norm(torch.ones(8, device="meta")), memory=True).memory
    assert "RMS" not in memory.notes[0] and "H100" in memory.notes[0]


def test_memory_that_version_2_stored_has_no_peak():
    report = gradwalk.audit(*job("meta", 4), memory=True)
    document = json.loads(report.to_json()) | {"schema_version": 2}
    for key in ("peak", "peak_line", "plan", "curve"):
        del document["memory"][key]
    stored = Report.from_json(json.dumps(document))
    assert (stored.memory.total, stored.memory.peak) == (report.memory.total, None)
    assert stored.memory.plan is None and "kept for backward" in stored.to_html()
