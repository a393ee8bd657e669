"""One rank of two. It trains on real stacks, healthy and with each fault, under a watch.

Rank 0 prints a line of JSON for each: the report on both ranks, and which weights stood still.
"""

import contextlib
import functools
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from gradwalk._debug.checks import judgement
from gradwalk._debug.log import log
from gradwalk._debug.report.report import Report
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.watch import Watch
from tests.support import HAS_FSDP2

FAULTS = ("healthy", "detach", "unused head", "idle term", "left out")
STEPS = 5
#: The step from which the fault "late detach" cuts. It falls on no checkup.
LATE = 19


def steps_for(fault):
    return LATE + 12 if fault == "late detach" else STEPS


class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.encoder, self.head = fault, nn.Linear(4, 4), nn.Linear(4, 16)
        self.spare, self.calls = nn.Linear(4, 4) if fault == "unused head" else None, 0

    def forward(self, x):
        self.calls += 1
        is_cut = self.fault == "detach" or (self.fault == "late detach" and self.calls >= LATE)
        h = self.encoder(x.to(self.encoder.bias.dtype)).tanh()
        y = self.head(h.detach() if is_cut else h)  # <- detach
        loss = (y.float() - 1).square().mean()
        if self.fault == "idle term":
            loss = loss + h.detach().float().square().mean()  # <- idle term
        return loss


def trained(model, fault):
    return [p for name, p in model.named_parameters() if fault != "left out" or "head" in name]


def values(model):
    def whole(parameter):
        return getattr(parameter, "full_tensor", lambda: parameter)().detach().float().clone()

    return {name: whole(p) for name, p in model.named_parameters() if p.requires_grad}


def batch():
    return torch.randn(8, 4) + dist.get_rank()


def plain_loop(model, optimizer, fault):
    for _ in range(steps_for(fault)):
        optimizer.zero_grad()
        model(batch()).backward()
        optimizer.step()


# Each stack trains inside `watch`, and returns the weights before and after.


def ddp(fault, watch):
    model = Net(fault)
    before = values(model)
    with watch:
        wrapper = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        plain_loop(wrapper, torch.optim.Adam(trained(model, fault), 0.1), fault)
    return before, values(model)


def fsdp1(fault, watch):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model, wrap = Net(fault), functools.partial(FullyShardedDataParallel, device_id="cpu")
    before = values(model)
    with watch:
        model.encoder, model.head = wrap(model.encoder), wrap(model.head)
        wrapper = wrap(model)
        plain_loop(wrapper, torch.optim.Adam(trained(wrapper, fault), 0.1), fault)
    with FullyShardedDataParallel.summon_full_params(wrapper):
        return before, values(wrapper)


def fsdp2(fault, watch):
    from torch.distributed.fsdp import fully_shard

    model, mesh = Net(fault), dist.init_device_mesh("cpu", (2,))
    before = values(model)
    with watch:
        for part in (model.encoder, model.head, model):
            fully_shard(part, mesh=mesh)
        plain_loop(model, torch.optim.Adam(trained(model, fault), 0.1), fault)
    return before, values(model)


def main_grad(fault, watch):
    """As in Megatron: float16 weights, float32 masters and gradients, and a scale of its own."""
    model, scale = Net(fault).half(), 2.0**18
    before = values(model)

    def accumulate(parameter):
        parameter.main_grad += parameter.grad
        parameter.grad = None

    with watch:
        masters = {p: p.detach().float() for p in trained(model, fault)}
        optimizer = torch.optim.Adam(masters.values(), 0.1)
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(accumulate)
        for _ in range(STEPS + 6):
            for parameter in model.parameters():
                parameter.main_grad = torch.zeros(parameter.shape)
            (model(batch()) * scale).backward()
            for parameter, master in masters.items():
                dist.all_reduce(parameter.main_grad)
                master.grad = parameter.main_grad / scale
            if not all(master.grad.isfinite().all() for master in masters.values()):
                scale /= 2
                continue
            optimizer.step()
            for parameter, master in masters.items():
                parameter.data.copy_(master)
    return before, values(model)


def fused_with_scaler(fault, watch):
    """The scaler leaves it to the optimizer to skip a step."""
    model, scaler = Net(fault), torch.amp.GradScaler("cpu", init_scale=2.0**18)
    before = values(model)
    with watch:
        wrapper = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        optimizer = torch.optim.Adam(trained(model, fault), 0.1, fused=True)
        for _ in range(STEPS + 6):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = wrapper(batch())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return before, values(model)


def engine_called_directly(fault, watch):
    model = Net(fault)
    before = values(model)
    with watch:
        optimizer = torch.optim.Adam(trained(model, fault), 0.1)
        for _ in range(STEPS):
            optimizer.zero_grad()
            torch.autograd.Variable._execution_engine.run_backward(
                (model(batch()),), (torch.ones(()),), False, False, (), True, True
            )
            optimizer.step()
    return before, values(model)


