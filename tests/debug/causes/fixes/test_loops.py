"""Each fix for a failing loop is followed, and the engine must then train every weight.

A program gets a model and, if it asks for one, an optimizer. It may return tensors that it kept.
"""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gradwalk
from tests.debug.causes.fixes.editing import Fixes
from tests.debug.causes.fixes.test_cuts import library
from tests.debug.checks.helpers import is_clean, mlp, sgd, watched
from tests.support import leaf

fix = Fixes()
X = torch.linspace(-1, 1, 15).view(5, 3)
INF = float("inf")


def run(program):
    torch.manual_seed(0)
    model = mlp(3)
    initial = {name: p.detach().clone() for name, p in model.named_parameters()}
    given = [sgd(model)] if program.__code__.co_argcount > 1 else []
    return model, initial, program(model, *given)


def trouble(program):
    """The engine's error, or "" if only the outcome is bad, or None if all is well."""
    try:
        model, initial, kept = run(program)
    except RuntimeError as error:
        return str(error)[:30]
    weights = [(model.get_parameter(name), before) for name, before in initial.items()]
    learnt = all(p.isfinite().all() and not torch.equal(p, before) for p, before in weights)
    is_let_go = all(t is None or (t.grad_fn is None and t.isfinite()) for t in tree_leaves(kept))
    return None if learnt and is_let_go else ""


def train(optimizer, loss):
    for _ in range(4):
        optimizer.zero_grad()
        (last := loss().sum()).backward()
        optimizer.step()
    return last.detach()


# Writes in place


@fix("Make a new tensor: `y = y * 2`", "y *= 2", "y = y * 2")
def augmented(model, optimizer):
    y = model(X).exp()
    y *= 2
    y.sum().backward()
    optimizer.step()


@fix("Write into a copy", "exp()", "exp().clone()")
def write_into_a_result(model, optimizer):
    train(optimizer, lambda: model(X).exp().clamp_(max=9))


@fix("a copy: put .clone() on that tensor", "h.sin()", "h.clone().sin()")
def write_into_an_input(model, optimizer):
    h = model(X)
    y = h.sin()
    h[0] = 0
    y.sum().backward()
    optimizer.step()


@fix("with inplace=False, or set", "inplace=True", "inplace=False")
def module_in_place(model, optimizer):
    train(optimizer, lambda: nn.ReLU(inplace=True)(model(X).exp()))


@fix("Pass inplace=False.", "inplace=True", "inplace=False")
def function_in_place(model, optimizer):
    train(optimizer, lambda: F.relu(model(X).exp(), inplace=True))


vendor = library("""
def activate(h, inplace=True):
    y = h.exp()
    return y.relu_() if inplace else y.relu()
""")


@fix("Or turn off the `inplace` setting", "model(X)", "model(X), inplace=False")
def library_in_place(model, optimizer):
    train(optimizer, lambda: vendor.activate(model(X)))


@fix("Compute the failing loss after that", "late.backward()", "model(X).sum().backward()")
def stepped_between(model, optimizer):
    late = model(X).sum()
    model(X).sum().backward()
    optimizer.step()
    late.backward()


@fix("when each step ends, and drop", "(retain_graph=True)", "(); state = state.detach()")
def retained_state(model, optimizer):
    state = X
    for _ in range(3):
        state = model(state)
        state.sum().backward(retain_graph=True)
        optimizer.step()
        optimizer.zero_grad()


@fix("Compute it anew each time", "retain_graph=True", "", "features.square", "model(X).square")
def retained_features(model, optimizer):
    features = model(X)
    for _ in range(3):
        features.square().sum().backward(retain_graph=True)
        optimizer.step()
        optimizer.zero_grad()


@fix("Write into the whole tensor by an index", "in y:", "in range(5):", "row[0]", "y[row, 0]")
def write_into_a_row(model, optimizer):
    y = model(X)
    for row in y:
        row[0] = 0
    y.sum().backward()
    optimizer.step()


