"""What other libraries really do, each in a few lines that need none of them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwalk
from tests.debug.checks import helpers
from tests.debug.checks.helpers import line_of

X = torch.linspace(-1, 1, 32).view(8, 4)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))


def watched(model, loss, optimizer=None, count=4, after_step=lambda: None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    with gradwalk.watch(model, optimizer, **options) as watch:
        for _ in range(count):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            after_step()
    return watch.report


# Healthy programs.


@pytest.mark.parametrize("steps", [3, None])
def test_packed_four_bit_weights_are_no_numbers(steps):
    """As bitsandbytes keeps them with `bnb_4bit_quant_storage=torch.bfloat16`, which QLoRA needs
    under FSDP.
    """

    def unpacked(packed):
        pairs = packed.view(torch.uint8)
        return (torch.stack([pairs // 16, pairs % 16]).view(4, 4) - 7.5) / 8

    class FourBitLinear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, packed):
            ctx.packed = packed
            return x @ unpacked(packed)

        @staticmethod
        def backward(ctx, grad):
            return grad @ unpacked(ctx.packed).T, None

    model = nn.Linear(4, 4)
    pairs = torch.tensor([0xC3, 0x7F, 0x12, 0x34, 0x56, 0x38, 0x9A, 0xBC], dtype=torch.uint8)
    model.packed = nn.Parameter(pairs.view(torch.bfloat16), requires_grad=False)
    report = watched(
        model, lambda: FourBitLinear.apply(model(X), model.packed).square().mean(), steps=steps
    )
    assert model.packed.isnan().any() and model.weight.isfinite().all()
    assert report.ok, report


def test_a_warm_up_of_a_rate_that_is_a_tensor():
    """A compiled or captured optimizer needs such a rate. With a float, the same loop passes."""
    model = net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(1e-5))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 2000))
    report = watched(model, lambda: model(X).square().mean(), optimizer, after_step=schedule.step)
    assert report.ok, report


def test_a_rate_of_zero_that_is_a_tensor_is_named():
    model = net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.0))
    [group] = watched(model, lambda: model(X).square().mean(), optimizer, count=20).groups
    assert "learning rate" in group.message


@pytest.mark.parametrize(
    ("rate", "factor"),
    [(1e-5, lambda step: min(1, step / 2000)), (2.5e-3, lambda step: float(step > 4))],
    ids=["AdamWScheduleFree", "RAdamScheduleFree"],
)
def test_a_warm_up_inside_the_optimizer(rate, factor):
    """As in schedulefree, where `lr` stays as it is. By default, its RAdam takes four steps with a
    rate of 0.
    """

    class ScheduleFree(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            [group] = self.param_groups
            group["k"] += 1
            group["scheduled_lr"] = group["lr"] * factor(group["k"])
            for parameter in group["params"]:
                parameter -= group["scheduled_lr"] * parameter.grad.sign()

    model = net()
    optimizer = ScheduleFree(model.parameters(), {"lr": rate, "k": 0, "scheduled_lr": 0.0})
    report = watched(model, lambda: model(X).square().mean(), optimizer)
    assert report.ok, report


def test_a_table_of_prompts_has_no_experts():
    """As peft's multitask prompt tuning keeps one matrix for each task, of which a run may use only
    some.
    """
    model, tasks = net(), torch.tensor([0, 1])
    model.prompts = nn.Parameter(torch.randn(4, 3, 4))
    report = watched(model, lambda: model(model.prompts.index_select(0, tasks)).square().mean())
    assert report.ok and "expert" not in str(report) and "router" not in str(report), report


# Weights that do not move.


@pytest.mark.parametrize(
    "convert",
    [nn.Module.half, nn.Module.double, lambda model: model.to(memory_format=torch.channels_last)],
    ids=["half", "double", "channels_last"],
)
def test_a_conversion_for_export_is_no_update(convert):
    model = nn.Conv2d(3, 4, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with gradwalk.watch(model, optimizer) as watch:
        for _ in range(6):
            optimizer.zero_grad()
            model(torch.rand(1, 3, 4, 4)).square().mean().backward()
            optimizer.step()
        convert(model)
    assert watch.report["weight"].cause == "no-update", watch.report


@pytest.mark.parametrize("verify", [False, True])
def test_a_term_with_a_factor_of_zero_trains_nothing(verify):
    model = nn.ModuleDict({"head": nn.Linear(4, 1), "critic": nn.Linear(4, 1)})

    def losses():
        return {
            "task": model.head(X).square().mean(),
            "value": 0.0 * model.critic(X).square().mean(),
        }

    report = gradwalk.audit(model, losses, terms=True, verify=verify)
    assert not report.terms["value"], report


# Backward kernels that use their arguments as their results.
# Like a Triton kernel, .data bumps no version.


def test_verify_leaves_a_graph_whose_backward_overwrites_its_saved_tensors():
    """As Liger Kernel's SwiGLU does."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, grad):
            a, b = (saved.data for saved in ctx.saved_tensors)
            for_a, for_b = grad * b, grad * a
            return a.copy_(for_a), b.copy_(for_b)

    model = nn.ModuleDict({"gate": nn.Linear(4, 4), "up": nn.Linear(4, 4)})
    first, second = (Product.apply(model.gate(X), model.up(X)).square().mean() for _ in range(2))
    gradwalk.audit(model, second, verify=True)
    right, after_audit = (
        torch.autograd.grad(loss, model.gate.weight)[0] for loss in (first, second)
    )
    assert torch.equal(right, after_audit)


