import pytest
import torch
from torch import nn

import gradwalk
from gradwalk import watch
from gradwalk._debug import clock, trace
from gradwalk._debug.session import tracing
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.torch_ import patches
from gradwalk._debug.watch import Watch
from tests.support import failures, leaf

X = torch.ones(2, 3)


def setup(*names):
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in names})
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def test_never_reached_and_sometimes_reached_are_told_apart():
    model, optimizer = setup("cut", "rare", "head")
    with watch(model, optimizer) as w:
        for step in range(5):
            assert bool(trace._open) == (step < 3)
            optimizer.zero_grad(set_to_none=False)
            h = model.cut(X).detach()
            model.head(model.rare(h) if step in (1, 4) else h).sum().backward()
            optimizer.step()
    assert failures(w.report) == {"cut.weight": "detached", "cut.bias": "detached"}
    assert w.report.groups[0].file == __file__
    assert "only 2 of 5 steps; in the others: unused" in w.report["rare.bias"].message


def test_accumulation_and_closures_raise_no_alarm():
    model, optimizer = setup("a", "b")

    def closure():
        for layer in model.values():
            layer(X).sum().backward()

    with watch(model) as w:
        for _ in range(3):
            optimizer.step(closure)
    assert w.report.ok and "only" not in str(w.report) and "3 optimizer steps" in str(w.report)


@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.parametrize("given", [False, True])
def test_a_gan_whose_critic_steps_more_often(broken, given):
    model, _ = setup("maker", "critic")
    for_maker, for_critic = (torch.optim.Adam(part.parameters()) for part in model.values())
    del _
    with watch(model, [for_maker, for_critic] if given else None) as w:
        for step in range(15):
            fake = model.maker(X)
            model.critic.requires_grad_(True)
            model.critic(fake.detach()).sum().backward()
            for_critic.step()
            if step % 5 == 4:
                model.critic.requires_grad_(False)
                (model.critic(fake.data if broken else fake) + leaf()).sum().backward()
                for_maker.step()
    assert [(group.cause, len(group.findings)) for group in w.report.groups] == [
        ("detached", 2)
    ] * broken
    assert "only" not in "".join(f.message for f in w.report.findings if f.ok)
    assert not broken or "fake.data" in str(w.report)


@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize("freezes", [False, True])
@pytest.mark.parametrize("broken", [False, True])
def test_a_gan_that_freezes_the_maker_or_clears_what_the_critics_turn_left(
    broken, freezes, to_none
):
    model, _ = setup("maker", "critic")
    for_maker, for_critic = (torch.optim.SGD(part.parameters(), 0.1) for part in model.values())
    before = model.maker.weight.clone()
    with watch(model, [for_maker, for_critic]) as w:
        for step in range(15):
            model.maker.requires_grad_(not freezes)
            model.critic(model.maker(X)).sum().backward()
            for_critic.step()
            if step % 5 == 4:
                model.maker.requires_grad_().zero_grad(to_none)
                fake = model.maker(X)
                model.critic(fake.detach() if broken else fake).sum().backward()
                for_maker.step()
    assert torch.equal(model.maker.weight, before) == broken
    assert w.report["maker.weight"].cause == ("detached" if broken else None)


def test_an_optimizer_that_never_steps_is_named():
    model, _ = setup("a", "b")
    given = [torch.optim.SGD(part.parameters()) for part in model.values()]
    with watch(model, given) as w:
        model.b(model.a(X)).sum().backward()
        given[1].step()
    assert "optimizer of a.weight, a.bias took no step" in str(w.report)


def test_an_optimizer_made_anew_for_each_round_ends_the_watch():
    model, _ = setup("a")
    with watch(model) as w:
        for _ in range(3):
            model.a(X).sum().backward()
            torch.optim.SGD(model.parameters()).step()
        assert not trace._open
    assert w.report.ok and "3 optimizer steps" in str(w.report)


def test_a_parameter_that_no_optimizer_holds():
    model, optimizer = setup("a")
    model["b"] = nn.Linear(3, 3, bias=False)
    with watch(model, optimizer, ignore="a.none") as w:
        model.b(model.a(X)).sum().backward()
        optimizer.step()
    assert failures(w.report) == {"b.weight": "not-in-optimizer"} and "a.none" in str(w.report)


def test_gradients_set_by_hand_count():
    model, optimizer = setup("a", "b")
    with watch(model, optimizer, steps=2) as w:
        for _ in range(2):
            model.a(X).sum().backward()
            for parameter in model.b.parameters():
                (parameter.grad,) = torch.autograd.grad(model.b(X).sum(), parameter)
            optimizer.step()
    assert w.report.ok and "only" not in str(w.report)


def watched(model, optimizer, step):
    """The report on three steps, and the parameters that they left unchanged."""
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    with watch(model, optimizer) as w:
        for _ in range(3):
            optimizer.zero_grad()
            step()
    return w.report, {name for name, p in model.named_parameters() if torch.equal(p, before[name])}