@fix("Correct this line of backward", "x < 0", "(x < 0).all()")
def backward_raises(model, optimizer):
    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            [x] = ctx.saved_tensors
            return grad / 2 if x < 0 else grad

    train(optimizer, lambda: Step.apply(model(X)))


# A second backward


@fix("If it is a state, ", "optimizer.step()", "optimizer.step(); state = state.detach()")
@fix("detach it when each step ends", "optimizer.step()", "optimizer.step(); state.detach_()")
def carried(model, optimizer):
    state = X
    for _ in range(3):
        state = model(state).tanh()
        state.sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@fix("move this line into the loop", "features.square", "model(X).square")
def computed_once(model, optimizer):
    features = model(X)
    train(optimizer, lambda: features.square())


@fix(
    "Or add up the losses",
    "for power in (1, 2, 3):\n        (features**power).sum().backward()",
    "sum((features**power).sum() for power in (1, 2, 3)).backward()",
)
def accumulated_on_one_forward(model, optimizer):
    features = model(X)
    for power in (1, 2, 3):
        (features**power).sum().backward()
    optimizer.step()


@fix("Add the losses", "first.backward()\n    second.backward()", "(first + second).backward()")
@fix("give retain_graph=True", "first.backward()", "first.backward(retain_graph=True)")
def two_losses(model, optimizer):
    h = model(X)
    first, second = h.sum(), h.square().sum()
    first.backward()
    second.backward()
    optimizer.step()


@fix("give that loss a .detach() of it", "critic(fake).mean", "critic(fake.detach()).mean")
def two_updates(model, optimizer):
    critic = mlp()
    for_critic, fake = sgd(critic), model(X)
    critic(fake).mean().backward()
    for_critic.step()
    critic(fake).sum().backward()
    optimizer.step()


@fix("to each call of autograd.grad", "model[0].bias)", "model[0].bias, retain_graph=True)")
def gradient_first(model, optimizer):
    loss = model(X).square().mean()
    torch.autograd.grad(loss, model[0].bias)
    loss.backward()
    optimizer.step()


@fix("Compute the loss again", "loss.backward()", "model(X).square().mean().backward()")
def same_loss_at_each_step(model, optimizer):
    loss = model(X).square().mean()
    for _ in range(2):
        loss.backward()
        optimizer.step()


@fix("Call backward() on it once", "loss.backward()  # again", "")
def same_loss_twice(model, optimizer):
    loss = model(X).square().mean()
    loss.backward()
    loss.backward()  # again
    optimizer.step()


@fix("Run this part uncompiled", 'torch.compile(torch.sin, backend="aot_eager")', "torch.sin")
def compiled_twice(model, optimizer):
    def loss():
        y = torch.compile(torch.sin, backend="aot_eager")(h := model(X))
        return torch.autograd.grad(y.square().sum(), h, create_graph=True)[0] + h

    train(optimizer, loss)


# Kept graphs


