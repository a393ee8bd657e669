"""Let Lightning launch DDP, with a branch that only the second rank takes."""

# expect: detached
import sys

import lightning
import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def training_step(self, x, index):
        h = self.encoder(x)
        is_cut = BROKEN and self.global_rank == 1
        return self.head(h.detach() if is_cut else h).square().mean()  # <- cause

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


strategy = "ddp_find_unused_parameters_true"
trainer = lightning.Trainer(
    max_epochs=1, accelerator="cpu", devices=2, strategy=strategy, barebones=True
)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=4))
