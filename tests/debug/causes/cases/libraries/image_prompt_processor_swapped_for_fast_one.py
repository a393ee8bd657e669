"""Train an image-prompt attention processor with the memory-efficient switch turned on."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "unused"
ALSO = ["replaced"]


def case():
    torch.manual_seed(0)

    class Plain(nn.Module):
        def forward(self, query, text, image):
            return F.scaled_dot_product_attention(query, text, text)

    class WithImage(Plain):
        def __init__(self):
            super().__init__()
            self.values = nn.Linear(4, 4)

        def forward(self, query, text, image):
            extra = F.scaled_dot_product_attention(query, image, self.values(image))
            return super().forward(query, text, image) + extra

    def save_memory(block):
        block["processor"] = Plain()

    block, adapter = nn.ModuleDict({"query": nn.Linear(4, 4)}), WithImage()
    block["processor"] = adapter
    save_memory(block)
    x, text, image = torch.randn(3, 2, 5, 4)
    return block["processor"](block["query"](x), text, image).square().mean(), adapter.values.weight


def fixed():
    torch.manual_seed(0)

    class Plain(nn.Module):
        def forward(self, query, text, image):
            return F.scaled_dot_product_attention(query, text, text)

    class WithImage(Plain):
        def __init__(self):
            super().__init__()
            self.values = nn.Linear(4, 4)

        def forward(self, query, text, image):
            extra = F.scaled_dot_product_attention(query, image, self.values(image))
            return super().forward(query, text, image) + extra

    def save_memory(block):
        block["processor"] = Plain()

    block, adapter = nn.ModuleDict({"query": nn.Linear(4, 4)}), WithImage()
    save_memory(block)
    block["processor"] = adapter
    x, text, image = torch.randn(3, 2, 5, 4)
    return block["processor"](block["query"](x), text, image).square().mean(), adapter.values.weight