@fix("Put .detach() on the tensor that goes into it", "+= loss", "+= loss.detach()")
def running_total(model, optimizer):
    total = 0
    for _ in range(5):
        (loss := model(X).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss
    return total


@fix("Store `tensor.detach()`", "append(loss)", "append(loss.detach())")
def list_of_losses(model, optimizer):
    losses = []
    for _ in range(5):
        (loss := model(X).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss)
    return losses


# Optimizers


@fix("Give it to the optimizer", "sgd(model[0])", "sgd(model)")
def not_held(model):
    train(sgd(model[0]), lambda: model(X))


@fix("so make it a list", "= model.parameters()", "= list(model.parameters())")
def spent_iterator(model):
    weights, head = model.parameters(), mlp()
    for _ in range(2):
        optimizer = torch.optim.SGD([*weights, *head.parameters()], lr=0.01)
        halfway = model[0].bias.detach().clone()
        train(optimizer, lambda: head(model(X)))
    return torch.tensor(INF if torch.equal(halfway, model[0].bias) else 0)


@fix(
    "Call zero_grad() before backward()",
    "# <-",
    "optimizer.zero_grad()",
    "optimizer.zero_grad()  #",
    "#",
)
def cleared(model, optimizer):
    for _ in range(4):
        # <-
        model(X).sum().backward()
        optimizer.zero_grad()  # too late
        optimizer.step()


@fix("Add it to `inputs`", "model[0].parameters()", "model.parameters()")
def left_out_of_inputs(model, optimizer):
    for _ in range(4):
        model(X).sum().backward(inputs=list(model[0].parameters()))
        optimizer.step()
        optimizer.zero_grad()


@fix(
    "Keep layers in nn.ModuleList",
    "model.extra = [nn.Linear(3, 3)]",
    "model.extra = nn.ModuleList([nn.Linear(3, 3)])",
)
def layers_in_a_list(model):
    model.extra = [nn.Linear(3, 3)]
    before = model.extra[0].weight.detach().clone()
    train(sgd(model), lambda: model.extra[0](model[2](model[1](model[0](X)))))
    return 1 / (model.extra[0].weight.detach() - before).norm()


@fix(
    "Build the optimizer after the last change",
    "optimizer = sgd(model)",
    "pass",
    "train(optimizer",
    "train(sgd(model)",
)
def head_replaced_after_the_optimizer(model):
    head = nn.Linear(4, 3)
    optimizer = sgd(model)
    head.load_state_dict(model[2].state_dict())
    model[2] = head
    train(optimizer, lambda: model(X))


@fix("Call .requires_grad_() on these", "model[0].requires_grad_(False)", "pass")
def frozen_group(model):
    model[0].requires_grad_(False)
    groups = [{"params": layer.parameters()} for layer in (model[0], model[2])]
    train(torch.optim.SGD(groups, lr=0.01), lambda: model(X))


@fix("assign them to .grad", "_ = grad", "weight.grad = grad")
def gradients_never_assigned(model, optimizer):
    for _ in range(4):
        weights = list(model.parameters())
        for weight, grad in zip(weights, torch.autograd.grad(model(X).sum(), weights)):  # noqa: B007
            _ = grad
        optimizer.step()


@fix("Give that term a weight other than zero", " * 0", " * 0.1")
def loss_times_zero(model, optimizer):
    train(optimizer, lambda: model(X) * 0)


@fix("they may be saturated, clamped, masked", "zeros", "ones")
def loss_masked_out(model, optimizer):
    train(optimizer, lambda: model(X) * torch.zeros(3))


@fix("Check for a loss that is constant", "grad * 0", "grad")
def gradients_set_to_zeros(model, optimizer):
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: grad * 0)

    train(optimizer, lambda: model(X))


@fix("Take the power of `base.abs()`", "(X - 2) **", "(X - 2).abs() **")
def negative_base(model, optimizer):
    return train(optimizer, lambda: (X - 2) ** (model(X) - model(X).detach() + 2))


# NaN and Inf


def keep():
    return torch.arange(5)[:, None] > 0


@fix("`torch.log(x.clamp_min(1e-12))`", ".log()", ".clamp_min(1e-12).log()")
def log(model, optimizer):
    return train(optimizer, lambda: (model(X) + 3 * X).relu().log())


@fix("`x.clamp_min(1e-12).sqrt()`", ".sqrt()", ".clamp_min(1e-12).sqrt()")
def sqrt_of_negative(model, optimizer):
    return train(optimizer, lambda: (model(X) + 3 * X).sqrt())


@fix("`x.clamp_min(1e-12) ** p`", "X) **", "X).clamp_min(1e-12) **")
def fractional_power(model, optimizer):
    return train(optimizer, lambda: (model(X) + 3 * X) ** 1.5)


@fix("`a / (b + 1e-8)`", "/ keep()", "/ (keep() + 1e-8)")
def division(model, optimizer):
    return train(optimizer, lambda: model(X) * keep() / keep())