def pipeline(schedule_name, fault, watch):
    """Rank 1 has the last stage, and the fault."""
    from torch.distributed import pipelining

    rank, kind = dist.get_rank(), getattr(pipelining, schedule_name)
    is_looped = "Interleaved" in schedule_name
    indices = [rank, rank + 2] if is_looped else [rank]

    class Stage(nn.Module):
        def __init__(self, fault):
            super().__init__()
            self.fault, self.encoder, self.head = fault, nn.Linear(4, 4), nn.Linear(4, 4)
            self.spare = nn.Linear(4, 4) if fault == "unused head" else None

        def forward(self, x):
            h = self.encoder(x).tanh()
            return x + self.head(h.detach() if self.fault == "detach" else h)  # <- detach

    def loss(y, target):
        error = (y - target).square().mean()
        return error + y.detach().norm() if fault == "idle term" else error  # <- idle term

    last = 2 * len(indices) - 1
    model = nn.ModuleList(Stage(fault if index == last else "healthy") for index in indices)
    before = values(model)
    with watch:
        stages = [
            pipelining.PipelineStage(part, index, last + 1, torch.device("cpu"))
            for part, index in zip(model, indices)
        ]
        schedule = kind(stages if is_looped else stages[0], 4, loss_fn=loss)
        optimizer = torch.optim.Adam(trained(model, fault if rank else "healthy"), 0.1)
        for _ in range(STEPS):
            optimizer.zero_grad()
            schedule.step(target=batch()) if rank else schedule.step(batch())
            optimizer.step()
    return before, values(model)


def deepspeed_config(stage, dtype):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo; nothing to compile
    deepspeed.utils.logger.setLevel("ERROR")
    sizes = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 1000)
    return {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 1,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **sizes},
        "bf16": {"enabled": dtype == "bfloat16"},
    }


def gathered(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return values(model)


def zero(stage, dtype, fault, watch):
    import deepspeed

    config, model = deepspeed_config(stage, dtype), Net(fault).to(getattr(torch, dtype))
    before = values(model)
    with watch:
        optimizer = torch.optim.AdamW(trained(model, fault), 0.1, weight_decay=0)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        for _ in range(steps_for(fault)):
            engine.backward(engine(batch()))
            engine.step()
    return before, gathered(model)


def trainer_with_lora(stage, dtype, fault, watch):
    import peft
    import transformers
    from accelerate.state import AcceleratorState

    transformers.logging.set_verbosity_error()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=16, num_hidden_layers=2, **sizes)
    )
    model = peft.get_peft_model(llama, peft.LoraConfig(r=2, target_modules=["up_proj"]))
    if fault == "detach":
        mlp = llama.model.layers[0].mlp
        mlp.register_forward_hook(lambda module, args, h: h.detach())  # <- detach
    if fault == "unused head":
        llama.spare = nn.Linear(4, 4)
    before = values(model.to(getattr(torch, dtype)))

    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            out = model(**inputs)
            if fault == "idle term":
                return out.loss + out.logits.detach().float().square().mean()  # <- idle term
            return out.loss

        def create_optimizer(self, model=None):
            named = self.model.named_parameters()
            own = [p for name, p in named if fault != "left out" or "layers.1" in name]
            self.optimizer = torch.optim.AdamW(
                [p for p in own if p.requires_grad], 0.1, weight_decay=0
            )
            return self.optimizer

        def log(self, *args, **kwargs):
            pass

    settings = transformers.TrainingArguments(
        max_steps=STEPS,
        per_device_train_batch_size=8,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        bf16=dtype == "bfloat16",
        use_cpu=True,
        deepspeed=deepspeed_config(stage, dtype),
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (80, 6))]
    with watch:
        trainer = Own(model, settings, train_dataset=data)
        trainer.train()
    assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"
    after = gathered(model)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)
    return before, after


def _each_zero(train):
    kinds = ((stage, dtype) for stage in (1, 2, 3) for dtype in ("float32", "bfloat16"))
    return {f"{train.__name__}-{s}-{d}": functools.partial(train, s, d) for s, d in kinds}


# Over gloo, even with no watch, torch 2.9 aborts in all of these, and 2.6 hangs in the last two.
_SCHEDULES = ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleavedZeroBubble"]
if torch.__version__ < (2, 10):
    _SCHEDULES = ["ScheduleGPipe"] if torch.__version__ < (2, 9) else []
_PLAIN = (ddp, fsdp1, fsdp2, main_grad, fused_with_scaler, engine_called_directly)
STACKS = {
    "torch": {stack.__name__: stack for stack in _PLAIN if HAS_FSDP2 or stack is not fsdp2}
    | {name: functools.partial(pipeline, name) for name in _SCHEDULES},
    "deepspeed": _each_zero(zero) | _each_zero(trainer_with_lora),
}


CUT_LATE = [name for name in STACKS["torch"] if name in ("ddp", "fsdp1", "fsdp2")]
CUT_LATE += _each_zero(zero)


def main(library, rank, store, *only):
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    for name, stack in STACKS[library].items():
        faults = [*FAULTS, "late detach"] if name in CUT_LATE else FAULTS
        for fault in faults if name in only or not only else ():
            torch.manual_seed(0)
            watch, ranks = Watch(Everywhere(), 3), [None, None]
            with contextlib.redirect_stdout(sys.stderr):
                before, after = stack(fault, watch)
            still = sum(torch.equal(before[key], after[key]) for key in before)
            dist.all_gather_object(ranks, (watch._log.dump(), still))
            logs = {number: log.load(parts[0]) for number, (parts, _) in enumerate(ranks)}
            for number, (parts, _) in enumerate(ranks):
                logs[number].of_rank = log.load(parts[1])
            report = Report(judgement.of_ranks(logs, ()))
            print(json.dumps([name, fault, ranks[1][1], report.to_json()]), flush=True)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