def test_verify_finds_a_wrong_backward_that_overwrites_its_gradient():
    """Liger Kernel's RMSNorm writes its result there by default."""

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return grad.data.mul_(ctx.saved_tensors[0] ** 2)  # it lacks the factor of 3

    model = nn.Linear(4, 4)
    report = watched(model, lambda: Cube.apply(model(X)).square().mean(), verify=True)
    assert [warning.cause for warning in report.warnings] == ["wrong-gradient"], report


def test_verify_accepts_a_right_backward_that_overwrites_its_gradients():
    """As Liger Kernel's rotary embedding does with those of the queries and the keys."""
    turn = torch.tensor([[0.6, -0.8], [0.8, 0.6]])

    class Rotate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k):
            return q @ turn.to(q), k @ turn.to(k)

        @staticmethod
        def backward(ctx, *grads):
            return tuple(grad.data.copy_(grad @ turn.to(grad).T) for grad in grads)

    model = nn.ModuleDict({"q": nn.Linear(4, 2), "k": nn.Linear(4, 2)})
    report = watched(
        model, lambda: torch.mul(*Rotate.apply(model.q(X), model.k(X))).square().mean(), verify=True
    )
    assert report.ok and not report.warnings, report


def test_a_nan_written_over_the_incoming_gradient_is_no_hooks():
    """Liger Kernel's RMSNorm writes its result there by default."""

    class Absolute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.abs()

        @staticmethod
        def backward(ctx, grad):
            [x] = ctx.saved_tensors
            return grad.data.mul_(x / x.abs())

    model = nn.Linear(4, 4)
    [group] = watched(model, lambda: Absolute.apply(model(X) * (X > 0)).square().mean()).groups
    assert group.cause == "non-finite" and "hook" not in group.message + group.fix, group.message


# NaN and recomputation.


def test_a_step_that_could_take_a_scaler_is_taken_without_one():
    """apex's FusedAdam.step() has a `grad_scaler` argument, and with no scaler applies any
    gradient.
    """

    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure=None, grad_scaler=None):
            for parameter in self.param_groups[0]["params"]:
                parameter -= 0.1 * parameter.grad

    model = nn.Linear(4, 1).half()

    def loss():
        y = model(X.half()).float()  # its gradient overflows
        return (y + 3).square().mean() * 2.0**17

    report = watched(model, loss, Descent(model.parameters(), {"lr": 0.1}))
    assert not model.weight.isfinite().all()
    assert "overflows" in line_of(report.groups[0]) and "no optimizer step" not in str(report), (
        report
    )


@pytest.mark.parametrize("squash", [torch.tanh, torch.sigmoid])
def test_a_saturated_activation_is_no_mask(squash):
    model = nn.Linear(4, 4)

    def loss():
        scale = (model(X) + 100).exp()
        return squash(scale).mean()

    [group] = watched(model, loss).groups
    assert ".exp()" in line_of(group)
    assert "where(" not in group.fix and "drops those places" not in group.message, group.message