@fix("`x.clamp_max(10).exp()`", ".exp()", ".clamp_max(10).exp()")
def exp(model, optimizer):
    return train(optimizer, lambda: (model(X) + 100 * keep()).exp())


@fix("Keep it inside", ".acos()", ".clamp(-1 + 1e-6, 1 - 1e-6).acos()")
def acos_outside(model, optimizer):
    return train(optimizer, lambda: (model(X) + 3 * ~keep()).acos())


@fix("divide it by `max(count, 1)`", "model(X)[:0].mean()", "model(X)[:0].sum() / max(0, 1)")
def empty_mean(model, optimizer):
    return train(optimizer, lambda: model(X)[:0].mean() + model(X))


@fix("Pass correction=0", "var(0)", "var(0, correction=0)")
def variance_of_one(model, optimizer):
    return train(optimizer, lambda: model(X)[:1].var(0) + model(X))


@fix("pass log_target=True", "X.log_softmax(1))", "X.log_softmax(1), log_target=True)")
def kl_div(model, optimizer):
    return train(optimizer, lambda: F.kl_div(model(X).log_softmax(1), X.log_softmax(1)))


@fix("pass zero_infinity=True", "(2, 9))", "(2, 9), zero_infinity=True)")
def ctc(model, optimizer):
    def loss():
        logs = model(X).log_softmax(1)[:, None].expand(5, 2, 3)
        return F.ctc_loss(logs, torch.ones(2, 9, dtype=torch.long), (5, 5), (2, 9))

    return train(optimizer, loss)


@fix("Stay in float32, use bfloat16", ".half()", ".bfloat16()")
def cast(model, optimizer):
    return train(optimizer, lambda: (model(X) + 1e6).half().float())


@fix("If it runs in float16, use bfloat16", ".half()", ".bfloat16()")
def overflow(model, optimizer):
    return train(optimizer, lambda: ((model(X) + 300).half() * 300).float() / 300)


@fix("Check that its arguments are in its domain", ".fmod(0)", ".fmod(9)")
def outside_the_domain(model, optimizer):
    return train(optimizer, lambda: model(X).fmod(0))


@fix("or make it with zeros()", "torch.empty(", "torch.zeros(")
def uninitialised(model, optimizer):
    was = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # so that empty() gives NaN
    try:
        return train(optimizer, lambda: model(X) * (1 + torch.empty(3)))
    finally:
        torch.use_deterministic_algorithms(was)


@fix("Fill with a finite number", "-INF", "-1e4")
def filled(model, optimizer):
    return train(optimizer, lambda: model(X).masked_fill(~keep(), -INF))


@fix("use torch.nan_to_num()", "model(data)", "model(torch.nan_to_num(data))")
def bad_data(model, optimizer):
    data = torch.tensor([[1.0, 2.0, float("nan")]])
    return train(optimizer, lambda: model(data))


@fix("Mask before the computation", "h.sqrt()", "torch.where(h > 0, h, 1.0).sqrt()")
def masked_branch(model, optimizer):
    return train(optimizer, lambda: torch.where((h := model(X) + 3 * X) > 0, h.sqrt(), 0.0))


@fix("such as torch.finfo(dtype).min / 2", "-INF", "torch.finfo(X.dtype).min / 2")
def every_key_masked(model, optimizer):
    return train(optimizer, lambda: model(X).masked_fill(~keep(), -INF).softmax(1)[:, 0])


@fix("such as -1e4, or set those places", "-INF", "-1e4")
def zero_times_mask(model, optimizer):
    return train(optimizer, lambda: model(X).masked_fill(~keep(), -INF) * keep())


@fix("`(x + 1e-12).sqrt()`", "keep()).sqrt", "keep() + 1e-12).sqrt")
def sqrt_at_zero(model, optimizer):
    return train(optimizer, lambda: (model(X).square() * keep()).sqrt())


@fix("`(x + 1e-8) ** p`", "keep()) **", "keep() + 1e-8) **")
def power_at_zero(model, optimizer):
    return train(optimizer, lambda: (model(X).square() * keep()) ** 0.4)


