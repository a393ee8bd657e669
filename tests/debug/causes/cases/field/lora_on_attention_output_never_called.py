"""Fine-tune the output projection of nn.MultiheadAttention with LoRA."""

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

CAUSE = "unused"


def case():
    torch.manual_seed(0)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
            self.project = nn.Linear(8, 2)

        def forward(self, x):
            mixed, weights = self.attention(x, x, x)
            self.last_weights = weights.detach()
            return self.project(mixed)

    model = get_peft_model(Block(), LoraConfig(r=2, target_modules=["out_proj", "project"]))
    wanted = next(w for n, w in model.named_parameters() if "out_proj.lora_B" in n)
    return model(torch.randn(2, 5, 8)).pow(2).mean(), wanted


def fixed():
    torch.manual_seed(0)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
            self.project = nn.Linear(8, 2)

        def forward(self, x):
            mixed, weights = self.attention(x, x, x)
            self.last_weights = weights.detach()
            return self.project(mixed)

    model = get_peft_model(Block(), LoraConfig(r=2, target_modules=["attention", "project"]))
    wanted = next(w for n, w in model.named_parameters() if "out_proj.lora_B" in n)
    return model(torch.randn(2, 5, 8)).pow(2).mean(), wanted
