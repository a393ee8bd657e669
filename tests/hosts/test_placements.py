"""Shards, replicas and devices as other libraries use them. Each program asserts what is true."""

import concurrent.futures
import textwrap

import pytest
import torch

import gradwalk
from tests.hosts import support
from tests.hosts.test_pytest import PLUGIN
from tests.support import LOOPBACK, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        torch.__version__ < (2, 10), reason="needs FSDP2 on the CPU, and a simulated device"
    ),
]

HEAD = """
import os, sys, torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, parallel
from torch.utils._pytree import tree_map_only

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
SPLIT_VOCABULARY = {
    "0": parallel.RowwiseParallel(input_layouts=Replicate()),
    "2": parallel.ColwiseParallel(output_layouts=Replicate()),
}

def train(model, loss=None, steps=6, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss() if loss else model(torch.randn(4, 8)).square().mean()).backward()
        optimizer.step()

def is_equal_on_all_ranks(tensor):
    first = tensor.detach().clone()
    dist.broadcast(first, 0)
    verdict = torch.tensor(int(torch.equal(first, tensor)))
    dist.all_reduce(verdict, dist.ReduceOp.MIN)
    return bool(verdict)
"""

RANKS = """
def start(rank):
    dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size={size})
    torch.manual_seed(1 + rank)
    main(rank)
    dist.destroy_process_group()

torch.multiprocessing.start_processes(start, nprocs={size}, start_method="fork")
"""

#: It computes on the CPU, but neither torch nor gradwalk knows that.
DEVICE = """
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        shown = cls._make_wrapper_subclass(
            cls, real.shape, real.stride(), real.storage_offset(), dtype=real.dtype, device="card:0"
        )
        shown.real_values = real
        return shown

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        return compute(op, *args, **kwargs or {})

def compute(op, *args, **kwargs):
    goes_home = kwargs.get("device") == torch.device("cpu")
    real_args, options = tree_map_only(OnCard, lambda shown: shown.real_values, (args, kwargs))
    result = op(*real_args, **options | ({"device": "cpu"} if "device" in options else {}))
    if op._schema.is_mutable:
        return None if result is None else kwargs.get("out", args[0])
    return result if goes_home else tree_map_only(torch.Tensor, OnCard, result)

_setup_privateuseone_for_python_backend("card")
torch.card.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
library = torch.library.Library("_", "IMPL")
library.fallback(compute, "PrivateUse1")
"""


def run(folder, body, *flags, ranks=2, on_device=False, dies=False):
    """The program asserts what is true of it, so it must exit with 0 unless it `dies`."""
    head, tail = (DEVICE, "") if on_device else ("", RANKS.format(size=ranks))
    (folder / "train.py").write_text(HEAD + head + textwrap.dedent(body) + tail)
    done, report = support.reported(folder, *flags, "train.py")
    assert bool(done.returncode) == dies, done.stderr
    return report


def blamed(folder, report):
    lines = (folder / "train.py").read_text().splitlines()
    return "\n".join(
        lines[group.line - 1] for group in report.groups + report.warnings if group.line
    )


# Healthy programs.