@pytest.mark.parametrize("p", [0.1, 0.3])
def test_verify_finds_a_redrawn_dropout_that_ends_a_residual_block(p):
    """The second run stops inside the last op that saves a tensor, which so has no result."""
    model = nn.ModuleDict({"inner": nn.Linear(4, 4), "head": nn.Linear(4, 1)})

    def block(h):
        return h + F.dropout(model.inner(h), p)

    def loss():
        return (
            model.head(checkpoint(block, X, use_reentrant=False, preserve_rng_state=False))
            .square()
            .mean()
        )

    report = watched(model, loss, verify=True)
    assert [group.cause for group in report.groups] == ["recomputed-differently"], report


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("p", [0.1, 0.3])
def test_verify_finds_a_redrawn_dropout_in_a_layer_of_torchs(p, is_reentrant):
    """No line of the program's runs inside this checkpoint."""
    model = nn.Sequential(
        nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 1, 16, dropout=p), nn.Linear(4, 1)
    )

    def loss():
        h = checkpoint(model[1], model[0](X), use_reentrant=is_reentrant, preserve_rng_state=False)
        return model[2](h).square().mean()

    report = watched(model, loss, verify=True)
    assert [group.cause for group in report.groups] == ["recomputed-differently"], report


# Lightning.


def test_fabrics_wrapper_is_not_in_the_names():
    lightning = pytest.importorskip("lightning")
    model = net()
    model, optimizer = lightning.Fabric(accelerator="cpu").setup(
        model, torch.optim.SGD(model.parameters(), lr=0.01)
    )
    report = watched(model, lambda: model(X).square().mean(), optimizer)
    assert [finding.name for finding in report.findings] == list(model.state_dict())


def test_layers_that_are_built_in_configure_model():
    """Either the watch waits for them, or it says why it cannot."""
    lightning = pytest.importorskip("lightning")

    class Late(lightning.LightningModule):
        def configure_model(self):
            self.head, self.spare = nn.Linear(4, 1), nn.Linear(4, 1)

        def training_step(self, batch):
            return self.head(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    model = Late()
    try:
        watch = gradwalk.watch(model)
    except ValueError as error:
        assert "configure_model" in str(error)
        return
    with watch:
        lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(
            model, torch.utils.data.DataLoader(X)
        )
    assert watch.report["head.weight"].ok and watch.report["spare.weight"].cause == "unused", (
        watch.report
    )


def test_a_buffer_that_starts_a_sum_of_losses():
    """As in vector-quantize-pytorch."""
    model = net()
    model.register_buffer("zero", torch.tensor(0.0))
    report = watched(model, lambda: model.zero.requires_grad_() + model(X).square().mean())
    assert report.ok and model.zero.grad is not None, report


def test_a_parameter_that_is_only_read_for_a_number():
    """As in normflows, which also calls forward() directly."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.rate = nn.Linear(4, 1), nn.Parameter(torch.tensor(0.0))

        def forward(self, x):
            self.last_rate = self.rate.item()
            return self.layer(x)

    model = Block()
    [group] = watched(model, lambda: model.forward(X).square().mean()).groups
    assert ".item()" in line_of(group) and "was not called" not in group.message, group.message
    assert watched(model, lambda: (model.forward(X) + model.rate).square().mean()).ok


def test_one_autocast_round_two_models_that_take_turns():
    models = [nn.Linear(4, 1), nn.Linear(4, 1)]
    x, outputs = torch.ones(1, 4), []

    def program():
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
        with torch.autocast("cpu", torch.bfloat16):
            for _ in range(4):
                for model, optimizer in zip(models, optimizers):
                    optimizer.zero_grad()
                    outputs.append(model(x).sum())
                    outputs[-1].backward()
                    optimizer.step()

    report = helpers.watched(program)
    assert outputs[0] == outputs[-2]  # the steps have changed nothing that the model computes
    assert [(group.cause, len(group.findings)) for group in report.groups] == [("replaced", 4)]
