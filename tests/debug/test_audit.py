import concurrent.futures
import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.utils import parametrizations

import gradwalk
from gradwalk import audit
from tests.support import LOOPBACK, assert_agrees_with_backward, failures, leaf


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(3, 3) for name in names})


X = torch.ones(2, 3)


def test_groups_are_root_causes_with_the_largest_loss_first():
    model = layers("a", "b", "head", "spare", "frozen")
    model.frozen.requires_grad_(False)

    def forward():
        with torch.no_grad():
            h = model.a(X)
            h = model.b(h)
        return model.head(model.frozen(h)).sum()

    report = audit(model, forward)
    assert [(g.cause, len(g.findings)) for g in report.groups] == [("no-grad", 4), ("unused", 2)]
    assert report["frozen.bias"].ok and report["frozen.bias"].cause == "frozen"
    assert str(report).startswith("6 of 10 parameters get no gradient, for 2 reasons")
    assert_agrees_with_backward(report, model, forward())


def test_frozen_parameters_fail_only_if_nothing_is_trainable():
    model = layers("a").requires_grad_(False)
    report = audit(model, model.a(X))
    assert not report.ok and report.groups[0].cause == "frozen"


def test_a_tied_weight_appears_once():
    model = layers("a", "b")
    model.b.weight = model.a.weight
    report = audit(model, model.b(model.a(X)))
    assert len(report.findings) == 3 and report["b.weight"] is report["a.weight"]
    assert "a.weight = b.weight" in str(report)


def test_a_loss_entry_is_used_alone():
    model = layers("a", "b")
    report = audit(model, {"loss": model.a(X).sum(), "logits": model.b(X)})
    assert set(failures(report)) == {"b.weight", "b.bias"} and "`loss` entry" in str(report)


def test_ignore():
    model = layers("a", "spare")
    report = audit(model, model.a(X), ignore=["spare.*", "spare", "nothing"])
    assert report.ok and report["spare.bias"].status == "unreachable"
    assert "'nothing' matches no parameter" in str(report) and "mean 'spare.*'" in str(report)
    assert audit(model, model.a(X), ignore="spare.*").ok


def test_running_the_forward_leaves_no_sign():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    model.register_buffer("calls", torch.zeros(()))
    earlier = model(torch.rand(4, 3))

    def state():
        buffers = {name: buffer.tolist() for name, buffer in model.named_buffers()}
        return buffers, torch.get_rng_state().tolist(), random.getstate()

    def forward():
        model.calls = model.calls + random.random()
        return model(torch.rand(4, 3))

    def failing():
        raise KeyError(forward())

    before = state()
    assert audit(model, forward, ignore="0.bias", verify=True).ok
    with pytest.raises(KeyError):
        audit(model, failing)
    assert state() == before and all(p.grad is None for p in model.parameters())
    earlier.sum().backward()


class Stateful(nn.Module):
    """A cache with its length beside it, a start from the first batch, and carried graphs."""

    def __init__(self):
        super().__init__()
        self.layer, self.length = nn.Linear(3, 3), 1
        self.carrier = nn.Module()
        self.carrier.last, self.extras, self.has_started = (torch.zeros(3),), [], False
        self.carrier.register_buffer("start", torch.zeros(3))
        self.register_buffer("cache", torch.ones(1, 3))
        self.register_buffer("average", torch.zeros(3))

    def forward(self, x):
        if len(x) > self.length:
            self.length = len(x)
            self.register_buffer("cache", torch.ones(len(x), 3).cumsum(0))
        h = (self.layer(x) + self.cache[torch.arange(len(x))]).sum(0)
        if not self.has_started:
            self.carrier.start.data.copy_(h)
            self.has_started = True
        self.carrier.last = (self.carrier.last[0] + h,)
        self.extras.append(h * self.carrier.start)
        return (self.average.mul_(0.9).add_(h) + self.carrier.last[0] + sum(self.extras)).sum()


def test_the_next_step_is_that_of_a_model_that_was_never_audited():
    model, x = Stateful(), torch.rand(4, 3)
    untouched = copy.deepcopy(model)
    assert audit(model, lambda: model(x)).ok
    losses = [each(x) for each in (model, untouched)]
    sum(losses).backward()
    assert torch.equal(*losses) and torch.equal(model.layer.bias.grad, untouched.layer.bias.grad)


def test_a_model_that_sets_itself_up_stays_so():
    model, calls = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), []

    def forward():
        if not hasattr(model, "is_hooked"):
            model[0].register_forward_hook(lambda *_: calls.append(1))
            model.double().is_hooked = True
        return model(torch.rand(4, 3).double())

    audit(model, forward)
    forward()
    assert len(calls) == 2


@pytest.mark.filterwarnings("ignore")
def test_lazy_layers_and_nested_buffers():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
    model.register_buffer("rows", torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))
    report = audit(model, lambda: model[:2](torch.rand(4, 3)), ignore="0.bias", verify=True)
    assert failures(report) == {"2.weight": "unused", "2.bias": "unused"}
    assert report["0.weight"].verified and not model[1].running_mean.any()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("traces", [False, True])
def test_torchscript(traces):
    def convert(module):
        return torch.jit.trace(module, X) if traces else torch.jit.script(module)

    model = convert(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval())
    outer = nn.ModuleDict({"cut": model, "head": convert(nn.Linear(3, 3))})

    def loss():
        return outer.head(outer.cut(X).detach()).sum()

    report = audit(outer, loss, optimizer=torch.optim.SGD(outer.parameters()))
    assert_agrees_with_backward(report, outer, loss())
    assert [group.cause for group in report.groups] == ["detached"]
    assert audit(model, lambda: model(X)).ok


