import logging
import sys
import warnings

import lightning
import torch
from torch import nn


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def training_step(self, batch):
        h = self.body(batch)
        loss = self.head(h.detach() if "--cut" in sys.argv else h).pow(2).mean()
        self.log("loss", loss)
        print(loss.item().hex())
        return loss

    def validation_step(self, batch):
        return self.head(self.body(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
torch.manual_seed(0)
data = torch.utils.data.DataLoader(torch.randn(20, 4), batch_size=4, shuffle=True)
ranks = {"devices": 2, "strategy": "ddp"} if "--ddp" in sys.argv else {}
lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True, **ranks).fit(Task(), data, data)
