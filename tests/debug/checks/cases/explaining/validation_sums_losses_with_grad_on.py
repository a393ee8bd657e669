"""One routine serves training and validation; in validation nothing frees the graphs that the total holds."""

# expect: kept-graph
# as: warning
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
nets = {"acoustic": nn.GRU(5, 8), "states": nn.Linear(8, 4)}
optimizers = {name: torch.optim.RMSprop(net.parameters(), 1e-3) for name, net in nets.items()}


def forward(frames, labels):
    logits = nets["states"](nets["acoustic"](frames)[0]).flatten(0, 1)
    return {
        "loss": F.cross_entropy(logits, labels),
        "error": (logits.argmax(1) != labels).float().mean(),
    }


def run_chunk(mode, batches):
    for net in nets.values():
        net.train(mode == "train")
    loss_sum = error_sum = 0
    for _ in range(batches):
        frames, labels = torch.randn(6, 3, 5), torch.randint(4, (18,))
        if mode == "train":
            out = forward(frames, labels)
            for optimizer in optimizers.values():
                optimizer.zero_grad()
            out["loss"].backward()
            for optimizer in optimizers.values():
                optimizer.step()
            loss_sum = loss_sum + out["loss"].detach()
        else:
            with torch.set_grad_enabled(BROKEN):
                out = forward(frames, labels)  # <- cause
            loss_sum = loss_sum + out["loss"]  # <- cause
        error_sum = error_sum + out["error"]
    print(
        mode,
        f"loss {loss_sum.item() / batches:.4f} error {error_sum.item() / batches:.3f} holds graphs: {loss_sum.requires_grad}",
    )


for epoch in range(2):
    run_chunk("train", 6)
    run_chunk("valid", 10)