@pytest.mark.filterwarnings("ignore")
def test_an_audit_from_inside_compiled_code():
    model = layers("a", "b")

    @torch.compile(backend="eager")
    def check(x):
        y = model.b(model.a(x).detach())
        reports = audit(model, lambda: model.b(model.a(x).detach())), gradwalk.explain(y, model)
        return *reports, gradwalk.reachable(y, model)

    audited, explained, answers = check(X)
    assert failures(audited) == {"a.weight": "detached", "a.bias": "detached"}
    assert (
        set(failures(explained))
        == {n for n, hit in answers.items() if not hit}
        == set(failures(audited))
    )


def test_a_parameter_converted_after_wrapping_is_named():
    model = layers("a")
    optimizer = torch.optim.SGD(model.parameters())
    model.scale = nn.Parameter(torch.ones(3)).double()
    report = audit(model, lambda: model.a(X) * model.scale, optimizer=optimizer)
    assert failures(report) == {"scale": "not-in-optimizer"}


def test_work_on_another_thread_gets_its_true_cause():
    model = layers("a", "b")

    def forward():
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return pool.submit(lambda: model.b(model.a(X).detach())).result().sum()

    assert set(failures(audit(model, forward)).values()) == {"detached"}


def test_optimizers():
    model = layers("a", "b", "c")
    model.plain_list, model.scale = [nn.Linear(3, 3, bias=False)], leaf()
    critic = nn.Linear(3, 1)
    first = torch.optim.SGD([*model.a.parameters(), *model.c.parameters()])
    second = torch.optim.SGD([model.b.weight, *critic.parameters()])
    model.c = nn.Linear(3, 3)
    loss = critic(model.plain_list[0](model.c(model.b(model.a(leaf(3))))) * model.scale)

    assert audit(model, loss).ok
    assert failures(audit(model, loss, optimizer=[first, second])) == {
        **dict.fromkeys(["b.bias", "c.weight", "c.bias"], "not-in-optimizer"),
        **dict.fromkeys(["plain_list.0.weight", "scale"], "not-in-optimizer"),
        "optimizer.param_groups.0.params.2": "replaced",
        "optimizer.param_groups.0.params.3": "replaced",
    }


def test_terms():
    model = layers("body", "head", "side")

    def losses():
        h = model.body(X)
        main, side = model.head(h).sum(), model.side(h).sum()
        return {"loss": main, "side": side, "penalty": h.detach().norm(), "absent": None}

    report = audit(model, losses, terms=True)
    body = ["body.weight", "body.bias"]
    assert report.terms == {
        "loss": [*body, "head.weight", "head.bias"],
        "side": [*body, "side.weight", "side.bias"],
        "penalty": [],
    }
    assert all(finding.ok for finding in report.findings) and not report.ok
    assert [group.cause for group in report.groups] == ["detached"]
    assert "1 of 3 loss terms trains nothing" in str(report) and "trained by" in str(report)


def test_more_terms_than_one_word_of_bits():
    model = nn.ParameterList(nn.Parameter(torch.ones(1)) for _ in range(70))
    report = audit(model, {f"t{i}": p * 2 for i, p in enumerate(model)}, terms=True)
    assert report.terms == {f"t{i}": [str(i)] for i in range(70)}


def test_terms_see_into_reentrant_checkpoints():
    model = layers("a", "b")

    def losses():
        run = torch.utils.checkpoint.checkpoint
        return {name: run(model[name], leaf(), use_reentrant=True).sum() for name in model}

    assert audit(model, losses, terms=True).terms["b"] == ["b.weight", "b.bias"]


def test_autocast_and_parametrizations(device):
    model = layers("a", "b", "spare").to(device)
    parametrizations.weight_norm(model.a), parametrizations.spectral_norm(model.b)
    parametrizations.orthogonal(model.spare)

    def forward():
        with torch.autocast(device, dtype=torch.bfloat16):
            return model.b(model.a(X.to(device))).sum()

    report = audit(model, forward)
    assert [group.cause for group in report.groups] == ["unused"]
    assert_agrees_with_backward(report, model, forward())


def test_a_compiled_model_is_looked_into():
    class Net(nn.ModuleDict):
        def forward(self, x):
            return self.b(self.a(x).detach())

    model = torch.compile(Net(layers("a", "b")), backend="aot_eager")
    model(X)
    report = audit(model, lambda: model(X))
    assert failures(report) == {"a.weight": "detached", "a.bias": "detached"}
    assert report["_orig_mod.a.bias"] is report["a.bias"] and report.groups[0].file == __file__
    assert "CompiledFunctionBackward" in gradwalk.stats(model(X)).ops


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"model": [leaf()]}, TypeError, "model is of type list"),
        ({"model": nn.ReLU()}, ValueError, "has no parameters"),
        ({"outputs": nn.ReLU()}, TypeError, r"lambda: model\(batch\)"),
        ({"outputs": lambda: None}, TypeError, "holds no tensor"),
        ({"optimizer": "adam"}, TypeError, "optimizer is or holds a str"),
        ({"ignore": [1]}, TypeError, "ignore is or holds a"),
        ({"terms": True}, TypeError, "mapping of named losses"),
        ({"process_group": 0}, TypeError, "process_group is of type int"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        audit(**{"model": layers("a"), "outputs": leaf(), **arguments})


@pytest.mark.filterwarnings("ignore")
def test_fsdp1_on_one_rank_does_not_shard_and_still_trains(tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = FullyShardedDataParallel(nn.Linear(3, 1), device_id=torch.device("cpu"))
        assert audit(model, lambda: model(X).sum()).ok
        model(X).sum().backward()
        assert all(p.grad.any() for p in model.parameters())
    finally:
        dist.destroy_process_group()
