"""Healthy loops that look, for a while, as if a weight did not learn. None may be reported.

Each takes a number of rounds and returns what it trains, so zero rounds give the first weights.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters

from tests.debug.checks.helpers import is_clean, mlp, sgd, watched

LOOPS = []


def healthy(loop):
    LOOPS.append(loop)
    return loop


def batch(size=16):
    x = torch.randn(size, 3)
    return x, x[:, :1] - x[:, 1:2] + 1


def loss_of(model, data=None):
    x, y = data or batch()
    return F.mse_loss(model(x).float(), y)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@healthy
def warmup_from_zero_with_accumulation(rounds=24):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 3))
    for i in range(rounds):
        (loss_of(model) / 4).backward()
        if i % 4 == 3:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            model.zero_grad(set_to_none=False)
    return model


@healthy
def hand_written_update_with_a_last_partial_accumulation(rounds=21):
    model = mlp()
    for i in range(rounds):
        loss_of(model).backward()
        if i % 8 == 7:
            for p in model.parameters():
                p.data -= 0.01 * p.grad.data
                p.grad.data.zero_()
    return model


@healthy
def momentum_kept_in_the_gradient(rounds=10):
    model = mlp()
    optimizer = sgd(model)
    for _ in range(rounds):
        loss_of(model).backward()
        optimizer.step()
        for p in model.parameters():
            p.grad.mul_(0.9)
    return model


@healthy
def sharpness_aware_steps_with_lookahead(rounds=8):
    model = mlp()
    optimizer, weights = sgd(model), list(model.parameters())
    slow = [p.detach().clone() for p in weights]
    for i in range(rounds):
        data = batch()
        loss_of(model, data).backward()
        kept = [p.data.clone() for p in weights]
        norm = torch.stack([p.grad.norm() for p in weights]).norm()
        for p in weights:
            p.data.add_(0.05 * p.grad / norm)
        optimizer.zero_grad()
        loss_of(model, data).backward()
        for p, old in zip(weights, kept):
            p.data = old
        optimizer.step()
        optimizer.zero_grad()
        if i % 2:
            for p, average in zip(weights, slow):
                p.data.copy_(average.lerp_(p.data, 0.5))
    return model


@healthy
def adam_then_lbfgs_on_a_physics_loss(rounds=5):
    model = mlp()
    adam = torch.optim.Adam(model.parameters(), lr=0.01)
    lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    x = torch.rand(16, 3, requires_grad=True)

    def closure():
        model.zero_grad()
        [du] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        [ddu] = torch.autograd.grad(du[:, 0].sum(), x, create_graph=True)
        loss = (du[:, 1] - ddu[:, 0] - 1).square().mean() + model(torch.zeros(3)).square().sum()
        loss.backward()
        return loss

    for optimizer in [adam] * rounds + [lbfgs] * rounds:
        optimizer.step(closure)
    return model


@healthy
def multiplier_clamped_at_zero_until_its_constraint_binds(rounds=20):
    model, multiplier = mlp(), nn.ParameterList([torch.zeros(())])
    primal, dual = sgd(model), torch.optim.SGD(multiplier.parameters(), lr=0.1, maximize=True)
    for i in range(rounds):
        x, y = batch()
        out, budget = model(x), 5.0 if i < 10 else 0.001
        dual.zero_grad()
        descend(primal, F.mse_loss(out, y) + multiplier[0] * (out.square().mean() - budget))
        dual.step()
        multiplier[0].data.clamp_(min=0)
    return nn.ModuleList([model, multiplier])


@healthy
def sparse_embedding_with_two_optimizers(rounds=8):
    table, head = nn.Embedding(5000, 3, padding_idx=0, sparse=True), mlp()
    optimizers = [torch.optim.SparseAdam(table.parameters()), sgd(head)]
    for _ in range(rounds):
        loss_of(head, (table(torch.randint(5000, (2,))), torch.ones(2, 1))).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return nn.ModuleList([table, head])


@healthy
def bfloat16_with_one_flat_master(rounds=40):
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 1)).bfloat16()
    master = nn.Parameter(parameters_to_vector(model.parameters()).detach().float())
    optimizer = torch.optim.Adam([master], lr=3e-4)
    for _ in range(rounds):
        x, y = batch()
        model.zero_grad()
        loss_of(model, (x.bfloat16(), y)).backward()
        master.grad = torch.cat([p.grad.flatten() for p in model.parameters()]).float()
        optimizer.step()
        vector_to_parameters(master.detach().bfloat16(), model.parameters())
    return model


@healthy
def float16_scaler_skips_the_first_steps(rounds=14):
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for _ in range(rounds):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


@healthy
def gan_with_five_critic_steps_and_no_detach(rounds=16):
    generator, critic = mlp(3), mlp()
    for_generator, for_critic = sgd(generator), sgd(critic)
    for i in range(rounds):
        real, fake = torch.randn(16, 3) + 2, generator(torch.randn(16, 3))
        descend(for_critic, F.softplus(critic(fake)).mean() + F.softplus(-critic(real)).mean())
        if i % 5 == 4:
            descend(for_generator, F.softplus(-critic(generator(torch.randn(16, 3)))).mean())
    return nn.ModuleList([generator, critic])


@healthy
def actor_critic_with_a_delayed_actor_and_a_hard_target(rounds=14):
    actor, critic = mlp(), nn.Sequential(nn.Linear(4, 3), mlp())
    target, for_actor, for_critic = copy.deepcopy(critic), sgd(actor), sgd(critic)
    for i in range(rounds):
        (state, reward), (after, _) = batch(), batch()
        goal = reward + 0.9 * target(torch.cat([after, actor(after)], 1)).detach()
        descend(for_critic, loss_of(critic, (torch.cat([state, torch.randn(16, 1)], 1), goal)))
        if i % 2:
            descend(for_actor, -critic(torch.cat([state, actor(state)], 1)).mean())
        if i % 6 == 5:
            target.load_state_dict(critic.state_dict())
    return nn.ModuleList([actor, critic])


@healthy
def reptile_resets_the_weights_for_each_task(rounds=3):
    model = mlp()
    optimizer = sgd(model)
    for _ in range(rounds):
        start, ends = copy.deepcopy(model.state_dict()), []
        for _ in range(5):
            model.load_state_dict(start)
            descend(optimizer, loss_of(model))
            ends.append(copy.deepcopy(model.state_dict()))
        mean = {name: torch.stack([end[name] for end in ends]).mean(0) for name in start}
        model.load_state_dict({name: start[name].lerp(mean[name], 0.5) for name in start})
    return model


@healthy
def maml_with_learned_inner_rates(rounds=4):
    model, rates = mlp(), nn.ParameterList([torch.full((4,), 0.05)])
    optimizer = sgd(model, rates)

    def task_loss(weights):
        return loss_of(lambda x: torch.func.functional_call(model, weights, x))

    for _ in range(rounds):
        optimizer.zero_grad()
        for _ in range(4):
            weights = dict(model.named_parameters())
            grads = torch.func.grad(task_loss)(weights)
            fast = {name: p - r * grads[name] for (name, p), r in zip(weights.items(), rates[0])}
            task_loss(fast).backward()
        optimizer.step()
    return nn.ModuleList([model, rates])


@healthy
def pruning_by_saliency_with_rewinding(rounds=3):
    model = mlp()
    prune.identity(model[0], "weight")
    first = [p.detach().clone() for p in model.parameters()]
    for _ in range(rounds):
        model.zero_grad()
        for _ in range(5):
            loss_of(model).backward()
        scores = model[0].weight_orig.grad * model[0].weight_orig.detach()
        prune.l1_unstructured(model[0], "weight", amount=1, importance_scores=scores)
        for p, old in zip(model.parameters(), first):
            p.data.copy_(old)
        optimizer = sgd(model)
        for _ in range(4):
            descend(optimizer, loss_of(model))
    return model


@healthy
def head_first_then_the_body_joins_the_optimizer(rounds=12):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = sgd(model[2])
    for i in range(rounds):
        if i == 6:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.001})
        descend(optimizer, loss_of(model))
        sum(p.grad.norm() for p in model.parameters() if p.grad is not None).item()
    return model


@healthy
def last_layer_gradient_cancelled_in_the_first_epoch(rounds=12):
    student = mlp(4)
    teacher, optimizer = copy.deepcopy(student).requires_grad_(False), sgd(student)
    for i in range(rounds):
        x, _ = batch()
        optimizer.zero_grad()
        F.cross_entropy(student(x + 0.1), (teacher(x) / 0.1).softmax(1)).backward()
        if i < 6:
            for p in student[2].parameters():
                p.grad = None
        optimizer.step()
        for average, p in zip(teacher.parameters(), student.parameters()):
            average.lerp_(p.detach(), 0.1)
    return student


@healthy
def new_head_for_each_task_and_a_fisher_penalty(rounds=3):
    model, anchors = mlp(), []
    for _ in range(rounds):
        model[2] = nn.Linear(4, 1)
        optimizer, fresh = sgd(model), [p.tolist() for p in model[2].parameters()]
        for _ in range(4):
            penalty = sum((fisher * (p - old) ** 2).sum() for p, old, fisher in anchors)
            descend(optimizer, loss_of(model) + penalty)
        assert all(p.tolist() != old for p, old in zip(model[2].parameters(), fresh))
        for _ in range(6):
            model.zero_grad()
            loss_of(model, batch(1)).backward()
            anchors += [(p, p.detach().clone(), p.grad**2 / 6) for p in model[0].parameters()]
    return model


@healthy
def best_checkpoint_reloaded_for_saliency_maps(rounds=6):
    model, held_out = mlp(), batch()
    optimizer, best, lowest = sgd(model), copy.deepcopy(model.state_dict()), float("inf")
    for _ in range(rounds):
        descend(optimizer, loss_of(model))
        if (score := loss_of(model, held_out).item()) < lowest:
            best, lowest = copy.deepcopy(model.state_dict()), score
    model.load_state_dict(best)
    model.eval()
    for x in held_out[0]:
        x = x.clone().requires_grad_()
        model(x).sum().backward()
        x.grad.abs().argmax()
    return model


@healthy
def adversarial_training_with_seven_attack_steps(rounds=3):
    model = mlp()
    optimizer = sgd(model)
    for _ in range(rounds):
        x, y = batch()
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(7):
            if delta.grad is not None:
                delta.grad.zero_()
            loss_of(model, (x + delta, y)).backward()
            delta.data = (delta + 0.05 * delta.grad.sign()).clamp(-0.1, 0.1)
        descend(optimizer, loss_of(model, (x + delta.detach(), y)))
    return model


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(3, 4), nn.Parameter(torch.randn(4, 3, 1))

    def forward(self, x, open_experts):
        gate, chosen = self.router(x).softmax(1)[:, :open_experts].max(1)
        return gate[:, None] * torch.bmm(x[:, None], self.experts[chosen])[:, 0]


@healthy
def stacked_experts_opened_by_a_curriculum(rounds=16):
    model = Experts()
    optimizer = sgd(model)
    for i in range(rounds):
        x, y = batch(64)
        descend(optimizer, F.mse_loss(model(x, 2 if i < 8 else 4), y))
    return nn.ParameterList([*model.router.parameters(), *model.experts.detach()])


@healthy
def federated_clients_send_gradients_to_a_server(rounds=5):
    server = mlp()
    clients, optimizer = [copy.deepcopy(server) for _ in range(4)], sgd(server)
    for _ in range(rounds):
        for client in clients:
            client.load_state_dict(server.state_dict())
            client.zero_grad()
            loss_of(client).backward()
        for p, *copies in zip(server.parameters(), *(c.parameters() for c in clients)):
            p.grad = torch.stack([q.grad for q in copies]).mean(0)
        optimizer.step()
    return server


@healthy
def optimizer_steps_inside_backward(rounds=8):
    model = mlp()
    optimizers = {p: torch.optim.Adam([p], lr=0.01) for p in model.parameters()}

    def update(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(update)
    for _ in range(rounds):
        loss_of(model).backward()
    return model


@healthy
def binary_weights_swapped_in_for_each_pass(rounds=10):
    model = mlp()
    optimizer, weights = sgd(model), [model[0].weight, model[2].weight]
    for _ in range(rounds):
        real = [p.data.clone() for p in weights]
        for p in weights:
            p.data.sign_()
        optimizer.zero_grad()
        loss_of(model).backward()
        for p, value in zip(weights, real):
            p.data.copy_(value)
        optimizer.step()
    return model


@healthy
def private_steps_from_clipped_single_examples(rounds=4):
    model = mlp()
    optimizer = sgd(model)
    for _ in range(rounds):
        totals = [torch.zeros_like(p) for p in model.parameters()]
        for _ in range(8):
            optimizer.zero_grad()
            loss_of(model, batch(1)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            totals = [total + p.grad for total, p in zip(totals, model.parameters())]
        for total, p in zip(totals, model.parameters()):
            p.grad = (total + 0.1 * torch.randn_like(p)) / 8
        optimizer.step()
    return model


@healthy
def task_gradients_projected_with_unused_heads(rounds=6):
    model = nn.ModuleList([mlp(3), mlp(), mlp()])
    optimizer, weights = sgd(model), list(model.parameters())
    for _ in range(rounds):
        flat = []
        for head in model[1:]:
            loss = loss_of(nn.Sequential(model[0], head))
            flat.append(
                parameters_to_vector(torch.autograd.grad(loss, weights, materialize_grads=True))
            )
        a, b = flat
        total = a + b - (a @ b).clamp(max=0) * (a / (a @ a) + b / (b @ b))
        for p, grad in zip(weights, total.split([p.numel() for p in weights])):
            p.grad = grad.view_as(p)
        optimizer.step()
    return model


@healthy
def layers_take_turns_with_an_optimizer_each(rounds=20):
    model = mlp()
    optimizers = [sgd(model[0]), sgd(model[2])]
    for i in range(rounds):
        descend(optimizers[i // 5 % 2], loss_of(model))
    return model


def weights_after(loop, *rounds):
    torch.manual_seed(0)
    return list(loop(*rounds).parameters())


@pytest.mark.parametrize("steps", [3, None])
@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_a_healthy_loop_is_clean(loop, steps):
    for before, after in zip(weights_after(loop, 0), weights_after(loop), strict=True):
        assert after.isfinite().all() and not torch.equal(before, after), "a weight did not learn"
    torch.manual_seed(0)
    assert is_clean(watched(loop, steps))
