"""What only a real GPU has: CUDA graph trees, side streams, and an allocator with old data."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint as checkpointing

import gradwalk
from tests.debug.checks.helpers import is_clean, mlp, sgd, the_group, train, watched

pytestmark = pytest.mark.cuda


def test_graphs_that_were_recorded_unwatched_replay_under_a_watch():
    model = mlp(device="cuda")
    body = torch.compile(model[:2], mode="reduce-overhead")
    head = torch.compile(lambda h: model[2](h).square().mean(), mode="reduce-overhead")

    def loss(x):
        torch.compiler.cudagraph_mark_step_begin()
        return head(body(x))

    train(model, loss)
    assert is_clean(watched(lambda: train(model, loss)))


def test_a_warm_ups_stream_does_not_come_into_a_later_capture():
    model, x = mlp(device="cuda"), torch.ones(5, 3, device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with gradwalk.watch(model):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                expected = torch.autograd.grad(model(x).sum(), model[0].weight)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            replayed = torch.autograd.grad(model(x).sum(), model[0].weight)
        graph.replay()
    torch.testing.assert_close(replayed, expected)


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_a_batch_that_is_prepared_on_a_side_stream(is_spoilt):
    model, side = mlp(device="cuda"), torch.cuda.Stream()

    def prefetched():
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            return (
                torch.rand(5, 3, device="cuda") + (-2 if is_spoilt else 1)
            ).log() * 2  # <- cause

    def program():
        optimizer, following = sgd(model), prefetched()
        for _ in range(4):
            torch.cuda.current_stream().wait_stream(side)
            batch, following = following, prefetched()
            batch.record_stream(torch.cuda.current_stream())
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()

    report = watched(program)
    assert the_group(report, "non-finite").line if is_spoilt else is_clean(report)


def test_old_nans_in_memory_that_no_op_reads():
    model = nn.Linear(3, 4, device="cuda")

    def loss(x):
        torch.full((1, 5, 5), torch.nan, device="cuda")  # its block is handed out next
        q = model(x)[None]
        return torch.baddbmm(torch.empty(1, 5, 5, device="cuda"), q, q.mT, beta=0).sum()

    assert is_clean(watched(lambda: train(model, loss)))


@pytest.mark.parametrize("steps", [3, None])
def test_a_weight_gradient_that_is_left_unfilled(steps):
    """As Transformer Engine's is, when it accumulates into `main_grad`."""

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x = x
            return x @ weight.T

        @staticmethod
        def backward(ctx, gradient):
            model.weight.main_grad = gradient.T @ ctx.x
            torch.full_like(model.weight, torch.nan)  # its block is handed out next
            return None, torch.empty_like(model.weight)

    model = nn.Linear(3, 4, bias=False, device="cuda")
    model.weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.main_grad))
    assert is_clean(
        watched(lambda: train(model, lambda x: Linear.apply(x, model.weight).sum(), 12), steps)
    )
    assert model.weight.isfinite().all()


def test_the_result_of_a_collective_is_not_read_before_it_is_written():
    from torch.distributed import _functional_collectives as collectives

    model = mlp(device="cuda")

    def loss(x):
        torch.full_like(x, torch.nan)
        torch.cuda._sleep(50_000_000)
        gathered = collectives.all_gather_tensor(x, 0, dist.group.WORLD)
        return model(collectives.wait_tensor(gathered)).sum()

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert is_clean(watched(lambda: train(model, loss)))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("length", [512, 509])
def test_the_stand_ins_keep_what_the_kernels_keep(length):
    """With a mask, which is padded unless its length is a multiple of 8, and an RMS norm."""
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the stand-ins follow the kernels of newer cards")

    def job(device):
        norm = nn.RMSNorm(64, device=device, dtype=torch.bfloat16)
        x = torch.ones(4, 8, length, 64, device=device, dtype=torch.bfloat16)

        def loss():
            h, mask = norm(x * 2), x.new_zeros(4, 1, length, length)
            return F.scaled_dot_product_attention(h, h, h, mask).sum()

        return norm, loss

    norm, loss = job("cuda")
    foretold = gradwalk.audit(*job("meta"), memory=True).memory.total
    assert foretold == pytest.approx(gradwalk.memory(loss(), model=norm).total, rel=0.03)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checksums_tell_which_weights_move(dtype):
    model = nn.Sequential(nn.Linear(3, 8192), nn.LayerNorm(8192)).to("cuda", dtype)
    first = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    report = watched(lambda: train(model, lambda x: model(x.to(dtype)).sin().sum(), 8, optimizer))
    still = {name for name, p in model.named_parameters() if torch.equal(p, first[name])}
    assert {finding.name for finding in report.findings if not finding.ok} == still


def test_a_watch_adds_nothing_to_a_capture_late_in_a_run():
    model, x = mlp(device="cuda"), torch.ones(5, 3, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), 0.01, capturable=True)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    with gradwalk.watch(model, optimizer):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(20):
                step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events()]
    assert kernels and not [name for name in kernels if "LpNorm" in name or "lpnorm" in name]


def test_a_nan_inside_a_selective_checkpoint():
    model = mlp(device="cuda")

    def block(x):
        return model[2](model[0](x).log())  # <- cause

    def contexts():
        return checkpointing.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    def loss(x):
        return checkpointing.checkpoint(block, x, use_reentrant=False, context_fn=contexts).sum()

    assert the_group(watched(lambda: train(model, loss)), "non-finite").line


def test_an_offloaded_tensor_is_not_read_while_it_is_copied():
    class Offloaded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.copy = torch.full(h.shape, torch.nan, pin_memory=True)
            torch.cuda._sleep(50_000_000)
            ctx.copy.copy_(h, non_blocking=True)
            return h.square()

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient * ctx.copy.to("cuda", non_blocking=True)

    model = mlp(device="cuda")
    assert is_clean(watched(lambda: train(model, lambda x: Offloaded.apply(model(x)).sum())))


def test_a_rate_on_the_device_that_is_zero():
    model = mlp(device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.0).cuda(), capturable=True)
    [group] = watched(lambda: train(model, lambda x: model(x).sum(), 20, optimizer)).groups
    assert group.cause == "no-update" and "learning rate" in group.message