@fix("Stay short of those", "~keep()).acos", "~keep()).clamp(-1 + 1e-6, 1 - 1e-6).acos")
def acos_at_one(model, optimizer):
    return train(optimizer, lambda: (model(X).tanh() * keep() + ~keep()).acos())


@fix("Stay above that", "+ 1).acosh", "+ 1).clamp_min(1 + 1e-6).acosh")
def acosh_at_one(model, optimizer):
    return train(optimizer, lambda: (model(X).square() * keep() + 1).acosh())


@fix(
    "such as 1e-7, to both arguments",
    "atan2(h, 2 * h.abs())",
    "atan2(h + 1e-7, 2 * h.abs() + 1e-7)",
)
def atan2_at_the_origin(model, optimizer):
    def loss():
        h = model(X) * (keep() + 1e-22)
        return torch.atan2(h, 2 * h.abs()) + h

    return train(optimizer, loss)


@fix("as in `x.clamp_min(1e-8)`", ".log()", ".clamp_min(1e-8).log()")
def log_next_to_zero(model, optimizer):
    return train(optimizer, lambda: (model(X).exp() * keep() + 1e-40).log())


@fix("Add a little noise to the matrix", "torch.eye(3)", "(torch.eye(3) + torch.rand(3, 3) / 10)")
def equal_eigenvalues(model, optimizer):
    def loss():
        matrix = model(X).exp().sum() * torch.eye(3)
        return torch.linalg.eigh(matrix).eigenvectors + model(X)[:3]

    return train(optimizer, loss)


@fix("division by zero in that hook", "/ 0", "/ 2")
def hook(model, optimizer):
    def loss():
        (y := model(X)).register_hook(lambda grad: grad / 0)
        return y

    return train(optimizer, loss)


@fix("Look at gradient hooks", "div_(0)", "div_(2)")
def hook_on_a_weight(model, optimizer):
    def spoil(weight):
        weight.grad.div_(0)

    model[0].bias.register_post_accumulate_grad_hook(spoil)
    return train(optimizer, lambda: checkpoint(model, leaf(5, 3), use_reentrant=True))


@fix("or an overflow in that backward", "/ 0", "/ 2")
def function(model, optimizer):
    class Half(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: h / 2)
        backward = staticmethod(lambda ctx, grad: grad / 0)

    return train(optimizer, lambda: Half.apply(model(X)))


@fix("Use bfloat16, or let a GradScaler", ".half()", ".bfloat16()")
def gradient_overflows(model, optimizer):
    return train(optimizer, lambda: (model(X) * 1e-5).half().float() * 1e5)


@fix("away from where its derivative is infinite", ".logit()", ".logit(eps=1e-6)")
def logit_next_to_zero(model, optimizer):
    return train(optimizer, lambda: (model(X).sigmoid() * keep() + 1e-40).logit())


BROKEN = nn.Linear(3, 3)
nn.init.constant_(BROKEN.bias, float("nan"))


@fix("Initialise them", "# as loaded", "BROKEN.reset_parameters()")
def spoilt_weights(model):
    # as loaded
    return train(sgd(model, BROKEN), lambda: BROKEN(model(X)))


@fix("Check the learning rate", "lr=INF", "lr=0.01")
def learning_rate(model):
    return train(torch.optim.SGD(model.parameters(), lr=INF), lambda: model(X))


@fix("Keep the weights in float32 and use autocast", "half()", "bfloat16()")
def adam_in_half(model):
    adam = torch.optim.Adam(model.half().parameters(), lr=0.1)
    return train(adam, lambda: model((X * torch.tensor([0, 1, 1])).half()))


@fix("Take the NaN out before this line", "target)", "target.nan_to_num())")
def nan_for_missing_targets(model, optimizer):
    target = X.masked_fill(X > 0, torch.nan)
    return train(optimizer, lambda: (model(X) - target) ** 2 * (X <= 0))


