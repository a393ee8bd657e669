"""The count of memory: its time beside other tools', and its predictions beside a GPU's."""

import contextlib
import io
import json
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gradwalk
from benchmarks import audit, graphs, measure, sharding, walk
from gradwalk._hosts import cli
from gradwalk._models.meta_values import MetaValues
from gradwalk._models.peak import Passes

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


class Measured(NamedTuple):
    """torch.cuda.memory_allocated() across a forward pass: an H200, with torch 2.11."""

    architecture: str
    sizes: dict[str, int]
    dtype: torch.dtype
    batch: tuple[int, int]
    mebibytes: int
    peak: int  # of the forward and the backward pass
    variant: str = ""


ON_AN_H200 = {
    "Llama 8B, 1 x 2,048": Measured(
        "LlamaForCausalLM", LLAMA_8B, torch.bfloat16, (1, 2048), 13_620, 15_624
    ),
    "Llama 8B, 1 x 4,096": Measured(
        "LlamaForCausalLM", LLAMA_8B, torch.bfloat16, (1, 4096), 27_239, 31_247
    ),
    "Llama 8B with checkpoints, 4 x 4,096": Measured(
        "LlamaForCausalLM", LLAMA_8B, torch.bfloat16, (4, 4096), 12_626, 28_658, "checkpoints"
    ),
    "Llama 8B with LoRA, 1 x 2,048": Measured(
        "LlamaForCausalLM", LLAMA_8B, torch.bfloat16, (1, 2048), 11_768, 13_772, "lora"
    ),
    "GPT-2, 8 x 1,024": Measured("GPT2LMHeadModel", {}, torch.bfloat16, (8, 1024), 5_783, 8_924),
    "BERT in float32, 16 x 512": Measured(
        "BertForMaskedLM", {}, torch.float32, (16, 512), 5_842, 7_750
    ),
}


def built(case: Measured, device: str) -> tuple[nn.Module, Callable[[], Tensor]]:
    import transformers

    kind: Any = getattr(transformers, case.architecture)
    with torch.device(device):
        model = kind._from_config(kind.config_class(**case.sizes), dtype=case.dtype).train()
        if case.variant == "lora":
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    if case.variant == "checkpoints":
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def loss() -> Any:
        ids = torch.full(case.batch, 100).to(device)
        return model(ids, labels=ids, use_cache=False).loss

    return model, loss


def predicted(case: Measured) -> gradwalk.Memory:
    model, loss = built(case, "meta")
    # The model reads its positions, to see whether it needs a mask.
    memory = gradwalk.audit(model, Passes(model, loss, MetaValues()), memory=True).memory
    assert memory is not None
    return memory


def tracked_peak(case: Measured) -> int:
    """By torch's MemTracker on fake tensors, as its manual has it. They take the CPU's kernels."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    with FakeTensorMode(allow_non_fake_inputs=True):
        model, loss = built(case, "cpu")
        tracker: Any = MemTracker()
        tracker.track_external(model)
        before = tracker.get_tracker_snapshot()[torch.device("cpu")]["Total"]
        with tracker:
            loss().backward()
    return int(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"] - before)


def beside_an_h200(label: str) -> list[str]:
    def compared(size: int, mebibytes: int) -> str:
        return f"{size / 2**20:,.0f} ({size / 2**20 / mebibytes - 1:+.2%})"

    case, start = ON_AN_H200[label], time.process_time()
    memory, own_seconds = predicted(case), time.process_time() - start
    row = [label, f"{case.mebibytes:,}", compared(memory.total, case.mebibytes)]
    row += [f"{case.peak:,}", compared(memory.peak or 0, case.peak)]
    try:
        start = time.process_time()
        tracked = compared(tracked_peak(case), case.peak)
    except RuntimeError as error:
        return [*row, f"raises: {str(error)[:50]}", ""]
    return [*row, tracked, f"{(time.process_time() - start) / own_seconds:.1f}x"]


def largest_plan(flags: str) -> list[str]:
    """The whole command, with the imports."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **audit.LLAMA_405B}
        Path(folder, "config.json").write_text(json.dumps(config))
        report = Path(folder, "report.json")
        cli.main(["audit", folder, "--memory", "--json", str(report), *flags.split()])
        plan = json.loads(report.read_text())["memory"]["plan"]
    return [
        f"{'fits' if plan['fits'] else 'does not fit'}; largest batch {plan['largest_batch']}",
        f"{time.process_time():.1f} s",
        f"{measure.resident('VmHWM') / 1e6:.0f} MB",
    ]


@contextlib.contextmanager
def counting_by_hooks(model: nn.Module) -> Iterator[dict[int, int]]:
    """The usual way: the sizes of the storages that a pack hook sees, by address."""
    weights = {t.untyped_storage()._cdata for t in (*model.parameters(), *model.buffers())}
    sizes: dict[int, int] = {}

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in weights:
            sizes[storage._cdata] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes


def beside_the_walk(name: str) -> list[str]:
    workload = getattr(graphs, name)()
    unused, _graph = walk.stranger()
    gradwalk.memory(out := workload.forward())
    nodes, pairs = gradwalk.stats(out).nodes, []
    for _ in range(15 if nodes < 100_000 else 3):
        out = workload.forward()
        pairs.append(
            (
                measure.cold(lambda: gradwalk.reachable(out, unused)),  # noqa: B023
                measure.cold(lambda: gradwalk.memory(out)),  # noqa: B023
            )
        )
    walked, count = (statistics.median(times) / nodes * 1e9 for times in zip(*pairs, strict=True))
    return [f"{walked:.0f}", f"{count:.0f} ({count / walked:.1f}x)"]


def beside_other_tools() -> list[list[str]]:
    """Each runs the forward pass, and tells what it keeps. gradwalk's trace is included."""
    from torch.distributed._tools.mem_tracker import MemTracker

    model, ids = graphs.small_gpt2(), torch.randint(1000, (4, 64))

    def forward() -> Tensor:
        return torch.as_tensor(model(ids, labels=ids, use_cache=False).loss)

    def by_hooks() -> int:
        with counting_by_hooks(model) as sizes:
            _loss = forward()
        return sum(sizes.values())

    def by_tracker() -> int:
        tracker: Any = MemTracker()
        tracker.track_external(model)
        with tracker:
            _loss = forward()
            snapshot = tracker.get_tracker_snapshot()[torch.device("cpu")]
        return sum(
            size
            for kind, size in snapshot.items()
            if "Activation" in str(getattr(kind, "value", ""))
        )

    def by_trace() -> int:
        with gradwalk.trace():
            return gradwalk.memory(forward(), model=model).total

    methods: dict[str, Callable[[], int]] = {
        "gradwalk, by op": lambda: gradwalk.memory(forward(), model=model).total,
        "gradwalk, by op, module and line": by_trace,
        "saved-tensor hooks, the total alone": by_hooks,
        "MemTracker, by module": by_tracker,
    }
    rows = []
    for label, method in methods.items():
        total = method()
        ratio = statistics.median(measure.timed(method) / measure.timed(forward) for _ in range(15))
        rows.append([label, f"{total:,}", f"{ratio:.2f}x"])
    return rows


def largest_model() -> list[str]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes: dict[str, Any] = audit.LLAMA_405B
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes)).bfloat16()
        ids = torch.zeros(1, 4096, dtype=torch.long)

    def forward() -> object:
        return model(ids, labels=ids).loss

    def audited() -> str:
        return str(gradwalk.audit(model, forward, memory=True))

    audited()
    pairs = [(measure.timed(forward), measure.timed(audited)) for _ in range(5)]
    return [
        f"{statistics.median(bare for bare, _ in pairs):.2f} s",
        f"{statistics.median(whole / bare for bare, whole in pairs):.2f}x",
        f"{measure.resident('VmHWM') / 1e6:.0f} MB",
    ]


def peaks() -> None:
    predicted(
        Measured("LlamaForCausalLM", {"num_hidden_layers": 1}, torch.float32, (1, 8), 0, 0, "lora")
    )  # imports
    measure.table(
        "Predicted on the meta device, beside an H200, in MiB",
        [
            "model, batch x tokens",
            "kept",
            "predicted",
            "peak",
            "predicted",
            "MemTracker",
            "its time",
        ],
        map(beside_an_h200, ON_AN_H200),
    )


def plans() -> None:
    job = "--gpus 512 --shard full --gpu-memory 80"
    measure.table(
        f"Llama 3.1 405B: gradwalk audit --memory {job}",
        ["further options", "answer", "processor time", "peak of the process"],
        (
            [flags, *measure.isolated(largest_plan, f"{job} {flags}")]
            for flags in (
                "--tokens 1024 --checkpointing",
                "--tokens 4096",
                "--tokens 128 --batch 16",
            )
        ),
    )


def main() -> None:
    warnings.simplefilter("ignore")
    peaks()
    plans()
    sharding.main()
    measure.table(
        "The count, in ns a node",
        ["graph", "whole-graph walk", "memory()"],
        ([label, *measure.isolated(beside_the_walk, name)] for label, name in walk.GRAPHS.items()),
    )
    measure.table(
        "GPT-2, 12 layers of width 128, 4 x 64 tokens",
        ["method", "bytes", "time, with the forward pass"],
        measure.isolated(beside_other_tools),
    )
    measure.table(
        "Llama 3.1 405B, 4,096 tokens",
        ["bare forward", "audit, with memory", "peak of the process"],
        [measure.isolated(largest_model)],
    )
