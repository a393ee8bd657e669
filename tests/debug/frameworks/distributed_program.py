"""Run by test_distributed.py as each of two gloo processes. Prints the checks that passed."""

import copy
import datetime
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwalk
from gradwalk import audit
from gradwalk._debug.causes.rules import no_derivative
from tests.support import HAS_FSDP2, engine_reaches, failures

X = torch.ones(2, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cut, self.body, self.extra, self.head = (nn.Linear(4, 4) for _ in range(4))
        self.spare = nn.Linear(4, 4)

    def forward(self, x, use_extra=True):
        h = self.body(self.cut(x).detach())
        return self.head(self.extra(h) if use_extra else h)


BROKEN = {
    **dict.fromkeys(["cut.weight", "cut.bias"], "detached"),
    **dict.fromkeys(["spare.weight", "spare.bias"], "unused"),
}


def healthy():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(X).pow(2).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def ddp_is_audited_on_one_rank_and_still_trains():
    plain = healthy()
    model, twin = DDP(copy.deepcopy(plain)), DDP(plain)
    for _ in range(2):
        if dist.get_rank() == 0:  # any communication would leave the ranks out of step
            report = audit(model, lambda: model(X))
            assert report.ok and "does not need find_unused_parameters" in str(report)
        assert train(model, 1) == train(twin, 1)


def ddp_with_unused_parameters():
    model = DDP(Net(), find_unused_parameters=True)
    with gradwalk.trace():
        loss = model(X).sum()
        report = audit(model, loss, verify=True)
    assert failures(report) == BROKEN and "needs find_unused_parameters=True" in str(report)
    loss.backward()
    assert {name for name, p in model.module.named_parameters() if p.grad is None} == set(BROKEN)


def ddp_sink_keeps_outputs_apart():
    class Two(nn.ModuleList):
        def forward(self, x):
            return None, self[0](x), x.long(), self[1](x)

    model = DDP(Two([nn.Linear(4, 4), nn.Linear(4, 4)]), find_unused_parameters=True)
    y = model(X)[3]
    expected = engine_reaches(y, model.parameters())
    assert gradwalk.reachable(y, model.parameters()) == expected == [False, False, True, True]


def ddp_static_graph_is_not_verified():
    model = DDP(healthy(), static_graph=True)
    y = model(X)
    assert "static graph" in str(audit(model, y, verify=True))
    y.sum().backward()


def ranks_are_merged():
    model = DDP(Net())
    world = dist.group.WORLD
    report = audit(model, lambda: model(X, dist.get_rank() == 0), process_group=world)
    assert failures(report) == BROKEN | {"extra.weight": "unused", "extra.bias": "unused"}
    assert "Reached on rank 0, but not on rank 1" in report["extra.bias"].message
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division"):
        audit(model, lambda: model(X) * (1 / dist.get_rank()), process_group=world)


def check_sharded(wrap):
    plain = Net()
    model, twin = wrap(copy.deepcopy(plain)), wrap(plain)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        report = audit(model, lambda: model(X), optimizer=optimizer, verify=True)
        assert failures(report) == BROKEN and len(report.findings) == 10, report
        assert "FSDP" in str(report)
        assert train(model, 2) == train(twin, 2)
    with gradwalk.watch(model, optimizer, steps=2) as watch:
        for _ in range(2):
            model(X).sum().backward()
            optimizer.step()
    assert failures(watch.report) == BROKEN, watch.report
    return model


def fsdp1(original, nested):
    policy = fsdp.wrap.ModuleWrapPolicy([nn.Linear]) if nested else None
    options = {"use_orig_params": original, "auto_wrap_policy": policy}
    return check_sharded(
        lambda net: fsdp.FullyShardedDataParallel(net, device_id=torch.device("cpu"), **options)
    )


def fsdp1_in_each_layout():
    for original, nested in [(False, False), (False, True), (True, False), (True, True)]:
        model = fsdp1(original, nested)
    with pytest.warns(gradwalk.HiddenGraphWarning, match="FSDP"):
        gradwalk.reachable(model(X), model)
    [alone] = gradwalk.explain(model(X), list(model.parameters())[-3])
    assert "Pass the wrapped model itself" in alone.fix, alone


def fsdp2():
    def wrap(net):
        mesh = init_device_mesh("cpu", (2,))
        for module in (net.cut, net.body, net.spare, net):
            fsdp.fully_shard(module, mesh=mesh)
        return net

    model = check_sharded(wrap)
    with pytest.warns(gradwalk.HiddenGraphWarning, match="FSDP"):
        assert not gradwalk.reachable(model(X), model.body.weight)


def dtensor():
    plan = {
        "cut": ColwiseParallel(use_local_output=True),
        "extra": ColwiseParallel(),
        "head": RowwiseParallel(),
    }
    plan["body"] = RowwiseParallel()
    model = parallelize_module(Net(), init_device_mesh("cpu", (2,)), plan)
    report = audit(model, lambda: model(X))
    assert failures(report) == BROKEN, report
    y = model(X).sum()
    answers = gradwalk.reachable(y, model)
    y.backward()
    assert answers == {name: p.grad is not None for name, p in model.named_parameters()}


class Exchange(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h: exchanged(h))
    backward = staticmethod(lambda ctx, grad: exchanged(grad))


def exchanged(h):
    result, peer = torch.zeros_like(h), 1 - dist.get_rank()
    for work in (dist.isend(h.contiguous(), peer), dist.irecv(result, peer)):
        work.wait()
    return result


def each_collectives_fix_works():
    """The call that the fix streaks out is evaluated as it stands."""
    layer, parts = nn.Linear(4, 4), [torch.zeros(2, 4), torch.zeros(2, 4)]
    with gradwalk.trace():
        dist.all_gather(parts, local := layer(X))
        [finding] = gradwalk.explain(torch.cat(parts), layer.weight)
    assert "torch.distributed.nn.functional.all_gather(local)" in finding.fix, finding

    names = {"local": local, "output": torch.zeros(2, 4), "chunks": [local, local * 2]}
    names |= {"inputs": [local, local * 2], "outputs": [torch.zeros(2, 4), torch.zeros(2, 4)]}
    for text in no_derivative._WITH_BACKWARD.values():
        call = text[: text.index(")") + 1]
        try:
            result = eval(call, {**vars(differentiable), **names, "src": 0, "dst": 0})
            total = sum(result) if isinstance(result, tuple) else result
            [grad] = torch.autograd.grad(total.sum(), local, retain_graph=True)
        except RuntimeError as error:
            assert "does not support" in str(error), (call, error)  # gloo lacks some
        else:
            assert grad.any() or dist.get_rank() == 1, call
            assert len(grad.unique()) == 1, (call, grad)  # the sum treats every element alike
    assert engine_reaches(Exchange.apply(local), [layer.weight]) == [True]


CHECKS = [
    each_collectives_fix_works,
    ddp_is_audited_on_one_rank_and_still_trains,
    ddp_with_unused_parameters,
    ddp_sink_keeps_outputs_apart,
    ddp_static_graph_is_not_verified,
    ranks_are_merged,
    dtensor,
    fsdp1_in_each_layout,
    *([fsdp2] if HAS_FSDP2 else []),
]

if __name__ == "__main__":
    rank, rendezvous = int(sys.argv[1]), f"file://{sys.argv[2]}"
    limit = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", rendezvous, limit, world_size=2, rank=rank)
    for check in CHECKS:
        torch.manual_seed(0)
        check()
        print(check.__name__, flush=True)
    dist.barrier()
    dist.destroy_process_group()