@pytest.mark.parametrize("options", [[], ["--steps=all", "--verify", "--all-cuts"]])
def test_gradwalk_starts_no_collective(tmp_path, options):
    """The process groups count their collectives, whoever starts them and however."""
    body = """
    def tensor_parallel(mesh):
        model = nn.Sequential(nn.Embedding(16, 8), nn.LayerNorm(8), nn.Linear(8, 8))
        model.spare = nn.Linear(8, 8)
        plan = SPLIT_VOCABULARY | {"spare": parallel.ColwiseParallel()}
        parallel.parallelize_module(model, mesh, plan)
        return model, lambda: model[:3](torch.arange(4)).square().mean()

    def partial_sums(mesh):
        norm = parallel.parallelize_module(nn.LayerNorm(8), mesh, parallel.SequenceParallel())
        return norm, lambda: norm(torch.randn(2, 4, 8)).square().mean()

    def fsdp2(mesh):
        sharded = fully_shard(nn.Linear(8, 8), mesh=mesh)
        return sharded, lambda: sharded(torch.randn(4, 8)).log().mean()

    def ddp(mesh):
        return nn.parallel.DistributedDataParallel(model), None

    def main(rank):
        mesh = init_device_mesh("cpu", (2,))
        for stack in (tensor_parallel, partial_sums, fsdp2, ddp):
            for rate in (0.01, 0.0):
                trained, loss = stack(mesh)
                train(trained, loss, 14, torch.optim.Adam(trained.parameters(), rate, foreach=False))
        dist.destroy_process_group = lambda end=dist.destroy_process_group: (end(), report())
        groups = list(dist.distributed_c10d._world.pg_map)
        def report():
            with open(f"{rank}.count", "w") as file:
                print(sum(group._get_sequence_number_for_group() for group in groups), file=file)
    """

    def counts():
        return [int((tmp_path / f"{rank}.count").read_text()) for rank in (0, 1)]

    report = run(tmp_path, body, *options)
    watched = counts()
    (tmp_path / "store").unlink(missing_ok=True)
    python("train.py", cwd=tmp_path, env=LOOPBACK)
    assert watched == counts() and min(watched) > 100
    assert "fault of its own" not in str(report) and "non-finite" in str(report)


def test_fsdp2_that_reshards_to_fewer_ranks(tmp_path):
    """Between the passes, such a layer holds a third parameter: neither the share nor the whole."""
    body = """
    def main(rank):
        for layer in (model[0], model[2]):
            fully_shard(layer, reshard_after_forward=2)
        fully_shard(model)
        before = model[0].weight.to_local().clone()
        train(model)
        assert not torch.equal(before, model[0].weight.to_local())
    """
    report = run(tmp_path, body, ranks=4)
    assert report.ok, report


def test_ddp_with_uneven_inputs(tmp_path):
    """From the second epoch on, the nth step of one rank is not the nth step of the other."""
    body = """
    from torch.distributed.algorithms.join import Join

    def main(rank):
        wrapped = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for epoch in range(3):
            with Join([wrapped]):
                train(wrapped, steps=5 + rank, optimizer=optimizer)
        assert all(map(is_equal_on_all_ranks, model.parameters()))
    """
    report = run(tmp_path, body)
    assert report.ok, report


@pytest.mark.parametrize(
    ("is_fused", "rate"), [(True, 1e-2), (False, 1e-6)], ids=["fused", "warm-up"]
)
def test_main_grad_with_sharded_masters(tmp_path, is_fused, rate):
    """As Megatron's distributed optimizer: a rank holds float32 masters of one stretch of a flat
    buffer.

    Its fused linear layers add to `main_grad` themselves, and return a placeholder that may be all
    zeros.
    Early in a warm-up, the masters move too little for the bfloat16 weights to show it.
    """
    body = f"""
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x, ctx.weight = x, weight
            return x @ weight.T

        @staticmethod
        def backward(ctx, grad):
            ctx.weight.main_grad += grad.T @ ctx.x
            return grad @ ctx.weight, torch.zeros_like(ctx.weight)

    def take_grad(weight):
        weight.main_grad += weight.grad
        weight.grad = None

    def main(rank):
        layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(3)).bfloat16()
        values, grads = torch.cat([w.detach().flatten() for w in layers.parameters()]), torch.zeros(192)
        for weight, own, grad in zip(layers.parameters(), values.view(3, 8, 8), grads.view(3, 8, 8)):
            weight.data, weight.main_grad = own, grad
            weight.register_post_accumulate_grad_hook(take_grad)
        stretches = [(slice(0, 64), slice(64, 96)), (slice(96, 128), slice(128, 192))][rank]
        masters = [values[stretch].float() for stretch in stretches]
        optimizer, before = torch.optim.AdamW(masters, lr={rate}), torch.cat(masters)
        for step in range(6):
            grads.zero_()
            h = torch.randn(4, 8).bfloat16()
            for layer in layers:
                h = Fused.apply(h, layer.weight) if {is_fused} else layer(h)
            h.float().square().mean().backward()
            dist.all_reduce(grads)
            for master, stretch in zip(masters, stretches):
                master.grad = grads[stretch]
            optimizer.step()
            dist.all_gather(list(values.chunk(2)), torch.cat(masters).bfloat16())
        assert (torch.cat(masters) != before).all()
    """
    report = run(tmp_path, body)
    assert report.ok, report


