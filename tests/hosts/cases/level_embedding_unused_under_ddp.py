"""A detector under DDP that builds a per-level embedding which single-level runs never use."""

# expect: unused
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.manual_seed(0)


class Detector(nn.Module):
    def __init__(self, levels=1):
        super().__init__()
        self.levels = levels
        self.backbone, self.anchors = nn.Conv2d(3, 8, 4, 4), nn.Embedding(5, 8)
        if BROKEN:
            self.level_code = nn.Embedding(levels, 8)
        self.decoder = nn.TransformerDecoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.kind, self.box = nn.Linear(8, 3), nn.Linear(8, 4)

    def forward(self, images):
        memory = self.backbone(images).flatten(2).mT
        if self.levels > 1:
            memory = memory + self.level_code.weight[0]
        found = self.decoder(self.anchors.weight.expand(len(images), -1, -1), memory)
        return {"logits": self.kind(found), "boxes": self.box(found).sigmoid()}


def main(folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(Detector())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    weights = {"kind": 2, "box": 5}
    for step in range(5):
        out = model(torch.randn(2, 3, 8, 8))
        parts = {
            "kind": F.cross_entropy(out["logits"].mT, torch.randint(3, (2, 5))),
            "box": F.l1_loss(out["boxes"], torch.rand(2, 5, 4)),
        }
        loss = sum(parts[k] * weights[k] for k in parts)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        print(step, {k: round(v.item(), 3) for k, v in parts.items()})
    time.sleep(0.3)  # gloo's threads need the GIL once more, or freeing DDP may hang
    dist.barrier()
    dist.destroy_process_group()


with tempfile.TemporaryDirectory() as folder:
    main(folder)
