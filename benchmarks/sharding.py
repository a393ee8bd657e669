"""The plan for one GPU, beside real sharded runs on two CPU ranks and DeepSpeed's estimator."""

import ctypes
import gc
import importlib
import importlib.util
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import audit, measure
from gradwalk._models.config import audit_plan
from gradwalk._models.forward import Request
from gradwalk._models.hf.pretrained import Plan
from gradwalk._models.plan import Budget, Setup

SMALL = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 6,
    "vocab_size": 8000,
}
#: Each with its --shard.
RUNS = {
    "DDP": "none",
    "FSDP2": "full",
    "ZeRO-1": "optimizer",
    "ZeRO-2": "gradients",
    "ZeRO-3": "full",
}
BATCHES = ((1, 64), (4, 256))  # at which the model's states, and then activations, are the most
_M_MMAP_THRESHOLD = -3


def config_of(sizes: dict[str, int]) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model("llama", **sizes, architectures=["LlamaForCausalLM"])


def budgets(
    sizes: dict[str, int], dtype: torch.dtype, batch: tuple[int, int]
) -> Callable[[int, str], Budget]:
    audited = audit_plan(Plan(config_of(sizes), dtype=dtype), Request((), True, *batch))
    profile = audited.profile
    assert profile is not None
    return lambda gpus, shard: Budget(audited.model, profile, Setup("adamw", gpus, shard))


def _trainer(run: str, sizes: dict[str, int]) -> Callable[[tuple[int, int]], None]:
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaForCausalLM

    model: Any = LlamaForCausalLM(config_of(sizes))
    if run == "FSDP2":
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)  # the default on CUDA
    if run == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif run.startswith("ZeRO"):
        bucket = sizes["hidden_size"] ** 2  # as transformers' Trainer sets it
        zero = {"stage": int(run[-1]), "reduce_bucket_size": bucket}
        if run == "ZeRO-3":
            zero |= {"stage3_prefetch_bucket_size": bucket, "stage3_max_reuse_distance": 0}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
        deepspeed = importlib.import_module("deepspeed")
        model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(batch: tuple[int, int]) -> None:
        ids = torch.randint(sizes["vocab_size"], batch)
        loss = model(ids, labels=ids, use_cache=False).loss
        if run.startswith("ZeRO"):
            model.backward(loss)
            model.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def _rank(rank: int, run: str, folder: str) -> None:
    """Each tensor gets pages of its own, so that resident memory follows the live tensors."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 16384)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    warm_up = _trainer(run, SMALL | {"num_hidden_layers": 1, "vocab_size": 64})  # loads the code
    for batch in BATCHES:
        warm_up(batch)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    base, peaks = measure.resident(), []
    step = _trainer(run, SMALL)
    for _ in range(2):  # the first makes the optimizer's state; DDP remakes its buckets in the next
        step((1, 8))
    gc.collect()
    for batch in BATCHES:
        measure.peak_growth(lambda: step(batch))  # noqa: B023
        peaks.append(measure.resident("VmHWM") - base)
    if rank == 0:
        Path(folder, "peaks").write_text(" ".join(map(str, peaks)))
    dist.barrier()
    dist.destroy_process_group()


def beside_real_runs() -> list[list[str]]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    plans = [budgets(SMALL, torch.float32, batch) for batch in BATCHES]
    runs = [run for run in RUNS if not run.startswith("ZeRO") or _deepspeed()]
    rows = []
    for run in runs:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(_rank, (run, folder), 2, start_method="fork")  # type: ignore[attr-defined, no-untyped-call]
            peaks = map(int, Path(folder, "peaks").read_text().split())
        rows.append([run])
        for plan, peak in zip(plans, peaks, strict=True):
            budget = plan(2, RUNS[run])
            total = (run.startswith("ZeRO") and budget.total_under_deepspeed()) or budget.total()
            rows[-1] += [f"{peak / 2**20:,.0f}", f"{total / 2**20:,.0f} ({total / peak - 1:+.1%})"]
    return rows


def beside_the_estimator() -> list[list[str]]:
    """It leaves activations out, so the plan's figure is that of the optimizer's step."""
    zero, rows = _deepspeed().runtime.zero, []
    plan = budgets(audit.LLAMA_405B, torch.bfloat16, (1, 8))
    values = plan(1, "none").gradients // 2
    largest = audit.LLAMA_405B["vocab_size"] * audit.LLAMA_405B["hidden_size"]
    for gpus in (8, 256):
        second = zero.stage_1_and_2.estimate_zero2_model_states_mem_needs(values, gpus, 1, False)
        third = zero.stage3.estimate_zero3_model_states_mem_needs(values, largest, gpus, 1, False)
        for shard, theirs in (("gradients", second[1]), ("full", third[1])):
            own = plan(gpus, shard).in_optimizer
            sizes = [f"{theirs / 2**30:,.1f}", f"{own / 2**30:,.1f} ({own / theirs - 1:+.1%})"]
            rows.append([f"--gpus {gpus} --shard {shard}", *sizes])
    return rows


def _deepspeed() -> Any:
    """None if it is not installed."""
    if importlib.util.find_spec("deepspeed") is None:
        return None
    os.environ["DS_ACCELERATOR"] = "cpu"
    deepspeed = importlib.import_module("deepspeed")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo; nothing to compile
    deepspeed.utils.logger.setLevel("ERROR")
    return deepspeed


def main() -> None:
    columns = (f"{kind}, {rows} x {n}" for rows, n in BATCHES for kind in ("measured", "planned"))
    measure.table(
        "A Llama of 20 M values in float32, on two CPU ranks, in MiB",
        ["run", *columns],
        measure.isolated(beside_real_runs),
    )
    if importlib.util.find_spec("deepspeed"):
        measure.table(
            "The states of Llama 3.1 405B in bfloat16, in GiB",
            ["options", "DeepSpeed's estimator", "planned"],
            measure.isolated(beside_the_estimator),
        )