def test_float8_all_gather_under_fsdp2(tmp_path):
    """As in torchao: inside its DTensor, a share is a subclass that wraps `_tensor`, and is
    gathered in 8 bits.
    """
    body = """
    class Float8Weight(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls, inner):
            outer = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), inner.storage_offset())
            outer._tensor = inner
            return outer

        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs=None):
            args, kwargs = tree_map_only(cls, lambda outer: outer._tensor, (args, kwargs or {}))
            result = op(*args, **kwargs)
            stays = op.is_view or op.__name__.startswith(("new_zeros", "copy_", "clone"))
            return tree_map_only(torch.Tensor, cls, result) if stays else result

        def fsdp_pre_all_gather(self, mesh):
            return (self._tensor.to(torch.float8_e4m3fn).view(torch.uint8),), None

        def fsdp_post_all_gather(self, gathered, metadata, dtype, *, out=None):
            whole = gathered[0].view(torch.float8_e4m3fn).to(dtype)
            if out is None:
                return whole, (whole,)
            out.data.copy_(whole)

    def main(rank):
        model[0].weight = nn.Parameter(Float8Weight(model[0].weight.detach()))
        fully_shard(model)
        before = model[0].weight._local_tensor._tensor.clone()
        train(model)
        assert not torch.equal(before, model[0].weight._local_tensor._tensor)
    """
    report = run(tmp_path, body)
    assert report.ok, report


def test_shards_of_an_embedding_that_start_equal_are_no_replicas(tmp_path):
    """torchtitan splits the vocabulary like this. On the CPU, one seed gives all shards the same
    values.
    """
    body = """
    def main(rank):
        model[0] = nn.Embedding(16, 8)
        parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), SPLIT_VOCABULARY)
        torch.manual_seed(0)
        nn.init.normal_(model[0].weight)
        assert model[0].weight.placements[0].is_shard(0) and is_equal_on_all_ranks(model[0].weight.to_local())
        train(model, lambda: model(torch.randint(16, (4,))).square().mean())
    """
    report = run(tmp_path, body)
    assert report.ok, report


def test_a_shard_that_stands_still_on_one_rank_starts_no_collective(tmp_path):
    """No token is from rank 1's half of the vocabulary. A collective on that rank alone aborts or
    hangs the job.
    """
    body = """
    def main(rank):
        model[0] = nn.Embedding(16, 8)
        parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), SPLIT_VOCABULARY)
        train(model, lambda: model(torch.arange(4)).square().mean())
    """
    report = run(tmp_path, body)
    assert report.ok, report


# Faults on several ranks.


@pytest.mark.parametrize("is_fixed", [False, True])
def test_fsdp1_clipped_by_the_norm_of_a_shard(tmp_path, is_fixed):
    body = f"""
    def main(rank):
        wrapped = dist.fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.01)
        for _ in range(4):
            optimizer.zero_grad()
            wrapped(torch.randn(4, 8)).square().mean().backward()
            if {is_fixed}:
                norm = wrapped.clip_grad_norm_(0.01)
            else:
                norm = nn.utils.clip_grad_norm_(wrapped.parameters(), 0.01)
            assert is_equal_on_all_ranks(norm) == {is_fixed}
            optimizer.step()
    """
    report = run(tmp_path, body)
    assert [each.cause for each in report.warnings] == ["wrong-clipping"] * (not is_fixed), report
    assert report.ok and ("clip_grad_norm_" in blamed(tmp_path, report)) != is_fixed