# Weights that stand still


@fix("Give the optimizer a rate above 0", "lr=0.0", "lr=0.1")
def rate_of_zero(model):
    train(torch.optim.SGD(model.parameters(), lr=0.0), lambda: model(X))


@fix("Raise the learning rate", "lr=1e-30", "lr=0.1")
def tiny_rate(model):
    train(torch.optim.SGD(model.parameters(), lr=1e-30), lambda: model(X))


@fix("run the forward pass under torch.autocast", "torch.bfloat16  # of", "torch.float32  # of")
def rounded_away(model):
    dtype = torch.bfloat16  # of the weights
    first = [p.detach().clone() for p in model.to(dtype).parameters()]
    forward = torch.autocast("cpu", torch.bfloat16)(model)
    train(torch.optim.SGD(model.parameters(), lr=1e-6), lambda: forward(X))
    return torch.tensor(INF if any(map(torch.equal, first, model.parameters())) else 0)


@fix("Make step() write every parameter", "parameter = parameter - ", "parameter.data -= ")
def step_makes_new_tensors(model):
    class Descent(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter = parameter - 0.1 * parameter.grad

    train(Descent(model.parameters(), {"lr": 0.1}), lambda: model(X))


@fix("Update it too", "[:-1]", "")
def updated_by_hand(model):
    for _ in range(4):
        model.zero_grad()
        model(X).sum().backward()
        for parameter in list(model.parameters())[:-1]:
            parameter.data -= 0.1 * parameter.grad


@fix("Copy each master back", "pass  # after", "parameter.data.copy_(master)")
def masters_stay_apart(model):
    masters = {p: p.detach().clone() for p in model.parameters()}
    optimizer = torch.optim.SGD(masters.values(), lr=0.1)
    for _ in range(4):
        model.zero_grad()
        model(X).sum().backward()
        for parameter, master in masters.items():
            master.grad = parameter.grad.clone()
        optimizer.step()
        for parameter, master in masters.items():  # noqa: B007
            pass  # after


@fix("Hand the gradient over", "pass  # before", "master.grad = parameter.grad.float()")
def masters_get_nothing(model):
    masters = {p: p.detach().clone() for p in model.parameters()}
    optimizer = torch.optim.SGD(masters.values(), lr=0.1)
    for _ in range(4):
        model.zero_grad()
        model(X).sum().backward()
        for parameter, master in masters.items():  # noqa: B007
            pass  # before
        optimizer.step()
        for parameter, master in masters.items():
            parameter.data.copy_(master)


# Other errors


@fix("Give the Function a backward", "Double.apply(model(X))", "2 * model(X)")
def function_without_backward(model, optimizer):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

    train(optimizer, lambda: Double.apply(model(X)))


@fix("Reduce it to one number", "model(X).backward", "model(X).mean().backward")
def loss_is_no_scalar(model, optimizer):
    model(X).backward()
    optimizer.step()


@fix("Check the tensors that this line is given", "grad.view(7)", "grad")
def hook_raises(model, optimizer):
    y = model(X)
    y.register_hook(lambda grad: grad.view(7))
    y.sum().backward()
    optimizer.step()


# Stop-gradients that are right


@fix("Keep the estimator as it is", "# and so", "+ (hard - soft.detach()).square()")
def codebook_behind_an_estimator(model, optimizer):
    def loss():
        soft, hard = model[0](X)[:, :3], model[2](torch.ones(5, 4))
        return (soft + (hard - soft).detach()).square()  # and so

    train(optimizer, loss)


@fix("train the baseline by a term of its own", "# and so", "+ (X - value).square()")
def baseline_without_a_term(model, optimizer):
    def loss():
        log_prob, value = model[0](X)[:, :3].log_softmax(1), model[2](torch.ones(5, 4))
        return -(X - value.detach()) * log_prob  # and so

    train(optimizer, loss)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", fix, ids=str)
def test_the_fix_makes_the_loop_train(case):
    error = trouble(case.program)
    assert error is not None
    report = watched(lambda: run(case.program), None, error)
    [group] = report.groups or report.warnings
    assert case.says in group.fix, report
    followed = case.followed()
    assert trouble(followed) is None
    assert is_clean(watched(lambda: run(followed), None))


def test_no_detach_is_advised_where_an_optimizer_would_be_left_with_nothing():
    def program(is_held):
        encoder, head = nn.Linear(3, 3), nn.Linear(3, 1)
        features = encoder(X).tanh()
        train(sgd(head, encoder) if is_held else sgd(head), lambda: head(features))

    fixes = [watched(lambda: program(held), raises="second time").groups[0].fix for held in (0, 1)]  # noqa: B023
    assert ["put .detach() on it" in each for each in fixes] == [True, False]


def test_a_target_network_stays_without_grad():
    model = nn.ModuleDict({"online": mlp(), "target": mlp()})

    def loss():
        with torch.no_grad():
            target = model.target(X)
        return (model.online(X) - target).square()

    [group] = watched(lambda: train(sgd(model), loss)).groups
    assert "Keep grad mode off" in group.fix and len(group.findings) == 4
    model.target.requires_grad_(False)
    assert is_clean(watched(lambda: train(sgd(model.online), loss)))


def test_nothing_is_to_be_frozen_that_autograd_grad_is_asked_about():
    model = mlp()
    with gradwalk.trace():
        loss = model[2](model[:2](X).detach()).sum()
        [group] = gradwalk.explain(loss, list(model.parameters())).groups
    assert "freeze" not in group.fix and "out of `inputs`" in group.fix
    assert all(each is not None for each in torch.autograd.grad(loss, list(model[2].parameters())))


def test_an_attribute_that_is_registered_elsewhere_gets_another_name():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = nn.Linear(3, 3), nn.Linear(3, 1)
            self.scale = nn.Parameter(torch.ones(3))

        def forward(self, x):
            self.scale = nn.Parameter(self.layer(x).mean(0))
            return self.head(x * self.scale)

    model = Scaled()
    fixes = [group.fix for group in gradwalk.audit(model, lambda: model(X).sum()).groups]
    assert any("another name" in each for each in fixes), fixes
    with pytest.raises(TypeError, match="cannot assign"):
        model.scale = model.layer(X).mean(0)


@pytest.mark.parametrize("casts_anew", [False, True])
def test_a_cast_that_is_made_once(casts_anew):
    model, casts, losses = nn.Linear(3, 1), {}, []

    def loss():
        if casts_anew or not casts:
            casts.update({name: p.double() for name, p in model.named_parameters()})
        result = F.linear(X.double(), **casts).square().mean()
        losses.append(result.item())
        return result

    report = watched(lambda: train(sgd(model), loss))
    assert (len(set(losses)) > 1) == casts_anew
    assert is_clean(report) if casts_anew else "Cast it anew" in report.groups[0].fix


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_loss_that_is_a_sum_over_no_terms(is_fixed):
    model = mlp()
    with (
        contextlib.suppress(AttributeError),
        gradwalk.watch(model, optimizer := sgd(model)) as watch,
    ):
        for rows in (2, 2, 2, 2, 2, 0, 2, 2):
            optimizer.zero_grad()
            y = model(X)
            sum(y[:rows], y[:0].sum() if is_fixed else 0).backward()
            optimizer.step()
    report = watch.report
    assert report.ok if is_fixed else "Keep the loss a tensor" in report.groups[0].fix, report


def test_a_running_mean_whose_first_value_has_a_graph():
    def program():
        model, mean = mlp(), None
        optimizer = sgd(model)
        for _ in range(8):
            optimizer.zero_grad()
            (loss := model(X).square().mean()).backward()
            optimizer.step()
            mean = loss if mean is None else 0.9 * mean + 0.1 * loss.detach()
        assert gradwalk.stats(mean).nodes > 14

    assert "its first value" in watched(program).warnings[0].fix
