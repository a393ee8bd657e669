"""Reinforce a language model using the scores of the text it generated."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

CAUSE = "no-grad"


def case():
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=23,
        n_positions=16,
        n_embd=8,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=None,
        pad_token_id=0,
    )
    model = GPT2LMHeadModel(config).eval()
    prompt = torch.tensor([[3, 7, 11]])
    options = dict(max_new_tokens=2, output_scores=True, return_dict_in_generate=True)
    result = model.generate(prompt, **options)  # <- cause
    chosen = result.sequences[:, 3:]
    reward = 1.0 + len(set(chosen[0].tolist()))
    scores = torch.stack(result.scores, dim=1)
    loss = -reward * scores.log_softmax(-1).gather(2, chosen[..., None]).sum()
    return loss, model.transformer.h[0].mlp.c_fc.weight


def fixed():
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=23,
        n_positions=16,
        n_embd=8,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=None,
        pad_token_id=0,
    )
    model = GPT2LMHeadModel(config).eval()
    prompt = torch.tensor([[3, 7, 11]])
    options = dict(max_new_tokens=2, output_scores=True, return_dict_in_generate=True)
    result = model.generate(prompt, **options)
    chosen = result.sequences[:, 3:]
    reward = 1.0 + len(set(chosen[0].tolist()))
    scores = model(result.sequences).logits[:, 2:-1]
    loss = -reward * scores.log_softmax(-1).gather(2, chosen[..., None]).sum()
    return loss, model.transformer.h[0].mlp.c_fc.weight