@pytest.mark.parametrize("is_fixed", [False, True])
def test_pipeline_stages_clipped_by_their_own_norms(tmp_path, is_fixed):
    body = f"""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def main(rank):
        part = model[2 * rank]
        schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), 2, F.mse_loss)
        optimizer = torch.optim.SGD(part.parameters(), lr=0.01)
        for _ in range(4):
            optimizer.zero_grad()
            schedule.step(target=torch.ones(4, 8)) if rank else schedule.step(torch.randn(4, 8))
            if {is_fixed}:
                square = nn.utils.get_total_norm([p.grad for p in part.parameters()]).square()
                dist.all_reduce(square)
                nn.utils.clip_grads_with_norm_(part.parameters(), 0.01, square.sqrt())
            else:
                nn.utils.clip_grad_norm_(part.parameters(), 0.01)
            optimizer.step()
    """
    report = run(tmp_path, body)
    assert [each.cause for each in report.warnings] == ["wrong-clipping"] * (not is_fixed), report


@pytest.mark.parametrize("placement", ["Replicate()", "Shard(0)"])
def test_copies_of_a_replicated_dtensor_that_drift_apart(tmp_path, placement):
    """Each rank declares its own batch to be a replica, so no gradient is averaged."""
    body = f"""
    def main(rank):
        mesh = init_device_mesh("cpu", (2,))
        distribute_module(model, mesh)
        train(model, lambda: model(DTensor.from_local(torch.randn(4, 8), mesh, [{placement}])).to_local().square().mean())
        assert is_equal_on_all_ranks(model[0].weight.to_local()) == {placement}.is_shard()
    """
    report = run(tmp_path, body)
    assert report.ok if "Shard" in placement else report["0.weight"].cause == "ranks-diverged", (
        report
    )


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_partial_gradient_of_a_norm_that_is_never_reduced(tmp_path, is_fixed):
    """torch's own optimizers reduce it as they apply it. One that works on the local tensors does
    not.
    """
    body = f"""
    class OnLocalTensors(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                grad = weight.grad.redistribute(placements=weight.placements) if {is_fixed} else weight.grad
                weight.to_local().sub_(0.1 * grad.to_local())

    def main(rank):
        norm = nn.LayerNorm(8)
        parallel.parallelize_module(norm, init_device_mesh("cpu", (2,)), parallel.SequenceParallel())
        optimizer = OnLocalTensors(norm.parameters(), dict(lr=0.1))
        train(norm, lambda: (norm(torch.randn(2, 4, 8)).to_local() - 1).square().mean(), optimizer=optimizer)
        assert norm.weight.grad.placements[0].is_partial()
        assert is_equal_on_all_ranks(norm.weight.to_local()) == {is_fixed}
    """
    report = run(tmp_path, body)
    assert report.ok if is_fixed else report["weight"].cause == "ranks-diverged", report


def test_a_rank_that_leaves_is_no_fault_of_the_forward_pass(tmp_path):
    """The other rank's all-gather then raises, in a hook that FSDP runs in backward."""
    body = """
    def main(rank):
        for module in (model[0], model[2], model):
            fully_shard(module)
        train(model, steps=1)
        loss = model(torch.randn(4, 8)).square().mean()  # innocent
        if rank == 1:
            os._exit(0)
        loss.backward()
    """
    report = run(tmp_path, body, dies=True)
    assert not report.ok and "innocent" not in blamed(tmp_path, report), report


