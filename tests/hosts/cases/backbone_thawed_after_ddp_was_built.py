"""Thaw a backbone in the third epoch under Lightning's DDP, which averages only what was trainable at the start."""

# expect: ranks-diverged
import sys

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 1)

    def training_step(self, x, index):
        return F.mse_loss(self.head(self.backbone(x)), x[:, :1].sin())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.head.parameters(), lr=0.1)
        if not BROKEN:
            optimizer.add_param_group({"params": self.backbone.parameters(), "lr": 0.0})
        return optimizer

    def on_train_epoch_start(self):
        if not BROKEN and self.current_epoch == 2:
            self.optimizers().param_groups[1]["lr"] = 0.01

    def on_train_end(self):
        both = self.all_gather(self.backbone[0].weight.detach())
        if self.global_rank == 0:
            print(f"the backbone is the same on both ranks: {torch.equal(*both)}")


callbacks = [BackboneFinetuning(unfreeze_backbone_at_epoch=2)] if BROKEN else []
trainer = lightning.Trainer(
    max_epochs=5,
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    callbacks=callbacks,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(160, 4), batch_size=4))
