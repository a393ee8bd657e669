"""What a comparison says of runs in one process."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwalk
from gradwalk import compare
from tests import simulated_device
from tests.debug.compare.helpers import (
    adam,
    batches,
    differing,
    net,
    recorded,
    train,
    wrong_by_the_engine,
)
from tests.debug.report.test_html import BROWSER, in_browser


@pytest.fixture
def reference(tmp_path):
    return recorded(tmp_path / "reference.gw")


@pytest.fixture
def port(tmp_path):
    return tmp_path / "port.gw"


def test_a_wrong_backward_is_placed(reference, port, device):
    assert compare(reference, recorded(port, net().to(device))).ok
    report = compare(reference, recorded(port, net(is_broken=True).to(device)))
    [group] = report.groups
    assert (group.stage, group.step, group.module, group.ratio) == (
        "backward",
        1,
        "blocks.1.act",
        None,
    )
    assert differing(report) == wrong_by_the_engine()
    assert json.loads(report.to_json())["groups"][0]["module"] == "blocks.1.act"


def test_an_all_clear_gives_the_tolerance_and_the_difference(reference):
    report = compare(reference, reference)
    assert report.ok and "22 parameters over 3 steps" in str(report) and "0.0005" in str(report)


def test_recording_changes_no_result_and_leaves_no_hook(port):
    models = [nn.Sequential(net(), nn.Dropout(0.5)) for _ in range(2)]
    torch.manual_seed(0)
    train(models[0], adam(models[0]), 14)
    torch.manual_seed(0)
    with gradwalk.watch(models[1], record=port):
        train(models[1], adam(models[1]), 14)
        assert port.exists() and not nn.modules.module._global_forward_hooks
    assert all(map(torch.equal, *(model.parameters() for model in models)))
    assert "over 10 steps" in str(compare(port, port))


def test_more_steps_are_recorded_on_request(port):
    assert "over 12 steps" in str(compare(recorded(port, steps=14, watching={"steps": 12}), port))


@pytest.mark.simulated
def test_a_device_is_waited_for_once_in_each_pass(port):
    def waits(path):
        model = net().to(simulated_device.NAME)
        with simulated_device.counting() as counts, gradwalk.watch(model, record=path):
            train(model, adam(model), 20)
        return counts["waits"]

    assert 0 < waits(port) - waits(None) <= 12


def with_evaluations(model):
    def evaluate():
        model(torch.randn(5, 7))  # with grad, and no backward
        with torch.no_grad():
            model(torch.randn(3, 7))

    train(model, adam(model), before_step=evaluate)


def with_a_closure(model):
    optimizer = adam(model)
    for x, y in batches():

        def closure(x=x, y=y):
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            return loss

        assert optimizer.step(closure).dim() == 0


def with_two_optimizers(model):
    optimizers = [adam(model.blocks), adam(nn.ModuleList([model.stem, model.head]))]
    for x, y in batches():
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()


def with_steps_inside_backward(model):
    optimizers = {p: torch.optim.AdamW([p], 1e-3) for p in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    for x, y in batches():
        F.mse_loss(model(x), y).backward()


def with_checkpoints(is_reentrant):
    def loop(model):
        model.blocks.forward = lambda x: checkpoint(
            lambda h: model.blocks[2](model.blocks[1](model.blocks[0](h))),
            x,
            use_reentrant=is_reentrant,
        )
        train(model, adam(model))

    return loop


def with_a_scaler(is_fused):
    def loop(model):
        optimizer, scaler = adam(model, fused=is_fused), torch.amp.GradScaler("cpu", 256.0)
        for x, y in batches():
            optimizer.zero_grad()
            scaler.scale(F.mse_loss(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()

    return loop


def with_masters(model):
    masters = [p.detach().clone() for p in model.parameters()]
    optimizer = torch.optim.AdamW(masters, 1e-3)
    for x, y in batches():
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for master, parameter in zip(masters, model.parameters()):
            master.grad = parameter.grad
        optimizer.step()
        for master, parameter in zip(masters, model.parameters()):
            parameter.data.copy_(master)


LOOPS = {
    "evaluations": with_evaluations,
    "closure": with_a_closure,
    "two optimizers": with_two_optimizers,
    "steps inside backward": with_steps_inside_backward,
    "checkpoint": with_checkpoints(False),
    "reentrant checkpoint": with_checkpoints(True),
    "scaler": with_a_scaler(False),
    "fused scaler": with_a_scaler(True),
    "masters": with_masters,
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_form_of_the_loop_does_not_matter(reference, port, name):
    def record(model):
        with gradwalk.watch(model, record=port):
            LOOPS[name](model)
        return compare(reference, port)

    assert (report := record(net())).ok, report
    report = record(net(is_broken=True))
    assert (
        differing(report) == wrong_by_the_engine() and report.groups[0].module == "blocks.1.act"
    ), report


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adagrad", "Adafactor", "Muon"])
def test_the_rate_of_any_optimizer(name, tmp_path, port):
    def record(path, rate):
        model = net()
        matrices = [p.requires_grad_(p.dim() == 2) for p in model.parameters()]
        return recorded(
            path, model, getattr(torch.optim, name)([p for p in matrices if p.requires_grad], rate)
        )

    if not hasattr(torch.optim, name):
        pytest.skip("this torch lacks it")
    reference = record(tmp_path / "reference.gw", 1e-2)
    assert (report := compare(reference, record(port, 1e-2))).ok, report
    [group] = compare(reference, record(port, 1.3e-2)).groups
    assert (group.stage, group.step) == ("update", 1) and "`lr` is 0.013, and 0.01" in group.message


def test_a_factor_that_clipping_hides(tmp_path, port):
    def record(path, factor):
        model = net()
        model.head.register_full_backward_pre_hook(lambda module, grads: (grads[0] * factor,))
        return recorded(
            path, model, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        )

    [group] = compare(record(tmp_path / "reference.gw", 1), record(port, 8)).groups
    assert group.stage == "backward" and group.ratio == pytest.approx(8, rel=1e-3)


def test_a_small_factor_under_bfloat16(tmp_path, port):
    def loop(model, optimizer, factor):
        for x, y in batches():
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.mse_loss(model(x).float(), y)
            (loss * factor).backward()
            optimizer.step()

    reference = recorded(tmp_path / "reference.gw")
    assert compare(reference, recorded(port, loop=loop, factor=1)).ok
    [group] = compare(reference, recorded(port, loop=loop, factor=0.95)).groups
    assert group.ratio == pytest.approx(0.95, rel=0.01)


def test_a_function_between_modules_blames_the_module_around_it(reference, port):
    model = net()
    block = model.blocks[1]
    block.forward = lambda x: x + block.down(block.act(block.up(block.norm(x)) * 1.1))
    [group] = compare(reference, recorded(port, model)).groups
    assert (group.stage, group.module) == ("forward", "blocks.1")


def test_a_module_that_only_shares_the_input_of_a_wrong_op_is_not_blamed(tmp_path, port):
    def record(path, slope):
        model = net()
        block = model.blocks[1]
        block.forward = lambda x: (
            block.down(block.up(block.norm(x))) + x.detach() + (x - x.detach()) * slope
        )
        return recorded(path, model)

    [group] = compare(record(tmp_path / "reference.gw", 1.0), record(port, 0.5)).groups
    assert (group.stage, group.module) == ("backward", "blocks.1")


def test_dropout_with_a_split_batch_is_explained(tmp_path, port):
    def record(path, parts):
        model = net()
        model.blocks[0].act = nn.Dropout(0.2)

        def loop(model, optimizer):
            for x, y in batches():
                optimizer.zero_grad()
                for own in reversed(range(parts)):
                    (F.mse_loss(model(x[own::parts]), y[own::parts]) / parts).backward()
                optimizer.step()

        return recorded(path, model, loop=loop)

    [group] = compare(record(tmp_path / "reference.gw", 1), record(port, 2)).groups
    assert (group.stage, group.module) == ("forward", "blocks.0.act") and "p to 0" in group.fix


def test_a_layer_that_is_frozen_in_the_port(reference, port):
    model = net()
    model.blocks[2].up.requires_grad_(False)
    report = compare(reference, recorded(port, model))
    assert differing(report) == {"blocks.2.up.weight", "blocks.2.up.bias"} and "no gradient" in str(
        report
    )


def test_a_nan_in_the_port(reference, port):
    model = net()
    model.head.bias.register_hook(lambda grad: grad * torch.nan)
    assert differing(compare(reference, recorded(port, model))) == {"head.bias"}


def test_a_clamp_outside_the_optimizer(reference, port):
    model = net()

    def loop(model, optimizer):
        for x, y in batches():
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            model.head.bias.data.mul_(0.99)

    report = compare(reference, recorded(port, model, loop=loop))
    assert differing(report) == {"head.bias"} and report.groups[0].stage == "update"


def test_a_loop_without_an_optimizer(tmp_path, port):
    def record(path, model):
        with gradwalk.watch(model, record=path):
            model(next(batches())[0]).square().mean().backward()
        return path

    reference = record(tmp_path / "reference.gw", net())
    assert compare(reference, record(port, net())).ok
    assert compare(reference, record(port, net(is_broken=True))).groups[0].module == "blocks.1.act"


# What cannot be compared.


def test_a_shorter_run_is_incomplete(reference, port):
    report = compare(reference, recorded(port, steps=2))
    assert (
        not report.complete
        and not report.groups
        and "the candidate 2" in " ".join(str(report).split())
    )


def test_a_step_that_a_scaler_skips_is_incomplete(reference, port):
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", 2.0**127)
        for x, y in batches():
            optimizer.zero_grad()
            scaler.scale(F.mse_loss(model(x), y) * 1e3).backward()
            scaler.step(optimizer)
            scaler.update()

    report = compare(reference, recorded(port, loop=loop))
    assert not report.complete and not report.groups and "init_scale" in str(report)


def test_other_names(reference, port):
    model = net()
    model.first, model.stem = model.stem, None
    model.forward = lambda x: model.head(model.blocks(model.first(x)))
    report = compare(reference, recorded(port, model))
    assert (
        not report.complete
        and not report.groups
        and "--rename first=stem" in " ".join(str(report).split())
    )
    assert report["stem.bias"].status == "unknown"
    for rename in ({"first": "stem"}, {"stem": "first"}):
        assert compare(reference, port, rename=rename).ok
    assert compare(reference, port, ignore=["stem.*", "first.*"]).ok


def test_a_prefix(reference, port):
    recorded(port, nn.Sequential(nn.Identity(), net()))
    with pytest.raises(
        ValueError, match=r"port\.gw are records of different models.* --rename 1=\.$"
    ):
        compare(reference, port)
    assert compare(reference, port, rename={"1": ""}).ok


def test_a_tolerance_that_is_given(reference, port):
    model = net()
    model.head.weight.register_hook(lambda grad: grad * 1.01)
    recorded(port, model)
    assert differing(compare(reference, port)) == {"head.weight"}
    assert compare(reference, port, tolerance=0.05).ok


def test_an_ignored_parameter_may_differ(reference, port):
    model = net()
    model.spare = copy.deepcopy(model.head)
    recorded(port, model)
    assert not compare(reference, port).complete and compare(reference, port, ignore="spare.*").ok


@pytest.mark.parametrize(
    "options, error, says",
    [
        ({"tolerance": -1}, ValueError, "tolerance is -1"),
        ({"tolerance": "1"}, TypeError, "tolerance is of type str"),
        ({"rename": ["a=b"]}, TypeError, "rename is no mapping"),
        ({"ignore": 3}, TypeError, "ignore is or holds"),
        ({"ignore": "*"}, ValueError, "every parameter"),
    ],
)
def test_bad_arguments(reference, options, error, says):
    with pytest.raises(error, match=says):
        compare(reference, reference, **options)


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_has_a_heat_map(reference, port, tmp_path):
    page = compare(reference, recorded(port, net(is_broken=True))).to_html()
    seen = in_browser(page, tmp_path)
    assert not seen["overflows"] and "`" not in seen["text"] and "blocks.1.act" in seen["text"]
    assert 0 < seen["hot_cells"] < seen["cells"] / 2


@pytest.mark.parametrize("by_hand", [False, True])
def test_clipping_does_not_spread_the_blame(tmp_path, by_hand):
    def clipped(name, model):
        def clip():
            if not by_hand:
                return nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
            for parameter in model.parameters():
                parameter.grad.mul_(0.01 / norm)

        return recorded(tmp_path / name, model, before_step=clip)

    report = compare(clipped("a.gw", net()), clipped("b.gw", net(is_broken=True)))
    [group] = report.groups
    assert (group.stage, group.module) == ("backward", "blocks.1.act")
    assert differing(report) == wrong_by_the_engine()