def test_the_plugin_does_not_pass_a_test_whose_forked_rank_has_a_cut(tmp_path):
    """It may fail the test for the cut, or for what it could not see."""
    body = """
    def main(rank):
        def loss():
            h = model[0](torch.randn(4, 8))
            return model[2](h.detach() if rank else h).square().mean()

        train(model, loss)

    def test_training():
    """
    launch = textwrap.indent(RANKS.format(size=2), "    ")
    (tmp_path / "test_ranks.py").write_text(HEAD + textwrap.dedent(body) + launch)
    command = ["-m", "pytest", *PLUGIN, "--gradwalk", "--gradwalk-strict", "test_ranks.py"]
    done = python(*command, cwd=tmp_path, env=LOOPBACK, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stdout, done.stdout


def test_agents_that_count_restarts_differently(tmp_path):
    """A torchrun agent counts only the failures of its own workers, and one on a new machine starts
    from 0.
    """
    body = """
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(sys.argv[1]), world_size=2)
    train(nn.parallel.DistributedDataParallel(model))
    dist.destroy_process_group()
    """
    (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(body))

    def start(rank):
        restarts = {"TORCHELASTIC_RESTART_COUNT": rank}
        return support.run("--json", f"{rank}.json", "train.py", rank, cwd=tmp_path, env=restarts)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert [done.returncode for done in pool.map(start, "01")] == [0, 0]
    report = gradwalk.Report.from_json((tmp_path / "0.json").read_text())
    assert report.ok, report


# A device.


def test_a_move_to_the_cpu_is_no_update(tmp_path):
    body = """
    model.to("card")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    train(model, lambda: model(torch.randn(4, 8).to("card")).square().mean(), optimizer=optimizer)
    model.cpu()
    """
    report = run(tmp_path, body, on_device=True)
    assert report["0.weight"].cause == "no-update", report


def test_a_nan_that_a_norm_makes_in_a_steady_loop_is_no_overflow(tmp_path):
    """A row of padding makes 0 / 0. The next layer is frozen, as under LoRA, and so does not save
    that.
    """
    body = """
    model[0] = nn.Linear(8, 8, bias=False)
    model.to("card")[2].requires_grad_(False)
    batches = [torch.randn(4, 8) for _ in range(12)]
    batches[10][0] = 0

    def loss():
        h = model[0](batches.pop(0).to("card"))
        h = F.layer_norm(h, (8,), eps=0.0)
        return model[2](h).square().mean()

    train(model, loss, steps=12)
    """
    report = run(tmp_path, body, "--steps=all", on_device=True)
    assert "layer_norm" in blamed(tmp_path, report), report


def test_a_nan_inside_a_selective_checkpoint_on_a_device(tmp_path):
    """The checkpoint's dispatch mode is on while its ops run. On the CPU, the line is found."""
    body = """
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    def block(x):
        h = model[0](x).log()
        return model[2](h)

    def loss():
        contexts = lambda: create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])
        return checkpoint(block, torch.randn(4, 8).to("card"), use_reentrant=False, context_fn=contexts).sum()

    train(model.to("card"), loss)
    """
    report = run(tmp_path, body, on_device=True)
    assert ".log()" in blamed(tmp_path, report), report


def test_a_step_of_rank_0_does_not_wait_for_one_request_for_each_rank(tmp_path):
    """Rank 0 of 1,016 runs alone, with a store that counts what the training thread asks of it."""
    body = """
    import sys, threading, time, torch
    import torch.distributed as dist

    class CountingStore(dist.Store):
        values, requests = {}, 0

        def ask(self):
            self.requests += threading.current_thread() is threading.main_thread()
            return self.values

        def set(self, key, value):
            self.ask()[key] = value

        def get(self, key):
            return self.ask()[key]

        def check(self, keys):
            return self.ask().keys() >= set(keys)

        def add(self, key, amount):
            total = int(self.ask().get(key, 0)) + amount
            self.values[key] = str(total).encode()
            return total

    store = CountingStore()
    dist.Backend.register_backend("alone", lambda _, rank, size, timeout: dist.ProcessGroup(rank, size), devices="cpu")
    dist.init_process_group("alone", store=store, rank=0, world_size=1016)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(12):
        before = store.requests
        model(torch.ones(4)).backward()
        optimizer.step()
        print(store.requests - before)
        time.sleep(0.4)
    sys.exit(3)  # so as not to wait for the others
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(body))
    done = support.run(tmp_path / "train.py")
    assert done.returncode == 3, done.stderr
    assert max(map(int, done.stdout.split())) < 100
