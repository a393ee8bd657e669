"""One rank of several. It records each port of one model, right and broken, under watch()."""

import contextlib
import functools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import gradwalk
from tests.debug.compare.helpers import adam, batches, net, train
from tests.debug.frameworks.stacks_program import deepspeed_config


def own_rows(group=None):
    return slice(dist.get_rank(group), None, dist.get_world_size(group))


def trained(model, watch, rows=None):
    with watch(model):
        train(model, adam(model, foreach=False), rows=rows or own_rows())


def ddp(model, watch):
    trained(nn.parallel.DistributedDataParallel(model), watch)


def fsdp1(model, watch, **options):
    wrap = functools.partial(
        dist.fsdp.FullyShardedDataParallel, device_id=torch.device("cpu"), **options
    )
    for index, block in enumerate(model.blocks):
        model.blocks[index] = wrap(block)
    trained(wrap(model), watch)


def shard(model, mesh):
    for module in (*model.blocks, model):
        dist.fsdp.fully_shard(module, mesh=mesh)


def fsdp2(model, watch, shape=(2,)):
    shard(
        model,
        dist.init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :]),
    )
    trained(model, watch)


def split_blocks(model, mesh):
    from torch.distributed.tensor import parallel

    for block in model.blocks:
        plan = {
            "up": parallel.ColwiseParallel(use_local_output=False),
            "down": parallel.RowwiseParallel(),
        }
        parallel.parallelize_module(block, mesh, plan)


def tensor_parallel(model, watch):
    split_blocks(model, dist.init_device_mesh("cpu", (2,)))
    trained(model, watch, slice(None))


def fsdp2_with_tensor_parallel(model, watch):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    split_blocks(model, mesh["tensor"])
    shard(model, mesh["data"])
    trained(model, watch, own_rows(mesh["data"].get_group()))


def pipeline(model, watch):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = dist.get_rank()
    for name in ("stem", "0") if rank else ("head", "1", "2"):
        setattr(model.blocks if name.isdigit() else model, name, nn.Identity())
    model.forward = lambda x: (
        model.blocks[0](model.stem(x)) if not rank else model.head(model.blocks[1:](x))
    )
    schedule = Schedule1F1B(PipelineStage(model, rank, 2, torch.device("cpu")), 4, F.mse_loss)
    with watch(model):
        optimizer = adam(model)
        for x, y in batches():
            optimizer.zero_grad()
            schedule.step(target=y) if rank else schedule.step(x)
            optimizer.step()


def zero(stage, dtype, model, watch):
    import deepspeed

    groups = [{"params": [p for p in model.parameters() if p.dim() == dims]} for dims in (1, 2)]
    config = deepspeed_config(stage, dtype) | {"gradient_clipping": 0.0}
    engine = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups, 1e-3), config=config
    )[0]
    with watch(engine):
        for x, y in batches():
            engine.backward(F.mse_loss(engine(x[own_rows()]).float(), y[own_rows()]))
            engine.step()


#: By the library and the number of ranks.
PORTS = {
    ("torch", 2): {
        "ddp": ddp,
        "fsdp1": fsdp1,
        "fsdp1 with its own parameters": functools.partial(fsdp1, use_orig_params=True),
        "fsdp2": fsdp2,
        "tensor parallel": tensor_parallel,
        "pipeline": pipeline,
    },
    ("torch", 4): {
        "hsdp": functools.partial(fsdp2, shape=(2, 2)),
        "fsdp2 with tensor parallel": fsdp2_with_tensor_parallel,
    },
    ("deepspeed", 2): {
        f"zero {stage} in {dtype}": functools.partial(zero, stage, dtype)
        for stage in (1, 2, 3)
        for dtype in ("float32", "bfloat16")
    },
}


def collectives():
    return sum(
        group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map
    )


def main(library, size, rank, folder):
    import torch.distributed.fsdp  # noqa: F401

    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=int(size))
    for name, port in PORTS[library, int(size)].items():
        counts = []
        for kind in ("plain", "right", "broken"):

            @contextlib.contextmanager
            def watch(model, path=Path(folder, f"{name}, {kind}.gw"), kind=kind, counts=counts):
                before = collectives()
                with (
                    contextlib.nullcontext()
                    if kind == "plain"
                    else gradwalk.watch(model, record=path)
                ):
                    yield
                counts.append(collectives() - before)

            port(net(is_broken=kind == "broken"), watch)
        assert counts[0] == counts[1], f"recording {name} starts a collective"
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