def test_a_loop_on_autograd_grad():
    model, optimizer = setup("a", "b")

    def step():
        loss = model.b(model.a(X).detach()).sum()
        grads = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
        for parameter, grad in zip(model.parameters(), grads):
            parameter.grad = grad
        optimizer.step()

    report, unchanged = watched(model, optimizer, step)
    assert failures(report) == dict.fromkeys(unchanged, "detached") and len(unchanged) == 2


def test_an_inner_gradient_does_not_count_as_training():
    model, optimizer = setup("a", "b")

    def step():
        (inner,) = torch.autograd.grad(model.a(X).square().sum(), model.a.weight)
        model.b(inner).sum().backward()
        optimizer.step()

    report, unchanged = watched(model, optimizer, step)
    assert failures(report) == dict.fromkeys(unchanged, "no-create-graph") and len(unchanged) == 2


def test_parameters_that_backward_is_told_to_leave_out():
    model, optimizer = setup("a", "b")

    def step():
        model.b(model.a(X)).sum().backward(inputs=list(model.b.parameters()))
        optimizer.step()

    report, unchanged = watched(model, optimizer, step)
    assert failures(report) == dict.fromkeys(unchanged, "left-out") and len(unchanged) == 2


@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize("too_soon", [False, True])
def test_gradients_cleared_before_or_by_the_step(too_soon, to_none):
    model, optimizer = setup("a")
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())

    def step():
        model.a(X).sum().backward()
        if too_soon:
            optimizer.zero_grad(to_none)
        optimizer.step()

    report, unchanged = watched(model, optimizer, step)
    assert failures(report) == dict.fromkeys(unchanged, "not-in-optimizer")
    assert len(unchanged) == 2 * too_soon


def test_master_weights_raise_no_alarm():
    model, _ = setup("a")
    masters = {p: p.detach().double().requires_grad_() for p in model.parameters()}
    optimizer = torch.optim.SGD(masters.values(), lr=0.1)

    def step():
        model.a(X).sum().backward()
        for parameter, master in masters.items():
            master.grad = parameter.grad.double()
        optimizer.step()
        for parameter, master in masters.items():
            parameter.data.copy_(master)

    report, unchanged = watched(model, optimizer, step)
    assert report.ok and not unchanged and len(report.findings) == 2 and "and move" in str(report)


def test_a_replaced_parameter_with_its_old_gradient_is_no_master():
    model, optimizer = setup("a")
    with watch(model, optimizer) as w:
        for _ in range(3):
            model.a(X).sum().backward()
            optimizer.step()
            model.a.bias = nn.Parameter(model.a.bias.detach())
    assert failures(w.report)["a.bias"] == "not-in-optimizer"


def test_steps_without_a_backward_pass_are_counted():
    model, optimizer = setup("a")
    assert "3 optimizer steps and no backward" in str(watched(model, optimizer, optimizer.step)[0])


def test_a_loop_that_never_steps_is_let_go(monkeypatch):
    monkeypatch.setattr(clock, "_MOST_PASSES", 20)
    monkeypatch.setattr(tracing, "_MAX_OPS", 50)
    model, _ = setup("a", "spare")
    with watch(model) as w:
        for _ in range(25):
            model.a(X).sum().backward()
            assert all(trace.ops <= 50 for trace in trace._open)
        assert not trace._open
    assert set(failures(w.report).values()) == {"unused"} and "no optimizer step" in str(w.report)


def test_a_fault_of_gradwalks_does_not_stop_the_program(monkeypatch):
    monkeypatch.setattr(tracing.Tracing, "before_pass", lambda *_: 1 / 0)
    model, optimizer = setup("a")
    with watch(model, optimizer) as w:
        model.a(X).sum().backward()
    assert model.a.bias.grad is not None and "ZeroDivisionError" in str(w.report)


def test_watches_that_end_out_of_order_leave_no_hook():
    before = torch.optim.Optimizer.add_param_group
    watches = [watch(setup("a")[0]).__enter__() for _ in range(2)]
    for each in watches:
        each.__exit__()
    assert torch.optim.Optimizer.add_param_group is before and not patches.around_backward.listeners


def test_bad_arguments():
    model, optimizer = setup("a")
    with pytest.raises(ValueError, match="steps is 0"):
        gradwalk.watch(model, steps=0)
    with pytest.raises(TypeError, match="model is of type SGD"):
        gradwalk.watch(optimizer)


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize(
    "pattern, left", [("spare.*", 0), ("model.spare.*", 0), ("model.model.*", 2), ("*head*", 2)]
)
def test_ignore_matches_with_or_without_the_models_variable(pattern, left, several):
    def program():
        model = nn.ModuleDict({"model": nn.Linear(3, 3), "spare": nn.Linear(3, 3)})
        other = nn.Linear(3, 3) if several else nn.Identity()
        optimizer = torch.optim.SGD([*model.parameters(), *other.parameters()])
        for _ in range(3):
            other(model.model(torch.ones(3))).sum().backward()
            optimizer.step()

    with Watch(Everywhere(), 3, pattern) as watched:
        program()
    assert len(failures(watched.report)) == left
