"""The graphs to measure. Each factory returns a forward pass to call, and the leaves it uses."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Workload(NamedTuple):
    forward: Callable[[], Tensor]
    leaves: list[Tensor]
    model: nn.Module | None = None


def llama(layers: int = 126, width: int = 16) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=64,
    )
    model, ids = LlamaForCausalLM(config), torch.randint(64, (1, 4))
    return Workload(lambda: model(ids, labels=ids).loss, list(model.parameters()), model)


def small_gpt2(layers: int = 12, width: int = 128) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = {"vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0}
    model: nn.Module = GPT2LMHeadModel(GPT2Config(n_layer=layers, n_embd=width, n_head=4, **tokens))
    return model


def gpt2(rows: int, length: int) -> Workload:
    model = small_gpt2()
    ids = torch.randint(1000, (rows, length))
    return Workload(lambda: model(ids).logits, list(model.parameters()))


def lstm_cell(steps: int = 64_000, width: int = 2) -> Workload:
    cell, x = nn.LSTMCell(width, width), torch.randn(1, width)

    def forward() -> Tensor:
        state = cell(x)
        for _ in range(steps - 1):
            state = cell(x, state)
        return torch.sum(state[0])

    return Workload(forward, list(cell.parameters()))


def chain(nodes: int = 1_000_000) -> Workload:
    x = torch.ones(1, requires_grad=True)

    def forward() -> Tensor:
        y = x
        for _ in range(nodes):
            y = y.neg()
        return y

    return Workload(forward, [x])


def ladder(nodes: int = 1_000_000) -> Workload:
    """Each rung joins the two before it, so the paths double at every step."""
    x = torch.zeros(1, requires_grad=True)

    def forward() -> Tensor:
        a, b = x, x.neg()
        for _ in range(nodes // 2):
            a, b = a + b, a - b
        return a + b

    return Workload(forward, [x])


def wide(nodes: int = 1_000_000, fan: int = 1000) -> Workload:
    """Branches side by side, joined `fan` at a time."""
    x = torch.ones(1, requires_grad=True)

    def forward() -> Tensor:
        joins = [torch.cat([x.neg() for _ in range(fan)]).sum() for _ in range(nodes // fan)]
        return torch.stack(joins).sum()

    return Workload(forward, [x])
